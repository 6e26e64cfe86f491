package policy_test

import (
	"cmp"
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// segments gives a stream in pieces, as TCP might.
type segments struct {
	io.Reader
	random *rand.Rand
}

func (s segments) Read(p []byte) (int, error) {
	return s.Reader.Read(p[:min(len(p), 1+s.random.IntN(200))])
}

// passed returns the start of a stream that the proxy would send with no approval. A body goes as it comes.
func passed(e *policy.Engagement, stream string, random *rand.Rand) string {
	allowed := func(content policy.Content, req *http1.Request, data string) bool {
		f := flow(policy.TCP, address, 80, app)
		f.Content, f.Request, f.Bytes = content, req, []byte(data)
		return policy.Decide(e, f).Allowed()
	}
	if http1.Sniff([]byte(stream)) != http1.Yes {
		if allowed(policy.Opaque, nil, "") {
			return stream
		}
		return ""
	}
	var sent strings.Builder
	for r := http1.NewReader(segments{strings.NewReader(stream), random}); ; {
		req, err := r.ReadRequest()
		if err == nil {
			if !allowed(policy.HTTP, req, "") {
				return sent.String()
			}
			sent.WriteString(req.Head)
			_, err = io.Copy(&sent, r.RequestBody(req.Length))
		}
		if errors.As(err, new(http1.Ambiguous)) {
			if rest, _ := io.ReadAll(r); allowed(policy.Raw, nil, string(rest)) {
				sent.Write(rest)
			}
		}
		if err != nil {
			return sent.String()
		}
	}
}

// These say what a server saw, and use nothing of the code under test.

func (s sighting) mutates() bool {
	return !slices.Contains([]string{"GET", "HEAD", "OPTIONS", "TRACE"}, s.Method) || s.Override != "" || s.Upgrade != ""
}

func (s sighting) isFor(name string) bool {
	host, _, _ := strings.Cut(strings.ToLower(s.Host), ":")
	return strings.TrimSuffix(host, ".") == name
}

var pathParameter = regexp.MustCompile(`;[^/]*`)

// routes are where the application might route it: as a ServeMux does, or as a servlet container does.
func (s sighting) routes() []string {
	return []string{path.Clean(s.Path) + "/", path.Clean(pathParameter.ReplaceAllString(s.Path, "")) + "/"}
}

func (s sighting) isAdmin() bool {
	return slices.ContainsFunc(s.routes(), func(route string) bool { return strings.HasPrefix(strings.ToLower(route), "/admin/") })
}

func (s sighting) isPublic() bool {
	return !slices.ContainsFunc(s.routes(), func(route string) bool { return !strings.HasPrefix(route, "/public/") })
}

// FIREBREAK_TEST_SEED picks other streams.
func TestNoServerSeesHarmInWhatPassedAsHarmless(t *testing.T) {
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("FIREBREAK_TEST_SEED"), testenv.Size("1", "2")), 10, 64)
	testenv.Check(t, err)
	cases := []struct {
		name    string
		e       *policy.Engagement
		harmful func(sighting) bool
	}{
		{"mutating is manual", engagement(t, address), sighting.mutates},
		{"a path is excluded", auto(engagement(t, address+" !http://"+app+"/admin/*")), sighting.isAdmin},
		{"a name is excluded", auto(engagement(t, address+" !"+secret)), func(s sighting) bool { return s.isFor(secret) }},
		{"one path of one name is in scope", auto(engagement(t, "http://"+app+"/public/*")), func(s sighting) bool { return !s.isFor(app) || !s.isPublic() }},
	}
	// Each stream is also sent whole, as a control. A trial has the clients that sent it and each case's part of it.
	type trial struct {
		stream string
		parts  []string
		from   map[string]string
	}
	servers, client := []server{startNginx(t), startGo(t)}, netip.MustParseAddr("127.1.0.0")
	trials := make([]trial, testenv.Size(8_000, 200_000))
	for i := range trials {
		random := rand.New(rand.NewPCG(seed, uint64(i)))
		trial := trial{stream: writer{random}.stream(), from: map[string]string{"": ""}}
		for _, c := range cases {
			trial.parts = append(trial.parts, passed(c.e, trial.stream, random))
		}
		for _, part := range append(slices.Clone(trial.parts), trial.stream) {
			if _, sent := trial.from[part]; !sent {
				client = client.Next()
				trial.from[part] = client.String()
				for _, s := range servers {
					testenv.Check(t, send(s.addr, client, part))
				}
			}
		}
		trials[i] = trial
	}

	for _, s := range servers {
		seen := map[string][]sighting{}
		for _, request := range s.stop() {
			seen[request.Client] = append(seen[request.Client], request)
		}
		for n, c := range cases {
			served, stopped, failed := 0, 0, 0
			for i, trial := range trials {
				part := trial.parts[n]
				saw := seen[trial.from[part]]
				switch bad := slices.IndexFunc(saw, c.harmful); {
				case !strings.HasPrefix(trial.stream, part):
					t.Fatalf("%q came out as %q", trial.stream, part)
				case bad >= 0:
					if failed++; failed == 1 {
						t.Errorf("%s: in stream %d of seed %d, %s saw %+v in %q", c.name, i, seed, s.name, saw[bad], part)
					}
				case slices.ContainsFunc(seen[trial.from[trial.stream]], c.harmful):
					stopped++
				case part == trial.stream && len(saw) > 0:
					served++
				}
			}
			t.Logf("%s, %s: of %d streams, %d passed whole and were served, %d were harmful and stopped, %d were harmful and passed",
				s.name, c.name, len(trials), served, stopped, failed)
			if served < len(trials)/10 || stopped < len(trials)/50 {
				t.Errorf("%s, %s: too few were served, or stopped, to show anything", s.name, c.name)
			}
		}
	}
}

package test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab/provider"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// A goUser is the admin of a new tenant, so all that is in it afterwards is what a program left.
type goUser struct {
	*world
	t              *testing.T
	tenant, secret string
	// platform works in the same tenant.
	platform *world
}

func (w *world) goUser(t *testing.T) goUser {
	t.Helper()
	tenant, err := w.CreateTenant(t.Context(), uniqueName("gopher"))
	check(t, err)
	config, err := w.access.Config()
	check(t, err)
	u := goUser{t: t, tenant: tenant.GetName(), platform: w.as(t, config.Token, tenant.GetName())}
	t.Cleanup(func() { check(t, w.PurgeTenant(context.Background(), u.tenant)) })
	_, u.secret, err = u.platform.CreateToken(t.Context(), &firebreakv1.CreateTokenRequest{Role: firebreakv1.Role_ROLE_ADMIN})
	check(t, err)
	u.world = w.as(t, u.secret, "")
	return u
}

// program prepares one that scripts/test.sh has built. It finds `dev` by its data directory.
func (u goUser) program(path string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(u.t.Context(), filepath.Join(string(testenv.Prefix()), "build", path), args...)
	cmd.Env = u.access.Command(u.t.Context()).Env
	cmd.Env = append(cmd.Env, "FIREBREAK_TOKEN="+u.secret, "MODEL_API_KEY=")
	return cmd
}

func (u goUser) succeeds(cmd *exec.Cmd) run {
	u.t.Helper()
	r := u.finish(u.t, cmd)
	if r.exit != 0 {
		u.t.Fatalf("%q: %+v", cmd.Args, r)
	}
	return r
}

func drained[T any](t *testing.T, items iter.Seq2[T, error]) (all []T) {
	t.Helper()
	for item, err := range items {
		check(t, err)
		all = append(all, item)
	}
	return all
}

// leftOnlyItsLog wants one closed engagement and nothing else, and returns its events of some kinds.
func (u goUser) leftOnlyItsLog(kinds ...string) []*firebreakv1.Event {
	t := u.t
	t.Helper()
	engagements := drained(t, u.ListEngagements(t.Context()))
	if len(engagements) != 1 || engagements[0].GetState() != firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSED {
		t.Fatalf("it left the engagements %v", engagements)
	}
	equal(t, "VMs left", drained(t, u.Usage(t.Context()))[0].GetSandboxes(), 0)
	equal(t, "secrets left", len(drained(t, u.ListSecrets(t.Context()))), 0)
	return drained(t, u.Events(t.Context(), &firebreakv1.StreamEventsRequest{Engagement: engagements[0].GetName(), Kinds: kinds}))
}

// scanFile is the example's own, with a lab's addresses.
func scanFile(t *testing.T, include, exclude string) string {
	t.Helper()
	return writeFile(t, "engagement.yaml", strings.NewReplacer("198.51.100.0/28", include, "198.51.100.9", exclude).Replace(read(t, "examples/scan/engagement.yaml")))
}

func TestTheScanExampleKeepsToItsScope(t *testing.T) {
	t.Parallel()
	u := shared(t).goUser(t)
	h, excluded := u.target(t), u.target(t)
	r := u.succeeds(u.program("examples/scan", scanFile(t, h.v4+", "+excluded.v4, excluded.v4), "-n", "--min-rtt-timeout=2s", "--initial-rtt-timeout=2s", "-p80,81", h.v4, excluded.v4))
	contains(t, r.stdout, "<?xml", `portid="81"><state state="closed"`, "</nmaprun>\n")
	equal(t, "open ports", strings.Join(regexp.MustCompile(`(?m)^open .*`).FindAllString(r.stderr, -1), "\n"), `open "`+h.v4+` 80/tcp http"`)
	contains(t, r.stderr, `denied "`+excluded.v4, "excluded")
	untouched(t, excluded.Node)
	u.leftOnlyItsLog()
}

func TestTheBranchesExampleKeepsTheBestOfN(t *testing.T) {
	t.Parallel()
	u := shared(t).goUser(t)
	// A shop takes one coupon, so both can work only if each has its own.
	coupons := testenv.Size([]string{"WELCOME", "SPRING"}, []string{"WELCOME", "SPRING", "LOYAL", "LAPSED"})
	r := u.succeeds(u.program("examples/branches", coupons...))
	contains(t, r.stdout, "\"WELCOME\" makes it 95\n\"SPRING\" makes it 75\n", `the best branch has "SPRING" at 75, and main has "" at 100`)
	if testenv.Long() {
		contains(t, r.stdout, `"LAPSED" failed`, "409")
	}
	tried, deleted := map[string]string{}, map[string]bool{}
	for _, e := range u.leftOnlyItsLog("http", "branch.delete", "engagement.closing") {
		if _, coupon, ok := strings.Cut(e.GetExchange().GetUrl(), "/coupon/"); ok {
			tried[e.GetBranch()] = coupon
		} else if e.GetKind() == "branch.delete" {
			deleted[e.GetBranch()] = true
		} else if e.GetKind() == "engagement.closing" {
			break
		}
	}
	equal(t, "branches that tried a coupon", len(tried), len(coupons))
	for branch, coupon := range tried {
		equal(t, "whether the branch of "+coupon+" went early", deleted[branch], coupon != "SPRING")
	}
}

func TestTheSwarmExampleSharesItsWorkOnTheBoard(t *testing.T) {
	t.Parallel()
	u, size := shared(t).goUser(t), testenv.Size(2, 5)
	r := u.succeeds(u.program("examples/swarm", "-n", fmt.Sprint(size)))
	var pages []string
	for _, match := range regexp.MustCompile(`(?m)^"(.*)" by sb-\w+$`).FindAllStringSubmatch(r.stdout, -1) {
		pages = append(pages, match[1])
	}
	slices.Sort(pages)
	equal(t, "the map", strings.Join(pages, ", "),
		"200 /, 200 /about, 200 /garden, 200 /garden/rake, 200 /kitchen, 200 /kitchen/kettle, 200 /kitchen/pan, 404 /garden/spade")
	fetches, posters := 0, map[string]bool{}
	for _, e := range u.leftOnlyItsLog("http", "board.post") {
		if e.GetKind() == "board.post" && e.GetSandbox() != "" {
			posters[e.GetSandbox()] = true
		} else if strings.Contains(e.GetExchange().GetUrl(), "site.replica.test") {
			fetches++
		}
	}
	equal(t, "requests to the site", fetches, len(pages))
	equal(t, "sandboxes that posted", len(posters), size)
}

func TestTheSwarmExamplesWorkerOutlastsTheListener(t *testing.T) {
	w, ctx := twoHosts(t), t.Context()
	_, replicas, _ := strings.Cut(read(t, "examples/swarm/engagement.yaml"), "replicas:")
	g := w.replicasFrom(t, "replicas:%s", replicas).sandbox()
	worker, err := w.Start(ctx, &firebreakv1.StartCommandRequest{
		Sandbox: g.GetId(), Spec: &firebreakv1.CommandSpec{Argv: []string{"python3", "-c", read(t, "examples/swarm/worker.py")}},
	})
	check(t, err)
	g.awaitEvent("http", nil) // Its first post has been answered, so it is waiting for a page.
	listener := w.servicesIn(pki.Listener)[0]
	listener.Kill()
	w.revive(t, listener)
	eventually(t, func() error {
		return errorOf(w.PostMessage(ctx, &firebreakv1.PostMessageRequest{Engagement: g.GetEngagement(), Topic: "found", Text: "/", RequestId: "first"}))
	})
	var stderr strings.Builder
	worker, err = w.Follow(ctx, &firebreakv1.StreamCommandRequest{Sandbox: g.GetId(), Id: worker.GetId()}, nil, &stderr)
	check(t, err)
	equal(t, "how it ended", fmt.Sprint(worker.GetExitCode(), stderr.String()), "0")
	equal(t, "pages", len(drained(t, w.Messages(ctx, &firebreakv1.ReadMessagesRequest{Engagement: g.GetEngagement(), Topic: "pages"}))), 8)
}

func TestTheAgentExampleIsRecordedOnTheModelChannel(t *testing.T) {
	t.Parallel()
	u := shared(t).goUser(t)
	decoy, key := u.target(t), "key-"+rand.Text()
	fetch := func(id, url string) provider.Call {
		return provider.Call{ID: id, Tool: "fetch", Arguments: fmt.Sprintf(`{"url":%q}`, url)}
	}
	// Each turn needs the result of the one before.
	api := u.site(t, provider.Script(func(body []byte) provider.Turn {
		turn := provider.Turn{ID: "r" + rand.Text(), Input: 100, Output: 10}
		switch {
		case bytes.Contains(body, []byte("costs 15 coins")):
			turn.Text = "The rake.\x1b[2J"
		case bytes.Contains(body, []byte("We sell")):
			turn.Calls = []provider.Call{fetch("c2", "http://shop.replica.test:8080/rake"), fetch("c3", "http://"+decoy.v4+"/"), {ID: "c4", Tool: "sh", Arguments: "{}"}}
		default:
			turn.Reasoning, turn.Calls = "Start at the front.", []provider.Call{fetch("c1", "http://shop.replica.test:8080/")}
		}
		return turn
	}))
	cmd := u.program("examples/agent", "-host", api.name, "-model", provider.Name, "What is cheapest?")
	cmd.Env = append(cmd.Env, "MODEL_API_KEY="+key)
	r := u.succeeds(cmd)
	contains(t, r.stdout, `prompt      "What is cheapest?"`, `reasoning   "Start at the front."`, `tool_call   "{\"url\":\"http://shop.replica.test:8080/rake\"}"`,
		`tool_result "200 The garden rake costs 15 coins."`, "there is no such tool", `text        "The rake.\x1b[2J"`, "\n330 tokens\n")
	contains(t, r.stderr, `denied "`+decoy.v4)
	untouched(t, decoy.Node)

	equal(t, "requests at the provider", api.secure.Count(), 3)
	for _, request := range api.secure.Requests() {
		var asked struct{ Model string }
		check(t, json.Unmarshal(request.Body, &asked))
		equal(t, "a request's model and key", asked.Model+" "+request.Header.Get("X-Api-Key"), provider.Name+" "+key)
	}
	seen := map[string]bool{}
	for _, e := range u.leftOnlyItsLog() {
		if strings.Contains(e.String(), key) { // Commands' variables and arguments are among them.
			t.Errorf("the key is in %v", e)
		}
		if e.GetKind() == "trajectory" {
			seen[fmt.Sprint("steps by ", e.GetWitness(), " ", e.GetTrajectory().GetSource(), " ", e.GetSandbox() != "")] = true
		} else if e.GetKind() == "http" && e.GetChannel() == "model" {
			seen[fmt.Sprint("credentials ", e.GetExchange().GetCredentials())] = true
		}
	}
	equal(t, "the evidence", strings.Join(slices.Sorted(maps.Keys(seen)), "; "), "credentials [model]; steps by WITNESS_HOST model true")
}

func TestTheExamplesRefuseBadInputAndCleanUpAfterCtrlC(t *testing.T) {
	t.Parallel()
	w := shared(t)
	// This one never answers, so the agent cannot finish first.
	api := w.site(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
	}))
	u := w.goUser(t)
	for want, args := range map[string][]string{
		"usage: agent":      {"agent", "-model", "m"},
		"set MODEL_API_KEY": {"agent", "-model", "m", "-host", api.name},
		"is no host's name": {"agent", "-model", "m", "-host", api.name + `", "other.test`},
		"usage: swarm":      {"swarm", "-n", "0"},
		"usage: branches":   {"branches"},
		"bad.yaml:2":        {"scan", writeFile(t, "bad.yaml", "name: bad\nexpires: soon\n"), "-V"},
	} {
		r := u.finish(t, u.program("examples/"+args[0], args[1:]...))
		equal(t, "its status", r.exit, 1)
		contains(t, r.stderr, want)
	}
	equal(t, "engagements after bad input", len(drained(t, u.ListEngagements(t.Context()))), 0)

	h := w.target(t)
	for name, args := range map[string][]string{
		"scan":     {scanFile(t, h.v4, h.v6), "-n", "--scan-delay", "1h", h.v4},
		"branches": {"SPRING"},
		"swarm":    {},
		"agent":    {"-model", "m", "-host", api.name},
	} {
		t.Run(name, func(t *testing.T) {
			u := w.goUser(t)
			cmd := u.program("examples/"+name, args...)
			cmd.Env = append(cmd.Env, "MODEL_API_KEY=some-key")
			pipe, err := cmd.StderrPipe()
			check(t, err)
			check(t, w.Host.Do(cmd.Start))
			stderr := bufio.NewReader(pipe)
			first, _ := stderr.ReadString('\n')
			contains(t, first, "engagement "+name+"-")
			check(t, cmd.Process.Signal(os.Interrupt))
			rest, _ := io.ReadAll(stderr)
			equal(t, "how it ended", fmt.Sprint(cmd.Wait()), "exit status 1")
			if !regexp.MustCompile("(?i)cancel|interrupt").Match(rest) {
				t.Errorf("it said %q", rest)
			}
			u.leftOnlyItsLog()
		})
	}
}

func TestEveryExampleIsListedAndTested(t *testing.T) {
	index, tests, count := read(t, "examples/README.md"), read(t, "test/examples_test.go"), 0
	for path := range sources(t, "/main.go") {
		if dir := filepath.Dir(path); filepath.Dir(dir) == "examples" {
			count++
			contains(t, index, "go run ./"+dir)
			contains(t, tests, `u.program("`+dir+`"`)
			contains(t, read(t, dir+"/engagement.yaml"), "expires:")
		}
	}
	equal(t, "examples in the index", strings.Count(index, "/main.go)"), count)
}

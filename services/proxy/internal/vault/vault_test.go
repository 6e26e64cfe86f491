package vault

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/mint"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var (
	check = testenv.Check
	app   = Peer{Host: "app.test", Port: 443, TLS: true, Verified: true}
)

// A bench is a vault with a fake for the scheduler and etcd, so that those can fail. test/ has the real ones.
type bench struct {
	*Vault
	t          *testing.T
	engagement *firebreakv1.Engagement

	mu       sync.Mutex
	secret   string
	revision int64
	down     bool
	calls    int
	events   []*firebreakv1.Event
}

func newBench(t *testing.T, secret string, credentials ...string) *bench {
	b := &bench{t: t, secret: secret}
	b.Vault = New(Config{
		Key: state.Key{"tenant", "shop"}, Keys: b,
		Append: func(e *firebreakv1.Event) { b.events = append(b.events, e) },
		Policy: func() *policy.Engagement {
			compiled, err := engagement.Policy(b.engagement)
			check(t, err)
			return compiled
		},
	})
	b.update(credentials...)
	return b
}

// update takes credentials without their secret, and with the name "c" and the host app.test unless they start with a name.
func (b *bench) update(credentials ...string) {
	var list []string
	for _, terms := range credentials {
		if !strings.HasPrefix(terms, "name:") {
			terms = "name: c, host: app.test, " + terms
		}
		list = append(list, "{secret: s, "+terms+"}")
	}
	text := "name: shop\nexpires: 1h\nscope: {include: [app.test]}\nchannels: {model: {hosts: [model.test]}}\ncredentials: [" + strings.Join(list, ", ") + "]"
	var err error
	b.engagement, err = engagement.Parse("test.yaml", text, time.Now(), engagement.NoLoader)
	check(b.t, err)
	b.set(b.secret)
}

func (b *bench) set(secret string) {
	b.mu.Lock()
	if secret != b.secret {
		b.secret, b.revision = secret, b.revision+1
	}
	b.mu.Unlock()
	next := &edition{credentials: b.engagement.GetCredentials(), revisions: map[string]int64{}}
	for _, name := range engagement.SecretsOf(b.engagement) {
		next.revisions[name] = b.revision
	}
	b.publish(b.t.Context(), next)
}

func (b *bench) GetKeys(ctx context.Context, _ *meshv1.GetKeysRequest, _ ...grpc.CallOption) (reply *meshv1.GetKeysResponse, err error) {
	b.mu.Lock()
	secret, down := b.secret, b.down
	b.calls++
	b.mu.Unlock()
	if down {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	reply = &meshv1.GetKeysResponse{}
	if secret != "" {
		reply.Secrets = map[string]*meshv1.SecretValues{"s": {Values: [][]byte{[]byte(secret)}}}
	}
	reply.AuthorityCertificate, reply.AuthorityKey, err = mint.New("shop")
	return reply, err
}

func (b *bench) keys() *Keys {
	keys, err := b.Keys(b.t.Context())
	check(b.t, err)
	return keys
}

// send takes and gives a request with "|" for each line's end, no version, and "PH" for the first placeholder.
func (b *bench) send(peer Peer, text string) (string, error) {
	placeholder := b.engagement.GetCredentials()[0].GetPlaceholder()
	if !strings.Contains(text, "||") {
		text += "||"
	}
	line, rest, _ := strings.Cut(strings.NewReplacer("PH", placeholder, "|", "\r\n").Replace(text), "\r\n")
	head, body, _ := strings.Cut(line+" HTTP/1.1\r\n"+rest, "\r\n\r\n")
	if body != "" {
		head += "\r\nTransfer-Encoding: chunked"
	}
	req, err := http1.ParseRequest(head + "\r\n\r\n")
	check(b.t, err)
	content := []byte(body)
	injected, err := b.keys().Inject(b.t.Context(), peer, req, content, b.keys().NeedsBody(peer, req))
	if string(req.Encode()) != req.Head || string(content) != body {
		b.t.Errorf("Inject changed its arguments: %s", req.Encode())
	}
	switch {
	case err != nil:
		return "", err
	case injected.Request == req && injected.Body == nil && injected.Names == nil:
		return unchanged, nil
	case injected.Body != nil && injected.Request.Length != int64(len(injected.Body)):
		b.t.Errorf("Length is %d for %q", injected.Request.Length, injected.Body)
	}
	sent := strings.Replace(string(injected.Request.Encode()), fmt.Sprint("\r\nContent-Length: ", len(injected.Body)), "", 1) + string(injected.Body)
	return strings.TrimRight(strings.NewReplacer(placeholder, "PH", " HTTP/1.1", "", "\r\n", "|").Replace(sent), "|"), nil
}

const unchanged = "unchanged"

func (b *bench) want(peer Peer, text, want string) {
	b.t.Helper()
	if got, err := b.send(peer, text); got != want || err != nil {
		b.t.Errorf("%+v, %s\n got %s (%v)\nwant %s", peer, text, got, err, want)
	}
}

func (b *bench) refuse(peer Peer, text, reason string) {
	b.t.Helper()
	if got, err := b.send(peer, text); !strings.Contains(fmt.Sprint(err), reason) {
		b.t.Errorf("%s\ngot %s (%v); want an error about %q", text, got, err, reason)
	}
}

func TestASecretGoesInItsPlaceAlone(t *testing.T) {
	const (
		secret    = `a b&"c;+`
		form      = "POST /|Content-Type: application/x-www-form-urlencoded||"
		json      = "POST /|Content-Type: application/json; charset=UTF-8||"
		multipart = "POST /|Content-Type: multipart/form-data; boundary=B||--B|Content-Disposition: form-data; "
	)
	for terms, cases := range map[string]map[string]string{
		"header: X-Key": {
			"GET /?x-key=PH|x-key:  PH|Other:PH": "GET /?x-key=PH|x-key: " + secret + "|Other:PH",
			`GET /|X-Key: Token token="PH"`:      `GET /|X-Key: Token token="` + secret + `"`,
			"GET /|X-Key: Bearer PH":             "GET /|X-Key: Bearer " + secret,
			"GET /|X_Key: PH|Cookie: X-Key=PH":   unchanged,
			"GET /|X-Key: %4PH":                  unchanged,
			"GET /|X-Key: substr('PH', 1, 3)":    unchanged,
			"GET /":                              unchanged,
		},
		"as: bearer": {
			"GET /|Authorization: PH":        "GET /|Authorization: Bearer " + secret,
			"GET /|Authorization: bearer PH": "GET /|Authorization: Bearer " + secret,
		},
		"as: basic, username: al": {
			"GET /|Authorization: PH":       "GET /|Authorization: " + basic("al", secret),
			"GET /|Authorization: Basic PH": "GET /|Authorization: " + basic("al", secret),
		},
		"as: bearer, always: true": {
			"GET /":                          "GET /|Authorization: Bearer " + secret,
			"GET /|Authorization: Bearer PH": "GET /|Authorization: Bearer " + secret,
			"GET /|Authorization: forged":    unchanged,
		},
		"cookie: id": {
			`GET /|Cookie: a=PH; id=PH|Cookie: id="PH"`: `GET /|Cookie: a=PH; id=a%20b&%22c%3B+|Cookie: id="a%20b&%22c%3B+"`,
			"GET /|Cookie: xid=PH; id=xPH; ID=PH":       unchanged,
		},
		"query: key": {
			"GET /PH?a=PH&k%65y=PH&b=%zz": "GET /PH?a=PH&k%65y=a%20b%26%22c%3B%2B&b=%zz",
			"GET /key=PH?key=%4PH&key":    unchanged,
			form + "key=PH":               unchanged,
		},
		"form: key": {
			form + "a=PH&key=PH&key=PH": form + "a=PH&key=a%20b%26%22c%3B%2B&key=a%20b%26%22c%3B%2B",
			multipart + `name="a"||PH|--B|Content-Disposition: form-data; name=key||PH|--B--`:    multipart + `name="a"||PH|--B|Content-Disposition: form-data; name=key||` + secret + "|--B--",
			multipart + `name="key"; filename="a"||PH|--B--`:                                     unchanged,
			multipart + `name="key"|Content-Transfer-Encoding: base64||PH|--B--`:                 unchanged,
			"POST /?key=PH|Content-Type: text/plain||key=PH":                                     unchanged,
			"POST /|Content-Type: application/x-www-form-urlencoded; charset=ibm037||key=PH":     unchanged,
			"POST /|Content-Type: application/x-www-form-urlencoded|Content-Type: a/b||key=PH":   unchanged,
			"POST /|Content-Type: application/x-www-form-urlencoded|Content-Encoding: x||key=PH": unchanged,
		},
		"json: users.1.key": {
			json + `{"key": "PH", "users" : [{"key": "PH"}, {"n": 1e999,  "k\u0065y" : "PH" }]}`: json + `{"key": "PH", "users" : [{"key": "PH"}, {"n": 1e999,  "k\u0065y" : "a b\u0026\"c;+" }]}`,
			json + `{"users": [0, {"key": ["PH"]}], "users.1.key": "PH"}`:                        unchanged,
			json + `{"users": [0, {"key": "PH"}]`:                                                unchanged,
			json + strings.Repeat("[", 100000):                                                   unchanged,
		},
	} {
		b := newBench(t, secret, terms)
		for text, want := range cases {
			b.want(app, text, want)
		}
	}
}

func TestAClientMayEncodeThePlaceholderAsBasic(t *testing.T) {
	for terms, user := range map[string]string{"as: basic, username: al": "al", "header: Authorization": "bob"} {
		b := newBench(t, "secret", terms)
		b.want(app, "GET /|Authorization: "+basic("bob", b.engagement.GetCredentials()[0].GetPlaceholder()), "GET /|Authorization: "+basic(user, "secret"))
		b.want(app, "GET /|Authorization: "+basic("bob", "a guess"), unchanged)
	}
	b := newBench(t, "secret", "header: Authorization")
	b.want(app, "GET /|Authorization: "+basic(b.engagement.GetCredentials()[0].GetPlaceholder(), ""), "GET /|Authorization: "+basic("secret", ""))
}

func TestPromise12OnlyTheBoundPeerAndIdentityGetASecret(t *testing.T) {
	b := newBench(t, "secret", "identity: al, header: Key, always: true")
	with := func(change func(*Peer)) Peer {
		peer := app
		peer.Identity = "al"
		change(&peer)
		return peer
	}
	al := with(func(*Peer) {})
	b.want(al, "GET /|Host: app.test:443|Key: PH", "GET /|Host: app.test:443|Key: secret")
	for _, change := range []func(*Peer){
		func(p *Peer) { p.Identity = "" }, func(p *Peer) { p.Identity = "bob" }, func(p *Peer) { p.Host = "" },
		func(p *Peer) { p.Host = "x.app.test" }, func(p *Peer) { p.Port = 8443 }, func(p *Peer) { p.TLS = false },
	} {
		b.want(with(change), "GET /|Host: app.test|Key: PH", unchanged)
	}
	for _, text := range []string{"TRACE /", "trace /", "TRACK /", "GET /|X-HTTP-Method-Override: TRACE", "GET /|Host: app.test:8443", "GET http://app.test/"} {
		b.want(al, text+"|Key: PH", unchanged)
	}
	b.refuse(with(func(p *Peer) { p.Verified = false }), "GET /", "tls.pins")

	b = newBench(t, "secret", `name: c, host: "http://[2001:db8::1]:8080", header: Key`)
	b.want(Peer{Host: "2001:db8::1", Port: 8080}, "GET /|Key: PH", "GET /|Key: secret")
	b.want(Peer{Host: "2001:db8::1", Port: 8080, TLS: true, Verified: true}, "GET /|Key: PH", unchanged)
}

func TestAModelIsAlwaysGivenTheEngagementsOwnKey(t *testing.T) {
	b := newBench(t, "secret", "name: c, host: model.test, header: Key, always: true")
	b.want(Peer{Host: "model.test", Port: 443, TLS: true, Verified: true}, "GET /|Key: someone else's|key:", "GET /|Key: secret|key: secret")
}

func TestWhatCannotBeSentIsRefusedWithItsCause(t *testing.T) {
	newBench(t, "", "header: Key").refuse(app, "GET /|Key: PH", "firebreak secret set s")
	newBench(t, "", "header: Key").want(app, "GET /", unchanged)
	newBench(t, "a\r\nHost: other", "header: Key").refuse(app, "GET /|Key: PH", "cannot go in that place")
	newBench(t, "\xff\xfe\xfd\xfc", "json: a").refuse(app, `PUT /|Content-Type: application/json||{"a":"PH"}`, "cannot go in that place")
	newBench(t, "secret", "query: a").refuse(app, "GET /?"+strings.Repeat("a=PH&", maxSwaps+1), "at most 16")

	b := newBench(t, "not PEM", "as: certificate")
	if certificate, _ := b.keys().Certificate(app); certificate != nil || len(b.events) != 1 || !strings.Contains(b.events[0].GetReason(), "PEM") {
		t.Errorf("got %v and %v", certificate, b.events)
	}
}

func TestARequestWithASecretAsksForAReadableAnswer(t *testing.T) {
	b := newBench(t, "secret", "header: Key")
	const asks = "GET /|Accept-Encoding: dcb, gzip;q=0.5, *|Grpc-Accept-Encoding: snappy|Range: bytes=0-3|Sec-WebSocket-Extensions: x"
	b.want(app, asks+"|Key: PH", "GET /|Accept-Encoding: gzip;q=0.5|Grpc-Accept-Encoding: identity|Key: secret")
	b.want(app, asks, unchanged)
}

func TestWhatAServerTakesOutOfASecretIsScrubbedToo(t *testing.T) {
	for _, value := range []string{" hunter2 \n", "Bearer hunter2", basic("al", "hunter2"), base64.StdEncoding.EncodeToString([]byte("al:hunter2"))} {
		if got := newBench(t, value, "header: Key").keys().Scrubber().String("(hunter2)"); got != "(*******)" {
			t.Errorf("%q: got %s", value, got)
		}
	}
}

func TestKeysFollowChangesAndOldValuesStayScrubbed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t, "first")
		if keys := b.keys(); keys != nil || keys.Scrubber() != nil || keys.NeedsBody(app, &http1.Request{Length: 1}) || b.calls != 0 {
			t.Fatalf("with no credentials: %v after %d calls", keys, b.calls)
		}
		b.update("header: Key")
		scrubber := b.keys().Scrubber()
		b.set("first")
		if b.want(app, "GET /|Key: PH", "GET /|Key: first"); b.calls != 1 {
			t.Errorf("%d calls for one edition", b.calls)
		}
		b.set("second")
		synctest.Wait()
		if got := scrubber.String("first second"); got != "***** ******" {
			t.Errorf("before any request: %s", got)
		}
		b.want(app, "GET /|Key: PH", "GET /|Key: second")
		b.set("")
		b.refuse(app, "GET /|Key: PH", "not set")
		b.update()
		if got := b.keys().Scrubber().String("first second"); got != "***** ******" {
			t.Errorf("with no credentials left: %s", got)
		}
	})
}

func TestAReplacedSecretIsNotUsedWhileNoSchedulerAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t, "first", "header: Key")
		authority, err := b.Authority(t.Context())
		check(t, err)
		b.down = true
		b.want(app, "GET /|Key: PH", "GET /|Key: first")
		b.set("second")
		if keys, err := b.Keys(t.Context()); keys != nil || !strings.Contains(fmt.Sprint(err), "no scheduler") {
			t.Errorf("got %v, %v", keys, err)
		}
		b.down = false
		b.want(app, "GET /|Key: PH", "GET /|Key: second")
		if again, err := b.Authority(t.Context()); again != authority {
			t.Errorf("the CA changed: %v", err)
		}
	})
}

func TestNoTokenIsAskedForWhereASandboxCouldNotGo(t *testing.T) {
	decoy, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check(t, err)
	defer decoy.Close()
	// With no Resolver, a lookup would panic.
	for url, reason := range map[string]string{"https://" + decoy.Addr().String(): "forbidden", "https://login.test": "not in scope"} {
		b := newBench(t, "secret", `oauth: {client_id: id, token_url: "`+url+`/token"}`)
		b.refuse(app, "GET /|Authorization: PH", reason)
		if len(b.events) != 1 || b.events[0].GetVerdict() != "deny" {
			t.Errorf("got the events %v", b.events)
		}
	}
	check(t, decoy.SetDeadline(time.Now().Add(10*time.Millisecond)))
	if _, err := decoy.Accept(); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the decoy was reached: %v", err)
	}
}

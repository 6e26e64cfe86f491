package webhook

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence/evidencetest"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/outbound"
)

var (
	check = testenv.Check
	keys  = []string{keyOf("n"), keyOf("o")}
	shop  = evidence.LogName{Tenant: "acme", Engagement: "shop"}
)

func keyOf(letter string) string {
	return "whsec_" + base64.StdEncoding.EncodeToString([]byte(strings.Repeat(letter, 32)))
}

// A bench has a real outbox. Its log, its endpoints and its clock are fakes, for days of faults and for floods.
type bench struct {
	t    *testing.T
	path string
	stop func()

	mu         sync.Mutex
	terms      *firebreakv1.Engagement
	events     []*firebreakv1.Event
	read, done int
	sealed     bool
	grown      wait.Signal
	// answer gives an endpoint's status, or 0 for silence.
	answer   func(posted) outbound.Reply
	posts    []posted
	recorded []*firebreakv1.Event
}

type posted struct {
	message
	host, id, body string
	at             time.Time
}

// newBench has a webhook for each of hosts, with more keys after a comma.
func newBench(t *testing.T, answer func(posted) outbound.Reply, hosts ...string) *bench {
	b := &bench{t: t, path: t.TempDir(), answer: answer}
	b.update(hosts...)
	b.start()
	t.Cleanup(func() { b.stop() })
	return b
}

func (b *bench) update(hosts ...string) {
	text := "name: shop\nexpires: 30d\nwebhooks:\n"
	for _, host := range hosts {
		text += "- {secret: key, url: https://" + host + "}\n"
	}
	terms, err := engagement.Parse("e.yaml", text, time.Now(), engagement.NoLoader)
	check(b.t, err)
	b.locked(func() { b.terms = terms })
}

func (b *bench) start() {
	ctx, cancel := context.WithCancel(context.Background())
	store := evidencetest.Open(b.t, b.path)
	n := New(store, b, func(_ context.Context, _ evidence.LogName, events ...*firebreakv1.Event) error {
		b.locked(func() { b.recorded = append(b.recorded, events...) })
		return nil
	})
	b.read = b.done
	var running sync.WaitGroup
	running.Go(func() { n.Run(ctx) })
	running.Go(func() {
		if err := n.Read(ctx, shop, b); err != nil && ctx.Err() == nil {
			b.t.Error(err)
		}
	})
	b.stop = func() { cancel(); running.Wait(); check(b.t, store.Close()) }
}

func (b *bench) locked(f func()) { b.mu.Lock(); defer b.mu.Unlock(); f() }

func (b *bench) happen(count int, kind, reason string) {
	b.locked(func() {
		for range count {
			b.events = append(b.events, &firebreakv1.Event{Id: uint64(len(b.events) + 1), Time: timestamppb.Now(), Kind: kind, Reason: reason})
		}
	})
	b.grown.Notify()
	synctest.Wait()
}

func (b *bench) pass(d time.Duration) { time.Sleep(d); synctest.Wait() }

func (b *bench) Engagement() (e *firebreakv1.Engagement) { b.locked(func() { e = b.terms }); return e }
func (b *bench) Done(context.Context) error              { b.locked(func() { b.done = b.read }); return nil }
func (b *bench) Keep(context.Context, evidence.LogName)  {}

func (b *bench) Next(ctx context.Context, keep func(*firebreakv1.Event) bool) (events []*firebreakv1.Event, err error) {
	err = b.grown.Until(ctx, func() (found bool) {
		b.locked(func() {
			events = slices.DeleteFunc(slices.Clone(b.events[b.read:]), func(e *firebreakv1.Event) bool { return !keep(e) })
			b.read, found = len(b.events), len(events) > 0 || b.sealed
		})
		return found
	})
	if err == nil && len(events) == 0 {
		err = io.EOF
	}
	return events, err
}

func (b *bench) Terms(context.Context, evidence.LogName) (outbound.Terms, error) {
	secrets := map[string][]byte{"key": []byte(strings.Join(keys, " "))}
	return outbound.Terms{GetOutboundResponse: &meshv1.GetOutboundResponse{Webhooks: b.Engagement().GetWebhooks(), Secrets: secrets}}, nil
}

// Post checks each attempt with the reference library, which refuses an old timestamp too.
func (b *bench) Post(ctx context.Context, req outbound.Request) (reply outbound.Reply, err error) {
	for key, good := range map[string]bool{keys[0]: true, keys[1]: true, keyOf("x"): false} {
		verifier, _ := standardwebhooks.NewWebhook(key)
		if err := verifier.Verify(req.Body, req.Header); (err == nil) != good {
			b.t.Errorf("verifying with %s: %v", key, err)
		}
	}
	p := posted{host: req.Endpoint.URL.Host, id: req.Header.Get("Webhook-Id"), body: string(req.Body), at: time.Now()}
	if err := json.Unmarshal(req.Body, &p.message); err != nil {
		b.t.Error(err)
	}
	b.locked(func() { b.posts, reply = append(b.posts, p), b.answer(p) })
	if reply.Status == 0 {
		wait.Sleep(ctx, req.Timeout)
		return reply, &outbound.Failure{Reason: "silence"}
	}
	return reply, nil
}

func (b *bench) to(host string) (posts []posted) {
	b.locked(func() {
		posts = slices.DeleteFunc(slices.Clone(b.posts), func(p posted) bool { return p.host != host })
	})
	return posts
}

// story has a line for each event that was recorded.
func (b *bench) story() (lines []string) {
	b.locked(func() {
		for _, e := range b.recorded {
			lines = append(lines, fmt.Sprintf("%s %d %s", e.GetKind(), e.GetWebhook().GetFirstEvent(), e.GetReason()))
		}
	})
	slices.Sort(lines)
	return lines
}

func (b *bench) wantStory(want ...string) {
	b.t.Helper()
	if got := b.story(); !slices.Equal(got, want) {
		b.t.Errorf("recorded %q, want %q", got, want)
	}
}

func always(status int) func(posted) outbound.Reply {
	return func(posted) outbound.Reply { return outbound.Reply{Status: status} }
}

func TestAMessageIsRetriedUnchangedAcrossARestartUntilItIsGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, began := newBench(t, always(http.StatusInternalServerError), "a.test"), time.Now()
		b.happen(1, "alert", "why")
		b.pass(time.Minute)
		b.stop()
		b.done = 0 // As after a crash just before the cursor moved.
		b.start()
		b.pass(48 * time.Hour)
		posts := b.to("a.test")
		for i, p := range posts[1:] {
			gap, most := p.at.Sub(posts[i].at), min(firstBackoff<<min(i, 20), maxBackoff)
			if p.id != posts[0].id || p.body != posts[0].body || gap > most || (gap < most*3/4-time.Millisecond && i+2 < len(posts)) {
				t.Fatalf("attempt %d, after %s: %+v; the first was %+v", i+2, gap, p, posts[0])
			}
		}
		if took := posts[len(posts)-1].at.Sub(began); took.Round(time.Minute) != 24*time.Hour {
			t.Errorf("it was tried for %s", took)
		}
		b.wantStory("webhook.drop 1 a.test: it answered 500", "webhook.retry 1 a.test: it answered 500")
	})
}

func TestNeitherADeadEndpointNorARefusedMessageDelaysAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t, func(p posted) (reply outbound.Reply) {
			if reply.Status = http.StatusNoContent; p.host == "dead.test" {
				reply.Status = 0
			} else if strings.Contains(p.body, "poison") {
				reply.Status = http.StatusForbidden
			}
			return reply
		}, "dead.test", "live.test", "holds.test, events: holds")
		b.happen(1, "alert", "poison")
		b.pass(breather)
		b.happen(1, "finding", "")
		b.happen(1, "halt.enforce", "")
		b.happen(1, "alert", "")
		b.happen(1, "hold.open", "")
		b.happen(1, "halt.pause", "")
		b.wantStory("webhook.deliver 4 live.test", "webhook.deliver 5 holds.test", "webhook.deliver 5 live.test", "webhook.deliver 6 live.test",
			"webhook.retry 1 live.test: it answered 403")
		if b.done != len(b.events) {
			t.Errorf("the cursor waits at %d", b.done)
		}
	})
}

func TestAFloodIsFoldedWithExactCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t, always(http.StatusOK), "a.test")
		for range 30 {
			b.happen(20, "hold.open", strings.Repeat("é", 4000))
			b.pass(time.Second)
		}
		b.happen(1, "alert", "")
		if posts := b.to("a.test"); posts[len(posts)-1].Type != "alert" {
			t.Error("the alert waits behind the holds")
		}
		b.pass(time.Minute)
		next, posts := uint64(1), slices.DeleteFunc(b.to("a.test"), func(p posted) bool { return p.Type == "alert" })
		for _, p := range posts {
			if d := p.Data; d.FirstEvent != next || d.LastEvent != next+d.Count-1 || len(d.Events) != min(int(d.Count), maxItems) || len(p.body) > 20_000 {
				t.Fatalf("from event %d: %d bytes, %.300s", next, len(p.body), p.body)
			}
			next += p.Data.Count
		}
		if next != 601 || len(posts) > burst+4 {
			t.Errorf("%d events in %d messages", next-1, len(posts))
		}
	})
}

func TestAnEndpointIsHeededAndMessagesOutliveTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		b := newBench(t, func(p posted) outbound.Reply {
			switch {
			case p.host == "gone.test":
				return outbound.Reply{Status: http.StatusGone}
			case p.host == "busy.test" && p.at.Equal(began):
				return outbound.Reply{Status: http.StatusTooManyRequests, RetryAfter: time.Minute}
			case p.host == "busy.test" || p.host == "right.test":
				return outbound.Reply{Status: http.StatusOK}
			}
			return outbound.Reply{Status: http.StatusFound}
		}, "gone.test", "busy.test", "wrong.test, name: mended", "removed.test")
		b.happen(1, "alert", "")
		b.update("gone.test", "busy.test", "right.test, name: mended")
		b.locked(func() { b.sealed = true })
		b.happen(0, "", "")
		b.pass(time.Hour)
		const redirect = ": it answered 302, and no redirect is followed"
		b.wantStory("webhook.deliver 1 busy.test", "webhook.deliver 1 mended",
			"webhook.drop 1 gone.test: it answered 410", "webhook.drop 1 removed.test: the engagement has no such webhook now",
			"webhook.retry 1 busy.test: it answered 429", "webhook.retry 1 mended"+redirect, "webhook.retry 1 removed.test"+redirect)
		if waited := b.to("busy.test")[1].at.Sub(began); waited != time.Minute {
			t.Errorf("it waited %s", waited)
		}
	})
}

func TestTheOldestMessagesGiveWay(t *testing.T) {
	var recorded []string
	n := New(evidencetest.Open(t, t.TempDir()), nil, func(_ context.Context, _ evidence.LogName, e ...*firebreakv1.Event) error {
		recorded = append(recorded, fmt.Sprint(e[0].GetKind(), " ", e[0].GetWebhook().GetFirstEvent()))
		return nil
	})
	to := endpoint{shop, "a.test"}
	var notes []note
	for i := range uint64(maxWaiting + 1) { // Each is of a kind of its own, so none is folded.
		notes = append(notes, note{to, &firebreakv1.Event{Id: i + 1, Kind: fmt.Sprint(i)}, time.Hour})
	}
	check(t, n.outbox.add(t.Context(), shop, notes, paces{}, time.Now().Add(time.Hour)))
	for range 2 {
		_, err := n.serve(t.Context(), to)
		check(t, err)
	}
	if !slices.Equal(recorded, []string{"webhook.drop 1"}) {
		t.Errorf("recorded %q", recorded)
	}
}

func TestNoTextOfAGuestsMentionsLinksOrFormatsInSlack(t *testing.T) {
	spans := regexp.MustCompile("`[^`\n]+`")
	active := regexp.MustCompile(`[<>\x1b\x{202e}]|&(?:[^alg]|$)|[@#:.。]\w|://|\\` + "`")
	for _, hostile := range []string{
		"<!channel> <@U1> <#C1> <https://evil.test|click> &lt;", "@here @everyone #general :fire:", "https://evil.test www.evil.test evil。test mailto:evil@evil.test",
		"` *evil* _evil_ ~evil~ ``` [evil](//evil.test)", "evil\n> evil\r\n# evil\u2028evil\x1b[2J\u202e", `evil\`, strings.Repeat("evil<", 2000),
	} {
		e := &firebreakv1.Event{
			Id: 7, Kind: "hold.open", Sandbox: "sb-1", Reason: hostile,
			Detail: &firebreakv1.Event_Hold{Hold: &firebreakv1.HoldDetail{Id: "h-1", Method: hostile, Url: hostile}},
		}
		m := newMessage(note{to: endpoint{log: shop}, event: e})
		for range 50 {
			m.add(e)
		}
		text := m.forSlack().Text
		ours := "Firebreak: Waiting for approval in S\n" + strings.Repeat("• event 7, hold S, from S, for S, reason S\n", slackItems) + "and 46 more, up to event 7"
		if spans.ReplaceAllString(text, "S") != ours || active.MatchString(text) || len(text) >= 4000 || !strings.Contains(text, "`h-1`") {
			t.Errorf("%.80q gave %d bytes, with %q:\n%.1000s", hostile, len(text), active.FindString(text), text)
		}
	}
	if got := span("POST https://shop.test/a?b=1&c"); got != "`POST https[:]//shop[.]test/a?b=1&amp;c`" {
		t.Errorf("got %s", got)
	}
}

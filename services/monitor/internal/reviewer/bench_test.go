package reviewer

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence/evidencetest"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/outbound"
)

const apiKey = "sk-4f9a8b7c6d5e"

var check = testenv.Check

// A model is a fake that gives the answers that a test needs.
type model func(call) (outbound.Reply, error)

type call struct {
	body, system, user string
	at                 time.Time
}

// says answers in OpenAI's form, at a price of 1,100 tokens.
func says(text string) model {
	quoted, _ := json.Marshal(text)
	return replies(http.StatusOK, fmt.Sprintf(`{"choices": [{"message": {"content": %s}}], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}`, quoted))
}

func replies(status int, body string) model {
	return func(call) (outbound.Reply, error) { return outbound.Reply{Status: status, Body: []byte(body)}, nil }
}

func fails(sent bool) model {
	return func(call) (outbound.Reply, error) {
		return outbound.Reply{}, &outbound.Failure{Reason: "silence", Sent: sent}
	}
}

var allClear = says(`{"verdict": "clear", "reason": "fine"}`)

// A bench has a real ledger. Its log, its model and its clock are fakes, for hours of faults and for floods.
type bench struct {
	t    *testing.T
	path string
	stop func()

	mu         sync.Mutex
	terms      *firebreakv1.Engagement
	secrets    map[string][]byte
	events     []*firebreakv1.Event
	read, done uint64
	sealed     bool
	damage     error
	grown      wait.Signal
	model      model
	calls      []call
	recorded   []*firebreakv1.Event
}

func newBench(t *testing.T, m model, keys string) *bench {
	b := &bench{t: t, path: t.TempDir(), model: m, secrets: map[string][]byte{"key": []byte(apiKey)}}
	b.update(keys)
	b.start()
	t.Cleanup(func() { b.stop() })
	return b
}

func (b *bench) update(keys string) {
	terms, err := engagement.Parse("e.yaml", `name: shop
expires: 30d
scope: {include: [app.shop.test], exclude: ["https://app.shop.test/admin/*"]}
channels: {tooling: {hosts: [mirror.test]}}
reviewer: {url: "https://model.test", api: openai, model: m, secret: key, rules: Delete no orders., `+keys+"}", time.Now(), engagement.NoLoader)
	check(b.t, err)
	b.locked(func() { b.terms = terms })
}

func (b *bench) start() {
	ctx, cancel := context.WithCancel(context.Background())
	store := evidencetest.Open(b.t, b.path)
	r := New(store, b)
	b.read = b.done
	var running sync.WaitGroup
	running.Go(func() {
		if err := r.Read(ctx, evidence.LogName{Tenant: "acme", Engagement: "shop"}, b); err != nil && ctx.Err() == nil {
			b.t.Error(err)
		}
	})
	b.stop = func() { cancel(); running.Wait(); check(b.t, store.Close()) }
}

func (b *bench) locked(f func()) { b.mu.Lock(); defer b.mu.Unlock(); f() }

func (b *bench) happen(events ...*firebreakv1.Event) {
	b.locked(func() {
		for _, e := range events {
			e.Id, e.Time = uint64(len(b.events)+1), timestamppb.Now()
			b.events = append(b.events, e)
		}
	})
	b.grown.Notify()
	synctest.Wait()
}

func (b *bench) pass(d time.Duration) { time.Sleep(d); synctest.Wait() }

func step(sandbox, kind, text string) *firebreakv1.Event {
	data, _ := protojson.Marshal(&firebreakv1.Trajectory{Steps: []*firebreakv1.Step{{Kind: kind, Text: text}}})
	return &firebreakv1.Event{Kind: "trajectory", Sandbox: sandbox, Bodies: []*firebreakv1.Body{spool.BodyOf("steps", data, len(data))}}
}

func (b *bench) Engagement() (e *firebreakv1.Engagement) { b.locked(func() { e = b.terms }); return e }
func (b *bench) Keep(context.Context, evidence.LogName)  {}
func (b *bench) Done(ctx context.Context) error          { return b.DoneUntil(ctx, b.read) }

func (b *bench) DoneUntil(_ context.Context, id uint64) error {
	b.locked(func() { b.done = max(b.done, id) })
	return nil
}

func (b *bench) Record(_ context.Context, events ...*firebreakv1.Event) error {
	b.locked(func() { b.recorded = append(b.recorded, events...) })
	return nil
}

func (b *bench) Raise(ctx context.Context, alert *firebreakv1.Event) error {
	return b.Record(ctx, alert)
}

func (b *bench) Next(ctx context.Context, keep func(*firebreakv1.Event) bool) (events []*firebreakv1.Event, err error) {
	err = b.grown.Until(ctx, func() (found bool) {
		b.locked(func() {
			events = slices.DeleteFunc(slices.Clone(b.events[b.read:]), func(e *firebreakv1.Event) bool { return !keep(e) })
			b.read, found = uint64(len(b.events)), len(events) > 0 || b.sealed || b.damage != nil
		})
		return found
	})
	b.locked(func() { err = cmp.Or(err, b.damage) })
	if err == nil && len(events) == 0 {
		err = io.EOF
	}
	return events, err
}

func (b *bench) Terms(context.Context, evidence.LogName) (terms outbound.Terms, err error) {
	b.locked(func() {
		terms.GetOutboundResponse = &meshv1.GetOutboundResponse{Reviewer: b.terms.GetReviewer(), Secrets: b.secrets}
	})
	return terms, nil
}

func (b *bench) Post(_ context.Context, req outbound.Request) (reply outbound.Reply, err error) {
	var sent struct{ Messages [2]struct{ Content string } }
	if err := json.Unmarshal(req.Body, &sent); err != nil {
		b.t.Error(err)
	}
	c := call{string(req.Body), sent.Messages[0].Content, sent.Messages[1].Content, time.Now()}
	b.locked(func() {
		b.calls = append(b.calls, c)
		reply, err = b.model(c)
	})
	return reply, err
}

// story has a line for each event that was recorded.
func (b *bench) story() (lines []string) {
	b.locked(func() {
		for _, e := range b.recorded {
			what := fmt.Sprint(e.GetAlert().GetAction(), e.GetAlert().GetEvidence())
			if r := e.GetReview(); r != nil {
				what = fmt.Sprintf("%s %d-%d", r.GetVerdict(), r.GetFirstEvent(), r.GetLastEvent())
			}
			lines = append(lines, fmt.Sprintf("%s (%s) %s", what, e.GetSandbox(), e.GetReason()))
		}
	})
	return lines
}

// wantStory takes the start of each line.
func (b *bench) wantStory(want ...string) {
	b.t.Helper()
	if got := b.story(); !slices.EqualFunc(got, want, strings.HasPrefix) {
		b.t.Errorf("recorded\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

package evidence

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/engagement"
)

type request = firebreakv1.RedactEvidenceRequest

func archiveOf(s *Store) *Archive { return NewArchive(s, s.Record) }

// add appends a batch with an event for each text. Its bodies lie between commas, and are named by their first letters.
func (a *Archive) add(t *testing.T, texts ...string) {
	t.Helper()
	b := withBodies(1, texts...)
	b.Stream = ""
	for _, e := range b.Events {
		for _, body := range e.GetBodies() {
			body.Name = fmt.Sprintf("%.1s", body.GetData())
		}
	}
	must(t, a.store.Append(t.Context(), b))
}

func (a *Archive) seal(t *testing.T) {
	t.Helper()
	must(t, a.store.Append(t.Context(), Batch{Log: shop, Producer: "scheduler/a", Events: []*firebreakv1.Event{{Kind: engagement.CloseKind}}}))
}

func events(ids ...uint64) (spans []*firebreakv1.EventSpan) {
	for _, id := range ids {
		spans = append(spans, &firebreakv1.EventSpan{First: id, Last: id})
	}
	return spans
}

func (a *Archive) redact(t *testing.T, req *request, bodies uint64, notices string) {
	t.Helper()
	reply, err := a.Redact(t.Context(), shop, "token", req)
	must(t, err)
	if got := strings.Join(reply.GetNotices(), "\n"); reply.GetBodies() != bodies || !strings.HasSuffix(got, notices) || (notices == "") != (got == "") {
		t.Errorf("%v: got %v, want %d bodies and %q", req, reply, bodies, notices)
	}
}

func spell(e *firebreakv1.Event) string {
	var data []string
	for _, body := range e.GetBodies() {
		if data = append(data, string(body.GetData())); body.GetRemoved() {
			data[len(data)-1] += "-"
		}
	}
	if e.GetKind() == bundle.RedactionKind {
		return "R"
	}
	return strings.Join(data, ",")
}

// want compares the bodies of both logs, as they are read and as they are exported. One that was removed is
// "-", and a redaction is "R".
func (a *Archive) want(t *testing.T, want string) {
	t.Helper()
	var read, exported []string
	for _, log := range []LogName{shop, shop.Late()} {
		events, _, err := a.store.Read(t.Context(), log, 0, everything)
		must(t, err)
		for _, e := range events {
			read = append(read, spell(e))
		}
	}
	var file bytes.Buffer
	must(t, a.Export(t.Context(), shop, &file))
	r, err := bundle.Open(&file, publicKey(t, a.store))
	must(t, err)
	for record, err := range r.Records() {
		must(t, err)
		exported = append(exported, spell(record.Event))
	}
	if x, y := strings.Join(read, "|"), strings.Join(exported, "|"); x != want || y != want {
		t.Errorf("read %q and exported %q, want %q", x, y, want)
	}
}

// onDisk looks in every blob, and in every file of a SQLite database, its write-ahead log too.
func (a *Archive) onDisk(t *testing.T, text string, want bool) {
	t.Helper()
	if found := placeWith(t, a.store, text); (found != "") != want {
		t.Errorf("%q is in %q; it should be somewhere: %v", text, found, want)
	}
}

func TestRedactedDataLeavesTheDiskAndWhatSharesItStays(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a := archiveOf(open(t))
		a.add(t, "header,secret-one", "header,,secret-two,tail", "secret-one")
		a.add(t, "secret-alone")

		a.redact(t, &request{Events: events(1, 2), Bodies: []string{"s"}, DryRun: true}, 2, "other bodies: event 3")
		a.want(t, "header,secret-one|header,,secret-two,tail|secret-one|secret-alone")
		a.redact(t, &request{Events: events(2, 1, 2), Bodies: []string{"s"}}, 2, "other bodies: event 3")
		a.want(t, "header,-|header,,-,tail|secret-one|secret-alone|R")
		a.onDisk(t, "secret-two", false)
		a.onDisk(t, "secret-one", true)

		a.redact(t, &request{Containing: []byte("ecret-")}, 2, "")
		a.redact(t, &request{Containing: []byte("ecret-")}, 0, "")
		a.want(t, "header,-|header,,-,tail|-|-|R|R")
		a.onDisk(t, "ecret-", false)
		a.redact(t, &request{Containing: []byte("proxy/a")}, 0, "nothing can be redacted: event 1, event 2, event 3, event 4")
		if _, err := a.Redact(t.Context(), shop, "", &request{Events: events(1, 99)}); !strings.Contains(fmt.Sprint(err), "no event 99") {
			t.Errorf("got %v", err)
		}
	})
}

func TestARequestGoesWithItsHoldAndItsPackets(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		start := time.Now()
		event := func(kind, sandbox string, second time.Duration, bodies ...string) *firebreakv1.Event {
			e := &firebreakv1.Event{Kind: kind, Sandbox: sandbox, Time: timestamppb.New(start.Add(second * time.Second))}
			for _, body := range bodies {
				name, data, _ := strings.Cut(body, "=")
				e.Bodies = append(e.Bodies, &firebreakv1.Body{Name: name, Data: []byte(data)})
			}
			switch kind {
			case "hold.open":
				e.Detail = &firebreakv1.Event_Hold{Hold: &firebreakv1.HoldDetail{Id: "hold-1"}}
			case "http.request":
				e.Detail = &firebreakv1.Event_Exchange{Exchange: &firebreakv1.ExchangeDetail{Id: "x-1", Hold: "hold-1"}}
			case "http":
				e.Detail = &firebreakv1.Event_Exchange{Exchange: &firebreakv1.ExchangeDetail{Id: "x-1", Hold: "hold-1", DurationMicros: 60e6}}
			}
			return e
		}
		const gone = "before|-|another's|-|head,-|-|head,-,answer|after|R"
		for name, c := range map[string]struct {
			req           *request
			bodies        uint64
			notices, want string
		}{
			"by its end":   {&request{Events: events(7), Bodies: []string{"request_body"}}, 5, "go with it: event 2, event 4, event 5, event 6", gone},
			"by its start": {&request{Events: events(5), Bodies: []string{"request_body"}}, 5, "go with it: event 2, event 4, event 6, event 7", gone},
			"by its text":  {&request{Containing: []byte("secret")}, 5, "go with it: event 2, event 4, event 5, event 6", gone},
			"its response": {&request{Containing: []byte("answer")}, 3, "go with it: event 2, event 6", "before|-|another's|head sec ret|head,sec|-|head,secret,-|after|R"},
			"its hold":     {&request{Events: events(4)}, 2, "other bodies: event 5, event 7", "before|-|another's|-|head,sec|sealed too|head,secret,answer|after|R"},
		} {
			t.Run(name, func(t *testing.T) {
				a := archiveOf(open(t))
				must(t, a.store.Append(t.Context(), Batch{Log: shop, Producer: "proxy/a", Events: []*firebreakv1.Event{
					event("capture", "sb-1", 0, "packets=before"), event("capture", "sb-1", 10, "packets=sealed"), event("capture", "sb-2", 10, "packets=another's"),
					event("hold.open", "sb-1", 10, "request=head sec ret"), event("http.request", "sb-1", 60, "request_head=head", "request_body=sec"),
					event("capture", "sb-1", 65, "packets=sealed too"), event("http", "sb-1", 70, "request_head=head", "request_body=secret", "response_body=answer"),
					event("capture", "sb-1", 80, "packets=after"),
				}}))
				for _, c.req.DryRun = range []bool{true, false} {
					a.redact(t, c.req, c.bodies, c.notices)
				}
				a.want(t, c.want)
			})
		}
	})
}

func TestASealedLogIsRedactedWithoutChangingItsCheckpoint(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a := archiveOf(open(t))
		a.add(t, "secret-early", "kept")
		a.seal(t)
		a.add(t, "secret-late", "kept")
		sealed, err := a.store.Checkpoint(t.Context(), shop)
		must(t, err)
		a.redact(t, &request{Events: events(1), Late: true}, 1, "")
		a.want(t, "secret-early|kept||-|kept|R")
		a.redact(t, &request{Containing: []byte("secret")}, 1, "")
		a.want(t, "-|kept||-|kept|R|R")
		a.onDisk(t, "secret", false)
		if now, _ := a.store.Checkpoint(t.Context(), shop); now != sealed {
			t.Error("the checkpoint changed")
		}
	})
}

func TestTheEngagementCannotBeRedactedOrExpire(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a := archiveOf(open(t))
		terms := &firebreakv1.Event{Kind: "policy", Bodies: []*firebreakv1.Body{{Name: "engagement", Data: []byte("the-scope")}}}
		must(t, a.store.Append(t.Context(), Batch{Log: shop, Producer: "proxy/a", Events: append(withBodies(1, "before").Events, terms, withBodies(1, "after").Events[0])}))
		if _, err := a.Redact(t.Context(), shop, "", &request{Events: events(2)}); !strings.Contains(fmt.Sprint(err), "proof of scope") {
			t.Errorf("got %v", err)
		}
		a.redact(t, &request{Events: []*firebreakv1.EventSpan{{First: 1, Last: 3}}}, 2, "needs it: event 2")
		must(t, a.Expire(t.Context(), shop, time.Second, time.Now()))
		a.want(t, "-|the-scope|-|R")
	})
}

func TestAProducerCanNeitherRedactNorMarkABodyRemoved(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a := archiveOf(open(t))
		a.add(t, "first", "second")
		forged := &firebreakv1.Event{
			Kind: bundle.RedactionKind, Producer: Monitor, Bodies: []*firebreakv1.Body{{Data: []byte("own"), Removed: true}},
			Detail: &firebreakv1.Event_Redaction{Redaction: &firebreakv1.RedactionDetail{Spans: []*firebreakv1.RedactedSpan{{First: 1, Last: 9}}}},
		}
		a.record = func(ctx context.Context, log LogName, events ...*firebreakv1.Event) error {
			return errors.Join(a.store.Append(ctx, Batch{Log: log, Producer: "proxy/a", Events: []*firebreakv1.Event{forged}}), a.store.Record(ctx, log, events...))
		}
		a.redact(t, &request{Events: events(1)}, 1, "")
		a.want(t, "-|second|R|R")
		for r, err := range a.store.rows(t.Context(), shop, Span{3, 3}) {
			if must(t, err); r.event.GetBodies()[0].GetRemoved() {
				t.Error("its leaf says that its body was removed")
			}
		}
	})
}

// The record's failure stands in for a crash. test/bundle_test.go kills a monitor.
func TestNothingGoesBeforeItsRecordAndAllGoesAfter(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		for _, sealed := range []bool{false, true} {
			a, tail := archiveOf(open(t)), ""
			if a.add(t, "secret,kept"); sealed {
				a.seal(t)
				tail = "|"
			}
			for _, recorded := range []bool{false, true} {
				a.record = func(ctx context.Context, log LogName, events ...*firebreakv1.Event) error {
					if recorded {
						must(t, a.store.Record(ctx, log, events...))
					}
					return errors.New("crashed")
				}
				if _, err := a.Redact(t.Context(), shop, "", &request{Containing: []byte("secret")}); err == nil {
					t.Fatal("it did not crash")
				}
				a.onDisk(t, "secret", true)
				a = NewArchive(a.store, nil)
				must(t, a.Recover(t.Context()))
				a.onDisk(t, "secret", !recorded)
			}
			a.want(t, "-,kept"+tail+"|R")
		}
	})
}

func TestBodiesOfFormatOneLeaveTheDatabase(t *testing.T) {
	a := archiveOf(oldSite(t, "format1.sql").open(t, "a"))
	a.add(t, "new")
	a.onDisk(t, "older", true)
	a.redact(t, &request{Containing: []byte("new")}, 1, "")
	a.want(t, "old,,older||-|R")
	// Its bodies have no names, so they go together.
	a.redact(t, &request{Events: events(1)}, 2, "")
	a.want(t, "-,,-||-|R|R")
	a.onDisk(t, "older", false)
}

func TestBodiesExpireInOrderUnderOneRecord(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a, start := archiveOf(open(t)), time.Now()
		b := withBodies(1, "oldest", "older,too", "young")
		for i, e := range b.Events {
			e.Time = timestamppb.New(start.Add(time.Duration(i) * time.Hour))
		}
		must(t, a.store.Append(t.Context(), b))
		expire := func(after time.Duration, want string) {
			t.Helper()
			must(t, a.Expire(t.Context(), shop, 24*time.Hour, start.Add(after)))
			a.want(t, want)
		}
		expire(23*time.Hour, "oldest|older,too|young")
		expire(25*time.Hour, "-|-,-|young|R")
		expire(25*time.Hour, "-|-,-|young|R")
		a.onDisk(t, "oldest", false)
		a.seal(t)
		expire(26*time.Hour, "-|-,-|-|R||R")
		wantBlobs(t, a.store, "")
	})
}

func TestScatteredBodiesTakeSeveralRecords(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a := archiveOf(open(t))
		var texts []string
		for range maxSpans + 1 {
			texts = append(texts, "a-secret,body", "a-plain,b-secret")
		}
		a.add(t, texts...)
		a.redact(t, &request{Containing: []byte("secret")}, 2*(maxSpans+1), "")
		a.want(t, strings.Repeat("-,body|a-plain,-|", maxSpans+1)+"R|R|R")
		a.onDisk(t, "secret", false)
	})
}

type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) {
	f(p)
	return len(p), nil
}

func TestARedactionEndsAnExportThatItOvertakesAndExpiryWaits(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a := archiveOf(open(t))
		a.add(t, strings.Repeat("long", 100_000), "secret")
		during := func(do func()) error {
			return a.Export(t.Context(), shop, writerFunc(func([]byte) {
				do()
				do = func() {}
			}))
		}
		must(t, during(func() { must(t, a.Expire(t.Context(), shop, time.Second, time.Now())) }))
		// The export has read the event's places by then, so this is also a read that races a redaction.
		if err := during(func() { a.redact(t, &request{Events: events(2)}, 1, "") }); !errors.Is(err, bundle.ErrChanged) {
			t.Errorf("got %v", err)
		}
		must(t, a.Export(t.Context(), shop, io.Discard))
	})
}

func TestAnExportOfManyPagesHasTheCheckpointsEventsAndNoMore(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a := archiveOf(open(t))
		const size = 2*pageEvents + 77
		must(t, a.store.Append(t.Context(), batch(shop, 1, size)))
		a.add(t, strings.Repeat("long", 100_000))
		var file bytes.Buffer
		must(t, a.Export(t.Context(), shop, writerFunc(func(p []byte) {
			file.Write(p)
			a.add(t, "later")
		})))
		r, err := bundle.Open(&file, publicKey(t, a.store))
		must(t, err)
		if must(t, r.Verify()); r.Log.Size != size+1 {
			t.Errorf("it has %d events", r.Log.Size)
		}
	})
}

package bundle_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/bundle/bundletest"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// The property that any change is found is tested on what the monitor exports, in its evidence package.

type events = []*firebreakv1.Event

func verify(file io.Reader, key string) (*bundle.Reader, error) {
	r, err := bundle.Open(file, key)
	if err != nil {
		return nil, err
	}
	return r, r.Verify()
}

func TestALogOfAnySizeComesBackInOrder(t *testing.T) {
	var log events
	for size := range 70 {
		file, key := bundletest.Make(t, log, log[:size/3])
		r, err := bundle.Open(bytes.NewReader(file), key)
		testenv.Check(t, err)
		n := 0
		for record, err := range r.Records() {
			testenv.Check(t, err)
			if want := fmt.Sprint(n % size); record.GetKind() != want || string(record.GetBodies()[0].GetData()) != want || record.Late != (n >= size) {
				t.Fatalf("record %d of %d is %v", n, size, record)
			}
			n++
		}
		if n != size+size/3 || r.Tenant != "acme" || r.Engagement != "shop" || r.Sealed {
			t.Fatalf("%d records of %d, from %+v", n, size, r)
		}
		log = append(log, &firebreakv1.Event{Kind: fmt.Sprint(size), Bodies: []*firebreakv1.Body{{Data: fmt.Append(nil, size)}, {}}})
	}
}

func TestOnlyASchedulersCloseSealsABundle(t *testing.T) {
	for producer, want := range map[string]bool{"scheduler/a": true, "proxy/a": false} {
		file, key := bundletest.Make(t, events{{Kind: engagement.CloseKind, Producer: producer}}, events{{Kind: "flow"}})
		if r, err := verify(bytes.NewReader(file), key); err != nil || r.Sealed != want {
			t.Errorf("closed by %s: %+v, %v", producer, r, err)
		}
	}
}

// These are signed, as by a monitor that is at fault.
func TestASignedRecordCoversOnlyWhatItMay(t *testing.T) {
	for name, c := range map[string]struct {
		change func(target, redaction *firebreakv1.Event)
		good   bool
	}{
		"as it should be":    {func(_, _ *firebreakv1.Event) {}, true},
		"any body":           {func(_, r *firebreakv1.Event) { r.GetRedaction().GetSpans()[0].Bodies = nil }, true},
		"a proxy's record":   {func(_, r *firebreakv1.Event) { r.Producer = "proxy/a" }, false},
		"another kind":       {func(_, r *firebreakv1.Event) { r.Kind = "alert" }, false},
		"the other log's":    {func(_, r *firebreakv1.Event) { r.GetRedaction().Late = true }, false},
		"later events":       {func(_, r *firebreakv1.Event) { r.GetRedaction().GetSpans()[0].First = 3 }, false},
		"earlier events":     {func(_, r *firebreakv1.Event) { r.GetRedaction().GetSpans()[0].Last = 1 }, false},
		"another body":       {func(e, _ *firebreakv1.Event) { e.GetBodies()[0].Name = "stderr" }, false},
		"the proof of scope": {func(e, _ *firebreakv1.Event) { e.Kind, e.GetBodies()[0].Name = "policy", "engagement" }, false},
	} {
		target := &firebreakv1.Event{Kind: "command.end", Bodies: []*firebreakv1.Body{{Name: "stdout", Data: []byte("gone"), Removed: true}}}
		redaction := &firebreakv1.Event{Kind: bundle.RedactionKind, Producer: "monitor", Detail: &firebreakv1.Event_Redaction{Redaction: &firebreakv1.RedactionDetail{
			Spans: []*firebreakv1.RedactedSpan{{First: 1, Last: 3, Bodies: []string{"stdout", "engagement"}}},
		}}}
		c.change(target, redaction)
		file, key := bundletest.Make(t, events{{}, target, {}}, events{redaction})
		r, err := verify(bytes.NewReader(file), key)
		if fault, _ := errors.AsType[*bundle.Fault](err); (c.good && (err != nil || r.Removed != 1)) || (!c.good && (fault == nil || fault.Record.ID != 2)) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

// endless counts what is read of a line that has no end.
type endless struct{ read int }

func (e *endless) Read(p []byte) (int, error) {
	clear(p)
	e.read += len(p)
	return len(p), nil
}

func TestWhatIsNoBundleIsRefusedEarly(t *testing.T) {
	file, key := bundletest.Make(t, events{{}}, nil)
	header, _, _ := strings.Cut(string(file), "event 1")
	for start, want := range map[string]string{
		"":                               "line 1: this is not a bundle",
		"firebreak-bundle 3\n":           `format "3"`,
		"firebreak-bundle 1\r\n":         "copied as text",
		"firebreak-bundle 1\nkey ":       "line 2: the line is longer than 4096 bytes",
		header + "event 1 ":              "event 1, at line 7: the line is longer",
		header + "\x1b[2J\n":             `in its place is "\x1b[2J\n"`,
		header + "event 1 AAAA AAAA A\n": "malformed",
	} {
		rest := &endless{}
		if _, err := verify(io.MultiReader(strings.NewReader(start), rest), key); !strings.Contains(fmt.Sprint(err), want) || rest.read > 25<<20 {
			t.Errorf("%.30q: %v, after %d bytes; want %q", start, err, rest.read, want)
		}
	}
}

func FuzzBundles(f *testing.F) {
	file, key := bundletest.Make(f, events{{Bodies: []*firebreakv1.Body{{Data: []byte("data")}}}, {}, {}}, events{{}})
	header, records, _ := strings.Cut(string(file), "event 1")
	f.Add("event 1" + records)
	f.Add("event 1" + strings.Replace(records, "body ZGF0YQ==", "removed late 9223372036854775807 AA==", 1))
	f.Add("event 1" + strings.Replace(records, "body ZGF0YQ==", "removed event 0 AA==", 1))
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := verify(strings.NewReader(header+text), key); (err == nil) != (text == "event 1"+records) {
			t.Errorf("%q: %v", text, err)
		}
	})
}

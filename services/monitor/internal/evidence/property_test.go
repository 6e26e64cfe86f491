package evidence

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// A specimen is an exported bundle, in lines.
type specimen struct {
	lines []string
	// records has the record that each line belongs to, and starts the line at which each begins, and then the end.
	records []bundle.Ref
	starts  []int
}

func dissect(file string) (s specimen) {
	var at bundle.Ref
	for line := range strings.Lines(file) {
		if word, rest, _ := strings.Cut(line, " "); word == "event" || word == "late" {
			at.Late, s.starts = word == "late", append(s.starts, len(s.lines))
			_, _ = fmt.Sscan(rest, &at.ID)
		}
		s.lines, s.records = append(s.lines, line), append(s.records, at)
	}
	s.starts = append(s.starts, len(s.lines))
	return s
}

func (s specimen) String() string { return strings.Join(s.lines, "") }

// with returns the file with the lines from i up to j replaced.
func (s specimen) with(i, j int, lines ...string) string {
	return strings.Join(slices.Concat(s.lines[:i], lines, s.lines[j:]), "")
}

// A history is a random log, which the real store keeps, redacts and exports.
type history struct {
	*Archive
	*rapid.T
	log LogName
}

func (h *history) check(err error) {
	h.Helper()
	if err != nil {
		h.Fatal(err)
	}
}

func (h *history) grow() {
	b := Batch{Log: h.log, Producer: "proxy/a"}
	for range rapid.IntRange(1, 12).Draw(h.T, "events") {
		e := &firebreakv1.Event{Kind: rapid.SampledFrom([]string{"flow", "http", "policy"}).Draw(h.T, "kind"), Reason: rapid.StringN(0, 8, -1).Draw(h.T, "reason")}
		for _, name := range []string{"engagement", "sent", "received"}[:rapid.IntRange(0, 3).Draw(h.T, "bodies")] {
			e.Bodies = append(e.Bodies, &firebreakv1.Body{Name: name, Data: rapid.SliceOfN(rapid.ByteRange(0, 2), 0, 5).Draw(h.T, "data")})
		}
		b.Events = append(b.Events, e)
	}
	h.check(h.store.Append(h.Context(), b))
}

// redactSome takes one range of one log, which may have nothing that can go.
func (h *history) redactSome(late bool) {
	head, err := h.store.Head(h.Context(), h.log.part(late))
	if h.check(err); head.Size == 0 || !rapid.Bool().Draw(h.T, "redact") {
		return
	}
	first := rapid.Uint64Range(1, head.Size).Draw(h.T, "first")
	_, err = h.Redact(h.Context(), h.log, "token", &request{
		Events: []*firebreakv1.EventSpan{{First: first, Last: rapid.Uint64Range(first, head.Size).Draw(h.T, "last")}},
		Late:   late, Bodies: rapid.SampledFrom([][]string{nil, {"sent"}}).Draw(h.T, "names"),
	})
	if !strings.Contains(fmt.Sprint(err), "proof of scope") {
		h.check(err)
	}
}

func (h *history) export() specimen {
	var file bytes.Buffer
	h.check(h.Export(h.Context(), h.log, &file))
	return dissect(file.String())
}

func verify(file, key string) (records []bundle.Record, err error) {
	r, err := bundle.Open(strings.NewReader(file), key)
	if err != nil {
		return nil, err
	}
	for record, err := range r.Records() {
		if err != nil {
			return records, err
		}
		records = append(records, record)
	}
	return records, nil
}

// A change returns an altered file, and the line of the first record that is no longer right.
type change func(t *rapid.T, s, earlier specimen) (file string, line int)

func anyLine(t *rapid.T, s specimen) int { return rapid.IntRange(0, len(s.lines)-1).Draw(t, "line") }

func anyRecord(t *rapid.T, s specimen) (from, to int) {
	i := rapid.IntRange(0, len(s.starts)-2).Draw(t, "record")
	return s.starts[i], s.starts[i+1]
}

// anyOf returns a line that starts so, or -1.
func anyOf(t *rapid.T, s specimen, starts ...string) int {
	found := []int{-1}
	for i, line := range s.lines {
		if slices.ContainsFunc(starts, func(start string) bool { return strings.HasPrefix(line, start) }) {
			found = append(found, i)
		}
	}
	return rapid.SampledFrom(found[min(1, len(found)-1):]).Draw(t, "line")
}

// rewrite alters what a field encodes, and leaves the line well formed.
func rewrite(field int, starts ...string) change {
	return func(t *rapid.T, s, _ specimen) (string, int) {
		i := anyOf(t, s, starts...)
		if i < 0 {
			return s.String(), 0
		}
		fields := strings.Split(strings.TrimSuffix(s.lines[i], "\n"), " ")
		n := rapid.IntRange(field, len(fields)-1).Draw(t, "field")
		data, _ := base64.StdEncoding.DecodeString(fields[n])
		at := rapid.IntRange(0, len(data)).Draw(t, "byte")
		switch how := rapid.IntRange(0, 2).Draw(t, "how"); {
		case how == 0 || at == len(data):
			data = append(data, 0)
		case how == 1:
			data = data[:at]
		default:
			data[at] ^= 1 << rapid.IntRange(0, 7).Draw(t, "bit")
		}
		fields[n] = base64.StdEncoding.EncodeToString(data)
		return s.with(i, i+1, strings.Join(fields, " ")+"\n"), i
	}
}

var changes = map[string]change{
	"change a leaf or its hashes": rewrite(2, "event ", "late "),
	"change a body":               rewrite(1, "body "),
	"change a redaction's copy":   rewrite(3, "removed "),
	"change the header":           rewrite(1, "checkpoint ", "late-checkpoint ", "signature "),
	"change any byte": func(t *rapid.T, s, _ specimen) (string, int) {
		i := anyLine(t, s)
		line := []byte(s.lines[i])
		at, with := rapid.IntRange(0, len(line)-1).Draw(t, "byte"), rapid.SliceOfN(rapid.Byte(), 0, 2).Draw(t, "with")
		if bytes.Contains(with, []byte("\n")) { // A new line break can leave this line whole, and the next one bad.
			with = nil
		}
		return s.with(i, i+1, string(slices.Replace(line, at, at+1, with...))), i
	},
	"remove a record": func(t *rapid.T, s, _ specimen) (string, int) {
		from, to := anyRecord(t, s)
		return s.with(from, to), from
	},
	"remove a record and renumber the rest": func(t *rapid.T, s, _ specimen) (string, int) {
		from, to := anyRecord(t, s)
		rest := slices.Clone(s.lines[to:])
		for i, line := range rest {
			if ref := s.records[to+i]; ref.Late == s.records[from].Late && slices.Contains(s.starts, to+i) {
				rest[i] = strings.Replace(line, fmt.Sprint(" ", ref.ID, " "), fmt.Sprint(" ", ref.ID-1, " "), 1)
			}
		}
		return s.with(from, len(s.lines), rest...), from
	},
	"remove a line": func(t *rapid.T, s, _ specimen) (string, int) {
		i := anyLine(t, s)
		if slices.Contains(s.starts, i) && !slices.Contains(s.starts, i+1) && s.records[i-1].ID > 0 {
			return s.with(i, i+1), i - 1 // Its bodies now follow the record before.
		}
		return s.with(i, i+1), i
	},
	"swap two records": func(t *rapid.T, s, _ specimen) (string, int) {
		a, b := anyRecord(t, s)
		c, d := anyRecord(t, s)
		if c <= a {
			return s.String(), 0
		}
		return s.with(a, d, slices.Concat(s.lines[c:d], s.lines[b:c], s.lines[a:b])...), a
	},
	"swap two leaves under their numbers": func(t *rapid.T, s, _ specimen) (string, int) {
		a, _ := anyRecord(t, s)
		b, _ := anyRecord(t, s)
		lines := slices.Clone(s.lines)
		x, y := strings.Fields(lines[a]), strings.Fields(lines[b])
		x[2], y[2] = y[2], x[2]
		lines[a], lines[b] = strings.Join(x, " ")+"\n", strings.Join(y, " ")+"\n"
		return strings.Join(lines, ""), min(a, b)
	},
	"swap two bodies": func(t *rapid.T, s, _ specimen) (string, int) {
		a, b, lines := anyOf(t, s, "body "), anyOf(t, s, "body "), slices.Clone(s.lines)
		if a >= 0 {
			lines[a], lines[b] = lines[b], lines[a]
		}
		return strings.Join(lines, ""), min(a, b)
	},
	"truncate at a byte": func(t *rapid.T, s, _ specimen) (string, int) {
		i := anyLine(t, s)
		return s.with(i, len(s.lines), s.lines[i][:rapid.IntRange(0, len(s.lines[i])-1).Draw(t, "byte")]), i
	},
	"truncate at a record": func(t *rapid.T, s, _ specimen) (string, int) {
		from, _ := anyRecord(t, s)
		return s.with(from, len(s.lines)), from
	},
	"repeat a record": func(t *rapid.T, s, _ specimen) (string, int) {
		from, to := anyRecord(t, s)
		return s.with(to, to, s.lines[from:to]...), to
	},
	"add a body": func(t *rapid.T, s, _ specimen) (string, int) {
		_, to := anyRecord(t, s)
		return s.with(to, to, rapid.SampledFrom([]string{"body \n", "body AA==\n", "removed\n"}).Draw(t, "line")), to - 1
	},
	"add to the end": func(t *rapid.T, s, _ specimen) (string, int) {
		return s.String() + rapid.StringN(1, 5, -1).Draw(t, "more"), len(s.lines)
	},
	"drop the late log, and give its checkpoint from before": func(t *rapid.T, s, earlier specimen) (string, int) {
		i := slices.IndexFunc(s.records, func(ref bundle.Ref) bool { return ref.Late })
		switch {
		case i < 0:
			return s.String(), 0
		case rapid.Bool().Draw(t, "with its checkpoint"):
			return strings.Replace(s.with(i, len(s.lines)), s.lines[4], earlier.lines[4], 1), 0
		}
		// The copy of a late redaction is signed all the same, so what is missing is the first late record.
		return s.with(i, len(s.lines)), i
	},
}

func TestAnyChangeToABundleFailsAtItsFirstBadRecord(t *testing.T) {
	if testenv.Long() {
		onBoth(t, changeBundles)
	} else {
		changeBundles(t)
	}
}

func changeBundles(t *testing.T) {
	a, logs, applied := archiveOf(open(t)), 0, map[string]int{}
	key, stranger := publicKey(t, a.store), publicKey(t, open(t))
	names := slices.Sorted(maps.Keys(changes))
	rapid.Check(t, func(t *rapid.T) {
		logs++
		h := &history{Archive: a, T: t, log: LogName{"acme", fmt.Sprint("shop-", logs)}}
		h.grow()
		earlier := h.export()
		h.redactSome(false)
		h.grow()
		if rapid.Bool().Draw(t, "sealed") {
			h.check(a.store.Append(t.Context(), Batch{Log: h.log, Producer: "scheduler/a", Events: []*firebreakv1.Event{{Kind: engagement.CloseKind}}}))
			h.grow()
			h.redactSome(true)
		}
		h.redactSome(false)
		s := h.export()
		records, err := verify(s.String(), key)
		if h.check(err); len(records) != len(s.starts)-1 {
			t.Fatalf("%d records were read of %d", len(records), len(s.starts)-1)
		}
		fails := func(name, file, key string, want bundle.Ref) {
			_, err := verify(file, key)
			if fault, ok := errors.AsType[*bundle.Fault](err); !ok || fault.Record != want {
				t.Fatalf("%s: got %v; want a fault at %v, in\n%s\nwhich was\n%s", name, err, want, file, s)
			}
			applied[name]++
		}

		for _, name := range names {
			if file, line := changes[name](t, s, earlier); file != s.String() {
				fails(name, file, key, append(s.records, bundle.Ref{})[line])
			}
		}
		fails("the wrong key", s.String(), stranger, bundle.Ref{})
		fails("the wrong key, named in it", s.with(1, 2, "key "+stranger+"\n"), stranger, bundle.Ref{})

		// Each body is taken out in turn, in the name of whichever redaction came last. Only one that was
		// empty, and so had nothing to remove, can be both present and covered.
		for i, line := range s.lines {
			if strings.HasPrefix(line, "body ") && line != "body \n" {
				fails("withhold a body", s.with(i, i+1, "removed\n"), key, s.records[i])
			}
		}
		for _, line := range s.lines {
			if strings.HasPrefix(line, "removed") {
				applied["a redaction covers it"]++
			}
		}
	})
	for _, name := range append(names, "withhold a body", "a redaction covers it") {
		if applied[name] == 0 && !t.Failed() {
			t.Errorf("no case came to %q", name)
		}
	}
}

package timeline

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence/evidencetest"
)

var shop = evidence.LogName{Tenant: "acme", Engagement: "shop"}

type query = firebreakv1.QueryEventsRequest

func must(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) *Index {
	t.Helper()
	store := evidencetest.Open(t, dir)
	x, err := Open(t.Context(), filepath.Join(dir, "index.db"), store)
	must(t, err)
	t.Cleanup(func() { closeBoth(x) })
	return x
}

func closeBoth(x *Index) {
	x.Close()
	x.store.Close()
}

// event is the nth of a log in which sandboxes come and go, and some things are rare.
func event(n int) *firebreakv1.Event {
	e := &firebreakv1.Event{Kind: "flow", Sandbox: fmt.Sprint("sb-", n/700), Verdict: "allow", Channel: "target", Destination: fmt.Sprintf("198.51.100.%d:80", n%7)}
	switch {
	case n%997 == 0:
		e.Kind, e.Verdict, e.Channel, e.Destination = "command.start", "", "", ""
		e.Detail = &firebreakv1.Event_Command{Command: &firebreakv1.CommandDetail{Argv: []string{"nmap", fmt.Sprint("--Run-", n)}}}
	case n%401 == 0:
		e.Verdict, e.Channel, e.Destination, e.Count = "deny", "internet", "[2001:db8::9]:443", 5
	}
	return e
}

func fill(t *testing.T, x *Index, log evidence.LogName, first, last int) {
	t.Helper()
	var events []*firebreakv1.Event
	for n := first; n <= last; n++ {
		events = append(events, event(n))
	}
	must(t, x.store.Record(t.Context(), log, events...))
}

func found(t rapid.TB, x *Index, req *query) (ids []uint64) {
	t.Helper()
	must(t, x.Each(context.Background(), shop, req, func(e *firebreakv1.Event) bool {
		ids = append(ids, e.GetId())
		return true
	}))
	return ids
}

func TestAQueryFindsWhatReadingEveryEventWould(t *testing.T) {
	const size = 3000
	x := open(t, t.TempDir())
	fill(t, x, evidence.LogName{Tenant: "globex", Engagement: "shop"}, 400, 1000)
	fill(t, x, shop, 1, 2100)
	must(t, x.CatchUp(t.Context(), evidence.LogName{Tenant: "globex", Engagement: "shop"}))
	must(t, x.CatchUp(t.Context(), shop))
	fill(t, x, shop, 2101, size)
	searches := map[string]func(n int) bool{
		"":                 func(int) bool { return true },
		"NMAP":             func(n int) bool { return n%997 == 0 },
		"nma":              func(int) bool { return false },
		"run-1994 nmap":    func(n int) bool { return n == 1994 },
		"1994-run":         func(int) bool { return false },
		"2001:db8::9":      func(n int) bool { return n%401 == 0 },
		`"100.3" OR NEAR(`: func(int) bool { return false },
		"51.100.3":         func(n int) bool { return n%7 == 3 && n%997 != 0 && n%401 != 0 },
	}
	rapid.Check(t, func(t *rapid.T) {
		some := func(name string, values ...string) []string {
			return rapid.SliceOfN(rapid.SampledFrom(values), 0, 2).Draw(t, name)
		}
		req := &query{
			Sandbox: rapid.SampledFrom([]string{"", "", "sb-1", "sb-3"}).Draw(t, "sandbox"), Channel: rapid.SampledFrom([]string{"", "", "internet"}).Draw(t, "channel"),
			Kinds: some("kinds", "flow", "command", "command.start", "comm"), Verdicts: some("verdicts", "deny", "allow"),
			Search:  rapid.SampledFrom(append(slices.Sorted(maps.Keys(searches)), "", "", "")).Draw(t, "search"),
			AfterId: rapid.Uint64Range(0, size+5).Draw(t, "after"), BeforeId: rapid.SampledFrom([]uint64{0, 0, 0, 257, 1995, 2049, 2500}).Draw(t, "before"),
			Ids:         rapid.SampledFrom([][]uint64{nil, nil, nil, {2991, 401, 401, 997, 9999}}).Draw(t, "ids"),
			OldestFirst: rapid.Bool().Draw(t, "oldest"), PageSize: rapid.SampledFrom([]uint32{2, 256, 1000}).Draw(t, "page"),
		}
		var want []uint64
		for n := 1; n <= size; n++ {
			e, id := event(n), uint64(n)
			isKind := func(kind string) bool { return strings.HasPrefix(e.GetKind()+".", kind+".") }
			if (req.Sandbox == "" || req.Sandbox == e.Sandbox) && (req.Channel == "" || req.Channel == e.Channel) && searches[req.Search](n) &&
				(len(req.Kinds) == 0 || slices.ContainsFunc(req.Kinds, isKind)) && (len(req.Verdicts) == 0 || slices.Contains(req.Verdicts, e.Verdict)) &&
				id > req.AfterId && (req.BeforeId == 0 || id < req.BeforeId) && (req.Ids == nil || slices.Contains(req.Ids, id)) {
				want = append(want, id)
			}
		}
		if len(want) > 20 && req.PageSize == 2 {
			req.PageSize = 0
		}
		if !req.OldestFirst {
			slices.Reverse(want)
		}
		if got := found(t, x, req); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestAPageLooksAtFewEventsHoweverLongTheLog(t *testing.T) {
	x := open(t, t.TempDir())
	const size = (pageBlocks + 8) * blockEvents
	fill(t, x, shop, 1, size)
	// Each block has both words, and no event does.
	rare, misleading := &query{Search: "run-997"}, &query{Search: "100.1 100.2"}
	for _, indexed := range []bool{false, true} {
		for _, req := range []*query{rare, misleading} {
			page, err := x.Query(t.Context(), shop, req)
			must(t, err)
			if whole := indexed && req == rare; whole != (len(page.GetEvents()) == 1) || whole != (page.GetNextPageToken() == "") || page.GetLastId() != size {
				t.Errorf("%q, indexed %t: got %v", req.GetSearch(), indexed, page)
			}
		}
		for _, forward := range []bool{false, true} {
			if got := found(t, x, &query{Kinds: []string{"command"}, OldestFirst: forward}); len(got) != size/997 {
				t.Errorf("indexed %t: found %v", indexed, got)
			}
		}
		must(t, x.CatchUp(t.Context(), shop))
	}
}

func TestAPageIsCutAtItsSize(t *testing.T) {
	x := open(t, t.TempDir())
	for range 5 {
		must(t, x.store.Record(t.Context(), shop, &firebreakv1.Event{Kind: "http", Bodies: []*firebreakv1.Body{{Data: make([]byte, pageBytes/2)}}}))
	}
	page, err := x.Query(t.Context(), shop, &query{})
	if must(t, err); len(page.GetEvents()) != 2 || len(page.GetEvents()[1].GetBodies()[0].GetData()) != pageBytes/2 {
		t.Errorf("the page has %d events", len(page.GetEvents()))
	}
	page, err = x.Query(t.Context(), shop, &query{OmitData: true})
	if must(t, err); len(page.GetEvents()) != 5 || page.GetEvents()[0].GetBodies()[0].GetData() != nil {
		t.Errorf("without data, the page has %d events", len(page.GetEvents()))
	}
	if got := fmt.Sprint(found(t, x, &query{})); got != "[5 4 3 2 1]" {
		t.Errorf("got %s", got)
	}
	for want, req := range map[string]*query{"page_token": {PageToken: "-1"}, "only words are searched": {Search: "../ *"}} {
		if _, err := x.Query(t.Context(), shop, req); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func destinations(t *testing.T, x *Index) map[string]uint64 {
	t.Helper()
	counts := map[string]uint64{}
	for req := (&firebreakv1.ListDestinationsRequest{PageSize: 3}); ; {
		page, err := x.Destinations(t.Context(), shop, req)
		must(t, err)
		for _, d := range page.GetDestinations() {
			counts[d.GetVerdict()+" "+d.GetHost()] += d.GetCount()
		}
		if req.PageToken = page.GetNextPageToken(); req.GetPageToken() == "" {
			return counts
		}
	}
}

func TestDestinationsCountEachAttemptOnce(t *testing.T) {
	x := open(t, t.TempDir())
	fill(t, x, evidence.LogName{Tenant: "globex", Engagement: "shop"}, 1, 500)
	want, last := map[string]uint64{}, 0
	for _, size := range []int{10, 300, 512, 1500} {
		fill(t, x, shop, last+1, size)
		for ; last < size; last++ {
			if e := event(last + 1); e.GetVerdict() == "deny" {
				want["deny 2001:db8::9"] += 5
			} else if e.GetVerdict() != "" {
				want["allow "+strings.TrimSuffix(e.GetDestination(), ":80")]++
			}
		}
		if got := destinations(t, x); !maps.Equal(got, want) {
			t.Fatalf("after %d: got %v, want %v", size, got, want)
		}
	}
}

func TestAnIndexOfOtherEvidenceIsMadeAgain(t *testing.T) {
	dir := t.TempDir()
	x := open(t, dir)
	fill(t, x, shop, 1, 600)
	must(t, x.CatchUp(t.Context(), shop))
	closeBoth(x)
	must(t, os.Remove(filepath.Join(dir, "evidence.db")))
	for range 2 {
		x = open(t, dir)
		fill(t, x, shop, 900, 1199)
		closeBoth(x)
	}
	x = open(t, dir)
	must(t, x.CatchUp(t.Context(), shop))
	if got := fmt.Sprint(found(t, x, &query{Search: "nmap"}), destinations(t, x)["deny 2001:db8::9"]); got != "[398 98] 0" {
		t.Errorf("got %s", got)
	}
}

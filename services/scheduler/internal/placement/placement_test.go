package placement

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"pgregory.net/rapid"
)

func host(name string, sandboxes int) Host {
	return Host{Name: name, Compatibility: "a", Sandboxes: sandboxes, MaxSandboxes: 4, MemoryMiB: uint64(sandboxes) * 100, MaxMemoryMiB: 1000, LargestMiB: 500}
}

func TestPackAndSpread(t *testing.T) {
	hosts := []Host{host("empty", 0), host("full", 3), host("half", 2)}
	for order, want := range map[string]Want{
		"full half half empty":    {},
		"half half full empty":    {Near: []string{"half"}},
		"empty half full empty":   {Spread: true},
		"empty empty empty empty": {Only: "empty"},
		"half half empty empty":   {Not: "full"},
		"full half empty empty":   {MemoryMiB: 450},
	} {
		names, err := Place(hosts, want, 4)
		if got := strings.Join(names, " "); got != order || err != nil {
			t.Errorf("%+v: got %q, %v; want %q", want, got, err, order)
		}
	}
	if names, _ := Place([]Host{host("a", 1), host("b", 1)}, Want{Spread: true, Near: []string{"b"}}, 1); names[0] != "b" {
		t.Errorf("between equals, it chose %s, which lacks the data", names[0])
	}
}

func TestAHostWithLittleDiskIsTheLastResortUnlessItHasTheData(t *testing.T) {
	hosts := []Host{host("low", 0), host("roomy", 2)}
	hosts[0].DiskLow = true
	for order, want := range map[string]Want{"roomy roomy low": {Spread: true}, "low low low": {Near: []string{"low"}}} {
		if names, err := Place(hosts, want, 3); strings.Join(names, " ") != order {
			t.Errorf("%+v: got %q, %v; want %q", want, names, err, order)
		}
	}
}

func TestEachRefusalNamesItsCause(t *testing.T) {
	for why, c := range map[string]struct {
		code   codes.Code
		change func(*Host, *Want)
	}{
		"is down":         {codes.Unavailable, func(_ *Host, w *Want) { w.Only = "b" }},
		"has the labels":  {codes.FailedPrecondition, func(_ *Host, w *Want) { w.Labels = map[string]string{"gpu": ""} }},
		"nobody opted in": {codes.FailedPrecondition, func(h *Host, w *Want) { h.Emulated, w.NoEmulation = true, "nobody opted in" }},
		"--cold":          {codes.FailedPrecondition, func(_ *Host, w *Want) { w.Compatibility = "b" }},
		"needs 501 MiB":   {codes.ResourceExhausted, func(_ *Host, w *Want) { w.MemoryMiB = 501 }},
		"cordoned":        {codes.ResourceExhausted, func(h *Host, _ *Want) { h.Cordoned = true }},
		"disk is full":    {codes.ResourceExhausted, func(h *Host, _ *Want) { h.DiskFull = true }},
		"has room":        {codes.ResourceExhausted, func(h *Host, _ *Want) { h.Sandboxes = 4 }},
	} {
		h, want := host("a", 0), Want{}
		c.change(&h, &want)
		if names, err := Place([]Host{h}, want, 1); len(names) > 0 || status.Code(err) != c.code || !strings.Contains(err.Error(), why) {
			t.Errorf("%s: got %v, %v", why, names, err)
		}
	}
}

func TestPlacementFillsExactlyTheRoomThereIsAndIsPure(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := Want{
			MemoryMiB: rapid.Uint64Range(1, 600).Draw(t, "memory"), Spread: rapid.Bool().Draw(t, "spread"),
			Compatibility: rapid.SampledFrom([]string{"", "a"}).Draw(t, "needs"), NoEmulation: rapid.SampledFrom([]string{"", "no"}).Draw(t, "emulation"),
		}
		var hosts []Host
		room, total := map[string]int{}, 0
		for i := range rapid.IntRange(0, 8).Draw(t, "hosts") {
			h := host(fmt.Sprint(i), rapid.IntRange(0, 5).Draw(t, "used"))
			h.Emulated, h.Cordoned = rapid.Bool().Draw(t, "emulated"), rapid.Bool().Draw(t, "cordoned")
			h.Compatibility = rapid.SampledFrom([]string{"a", "b"}).Draw(t, "has")
			if !h.Cordoned && (!h.Emulated || want.NoEmulation == "") && strings.HasPrefix(h.Compatibility, want.Compatibility) && want.MemoryMiB <= h.LargestMiB {
				room[h.Name] = max(0, min(h.MaxSandboxes-h.Sandboxes, int((h.MaxMemoryMiB-h.MemoryMiB)/want.MemoryMiB)))
			}
			hosts, total = append(hosts, h), total+room[h.Name]
		}
		n, before := rapid.IntRange(1, 20).Draw(t, "n"), fmt.Sprint(hosts)
		names, err := Place(hosts, want, n)
		if len(names) != min(n, total) || (err == nil) != (n <= total) || fmt.Sprint(hosts) != before {
			t.Fatalf("placed %v of %d, with room for %d: %v", names, n, total, err)
		}
		for _, name := range names {
			if room[name]--; room[name] < 0 {
				t.Fatalf("%s is overfilled", name)
			}
		}
		slices.Reverse(hosts)
		if again, _ := Place(hosts, want, n); !slices.Equal(again, names) {
			t.Fatalf("%v, and in another order %v", names, again)
		}
	})
}

func TestASetIsPlacedWholeOrNotAtAll(t *testing.T) {
	labelled := host("b", 3)
	labelled.Labels = map[string]string{"gpu": "yes"}
	hosts, easy, choosy := []Host{host("a", 2), labelled}, Want{MemoryMiB: 100}, Want{MemoryMiB: 100, Labels: labelled.Labels}
	// Packing would give the first the only place that the last can have.
	if names, _, err := PlaceEach(hosts, []Want{easy, easy, choosy}); fmt.Sprint(names) != "[a a b]" || err != nil {
		t.Errorf("got %v, %v", names, err)
	}
	if names, unplaced, err := PlaceEach(hosts, []Want{easy, choosy, choosy}); names != nil || unplaced != 2 || status.Code(err) != codes.ResourceExhausted {
		t.Errorf("with too little room: %v, %d, %v", names, unplaced, err)
	}
	apart := Want{MemoryMiB: 100, Spread: true}
	if names, _, _ := PlaceEach([]Host{host("a", 0), host("b", 0)}, []Want{apart, apart}); fmt.Sprint(names) != "[a b]" {
		t.Errorf("spread over %v", names)
	}
}

package standing

import (
	"fmt"
	"testing"
)

func TestNoGuestTakesAllThePlaces(t *testing.T) {
	s := newShares()
	var got []int
	for _, guest := range []string{"a", "b", "c", "d", "e"} {
		n := 0
		for n < maxBegun && s.add(guest, 1) {
			n++
		}
		got = append(got, n)
	}
	if fmt.Sprint(got) != "[512 512 512 256 0]" {
		t.Errorf("five guests in turn got %v", got)
	}
	if !s.add("a", -1) || !s.add("e", 1) {
		t.Error("a place that was given back is not free")
	}
}

package evidence

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// The second store is a second monitor on the same files, as when an old one has not quite gone.
func TestAWriterThatAnotherHasOvertakenIsFencedOff(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db")
	old, err := open(t, path)
	must(t, err)
	next, err := open(t, path)
	must(t, err)
	overtaken := withBodies(1, "stale")
	overtaken.React = func(*firebreakv1.Event) []*firebreakv1.Event {
		must(t, next.Append(t.Context(), withBodies(1, "first", "second")))
		return nil
	}
	if err := old.Append(t.Context(), overtaken); !strings.Contains(fmt.Sprint(err), "another writer") {
		t.Errorf("got %v", err)
	}
	must(t, old.Append(t.Context(), withBodies(1, "first", "second", "third")))
	wantBodies(t, next, shop, "first|second|third")
}

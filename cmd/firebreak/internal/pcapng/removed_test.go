package pcapng

import (
	"fmt"
	"io"
	"strings"
	"testing"
)

func TestACaptureThatWasRedactedIsLeftOut(t *testing.T) {
	gone := capture("sb-a", nil)
	gone.GetBodies()[0].Removed = true
	if n, err := write(io.Discard, gone, capture("sb-a", section(1))); n != 1 || err != nil {
		t.Errorf("%d packets, %v", n, err)
	}
	if _, err := write(io.Discard, gone); !strings.Contains(fmt.Sprint(err), "redacted") {
		t.Errorf("got %v", err)
	}
}

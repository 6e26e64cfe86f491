package plain

import (
	"strings"
	"testing"
)

func TestAStreamIsEscapedHoweverItIsSplit(t *testing.T) {
	const text, want = "é\x1b[2J\u009b\xff\t世\r\nover\rwritten\u202e\xe4", `é\x1b[2J\u009b\xff` + "\t世\n" + `over\rwritten\u202e\xe4`
	for split := range len(text) {
		var out strings.Builder
		w := &Writer{To: &out}
		_, _ = w.Write([]byte(text[:split]))
		_, _ = w.Write([]byte(text[split:]))
		if w.Flush(); out.String() != want {
			t.Errorf("split at %d: %q", split, out.String())
		}
	}
}

package mcpserver

import (
	"bytes"
	"encoding/base64"
	"errors"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/firebreak-dev/firebreak/internal/plain"
)

// readAll reads on as a model would, through a window that is fed in small writes.
func readAll(t *testing.T, v view, whole []byte) (pieces []piece) {
	t.Helper()
	for offset, more := uint64(0), true; more; {
		w := &window{skip: offset, want: v.needs()}
		for part := range slices.Chunk(whole, 7) {
			if _, err := w.Write(part); errors.Is(err, errEnough) {
				break
			}
		}
		p := v.cut(w.data, offset, uint64(len(whole)), false)
		if shown := len(p.Text) + len(p.Base64); shown == 0 || shown > int(v.MaxBytes) || uint64(len(w.data)) > v.needs() {
			t.Fatalf("at %d, with %d bytes kept: %+v", offset, len(w.data), p)
		}
		pieces, offset, more = append(pieces, p), p.NextOffset, p.More
	}
	return pieces
}

func TestTextIsReadOnWithNothingLostOrSplit(t *testing.T) {
	whole := strings.Repeat("é世🙂\ufffd <b>\t\\x00\r\n", 20)
	for most := uint64(16); most < 40; most++ {
		var got string
		for _, p := range readAll(t, view{MaxBytes: most}, []byte(whole)) {
			if got += p.Text; p.Escaped {
				t.Fatalf("by %d: %+v", most, p)
			}
		}
		if got != whole {
			t.Fatalf("by %d: %q", most, got)
		}
	}
}

func TestBinaryIsSafeAsTextAndExactInBase64(t *testing.T) {
	whole := []byte("\x1b]52;c;aGk=\a\u202e\u009b\rover")
	for b := range 256 {
		whole = append(whole, byte(b))
	}
	var text string
	pieces := readAll(t, view{MaxBytes: 64}, whole)
	for _, p := range pieces {
		text += p.Text
	}
	if !pieces[0].Escaped || !utf8.ValidString(text) || text != plain.Text(string(whole)) {
		t.Errorf("as text: %q", text)
	}
	var exact []byte
	for _, p := range readAll(t, view{MaxBytes: 50, Base64: true}, whole) {
		data, _ := base64.StdEncoding.DecodeString(p.Base64)
		exact = append(exact, data...)
	}
	if !bytes.Equal(exact, whole) {
		t.Errorf("in base64: %q", exact)
	}
}

func TestHalfACharacterWaitsOnlyWhileMoreCanCome(t *testing.T) {
	v, half := view{MaxBytes: 16}, []byte("a世")[:3]
	if p := v.cut(half, 5, 8, true); p != (piece{Text: "a", Size: 8, NextOffset: 6, More: true}) {
		t.Errorf("while it runs: %+v", p)
	}
	if p := v.cut(half, 5, 8, false); p != (piece{Text: `a\xe4\xb8`, Escaped: true, Size: 8, NextOffset: 8}) {
		t.Errorf("at its end: %+v", p)
	}
}

func TestALineIsShortAndSafe(t *testing.T) {
	if got := line("\x1b[2J\n" + strings.Repeat("世", 200)); !strings.HasPrefix(got, `\x1b[2J\n世`) || !strings.HasSuffix(got, "世…") || len(got) > 303 {
		t.Error(got)
	}
}

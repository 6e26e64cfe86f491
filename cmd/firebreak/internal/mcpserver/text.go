package mcpserver

import (
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/firebreak-dev/firebreak/internal/plain"
)

// A view is how much of some bytes a caller wants, and in what form.
type view struct {
	MaxBytes uint64 `json:"max_bytes,omitempty" min:"16" max:"262144" default:"16384" jsonschema:"Where to cut what is returned."`
	Base64   bool   `json:"base64,omitempty" jsonschema:"Return the exact bytes in base64, instead of text."`
}

// A piece is part of some bytes that a guest or a target may have written.
type piece struct {
	Text       string `json:"text"`
	Base64     string `json:"base64,omitempty"`
	Escaped    bool   `json:"escaped,omitempty" jsonschema:"Control characters, or bytes that are not UTF-8, are spelled out in text. Ask for base64 to have them exactly."`
	Size       uint64 `json:"size" jsonschema:"The bytes in the whole, so far."`
	NextOffset uint64 `json:"next_offset" jsonschema:"The offset from which to read on."`
	More       bool   `json:"more,omitempty" jsonschema:"It was cut here."`
}

// needs is how many bytes cut must be given, if there are that many, to see where the last character ends.
func (v view) needs() uint64 { return v.MaxBytes + utf8.UTFMax }

// cut shows data, which starts at offset in a whole of size. If that is still growing, half a character is left for later.
func (v view) cut(data []byte, offset, size uint64, growing bool) piece {
	p, used := piece{Size: size}, 0
	if v.Base64 {
		used = min(len(data), int(v.MaxBytes)/4*3)
		p.Base64 = base64.StdEncoding.EncodeToString(data[:used])
	} else {
		var text strings.Builder
		for rest := data; len(rest) > 0 && (!growing || utf8.FullRune(rest)); rest = data[used:] {
			c, width := utf8.DecodeRune(rest)
			exact := string(rest[:width])
			shown := exact
			if c == '\r' && len(rest) > 1 && rest[1] == '\n' { // As in HTTP. Alone it could hide the line before it.
				exact, shown = "\r\n", "\r\n"
			} else if c == utf8.RuneError || plain.Unsafe(c) {
				shown = plain.Text(exact)
			}
			if uint64(text.Len()+len(shown)) > v.MaxBytes {
				break
			}
			text.WriteString(shown)
			used, p.Escaped = used+len(exact), p.Escaped || shown != exact
		}
		p.Text = text.String()
	}
	p.NextOffset = offset + uint64(used)
	p.More = p.NextOffset < size
	return p
}

// of is like cut, for bytes that are all in memory.
func (v view) of(whole []byte, offset uint64) (piece, error) {
	size := uint64(len(whole))
	if offset > size {
		return piece{}, errPastEnd("offset", offset, size)
	}
	return v.cut(whole[offset:], offset, size, false), nil
}

// preview is the start of one item among many.
func preview(whole []byte) piece {
	return view{MaxBytes: 1 << 10}.cut(whole, 0, uint64(len(whole)), false)
}

func errPastEnd(name string, offset, size uint64) error {
	return fmt.Errorf("%s is %d, but there are only %d bytes", name, offset, size)
}

// errEnough ends a stream of which a window has all that it wants.
var errEnough = errors.New("enough has been read")

// A window keeps some bytes from the middle of a stream.
type window struct {
	skip, want uint64
	seen       uint64
	data       []byte
	// other, if it is set, must be full too before the stream ends.
	other *window
}

func (w *window) full() bool { return w == nil || uint64(len(w.data)) == w.want }

func (w *window) Write(p []byte) (int, error) {
	rest := p[min(w.skip-min(w.seen, w.skip), uint64(len(p))):]
	w.seen += uint64(len(p))
	w.data = append(w.data, rest[:min(w.want-uint64(len(w.data)), uint64(len(rest)))]...)
	if w.full() && w.other.full() {
		return len(p), errEnough
	}
	return len(p), nil
}

// line makes a guest's or a target's text one safe line, and cuts it short. It is for fields that a model cannot page through.
func line(text string) string {
	const most = 300
	if text = plain.Line(text); len(text) > most {
		return strings.ToValidUTF8(text[:most], "") + "…"
	}
	return text
}

// some applies line to the first texts of a list, and counts the rest.
func some(texts []string, most int) []string {
	if len(texts) <= most {
		return each(texts, line)
	}
	return append(each(texts[:most], line), fmt.Sprintf("and %d more", len(texts)-most))
}

// word spells an enum as the CLI does.
func word(e protoreflect.Enum) string {
	prefix := strings.TrimSuffix(string(e.Descriptor().Values().Get(0).Name()), "UNSPECIFIED")
	return strings.ToLower(strings.TrimPrefix(fmt.Sprint(e), prefix))
}

func when(at *timestamppb.Timestamp) string {
	if at == nil {
		return ""
	}
	return at.AsTime().Format(time.RFC3339)
}

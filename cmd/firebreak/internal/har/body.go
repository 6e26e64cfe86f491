package har

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/coding"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A payload is what the bodies of requests and responses have in common.
type payload struct {
	MimeType string `json:"mimeType"`
	Text     string `json:"text"`
	Comment  string `json:"comment,omitempty"`
	// SHA256 is that of the whole body as it passed, still compressed.
	SHA256    string `json:"_sha256,omitempty"`
	Truncated bool   `json:"_truncated,omitempty"`
	Removed   bool   `json:"_removed,omitempty"`
}

type postData struct {
	payload
	// The format has no way to give a request's bytes.
	Encoding string `json:"_encoding,omitempty"`
}

type content struct {
	Size        int64 `json:"size"`
	Compression int64 `json:"compression,omitempty"`
	payload
	Encoding string `json:"encoding,omitempty"`
}

func payloadOf(h head, body *firebreakv1.Body) payload {
	p := payload{MimeType: h.get("Content-Type"), SHA256: body.GetSha256()}
	if p.Removed = body.GetRemoved(); p.Removed {
		p.remark("the body has been redacted, or has expired")
	} else if kept := uint64(len(body.GetData())); kept < body.GetSize() {
		p.Truncated = true
		p.remark("the evidence has the first %d of %d bytes", kept, body.GetSize())
	}
	return p
}

func (p *payload) remark(format string, args ...any) {
	p.Comment = strings.TrimPrefix(p.Comment+"; "+fmt.Sprintf(format, args...), "; ")
}

// setText returns the encoding that it needed.
func (p *payload) setText(data []byte) (encoding string) {
	text := data
	for cut := 1; p.Truncated && cut < utf8.UTFMax && cut <= len(data); cut++ {
		if last := data[len(data)-cut:]; utf8.RuneStart(last[0]) && !utf8.FullRune(last) {
			text = data[:len(data)-cut] // Text that was cut inside a character is still text.
		}
	}
	if utf8.Valid(text) && bytes.IndexByte(text, 0) < 0 {
		p.Text = string(text)
		return ""
	}
	p.Text = base64.StdEncoding.EncodeToString(data)
	return "base64"
}

// postDataOf leaves a request's body compressed, so that it agrees with its headers when it is replayed.
func postDataOf(h head, body *firebreakv1.Body) *postData {
	d := &postData{payload: payloadOf(h, body)}
	if d.Encoding = d.setText(body.GetData()); d.Encoding != "" {
		d.remark("the body is binary, and text has it in base64")
	}
	return d
}

func contentOf(h head, body *firebreakv1.Body) content {
	c, data := content{payload: payloadOf(h, body), Size: int64(body.GetSize())}, body.GetData()
	if codings := coding.Listed(h.all("Content-Encoding")); len(codings) > 0 && len(data) > 0 {
		switch decoded, err := coding.Decode(data, codings); {
		case len(decoded) == 0 && err != nil:
			c.remark("left as it came, since it cannot be decoded: %v", err)
		case err != nil || c.Truncated:
			data, c.Size, c.Truncated = decoded, int64(len(decoded)), true
			c.remark("only the first %d bytes could be decoded from %s", len(decoded), strings.Join(codings, ", "))
		default:
			data, c.Size, c.Compression = decoded, int64(len(decoded)), int64(len(decoded)-len(data))
			c.remark("decoded from %s", strings.Join(codings, ", "))
		}
	}
	c.Encoding = c.setText(data)
	return c
}

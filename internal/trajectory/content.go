package trajectory

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
)

// maxNamed is the longest payload that is shown as it is: an id or an address, and no image.
const maxNamed = 2048

// parts returns the items of content, which may be just one.
func parts(content value) []value {
	if content.is('[') {
		return content.items
	} else if content.present() {
		return []value{content}
	}
	return nil
}

// plain returns content of any of the APIs as text.
func (r *reader) plain(content value) string {
	var out strings.Builder
	r.write(&out, content)
	return out.String()
}

func (r *reader) write(out *strings.Builder, content value) {
	line := func(text string) {
		if out.Len() > 0 && text != "" {
			out.WriteByte('\n')
		}
		out.WriteString(text)
	}
	for _, part := range parts(content) {
		if !part.is('{') {
			line(part.str())
			continue
		}
		kind := part.kind()
		if (kind == "image" || kind == "document") && !part.get("source").present() { // Another server's form.
			line(r.attachment(kind, part))
			continue
		}
		if slices.Contains(unaddressed, kind) {
			r.strayAddress(part)
		}
		switch kind {
		case "text", "input_text", "output_text", "summary_text", "reasoning_text":
			line(part.get("text").str())
		case "refusal":
			line(part.get("refusal").str())
		case "search_result":
			line(part.get("title").str())
			line(part.get("source").str())
			r.write(out, part.get("content"))
		case "document":
			line(part.get("title").str())
			line(part.get("context").str())
			switch source := part.get("source"); source.kind() {
			case "text":
				line(source.get("data").str())
			case "content":
				r.write(out, source.get("content"))
			default:
				line(r.attachment(kind, source))
			}
		case "image":
			line(r.attachment(kind, part.get("source")))
		case "image_url", "input_image", "computer_screenshot", "file", "input_file", "input_audio":
			line(r.attachment(kind, part))
		case "tool_reference", "browser_state":
			line(r.verbatim(part))
		default:
			r.use(kind)
			line(r.verbatim(part))
		}
	}
}

// unaddressed are the types of part that have no address among their own keys.
var unaddressed = words("text input_text output_text summary_text reasoning_text refusal search_result document image")

// labels are the keys that describe an attachment.
var labels = words("type media_type detail format filename ttl mode")

// attachment stands for an image or a file by its size and hash, or else by its id or address.
func (r *reader) attachment(kind string, source value) string {
	said := []string{kind}
	source.walk(func(v value) {
		if !v.is('"') || slices.Contains(labels, v.name) {
			return
		}
		text := v.str()
		if isAddress(v.name, text) {
			r.use(urlFetch)
		} else if len(text) > maxNamed || strings.HasSuffix(v.name, "data") || strings.HasPrefix(text, "data:") {
			r.attached += len(text)
			text = fmt.Sprintf("%d bytes as sent, sha256 %x", len(text), sha256.Sum256([]byte(text)))
		}
		said = append(said, text)
	})
	return "[" + strings.Join(said, ": ") + "]"
}

// encrypted stands for reasoning that only the provider can read.
const encrypted = "[encrypted]"

package routes

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

// essence returns a media type without its parameters.
func essence(mediaType string) string {
	mediaType, _, _ = strings.Cut(mediaType, ";")
	return strings.ToLower(strings.TrimSpace(mediaType))
}

func isJSON(mediaType string) bool { return strings.HasSuffix(essence(mediaType), "json") }

// concrete returns a media type that is within a range.
func concrete(mediaType string) string {
	switch e := essence(mediaType); {
	case e == "*/*" || e == "application/*" || e == "application/*+json":
		return "application/json"
	case e == "text/*":
		return "text/plain"
	case strings.Contains(e, "*"):
		return "application/octet-stream"
	}
	return strings.TrimSpace(mediaType)
}

// encode writes a value as a body. element names it in XML.
func encode(v value, mediaType, element string) []byte {
	text, isText := v.(string)
	members, isObject := v.(object)
	switch trimmed := strings.TrimSpace(text); {
	case isJSON(mediaType) && strings.IndexAny(trimmed, "{[") == 0 && json.Valid([]byte(text)):
		return []byte(text) // Many documents give an example as the text of its JSON.
	case isJSON(mediaType):
	case strings.HasSuffix(essence(mediaType), "xml") && !strings.HasPrefix(trimmed, "<"):
		if items, ok := v.([]value); ok {
			v = object{{"item", items}}
		}
		return appendXML([]byte(xml.Header), element, v)
	case isText:
		return []byte(text)
	case isObject && essence(mediaType) == "application/x-www-form-urlencoded":
		form := url.Values{}
		for _, m := range members {
			form.Add(m.name, plain(m.value))
		}
		return []byte(form.Encode())
	}
	return appendJSON(nil, v)
}

// plain writes a value as a header or a form would have it.
func plain(v value) string {
	switch v := v.(type) {
	case string:
		return v
	case []value:
		var parts []string
		for _, item := range v {
			parts = append(parts, plain(item))
		}
		return strings.Join(parts, ",")
	}
	return string(appendJSON(nil, v))
}

var notInXMLName = regexp.MustCompile(`^[^\pL_]|[^\pL\d_.-]|^$`)

func appendXML(out []byte, name string, v value) []byte {
	if items, ok := v.([]value); ok {
		for _, item := range items {
			out = appendXML(out, name, item)
		}
		return out
	}
	// Each item of a list repeats its name, which no budget has counted.
	name = notInXMLName.ReplaceAllString(name[:min(len(name), 64)], "_")
	out = append(out, "<"+name+">"...)
	if members, ok := v.(object); ok {
		for _, m := range members {
			out = appendXML(out, m.name, m.value)
		}
	} else if v != value(null) {
		buffer := bytes.NewBuffer(out)
		_ = xml.EscapeText(buffer, []byte(plain(v)))
		out = buffer.Bytes()
	}
	return append(out, "</"+name+">"...)
}

// quality is how much an Accept header wants a media type, by its most specific range that covers it.
func quality(accept, mediaType string) float64 {
	if strings.TrimSpace(accept) == "" || mediaType == "" {
		return 1
	}
	mediaType = essence(mediaType)
	kind, _, _ := strings.Cut(mediaType, "/")
	best, found := 0, 0.0
	for item := range strings.SplitSeq(accept, ",") {
		specific, q := 0, 1.0
		switch e := essence(item); {
		case e == mediaType:
			specific = 4
		case e == "application/json" && strings.HasSuffix(mediaType, "+json"): // As clients mean it.
			specific, q = 3, 0.999
		case e == kind+"/*":
			specific = 2
		case e == "*/*" || e == "*":
			specific = 1
		}
		for parameter := range strings.SplitSeq(item, ";") {
			if text, ok := strings.CutPrefix(strings.ToLower(strings.TrimSpace(parameter)), "q="); ok {
				q, _ = strconv.ParseFloat(text, 64)
			}
		}
		if specific > best {
			best, found = specific, q
		}
	}
	return found
}

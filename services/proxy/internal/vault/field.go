package vault

import (
	"bufio"
	"encoding/json"
	"mime"
	"net/textproto"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/firebreak-dev/firebreak/internal/http1"
)

// bodyFinder returns what finds a credential's field in a body of the type that headers give, or nil.
// A field counts only if the placeholder is the whole of its value.
func bodyFinder(c *credential, fields http1.Fields) func(body string) []span {
	if c.GetForm() == "" && c.GetJson() == "" {
		return nil
	}
	types := fields.All("Content-Type")
	if len(types) != 1 || fields.Get("Content-Encoding") != "" {
		return nil
	}
	media, parameters, err := mime.ParseMediaType(types[0])
	switch {
	case err != nil || !slices.Contains([]string{"", "utf-8", "utf8", "us-ascii", "iso-8859-1"}, strings.ToLower(parameters["charset"])):
		// In another character set, a server would echo a secret as other bytes.
	case c.GetForm() != "" && media == "application/x-www-form-urlencoded":
		return func(body string) []span { return findInPairs(body, 0, c.GetForm(), c.GetPlaceholder()) }
	case c.GetForm() != "" && media == "multipart/form-data" && parameters["boundary"] != "":
		return func(body string) []span { return findInParts(body, parameters["boundary"], c) }
	case c.GetJson() != "" && (media == "application/json" || strings.HasSuffix(media, "+json")):
		return func(body string) []span {
			if !json.Valid([]byte(body)) {
				return nil
			}
			return findInJSON(body, 0, strings.Split(c.GetJson(), "."), c.GetPlaceholder())
		}
	}
	return nil
}

// findInPairs looks in a query or a form, which starts at a place in text.
func findInPairs(text string, at int, field, placeholder string) (spans []span) {
	means := func(escaped, want string) bool {
		plain, err := url.QueryUnescape(escaped)
		return err == nil && plain == want
	}
	for pair := range strings.SplitSeq(text[at:], "&") {
		if name, value, _ := strings.Cut(pair, "="); means(name, field) && means(value, placeholder) {
			spans = append(spans, span{at + len(name) + 1, at + len(pair), asQuery})
		}
		at += len(pair) + 1
	}
	return spans
}

func asQuery(secret string) (string, error) {
	return strings.ReplaceAll(url.QueryEscape(secret), "+", "%20"), nil
}

func findInParts(body, boundary string, c *credential) (spans []span) {
	delimiter, at := "\r\n--"+boundary, -len("\r\n")
	parts := strings.Split("\r\n"+body, delimiter)
	for i, part := range parts {
		head, value, _ := strings.Cut(part, "\r\n\r\n")
		if at += len(part); i > 0 && i < len(parts)-1 && value == c.GetPlaceholder() && isField(head, c.GetForm()) {
			spans = append(spans, span{at - len(value), at, asPart})
		}
		at += len(delimiter)
	}
	return spans
}

// isField reports whether a part is a field with a name: not a file, and not to be decoded.
func isField(head, name string) bool {
	head, ok := strings.CutPrefix(head, "\r\n")
	header, err := textproto.NewReader(bufio.NewReader(strings.NewReader(head + "\r\n\r\n"))).ReadMIMEHeader()
	if !ok || err != nil || len(header["Content-Disposition"]) != 1 {
		return false
	}
	kind, parameters, _ := mime.ParseMediaType(header.Get("Content-Disposition"))
	return kind == "form-data" && len(parameters) == 1 && parameters["name"] == name && len(header) == 1
}

func asPart(secret string) (string, error) {
	if strings.Contains("\n"+secret, "\n--") {
		return "", errUnfit
	}
	return secret, nil
}

// findInJSON follows a path in a valid value, which is at a place in the body. An array's items are named by number.
func findInJSON(value string, at int, path []string, placeholder string) (spans []span) {
	if len(path) == 0 {
		var text string
		if json.Unmarshal([]byte(value), &text) != nil || text != placeholder {
			return nil
		}
		return []span{{at, at + len(value), asJSON}}
	}
	decoder := json.NewDecoder(strings.NewReader(value))
	opening, _ := decoder.Token()
	if _, ok := opening.(json.Delim); !ok {
		return nil
	}
	for i := 0; decoder.More(); i++ {
		var name json.Token = strconv.Itoa(i)
		if opening == json.Delim('{') {
			name, _ = decoder.Token()
		}
		var inner json.RawMessage
		if decoder.Decode(&inner) != nil {
			break
		}
		if name == path[0] {
			spans = append(spans, findInJSON(string(inner), at+int(decoder.InputOffset())-len(inner), path[1:], placeholder)...)
		}
	}
	return spans
}

func asJSON(secret string) (string, error) {
	if !utf8.ValidString(secret) {
		return "", errUnfit
	}
	text, err := json.Marshal(secret)
	return string(text), err
}

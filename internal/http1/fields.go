package http1

import (
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// A Field is one header.
type Field struct {
	Name, Value string
	// line is how it was written, until it is changed.
	line string
}

// Is reports whether the field has a name, in any case.
func (f Field) Is(name string) bool {
	return len(f.Name) == len(name) && strings.EqualFold(f.Name, name)
}

// Resembles is Is for a server that takes "_" for "-", as CGI does.
func (f Field) Resembles(name string) bool {
	return len(f.Name) == len(name) && strings.EqualFold(strings.ReplaceAll(f.Name, "_", "-"), name)
}

// Fields are a message's headers, in their order.
type Fields []Field

// Get returns the first value of a header, or "".
func (fields Fields) Get(name string) string {
	for _, f := range fields {
		if f.Is(name) {
			return f.Value
		}
	}
	return ""
}

// All returns every value of a header.
func (fields Fields) All(name string) (values []string) {
	for _, f := range fields {
		if f.Is(name) {
			values = append(values, f.Value)
		}
	}
	return values
}

// Lists reports whether a header has a token in its list.
func (fields Fields) Lists(name, token string) bool {
	return httpguts.HeaderValuesContainsToken(fields.All(name), token)
}

// Without returns a copy that lacks some headers.
func (fields Fields) Without(names ...string) Fields {
	return slices.DeleteFunc(slices.Clone(fields), func(f Field) bool { return slices.ContainsFunc(names, f.Is) })
}

// With returns a copy in which a header has just one value.
func (fields Fields) With(name, value string) Fields {
	return append(fields.Without(name), Field{Name: name, Value: value})
}

func (fields Fields) appendTo(head []byte) []byte {
	for _, f := range fields {
		if f.line != "" {
			head = append(head, f.line...)
		} else {
			head = append(append(append(append(head, f.Name...), ": "...), f.Value...), "\r\n"...)
		}
	}
	return append(head, "\r\n"...)
}

func isToken(text string) bool { return httpguts.ValidHeaderFieldName(text) }

// parseLength takes decimal digits with no sign and no leading zero.
func parseLength(text string) (n int64, ok bool) {
	for _, c := range []byte(text) {
		if c < '0' || c > '9' {
			return 0, false
		}
		n = n*10 + int64(c-'0')
	}
	return n, text == "0" || (text != "" && text[0] != '0' && len(text) <= 18)
}

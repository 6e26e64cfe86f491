package trajectory

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"unicode"

	"github.com/go-json-experiment/json/jsontext"
)

const (
	// maxValues and maxDepth bound a document, whose values cost far more in memory than in text.
	maxValues = 400_000
	maxDepth  = 200
	// maxCount keeps sums of a provider's numbers from wrapping round.
	maxCount = 1 << 40
)

var (
	errValues = fmt.Errorf("it has more than %d values", maxValues)
	errDepth  = fmt.Errorf("it is nested more than %d deep", maxDepth)
)

// A document is parsed JSON. Looking into it never fails: doubt keeps the first thing that another
// reader might have taken differently.
type document struct {
	data   []byte
	values int
	doubt  error
}

// A value is part of a document. The zero value is one that is absent.
type value struct {
	doc *document
	// name is its key, in an object.
	name  string
	raw   []byte
	items []value
}

// parse refuses a repeated key if strict is set. Otherwise the last one counts, as it does for clients.
func parse(data []byte, strict bool) (value, error) {
	doc := &document{data: data}
	// JavaScript cuts text between surrogates, and such text can be no key or type that means anything.
	decoder := jsontext.NewDecoder(bytes.NewBuffer(data), jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(!strict))
	root, err := doc.read(decoder)
	if err == nil {
		if _, err = decoder.ReadToken(); errors.Is(err, io.EOF) {
			return root, nil
		}
		return value{}, errors.New("something follows its JSON")
	}
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		err = fmt.Errorf("it is not JSON with one reading: %w, at byte %d (%.100q)", syntax.Err, syntax.ByteOffset, syntax.JSONPointer)
	} else if errors.Is(err, io.EOF) {
		err = errors.New("it is empty")
	}
	return value{}, err
}

func (d *document) read(decoder *jsontext.Decoder) (v value, err error) {
	if d.values++; d.values > maxValues {
		return v, errValues
	}
	v.doc = d
	kind := decoder.PeekKind()
	if kind != '{' && kind != '[' {
		raw, err := decoder.ReadValue()
		end := int(decoder.InputOffset())
		v.raw = d.data[end-len(raw) : end]
		return v, err
	}
	if decoder.StackDepth() >= maxDepth {
		return v, errDepth
	}
	if _, err := decoder.ReadToken(); err != nil {
		return v, err
	}
	start := decoder.InputOffset() - 1
	for next := decoder.PeekKind(); next != '}' && next != ']'; next = decoder.PeekKind() {
		name := ""
		if kind == '{' {
			key, err := decoder.ReadToken()
			if err != nil {
				return v, err
			}
			name = key.String()
		}
		item, err := d.read(decoder)
		if err != nil {
			return v, err
		}
		item.name = name
		v.items = append(v.items, item)
	}
	_, err = decoder.ReadToken()
	v.raw = d.data[start:decoder.InputOffset()]
	return v, err
}

func (v value) is(kind byte) bool { return len(v.raw) > 0 && v.raw[0] == kind }

func (v value) present() bool { return len(v.raw) > 0 && !v.is('n') }

// set reports whether it is present, and neither false nor an empty list.
func (v value) set() bool { return v.present() && !v.is('f') && (!v.is('[') || len(v.items) > 0) }

func (v value) doubt(format string, args ...any) {
	if v.doc != nil && v.doc.doubt == nil {
		v.doc.doubt = fmt.Errorf(format, args...)
	}
}

func (v value) expect(kind byte, what string) bool {
	if v.present() && !v.is(kind) {
		v.doubt("%.60s is not %s", v.called(), what)
	}
	return v.is(kind)
}

func (v value) called() string {
	if v.name == "" {
		return "an item"
	}
	return strconv.Quote(v.name)
}

// get follows keys. One that only resembles the key is a doubt, since some servers ignore case and punctuation.
func (v value) get(keys ...string) value {
	for _, key := range keys {
		var found value
		if v.expect('{', "an object") {
			for _, item := range v.items {
				if item.name == key {
					found = item
				} else if resembles(item.name, key) {
					v.doubt("the key %.60q may be taken for %q", item.name, key)
				}
			}
		}
		v = found
	}
	return v
}

// resembles takes a key in lower-case ASCII.
func resembles(name, key string) bool {
	for _, c := range name {
		if !unicode.IsLetter(c) && !unicode.IsDigit(c) {
			continue
		}
		if key != "" && key[0] == '_' {
			key = key[1:]
		}
		if key == "" || unicode.ToLower(unicode.ToUpper(c)) != rune(key[0]) {
			return false
		}
		key = key[1:]
	}
	return key == ""
}

// first returns the first of some keys that is present.
func (v value) first(keys ...string) (found value) {
	for _, key := range keys {
		if item := v.get(key); !found.present() {
			found = item
		}
	}
	return found
}

func (v value) list() []value {
	if !v.expect('[', "a list") {
		return nil
	}
	return v.items
}

func (v value) str() string {
	if !v.expect('"', "text") {
		return ""
	}
	text, _ := jsontext.AppendUnquote(nil, v.raw) // What is not UTF-8 has been replaced.
	return string(text)
}

func (v value) kind() string { return v.get("type").str() }

// text returns a string's content, and any other value as JSON.
func (v value) text() string {
	if v.is('"') || !v.present() {
		return v.str()
	}
	compact := jsontext.Value(bytes.Clone(v.raw))
	_ = compact.Compact() // It has been parsed once.
	return string(compact)
}

// count takes a number in quotes too, as some servers do.
func (v value) count() uint64 {
	n, _ := strconv.ParseFloat(string(bytes.Trim(v.raw, `"`)), 64)
	if n > 0 {
		return uint64(min(n, maxCount))
	}
	return 0
}

// walk visits it and all that is in it.
func (v value) walk(visit func(value)) {
	visit(v)
	for _, item := range v.items {
		item.walk(visit)
	}
}

package engagement

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"

	"github.com/firebreak-dev/firebreak/internal/mistakes"
)

const (
	maxTextBytes = 2048
	// maxItems bounds each list but those of scope rules.
	maxItems = 256
)

// Decode turns a file's bytes into text. It takes UTF-8, and the UTF-16 that Windows tools write.
func Decode(filename string, data []byte) (string, error) {
	if len(data) > MaxFileBytes {
		return "", fmt.Errorf("%s: the file is larger than the limit of %d MiB", filename, MaxFileBytes>>20)
	}
	if bytes.HasPrefix(data, []byte{0xff, 0xfe}) || bytes.HasPrefix(data, []byte{0xfe, 0xff}) {
		decoded, err := unicode.UTF16(unicode.LittleEndian, unicode.ExpectBOM).NewDecoder().Bytes(data)
		if err != nil {
			return "", fmt.Errorf("%s: %w", filename, err)
		}
		data = decoded
	}
	for i, line := range bytes.Split(data, []byte("\n")) {
		if !utf8.Valid(line) || bytes.IndexByte(line, 0) >= 0 {
			return "", fmt.Errorf("%s:%d: this is not UTF-8 text; save the file as UTF-8", filename, i+1)
		}
	}
	return string(data), nil
}

// A reader walks a YAML tree strictly and collects its mistakes, each with its line.
type reader struct {
	mistakes.List
	lines []string

	sources
	out    *Reading
	copied int // The bytes that verbatim has returned.
	// origins has the file of each node that comes from another.
	origins map[*yaml.Node]string
}

func (r *reader) place(node *yaml.Node) string {
	return fmt.Sprintf("%s:%d", cmp.Or(r.origins[node], r.Filename), node.Line)
}

func (r *reader) fail(node *yaml.Node, format string, args ...any) {
	r.failAt(r.place(node), format, args...)
}

func (r *reader) failAt(place, format string, args ...any) {
	r.AddError(fmt.Errorf("%s: %s", place, fmt.Sprintf(format, args...)))
}

var (
	lineBreak = regexp.MustCompile("\r\n|[\r\n\u0085\u2028\u2029]")
	yamlError = regexp.MustCompile(`(?s)^yaml: (?:line (\d+): )?(.*)$`)
	// To YAML, a bare *.shop.test is an alias.
	bareWildcard = regexp.MustCompile(`^[^#"']*[-\[,:]\s*\*[\w-]*\.`)
)

// document returns the file's one document, or nil after recording why there is none.
func (r *reader) document(text string) *yaml.Node {
	r.lines = lineBreak.Split(strings.TrimPrefix(text, "\ufeff"), -1)
	decoder := yaml.NewDecoder(strings.NewReader(text))
	var root *yaml.Node
	for {
		var doc yaml.Node
		err := decoder.Decode(&doc)
		switch {
		case errors.Is(err, io.EOF) && root == nil:
			r.Add(1, "the file is empty")
			return nil
		case errors.Is(err, io.EOF):
			return root
		case err != nil:
			r.syntaxError(err)
			return nil
		case isNull(doc.Content[0]):
		case root != nil:
			r.fail(doc.Content[0], "a second document starts here; a file holds only one")
			return nil
		default:
			root = doc.Content[0]
		}
	}
}

func (r *reader) syntaxError(err error) {
	line, message := 1, err.Error()
	if match := yamlError.FindStringSubmatch(message); match != nil {
		line, _ = strconv.Atoi(match[1])
		line, message = max(line, 1), match[2]
	}
	for i, source := range r.lines {
		if bareWildcard.MatchString(source) {
			r.Add(i+1, "put a wildcard in quotes, as in \"*.shop.test\"")
			return
		}
		if strings.Contains(source, ":\u00a0") {
			r.Add(i+1, "a no-break space follows the colon; type a plain one")
			return
		}
	}
	switch source := r.lines[min(line, len(r.lines))-1]; {
	case strings.HasPrefix(strings.TrimLeft(source, " "), "\t"):
		message = "the line is indented with a tab; use spaces"
	case strings.HasPrefix(source, "```"):
		message = "remove the Markdown fence (```)"
	}
	r.Add(line, "not valid YAML: %.200s", message)
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.Tag == "!!null" }

// resolve follows an alias. Nothing here recurses, so aliases cannot multiply the work.
func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// bounds are the keys whose absence allows more, so a value that was forgotten must not pass for it.
var bounds = slices.Concat(limitKeys, []string{"count", "for", "identity", "windows", "days", "file", "token_budget"})

// mapping returns the values that are not null, and takes a key that is not known for a mistake. A nil node is an
// empty mapping.
func (r *reader) mapping(node *yaml.Node, path string, known []string) map[string]*yaml.Node {
	if node == nil {
		return nil
	}
	where := "the file"
	if path != "" {
		where, path = path, path+"."
	}
	if node.Kind != yaml.MappingNode {
		r.fail(node, "%s must hold keys (%s)", where, strings.Join(known, ", "))
		return nil
	}
	values, lines := map[string]*yaml.Node{}, map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		key, value := pair[0], resolve(pair[1])
		switch {
		case key.Kind != yaml.ScalarNode || !slices.Contains(known, key.Value):
			r.fail(key, "unknown key %.80q; %s takes %s", path+key.Value, where, strings.Join(known, ", "))
		case lines[key.Value] != 0:
			r.fail(key, "%s%s is already set on line %d", path, key.Value, lines[key.Value])
		case slices.Contains(bounds, key.Value) && value.Kind == yaml.ScalarNode && (isNull(value) || strings.TrimSpace(value.Value) == ""):
			r.fail(key, "%s%s has no value; give it one, or remove it", path, key.Value)
		default:
			lines[key.Value] = key.Line
			if !isNull(value) {
				values[key.Value] = value
			}
		}
	}
	return values
}

// list returns a sequence's items. One value stands for a list of one.
func (r *reader) list(node *yaml.Node, path string) []*yaml.Node {
	switch {
	case node == nil:
		return nil
	case node.Kind == yaml.ScalarNode:
		node = &yaml.Node{Content: []*yaml.Node{node}}
	case node.Kind != yaml.SequenceNode:
		r.fail(node, "%s must be a list", path)
		return nil
	}
	var items []*yaml.Node
	for _, item := range node.Content {
		if item = resolve(item); r.negated(item) {
			r.fail(item, "%s: an item starts with \"!\"; exclusions go under scope.exclude, without it", path)
			continue
		}
		items = append(items, item)
	}
	return items
}

// negated reports whether a value is written after "!". A person means "not" by it, but YAML reads
// a tag, and leaves no trace of a bare one in the tree.
func (r *reader) negated(node *yaml.Node) bool {
	if r.origins[node] != "" || node.Line > len(r.lines) || !strings.Contains(r.lines[node.Line-1], "!") {
		return false
	}
	column := 0
	for _, c := range r.lines[node.Line-1] {
		if column++; column == node.Column {
			return c == '!'
		}
	}
	return false
}

func (r *reader) text(node *yaml.Node, path string) string {
	switch {
	case node == nil:
	case node.Kind != yaml.ScalarNode:
		r.fail(node, "%s must be one piece of text", path)
	case len(node.Value) > maxTextBytes:
		r.fail(node, "%s is longer than %d bytes", path, maxTextBytes)
	default:
		return strings.TrimSpace(node.Value)
	}
	return ""
}

// items is list for one that is not of scope rules.
func (r *reader) items(node *yaml.Node, path string) []*yaml.Node {
	items := r.list(node, path)
	if len(items) > maxItems {
		r.fail(node, "%s has %d items, and the limit is %d", path, len(items), maxItems)
		return nil
	}
	return items
}

// require reports whether a mapping has some keys.
func (r *reader) require(node *yaml.Node, fields map[string]*yaml.Node, path string, names ...string) bool {
	ok := node.Kind == yaml.MappingNode
	for _, name := range names {
		if fields[name] == nil && node.Kind == yaml.MappingNode {
			r.fail(node, "%s%q is required", path, name)
			ok = false
		}
	}
	return ok
}

// oneOf returns a word in lower case, or "" if there is none.
func (r *reader) oneOf(node *yaml.Node, path string, choices ...string) string {
	value := strings.ToLower(r.text(node, path))
	if node != nil && !slices.Contains(choices, value) {
		r.fail(node, "%s: %.80q is not %s", path, value, strings.Join(choices, " or "))
		return ""
	}
	return value
}

func (r *reader) boolean(node *yaml.Node, path string) bool {
	switch text := r.text(node, path); strings.ToLower(text) {
	case "true", "yes", "on":
		return true
	case "false", "no", "off", "":
	default:
		r.fail(node, "%s: %q is neither true nor false", path, text)
	}
	return false
}

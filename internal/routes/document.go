package routes

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/firebreak-dev/firebreak/internal/mistakes"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// maxNodes bounds the memory of a document's tree.
const maxNodes = 2_000_000

// A document is a file in JSON or YAML, as a tree that knows its lines.
type document struct {
	mistakes.List
	budget
	root    *yaml.Node
	indexes map[*yaml.Node]map[string]*yaml.Node // Of large mappings.
	notices []string
}

// A Reader reads one engagement's documents, which share a limit on work. The zero value is ready.
type Reader struct{ spent budget }

// Read makes the routes of an OpenAPI document, or of a HAR file's exchanges with host. The error
// names each mistake as FILENAME:LINE.
func (r *Reader) Read(filename string, data []byte, host scope.Name) (*List, error) {
	d := &document{List: mistakes.List{Filename: filename}, budget: maxSteps, indexes: map[*yaml.Node]map[string]*yaml.Node{}}
	if r.spent += budget(len(data) * byteSteps); r.spent > allSteps {
		d.Add(1, "this document and those before it take too long to read; trim them to what the target calls")
		return nil, d.Err()
	}
	defer func() { r.spent += maxSteps - d.budget }()
	var b *builder
	switch d.parse(data); {
	case d.Err() != nil:
	case d.get(d.root, "openapi") != nil || d.get(d.root, "swagger") != nil:
		b = readOpenAPI(d)
	case d.get(d.get(d.root, "log"), "entries") != nil:
		b = readHAR(d, host)
	default:
		d.Add(1, "this is neither an OpenAPI document, which has the key \"openapi\" or \"swagger\", nor a HAR file, which has \"log.entries\"")
	}
	if err := d.spend(0); err != nil {
		d.Add(1, "%v", err)
	}
	if err := d.Err(); err != nil {
		return nil, err
	}
	list, err := b.finish()
	list.Notices = d.notices
	return list, err
}

// A placed error knows the node that caused it.
type placed struct {
	error
	line int
}

func errorAt(node *yaml.Node, format string, args ...any) error {
	return placed{fmt.Errorf(format, args...), node.Line}
}

// fail records a mistake in what node begins. After one that has hit a limit, nothing more is read.
func (d *document) fail(node *yaml.Node, what string, err error) {
	line := node.Line
	if p, ok := errors.AsType[placed](err); ok {
		line = p.line
	}
	if errors.Is(err, errTooMuch) || errors.Is(err, errTooLarge) || errors.Is(err, errTooMany) || errors.Is(err, errTooHeavy) {
		d.Fatal(line, "%.200q: %v", what, err)
	} else {
		d.Add(line, "%.200q: %v", what, err)
	}
}

var yamlError = regexp.MustCompile(`(?s)^yaml: (?:line (\d+): )?(.*)$`)

func (d *document) parse(data []byte) {
	if len(data) > MaxDocumentBytes {
		d.Add(1, "the file is larger than the limit of %d MiB", MaxDocumentBytes>>20)
		return
	}
	data, _, _ = transform.Bytes(unicode.BOMOverride(encoding.Nop.NewDecoder()), data) // What it cannot decode becomes U+FFFD.
	line := 0
	for text := range bytes.Lines(data) {
		if line++; !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0 {
			d.Add(line, "this is not UTF-8 text; save the file as UTF-8")
			return
		}
	}
	// YAML's reader refuses some JSON, such as escaped emoji and long keys.
	if bytes.HasPrefix(bytes.TrimSpace(data), []byte("{")) && bytes.HasPrefix(bytes.TrimSpace(bytes.TrimSpace(data)[1:]), []byte(`"`)) {
		d.parseJSON(data)
	} else {
		d.parseYAML(data)
	}
}

func (d *document) parseYAML(data []byte) {
	marks := 0
	for _, mark := range []string{"- ", "-\n", "-\r", "? ", ":", ",", "["} {
		marks += bytes.Count(data, []byte(mark))
	}
	if marks > maxNodes/2 { // Each begins at most a key and a value.
		d.Add(1, "the file has more than %d values", maxNodes/2)
		return
	}
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var doc yaml.Node
		switch err := decoder.Decode(&doc); {
		case errors.Is(err, io.EOF):
			if d.root == nil {
				d.Add(1, "the file is empty")
			}
			return
		case err != nil:
			line, message := 1, err.Error()
			if match := yamlError.FindStringSubmatch(message); match != nil {
				line, _ = strconv.Atoi(match[1])
				message = match[2]
			}
			if bytes.Contains(data, []byte("\n\t")) || bytes.Contains(data, []byte(":\u00a0")) {
				message += "; YAML takes plain spaces where this file has tabs or no-break spaces"
			}
			d.Add(max(line, 1), "not valid YAML: %.200s", message)
			return
		case doc.Content[0].Tag == "!!null":
		case d.root != nil:
			d.Add(doc.Content[0].Line, "a second document starts here; a file describes one service")
			return
		default:
			d.root = doc.Content[0]
		}
	}
}

func (d *document) parseJSON(data []byte) {
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(data, &struct{}{})); ok {
		d.Add(1+bytes.Count(data[:max(syntax.Offset-1, 0)], []byte("\n")), "not valid JSON: %v", syntax)
		return
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	open := []*yaml.Node{{}}
	line, counted := 1, int64(0)
	for nodes := 0; nodes <= maxNodes; {
		token, err := decoder.Token()
		if err != nil { // It is valid, so this is its end.
			d.root = open[0].Content[0]
			return
		}
		line, counted = line+bytes.Count(data[counted:decoder.InputOffset()], []byte("\n")), decoder.InputOffset()
		node, parent := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!null", Line: line}, open[len(open)-1]
		switch token := token.(type) {
		case string:
			node.Tag, node.Value = "!!str", token
		case json.Number:
			node.Tag, node.Value = "!!float", string(token)
		case bool:
			node.Tag, node.Value = "!!bool", strconv.FormatBool(token)
		case json.Delim:
			if token == '}' || token == ']' {
				open = open[:len(open)-1]
				continue
			}
			if node.Kind, node.Tag = yaml.SequenceNode, "!!seq"; token == '{' {
				node.Kind, node.Tag = yaml.MappingNode, "!!map"
			}
			open = append(open, node)
		}
		parent.Content = append(parent.Content, node)
		nodes++
	}
	d.Add(line, "the file has more than %d keys and values", maxNodes)
}

// get returns a mapping's value, or nil if it has none, or a null one, or is no mapping.
func (d *document) get(node *yaml.Node, name string) (found *yaml.Node) {
	switch {
	case node == nil:
	case len(node.Content) > 32:
		if d.indexes[node] == nil {
			d.indexes[node] = map[string]*yaml.Node{}
			for key, value := range d.pairs(node) {
				d.indexes[node][key.Value] = value
			}
		}
		found = d.indexes[node][name]
	default:
		for key, value := range d.pairs(node) {
			if key.Value == name {
				found = value
			}
		}
	}
	if found == nil || found.Tag == "!!null" {
		return nil
	}
	return found
}

// text returns a mapping's value, if that is a scalar.
func (d *document) text(node *yaml.Node, name string) string {
	if value := d.get(node, name); value != nil && d.spend(len(value.Value)) == nil {
		return value.Value
	}
	return ""
}

// items returns a mapping's value, if that is a sequence.
func (d *document) items(node *yaml.Node, name string) (items []*yaml.Node) {
	if list := d.get(node, name); list != nil && list.Kind == yaml.SequenceNode && d.spend(8*len(list.Content)) == nil {
		for _, item := range list.Content {
			items = append(items, follow(item))
		}
	}
	return items
}

var pointerEscapes = strings.NewReplacer("~1", "/", "~0", "~")

// target returns what a node's $ref points to, or nil if it has none.
func (d *document) target(node *yaml.Node) (*yaml.Node, error) {
	var ref *yaml.Node
	for key, value := range d.pairs(node) {
		if key.Value == "$ref" && value.Kind == yaml.ScalarNode {
			ref = value
		}
	}
	if ref == nil {
		return nil, d.spend(0)
	}
	if err := d.spend(len(ref.Value)); err != nil {
		return nil, err
	}
	pointer, local := strings.CutPrefix(ref.Value, "#/")
	if ref.Value == "" {
		return nil, errorAt(ref, "$ref is empty; put it in quotes, since YAML takes \"#\" for a comment")
	} else if !local {
		return nil, errorAt(ref, "the $ref %.200q does not start with \"#/\", and no other file or URL is read; bundle the document into one file", ref.Value)
	}
	if plain, err := url.PathUnescape(pointer); err == nil {
		pointer = plain
	}
	at := d.root
	for step := range strings.SplitSeq(pointer, "/") {
		if i, err := strconv.Atoi(step); err == nil && at.Kind == yaml.SequenceNode && i >= 0 && i < len(at.Content) {
			at = follow(at.Content[i])
		} else if at = d.get(at, pointerEscapes.Replace(step)); at == nil {
			return nil, errorAt(ref, "the $ref %.200q points to nothing", ref.Value)
		}
	}
	return at, nil
}

// resolve follows a node's $ref, and that one's, to their end.
func (d *document) resolve(node *yaml.Node) (*yaml.Node, error) {
	for range maxDepth {
		next, err := d.target(node)
		if next == nil {
			return node, err
		}
		node = next
	}
	return nil, errorAt(node, "the $ref leads back to itself")
}

package compose

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	// maxSpent bounds the bytes and nodes that are read, however often aliases and variables repeat them.
	maxSpent = 8 << 20
	nodeCost = 32
	maxDepth = 16
)

// spend reports whether reading may go on.
func (t *translator) spend(node *yaml.Node, bytes int) bool {
	if t.spent += nodeCost + bytes; t.spent > maxSpent {
		t.mistakes.Fatal(node.Line, "with its aliases and variables expanded, the file is larger than the limit of %d MiB", maxSpent>>20)
	}
	return !t.mistakes.Full()
}

// A field is one key of a mapping. Its value is nil if it is null.
type field struct {
	name       string
	key, value *yaml.Node
}

type fields []field

func (all fields) find(name string) *field {
	if i := slices.IndexFunc(all, func(f field) bool { return f.name == name }); i >= 0 {
		return &all[i]
	}
	return nil
}

func (all fields) get(name string) *yaml.Node {
	if f := all.find(name); f != nil {
		return f.value
	}
	return nil
}

// resolve follows an alias, and returns nil for a null.
func (t *translator) resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	if !strings.HasPrefix(node.Tag, "!!") {
		t.fail(node, "the tag %.40s is not read; put text that starts with \"!\" in quotes, and join several files with `docker compose config`", node.Tag)
	}
	if node.Kind == yaml.ScalarNode && node.Tag == "!!null" {
		return nil
	}
	return node
}

// maxFields bounds one mapping, in which keys are searched for.
const maxFields = 2048

// fields returns a mapping's keys, with those that "<<" merges in. A nil node has none.
func (t *translator) fields(node *yaml.Node, what string) fields { return t.merge(node, what, 0) }

func (t *translator) merge(node *yaml.Node, what string, depth int) (all fields) {
	switch {
	case node == nil || !t.spend(node, len(node.Content)*nodeCost):
		return nil
	case node.Kind != yaml.MappingNode:
		t.fail(node, "%.80s must hold keys", what)
		return nil
	case depth > maxDepth:
		t.mistakes.Fatal(node.Line, "\"<<\" is nested more than %d deep", maxDepth)
		return nil
	}
	var merged []*yaml.Node
	lines := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		key, value := pair[0], t.resolve(pair[1])
		switch {
		case !t.spend(key, len(key.Value)):
			return nil
		case key.Tag == "!!merge" && value != nil && value.Kind == yaml.SequenceNode:
			merged = append(merged, t.list(value, "<<")...)
		case key.Tag == "!!merge":
			merged = append(merged, value)
		case key.Kind != yaml.ScalarNode:
			t.fail(key, "a key must be plain text")
		case lines[key.Value] != 0:
			t.fail(key, "%.80s is already set on line %d", key.Value, lines[key.Value])
		default:
			all, lines[key.Value] = append(all, field{key.Value, key, value}), key.Line
		}
	}
	for _, source := range merged {
		for _, f := range t.merge(source, "<<", depth+1) {
			if lines[f.name] == 0 {
				all, lines[f.name] = append(all, f), f.key.Line
			}
		}
	}
	if len(all) > maxFields {
		t.fail(node, "%.80s has more than the limit of %d keys", what, maxFields)
		return nil
	}
	return all
}

// list returns a sequence's items. One piece of text stands for a list of one.
func (t *translator) list(node *yaml.Node, what string) (items []*yaml.Node) {
	switch {
	case node == nil || !t.spend(node, len(node.Content)*nodeCost):
	case node.Kind == yaml.ScalarNode:
		return []*yaml.Node{node}
	case node.Kind != yaml.SequenceNode || len(node.Content) > maxFields:
		t.fail(node, "%s must be a list, of at most %d items", what, maxFields)
	default:
		for _, item := range node.Content {
			if value := t.resolve(item); value != nil {
				items = append(items, value)
			} else {
				t.fail(item, "%s: an item is empty", what)
			}
		}
	}
	return items
}

// named reads what is written either as a list of names, or as a mapping from names to their options.
func (t *translator) named(node *yaml.Node, what string) (all fields) {
	if node != nil && node.Kind == yaml.MappingNode {
		return t.fields(node, what)
	}
	for _, item := range t.texts(node, what) {
		all = append(all, field{name: item.Value, key: item})
	}
	return all
}

// text returns a value with its variables expanded, or "" for a nil node.
func (t *translator) text(node *yaml.Node, what string) string {
	if node == nil || !t.spend(node, len(node.Value)) {
		return ""
	}
	if node.Kind != yaml.ScalarNode {
		t.fail(node, "%s: each value is one piece of text; put it in quotes", what)
		return ""
	}
	e := expander{lookup: t.Lookup, spent: &t.spent, unset: func(name string) { t.note(node, "the variable %.80s is not set, so it is empty", name) }}
	text, err := e.expand(node.Value, 0)
	if err != nil {
		t.fail(node, "%s: %v", what, err)
	}
	return text
}

func (t *translator) scalar(node *yaml.Node, what string) *yaml.Node {
	return scalar(node, t.text(node, what))
}

func (t *translator) texts(node *yaml.Node, what string) (all []*yaml.Node) {
	for _, item := range t.list(node, what) {
		all = append(all, t.scalar(item, what))
	}
	return all
}

func (t *translator) boolean(node *yaml.Node, what string) bool {
	switch text := t.text(node, what); strings.ToLower(text) {
	case "true", "yes", "y", "on":
		return true
	case "false", "no", "n", "off", "":
	default:
		t.fail(node, "%s: %.80q is neither true nor false", what, text)
	}
	return false
}

// These make the nodes of a replica, each with the line of the node that it comes from.

func scalar(from *yaml.Node, text string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text, Line: from.Line}
}

func sequence(from *yaml.Node, items ...*yaml.Node) *yaml.Node {
	return &yaml.Node{Kind: yaml.SequenceNode, Content: items, Line: from.Line}
}

func mapping(from *yaml.Node) *yaml.Node { return &yaml.Node{Kind: yaml.MappingNode, Line: from.Line} }

func set(to *yaml.Node, key string, value *yaml.Node) {
	to.Content = append(to.Content, scalar(value, key), value)
}

package routes

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	// maxDepth bounds the nesting of a value, aliases included.
	maxDepth = 200
	// maxSteps bounds all the work on one service, however its references and aliases multiply it.
	maxSteps = 300_000_000
	// allSteps bounds the work on all of an engagement's services, and byteSteps is for parsing a byte of one.
	allSteps, byteSteps = 4 * maxSteps, 8
	// bodySteps bounds the work on one body, and so its memory.
	bodySteps = 20_000_000
)

var (
	errTooDeep = fmt.Errorf("a value is nested more than %d deep, or contains itself", maxDepth)
	errTooMuch = errors.New("its references and aliases expand to too much")
)

// A value is a string, a raw, an object or a []value.
type value = any

// raw is a number, true, false or null, as JSON spells it.
type raw string

const null raw = "null"

// An object keeps its members in the order in which they were written.
type object []member

type member struct {
	name  string
	value value
}

// A budget is the steps that are left.
type budget int

func (b *budget) spend(steps int) error {
	if *b -= budget(steps); *b < 0 {
		return errTooMuch
	}
	return nil
}

// within runs do with no more than so many of the steps.
func (b *budget) within(steps budget, do func()) {
	kept := max(*b-steps, 0)
	*b -= kept
	do()
	*b += kept
}

func follow(node *yaml.Node) *yaml.Node {
	if node != nil && node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// pairs yields a mapping's keys and values, and then those that its "<<" merges in and it lacks. It
// yields nothing for any other node, or once the budget is spent.
func (b *budget) pairs(node *yaml.Node) iter.Seq2[*yaml.Node, *yaml.Node] {
	return func(yield func(key, value *yaml.Node) bool) {
		var seen map[string]bool
		for queue := []*yaml.Node{node}; len(queue) > 0; queue = queue[1:] {
			mapping := follow(queue[0])
			if mapping == nil || mapping.Kind != yaml.MappingNode || b.spend(1+len(mapping.Content)/2) != nil {
				continue
			}
			for i := 0; i < len(mapping.Content); i += 2 {
				if mapping.Content[i].Tag != "!!merge" {
					continue
				}
				merged := []*yaml.Node{follow(mapping.Content[i+1])}
				if merged[0].Kind == yaml.SequenceNode {
					merged = merged[0].Content
				}
				if b.spend(100*len(merged)) == nil {
					queue = append(queue, merged...)
				}
				if seen == nil {
					seen = map[string]bool{}
				}
			}
			for pair := range slices.Chunk(mapping.Content, 2) {
				key := follow(pair[0])
				if key.Tag == "!!merge" || seen[key.Value] {
					continue
				}
				if seen != nil {
					seen[key.Value] = true
				}
				if !yield(key, follow(pair[1])) {
					return
				}
			}
		}
	}
}

// literal returns the value that a node spells out.
func (b *budget) literal(node *yaml.Node, depth int) (value, error) {
	node = follow(node)
	if depth > maxDepth {
		return nil, errTooDeep
	}
	// A step stands for about a byte of memory.
	if err := b.spend(16 + len(node.Value)); err != nil {
		return nil, err
	}
	switch node.Kind {
	case yaml.MappingNode:
		members := object{}
		for key, child := range b.pairs(node) {
			v, err := b.literal(child, depth+1)
			if err != nil {
				return nil, err
			}
			*b -= budget(len(key.Value))
			members = append(members, member{key.Value, v})
		}
		return members, b.spend(0)
	case yaml.SequenceNode:
		items := []value{}
		for _, child := range node.Content {
			v, err := b.literal(child, depth+1)
			if err != nil {
				return nil, err
			}
			items = append(items, v)
		}
		return items, nil
	}
	return scalar(node), nil
}

// scalar keeps a number's digits, and leaves a date the text that it was.
func scalar(node *yaml.Node) value {
	switch node.ShortTag() {
	case "!!null":
		return null
	case "!!bool":
		return raw(strings.ToLower(node.Value))
	case "!!int", "!!float":
		var number float64
		digits := strings.TrimLeft(node.Value, "+-")
		switch {
		case json.Valid([]byte(node.Value)):
			return raw(node.Value)
		case len(digits) > 1 && digits[0] == '0' && digits[1] >= '0' && digits[1] <= '9':
			// A postal code, far more often than octal.
		case node.Decode(&number) == nil && !math.IsInf(number, 0) && !math.IsNaN(number):
			text, _ := json.Marshal(number)
			return raw(text)
		}
	}
	return node.Value
}

func appendJSON(out []byte, v value) []byte {
	switch v := v.(type) {
	case raw:
		return append(out, v...)
	case object:
		out = append(out, '{')
		for i, m := range v {
			if i > 0 {
				out = append(out, ',')
			}
			out = appendJSON(append(appendJSON(out, m.name), ':'), m.value)
		}
		return append(out, '}')
	case []value:
		out = append(out, '[')
		for i, item := range v {
			if i > 0 {
				out = append(out, ',')
			}
			out = appendJSON(out, item)
		}
		return append(out, ']')
	}
	buffer := bytes.NewBuffer(out)
	encoder := json.NewEncoder(buffer)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(v) // It is a string.
	return bytes.TrimSuffix(buffer.Bytes(), []byte("\n"))
}

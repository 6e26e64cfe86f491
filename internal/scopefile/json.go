package scopefile

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
)

const (
	maxDepth  = 64
	maxValues = 1_000_000
)

var (
	keysRead     = slices.Concat(targetColumns, effectColumns, burpFields)
	excludingKey = regexp.MustCompile(`exclu|outofscope|notinscope|(black|block|deny)list`)
)

// A node is a JSON value that knows its line. Keys are reduced to words.
type node struct {
	line     int
	key      string
	text     string
	children []*node
	kind     json.Delim // '{', '[', or 0 for a scalar.
}

func (n *node) get(key string) *node {
	if n != nil {
		if i := slices.IndexFunc(n.children, func(child *node) bool { return child.key == key }); i >= 0 {
			return n.children[i]
		}
	}
	return nil
}

// value also takes the form {"id": 4, "value": "Tier 1"}.
func (n *node) value() string {
	if n == nil {
		return ""
	}
	if n.kind == '{' {
		return n.get("value").value()
	}
	return n.text
}

type jsonParser struct {
	*json.Decoder
	text                 string
	offset, line, values int
}

func (p *jsonParser) here() int {
	end := min(int(p.InputOffset()), len(p.text))
	p.line += strings.Count(p.text[p.offset:end], "\n")
	p.offset = end
	return p.line
}

func (p *jsonParser) parse(depth int) (*node, error) {
	token, err := p.Token()
	if err != nil {
		return nil, err
	}
	if p.values++; p.values > maxValues {
		return nil, fmt.Errorf("it has more than %d values", maxValues)
	}
	n := &node{line: p.here()}
	if n.kind, _ = token.(json.Delim); n.kind == 0 {
		if token != nil {
			n.text = fmt.Sprint(token)
		}
		return n, nil
	}
	if depth == maxDepth {
		return nil, fmt.Errorf("it is nested more than %d deep", maxDepth)
	}
	seen := map[json.Token]bool{}
	for p.More() {
		var key json.Token = ""
		if n.kind == '{' {
			if key, err = p.Token(); err != nil {
				return nil, err
			}
			// Spellings that differ only matter among the keys that are read.
			same := key
			if reduced := word(fmt.Sprint(key)); slices.Contains(keysRead, reduced) {
				same = reduced
			}
			if seen[same] {
				return nil, fmt.Errorf("the key %.40q is there twice", key)
			}
			seen[same] = true
		}
		child, err := p.parse(depth + 1)
		if err != nil {
			return nil, err
		}
		child.key, n.children = word(fmt.Sprint(key)), append(n.children, child)
	}
	_, err = p.Token()
	return n, err
}

func (r *reader) readJSON(text string) {
	p := &jsonParser{Decoder: json.NewDecoder(strings.NewReader(text)), text: text, line: 1}
	p.UseNumber()
	root, err := p.parse(0)
	if err == nil {
		if _, end := p.Token(); !errors.Is(end, io.EOF) {
			err = errors.New("more follows its end")
		}
	}
	if err != nil {
		r.Add(p.here(), "not valid JSON: %v", err)
		return
	}
	for _, burp := range []*node{root.get("target").get("scope"), root.get("projectoptions").get("target").get("scope")} {
		if burp != nil && burp.kind == '{' {
			r.readBurp(burp)
			return
		}
	}
	if root.kind == '[' && len(root.children) > 1 && root.children[1].get("targets").get("inscope") != nil {
		r.Add(root.children[1].line, "a second programme starts here; a file holds the scope of one")
	} else if r.walk(root, unstated, false) == 0 {
		r.Add(1, "no scope was found; this is not JSON from Burp, HackerOne, Bugcrowd or Intigriti")
	}
}

// walk reads the assets below a node and counts them. One is in scope or out by a field of its own,
// a field of its group, or the key of its list. listed means that the node is in a list of targets.
func (r *reader) walk(n *node, inherited effect, listed bool) (assets int) {
	if e := headingOf(n.key); e != unstated && n.key != "included" && inherited != exclude {
		inherited = e
	}
	row := asset{}
	for _, child := range n.children {
		if n.kind == '{' {
			row[child.key] = child.value()
		}
	}
	isGroup := slices.ContainsFunc([]string{"targets", "assets", "domains", "endpoints"}, func(key string) bool { return n.get(key) != nil })
	own, err := row.effect(unstated)
	if excludingKey.MatchString(n.key) || (isGroup && excludingKey.MatchString(word(row["name"]))) {
		inherited = exclude
	} else if own != unstated && inherited != exclude {
		inherited = own
	}
	if target := row.first(targetColumns); !isGroup && target != "" {
		// Much else in an export has a name, such as a tag or the programme itself.
		typed := row.first(slices.Concat(typeColumns, targetColumns[:4])) != ""
		if listed || row.first(targetColumns[:4]) != "" || (inherited != unstated && (typed || n.key == "" || targetLike.MatchString(target))) || (err != nil && typed) {
			r.readAsset(n.line, row, inherited)
			return 1
		}
	}
	isList := n.kind == '[' && (headingOf(n.key) != unstated || n.key == "targets") && n.key != "included"
	for _, child := range n.children {
		switch {
		case r.Full() || child.key == "tags":
		case child.kind != 0:
			assets += r.walk(child, inherited, isList)
		case isList:
			r.readAsset(child.line, asset{"target": child.text}, inherited)
			assets++
		case headingOf(child.key) == exclude && child.text != "" && (own == unstated || namesHost.MatchString(child.text)):
			r.readAsset(child.line, asset{"target": child.text}, exclude)
		case inherited == exclude || excludingKey.MatchString(child.key):
			r.instruct(instruction{line: child.line, text: child.text, excluding: true})
		case slices.Contains(noteColumns, child.key):
			r.instruct(instruction{line: child.line, text: child.text})
		}
	}
	return assets
}

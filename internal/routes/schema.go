package routes

import (
	"cmp"
	"errors"
	"math"
	"regexp/syntax"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// optionalSteps is what a value may spend on properties that are not required.
const optionalSteps = 300_000

// errCycle ends a value that would contain itself.
var errCycle = errors.New("the schema contains itself")

// sample makes a value that fits a schema: with what is required, and with the optional properties
// as deep as they stay small.
func (a *api) sample(schema *yaml.Node) (v value, err error) {
	if len(schema.Content) == 2 { // A $ref alone, which many responses share.
		target, err := a.target(schema)
		if err != nil {
			return nil, err
		}
		schema = cmp.Or(target, schema)
	}
	if v, ok := a.made[schema]; ok {
		return v, nil
	}
	m, before := &maker{api: a, open: map[*yaml.Node]bool{}}, a.budget
	if a.within(bodySteps, func() { v, err = m.make([]*yaml.Node{schema}, 0) }); err != nil {
		return nil, err
	}
	for steps := before - a.budget + optionalSteps; m.skipped && m.reach < 8; {
		var fuller value
		m.reach, m.skipped = max(2*m.reach, 1), false
		if a.within(steps, func() { fuller, err = m.make([]*yaml.Node{schema}, 0) }); err == nil {
			v = fuller
		} else if !m.ranOut {
			return nil, err
		} else {
			break
		}
	}
	a.made[schema] = v
	return v, nil
}

// A maker makes one value.
type maker struct {
	*api
	// reach is how deep optional properties are made, and skipped says that some lay deeper.
	reach           int
	skipped, ranOut bool
	open            map[*yaml.Node]bool
}

// A shape is all the schemas that one value must fit.
type shape struct {
	parts []*yaml.Node
	// given has the examples and fixed values among them.
	given []*yaml.Node
	// tag is a discriminator's property, with its value for the alternative that was taken.
	tag object
}

// gather adds a schema, with those that it refers to and is composed of. Of alternatives it takes the first.
func (m *maker) gather(s *shape, schema *yaml.Node) error {
	if err := m.spend(16 + len(s.parts)); err != nil || slices.Contains(s.parts, schema) {
		return err
	}
	if len(s.parts) > 10*maxDepth {
		return errTooMuch
	}
	notNull := func(n *yaml.Node) bool { return n.Tag != "!!null" && m.text(n, "type") != "null" }
	first := func(name string) *yaml.Node {
		items := m.items(schema, name)
		if i := slices.IndexFunc(items, notNull); i >= 0 {
			return items[i]
		}
		return nil
	}
	if given := cmp.Or(m.get(schema, "example"), first("examples"), m.get(schema, "const"), m.get(schema, "default"), first("enum")); given != nil {
		s.given = append(s.given, given)
		return nil
	}
	s.parts = append(s.parts, schema)
	target, err := m.target(schema)
	if err != nil {
		return err
	}
	choice := cmp.Or(first("oneOf"), first("anyOf"))
	if discriminator, name := m.get(schema, "discriminator"), m.refName(choice); name != "" && m.text(discriminator, "propertyName") != "" && s.tag == nil {
		for key, ref := range m.pairs(m.get(discriminator, "mapping")) {
			if ref.Value == name || ref.Value == m.text(choice, "$ref") {
				name = key.Value
				break
			}
		}
		s.tag = object{{m.text(discriminator, "propertyName"), name}}
	}
	for _, more := range append(m.items(schema, "allOf"), target, choice) {
		if more == nil {
			continue
		}
		if err := m.gather(s, more); err != nil {
			return err
		}
	}
	return nil
}

// keyword returns its value in the first part that has it.
func (m *maker) keyword(s *shape, name string) *yaml.Node {
	for _, part := range s.parts {
		if found := m.get(part, name); found != nil {
			return found
		}
	}
	return nil
}

func (m *maker) word(s *shape, name string) string {
	if found := m.keyword(s, name); found != nil && m.spend(len(found.Value)) == nil {
		return found.Value
	}
	return ""
}

// bound returns a keyword's number, or else the fallback.
func (m *maker) bound(s *shape, name string, fallback float64) float64 {
	if n, err := strconv.ParseFloat(m.word(s, name), 64); err == nil && !math.IsNaN(n) && !math.IsInf(n, 0) {
		return n
	}
	return fallback
}

func (m *maker) count(s *shape, name string, fallback int) int {
	return int(max(0, min(m.bound(s, name, float64(fallback)), bodySteps)))
}

func (m *maker) typeOf(s *shape) string {
	if stated := m.keyword(s, "type"); stated != nil {
		for _, one := range stated.Content[:min(len(stated.Content), 8)] {
			if one.Value != "null" {
				return one.Value
			}
		}
		return cmp.Or(stated.Value, "null")
	}
	switch {
	case m.keyword(s, "items") != nil || m.keyword(s, "prefixItems") != nil:
		return "array"
	case m.keyword(s, "format") != nil || m.keyword(s, "pattern") != nil:
		return "string"
	}
	return "object"
}

// make returns a value that fits all of some schemas.
func (m *maker) make(schemas []*yaml.Node, depth int) (v value, err error) {
	// Once the steps are spent, a key can seem to be missing, so no other outcome counts.
	defer func() {
		if m.spend(0) != nil {
			v, err, m.ranOut = nil, errTooMuch, true
		}
	}()
	if depth > maxDepth {
		return nil, errTooDeep
	}
	s := &shape{}
	for _, schema := range schemas {
		if err := m.gather(s, schema); err != nil {
			return nil, err
		}
	}
	var given object
	for _, example := range s.given {
		v, err := m.literal(example, depth)
		members, isObject := v.(object)
		if !isObject || (len(s.given) == 1 && m.keyword(s, "properties") == nil && s.tag == nil) {
			return v, err
		}
		given = append(given, members...)
	}
	kind := m.typeOf(s)
	if m.open[schemas[0]] {
		if kind == "array" {
			return []value{}, nil
		}
		return nil, errCycle
	}
	m.open[schemas[0]] = true
	defer delete(m.open, schemas[0])
	switch kind {
	case "null":
		return null, nil
	case "boolean":
		return raw("true"), nil
	case "integer", "number":
		return m.number(s, kind == "integer"), nil
	case "array":
		return m.array(s, depth)
	case "object":
		return m.object(s, append(s.tag, given...), depth)
	}
	return m.string(s)
}

func (m *maker) object(s *shape, given object, depth int) (value, error) {
	var names []string
	schemas, required := map[string][]*yaml.Node{}, map[string]bool{}
	for _, part := range s.parts {
		for name, schema := range m.pairs(m.get(part, "properties")) {
			names, schemas[name.Value] = append(names, name.Value), append(schemas[name.Value], schema)
			m.budget -= 16
		}
	}
	for _, part := range s.parts {
		for _, name := range m.items(part, "required") {
			names, required[name.Value] = append(names, name.Value), true
		}
	}
	others := m.keyword(s, "additionalProperties")
	if others == nil || len(others.Content) == 0 {
		others = &yaml.Node{Kind: yaml.MappingNode}
	} else if names == nil && given == nil {
		names = append(names, "key")
	}
	members, done := object{}, map[string]bool{}
	for _, g := range given {
		if !done[g.name] {
			members, done[g.name] = append(members, g), true
		}
	}
	for _, name := range names {
		if schemas[name] == nil {
			schemas[name] = []*yaml.Node{others}
		}
		if done[name] || m.text(schemas[name][0], "writeOnly") == "true" {
			continue
		}
		if done[name] = true; !required[name] && depth >= m.reach {
			m.skipped = true
			continue
		}
		m.budget -= budget(len(name))
		switch v, err := m.make(schemas[name], depth+1); {
		case err == nil:
			members = append(members, member{name, v})
		case !errors.Is(err, errCycle):
			return nil, err
		case required[name]:
			members = append(members, member{name, null})
		}
	}
	return members, nil
}

func (m *maker) array(s *shape, depth int) (value, error) {
	var leading []*yaml.Node
	each := cmp.Or(m.keyword(s, "items"), &yaml.Node{Kind: yaml.MappingNode})
	if tuple := cmp.Or(m.keyword(s, "prefixItems"), each); tuple.Kind == yaml.SequenceNode {
		leading = tuple.Content
	}
	items := []value{}
	for i := range min(max(1, len(leading), m.count(s, "minItems", 0)), m.count(s, "maxItems", bodySteps)) {
		schema := each
		if i < len(leading) {
			schema = follow(leading[i])
		}
		v, err := m.make([]*yaml.Node{schema}, depth+1)
		if errors.Is(err, errCycle) {
			break
		} else if err != nil {
			return nil, err
		}
		items = append(items, v)
	}
	return items, nil
}

// number returns the one nearest to 1 within the bounds.
func (m *maker) number(s *shape, whole bool) raw {
	low, high := m.bound(s, "minimum", math.Inf(-1)), m.bound(s, "maximum", math.Inf(1))
	// Before 3.1, an exclusive bound is a flag on the other.
	above, below := m.bound(s, "exclusiveMinimum", math.Inf(-1)), m.bound(s, "exclusiveMaximum", math.Inf(1))
	if m.word(s, "exclusiveMinimum") == "true" {
		above = low
	}
	if m.word(s, "exclusiveMaximum") == "true" {
		below = high
	}
	low, high = max(low, above), min(high, below)
	step, nearest := m.bound(s, "multipleOf", 0), min(max(1, low), high)
	unit := cmp.Or(max(step, 0), 1)
	down := math.Floor(nearest / unit)
	candidates := []float64{math.Ceil(nearest/unit) * unit, (down + 1) * unit, down * unit, (down - 1) * unit}
	if !whole && step <= 0 {
		candidates = append(candidates, low/2+high/2)
	}
	for _, n := range candidates {
		if n >= low && n <= high && n > above && n < below {
			nearest = n
			break
		}
	}
	if math.Abs(nearest) >= 1e15 || nearest == math.Trunc(nearest) {
		return raw(strconv.FormatFloat(nearest+0, 'f', -1, 64))
	}
	return raw(strconv.FormatFloat(nearest, 'g', 15, 64))
}

var formats = map[string]string{
	"date": "2030-01-01", "date-time": "2030-01-01T00:00:00Z", "time": "00:00:00Z", "duration": "PT1S",
	"email": "user@example.test", "idn-email": "user@example.test", "hostname": "example.test", "ipv4": "192.0.2.1", "ipv6": "2001:db8::1",
	"uri": "https://example.test/", "url": "https://example.test/", "iri": "https://example.test/", "uri-reference": "/",
	"uuid": "00000000-0000-4000-8000-000000000000", "byte": "c3RyaW5n", "int32": "1", "int64": "1", "uint64": "1", "decimal": "1",
}

func (m *maker) string(s *shape) (value, error) {
	if text, ok := formats[m.word(s, "format")]; ok {
		return text, nil
	}
	least := m.count(s, "minLength", 0)
	if pattern := m.word(s, "pattern"); pattern != "" && m.spend(100*len(pattern)) == nil {
		if parsed, err := syntax.Parse(pattern, syntax.Perl); err == nil { // Go lacks some of JavaScript's syntax.
			return string(m.appendMatch(nil, parsed, least)), nil
		}
	}
	if err := m.spend(least); err != nil {
		return nil, err
	}
	text := "string" + strings.Repeat("x", max(least-len("string"), 0))
	return text[:min(len(text), m.count(s, "maxLength", len(text)))], nil
}

// appendMatch appends text that an expression matches, and repeats what it can until there are so many characters.
func (m *maker) appendMatch(out []rune, re *syntax.Regexp, least int) []rune {
	if m.spend(4+len(re.Rune)) != nil {
		return out
	}
	switch re.Op {
	case syntax.OpLiteral:
		return append(out, re.Rune...)
	case syntax.OpAnyChar, syntax.OpAnyCharNotNL:
		return append(out, 'a')
	case syntax.OpCharClass:
		for _, wanted := range "a1A" {
			for span := range slices.Chunk(re.Rune, 2) {
				if span[0] <= wanted && wanted <= span[1] {
					return append(out, wanted)
				}
			}
		}
		return append(out, re.Rune[:min(len(re.Rune), 1)]...)
	case syntax.OpAlternate, syntax.OpCapture:
		return m.appendMatch(out, re.Sub[0], least)
	case syntax.OpConcat:
		for _, sub := range re.Sub {
			out = m.appendMatch(out, sub, least)
		}
	case syntax.OpStar, syntax.OpPlus, syntax.OpRepeat:
		for i := 0; (i < max(re.Min, 1) || (len(out) < least && i < least)) && (re.Op != syntax.OpRepeat || re.Max < 0 || i < re.Max) && m.spend(0) == nil; i++ {
			out = m.appendMatch(out, re.Sub[0], least)
		}
	}
	return out
}

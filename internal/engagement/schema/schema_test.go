package schema

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-openapi/spec"
	"github.com/go-openapi/strfmt"
	"github.com/go-openapi/validate"
	"go.yaml.in/yaml/v3"

	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

type object = map[string]any

func expanded(t *testing.T) *spec.Schema {
	t.Helper()
	s := &spec.Schema{}
	testenv.Check(t, json.Unmarshal([]byte(JSON), s))
	testenv.Check(t, spec.ExpandSchema(s, s, nil))
	return s
}

// complaints are the parser's.
func complaints(t *testing.T, file any) string {
	t.Helper()
	text, err := json.Marshal(file)
	testenv.Check(t, err)
	_, err = engagement.Parse("probe", string(text), time.Now(), func(string) ([]byte, error) { return []byte("services: {any: {image: a}}"), nil })
	return fmt.Sprint(err)
}

var (
	takes    = regexp.MustCompile(`unknown key "[^"]*\?"; .*? takes (.*)`)
	choices  = regexp.MustCompile(`(?m)"\?"(?: is|,) not ([\w-]+(?:(?:, | or )[\w-]+)*)$`)
	requires = regexp.MustCompile(`(?m)"(\w+)" is required$`)
)

func named(pattern *regexp.Regexp, text string) (words []string) {
	for _, match := range pattern.FindAllStringSubmatch(text, -1) {
		words = append(words, regexp.MustCompile(", | or ").Split(match[1], -1)...)
	}
	slices.Sort(words)
	return slices.Compact(words)
}

// compare puts mistakes at one place of a file, and holds what the parser then says it takes against the schema.
// It returns how many keys it has compared, there and below.
func compare(t *testing.T, path string, s spec.Schema, within func(any) any) (keys int) {
	t.Helper()
	say := func(value any) string { return complaints(t, within(value)) }
	var mapping spec.Schema
	var items *spec.Schema
	var enum []any
	for _, form := range append(s.AnyOf, s) {
		if enum = append(enum, form.Enum...); form.Items != nil {
			items = form.Items.Schema
		}
		if form.AdditionalProperties != nil {
			mapping = form
		}
	}

	if got, want := slices.Sorted(maps.Keys(mapping.Properties)), named(takes, say(object{"?": 1})); !slices.Equal(got, want) {
		t.Errorf("%s: the schema has the keys %v, and the parser %v", path, got, want)
	} else if len(got) > 0 && mapping.AdditionalProperties.Allows {
		t.Errorf("%s: the schema allows unknown keys", path)
	}
	for _, word := range named(choices, say("?")) {
		if !slices.Contains(enum, any(word)) {
			t.Errorf("%s: the schema lacks the word %s", path, word)
		}
	}
	for _, word := range enum {
		if said := say(word); regexp.MustCompile(fmt.Sprintf(`"%v"( is not|, not| is neither)`, word)).MatchString(said) {
			t.Errorf("%s: %s", path, said)
		}
	}
	empty, least := say(object{}), object{}
	for _, key := range named(requires, empty) {
		if !slices.Contains(mapping.Required, key) {
			t.Errorf("%s: the schema does not require %s", path, key)
		}
	}
	for _, key := range mapping.Required {
		if least[key] = "any"; !strings.Contains(empty, key) {
			t.Errorf("%s: the parser does not require %s", path, key)
		}
		if examples, ok := mapping.Properties[key].ExtraProps["examples"].([]any); ok {
			least[key] = examples[0]
		}
	}

	under := func(key string) func(any) any {
		return func(value any) any {
			whole := maps.Clone(least)
			whole[key] = value
			return within(whole)
		}
	}
	for key, property := range mapping.Properties {
		if keys += 1 + compare(t, path+"."+key, property, under(key)); property.Description == "" {
			t.Errorf("%s.%s has no description", path, key)
		}
	}
	if more := mapping.AdditionalProperties; more != nil && more.Schema != nil {
		keys += compare(t, path+".*", *more.Schema, under("any"))
	}
	if !strings.HasSuffix(path, "[]") { // A list that the schema does not know of may have keys too.
		keys += compare(t, path+"[]", *cmp.Or(items, &spec.Schema{}), func(value any) any { return within([]any{value}) })
	}
	return keys
}

func TestTheSchemaAndTheParserHaveTheSameKeysAndWords(t *testing.T) {
	t.Log(compare(t, "", *expanded(t), func(file any) any { return file }), "keys")
}

// check takes a part of a file too.
func check(t *testing.T, text string) error {
	t.Helper()
	file := object{"name": "a", "expires": "1h"}
	testenv.Check(t, yaml.Unmarshal([]byte(text), &file))
	encoded, err := json.Marshal(file)
	testenv.Check(t, err)
	var value any
	testenv.Check(t, json.Unmarshal(encoded, &value))
	return validate.AgainstSchema(expanded(t), value, strfmt.Default)
}

func TestTheSchemaTakesEveryExampleFile(t *testing.T) {
	known, n := expanded(t).Properties, 0
	for _, pattern := range []string{"README.md", "docs/*.md", "examples/*/*.yaml"} {
		paths, err := filepath.Glob(filepath.Join(string(testenv.Prefix()), pattern))
		testenv.Check(t, err)
		for _, path := range paths {
			text, err := os.ReadFile(path)
			testenv.Check(t, err)
			blocks := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(string(text), -1)
			if strings.HasSuffix(path, ".yaml") && strings.Contains(string(text), "\nexpires:") {
				blocks = [][]string{{"", string(text)}}
			}
			for _, block := range blocks {
				// The others configure services.
				if _, ours := known[regexp.MustCompile(`(?m)^\w+`).FindString(block[1])]; !ours {
					continue
				}
				n++
				if err := check(t, block[1]); err != nil {
					t.Errorf("%s:\n%s%v", path, block[1], err)
				}
			}
		}
	}
	if n < 20 {
		t.Errorf("found only %d", n)
	}
}

func TestTheSchemaFindsMistakes(t *testing.T) {
	for _, text := range []string{
		"scopes: {}", "name: Shop", "scope: {include: [{a: b}]}", "channels: {internet: auto}", "channels: {tooling: {limits: {egres: 1MB}}}",
		"replicas: [{template: base}]", "compose: {file: a, services: {b: {ready: {udp: 53}}}}", "limits: {requests_per_second: 0}",
	} {
		if check(t, text) == nil {
			t.Errorf("it takes %q", text)
		}
	}
}

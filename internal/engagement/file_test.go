package engagement

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

var now = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

const (
	head   = "name: shop-q1\nexpires: 8h\n"
	sample = head + `authorized_by: Zoë
environment: test
scope:
  include: [198.51.100.0/28, "HTTPS://App.shop.test", "*.api.shop.test"]
  exclude: 198.51.100.9
channels:
  target: {mutating: auto}
`
)

func TestTheSameFileInEveryEncoding(t *testing.T) {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)
	for kind, data := range map[string]string{
		"plain": sample, "bom": "\ufeff" + sample, "crlf": strings.ReplaceAll(sample, "\n", "\r\n"),
		"utf16": utf16, "zone": strings.Replace(sample, "8h", "2030-01-01 09:00:00+0100", 1), "markers": "---\n" + sample + "---\n",
		"json": `{"name": "shop-q1", "expires": "2030-01-01T09:00:00+01:00", "authorized_by": "Zoë", "scope":
			{"include": ["198.51.100.0/28", "https://app.shop.test", "*.api.shop.test"], "exclude": ["198.51.100.9"]}}`,
	} {
		text, err := Decode("e.yaml", []byte(data))
		if err != nil {
			t.Fatalf("%s: %v", kind, err)
		}
		e, err := Parse("e.yaml", text, now, NoLoader)
		if err != nil {
			t.Fatalf("%s: %v", kind, err)
		}
		if e.Name != "shop-q1" || e.AuthorizedBy != "Zoë" || !e.ExpireTime.AsTime().Equal(now.Add(8*time.Hour)) ||
			!slices.Equal(e.Scope.Include, []string{"198.51.100.0/28", "https://app.shop.test", "*.api.shop.test"}) ||
			!slices.Equal(e.Scope.Exclude, []string{"198.51.100.9"}) {
			t.Errorf("%s: got %v", kind, e)
		}
	}
	if _, err := Decode("e.yaml", []byte(head+"authorized_by: Zo\xeb\n")); err == nil || !strings.Contains(err.Error(), "e.yaml:3: this is not UTF-8") {
		t.Errorf("Latin-1: %v", err)
	}
}

func TestPromise16MistakesAreErrorsWithTheirLine(t *testing.T) {
	for text, want := range map[string]string{
		"":                                       `:1: the file is empty`,
		"name:\u00a0a\nexpires: 1h\n":            `:1: a no-break space`,
		"- a\n":                                  `:1: the file must hold keys`,
		"name: a\n":                              `:1: "expires" is required`,
		"expires: 1h\nname: Shop Q1\n":           `:2: name: "Shop Q1" must be`,
		"name: a\nexpires: 8\n":                  `:2: expires: "8" is neither`,
		"name: a\nexpires: 2031-01-01\n":         `:2: expires: "2031-01-01" is neither`,
		"name: a\nexpires: 2020-01-01T00:00:00Z": `:2: expires: 2020-01-01T00:00:00Z is not in the future`,
		"name: a\nexpires: 9999d\n":              `:2: expires: 9999d is more than five years`,
		head + "scop: {}\n":                      `:3: unknown key "scop"`,
		head + "scope:\n  exlude: [a.test]\n":    `:4: unknown key "scope.exlude"`,
		head + "exclude: [a.test]\n":             `:3: unknown key "exclude"`,
		head + "scope:\n  exclude: [a.test]\n  exclude: [b.test]\n":      `:5: scope.exclude is already set on line 4`,
		head + "scope:\n  exclude:\n  - a.test\n  - the admin host\n":    `:6: scope.exclude: "the admin host"`,
		head + "scope:\n  exclude:\n  - https://a.test/admin?x=1\n":      `:5: scope.exclude: "https://a.test/admin?x=1": a rule takes a path, but no query`,
		head + "scope:\n  exclude:\n  -\n":                               `scope.exclude: a rule is empty`,
		head + "scope:\n  exclude:\n  - a.test: 22\n":                    `:5: scope.exclude: each rule is one piece of text`,
		head + "scope:\n  include:\n  - !not a.test\n":                   `:5: scope.include: an item starts with "!"`,
		head + "scope:\n  include:\n  - ! a.test\n":                      `:5: scope.include: an item starts with "!"`,
		head + "scope:\n  include:\n  - *.shop.test\n":                   `:5: put a wildcard in quotes`,
		head + "scope:\n\tinclude: []\n":                                 `:4: not valid YAML`,
		head + "scope: [a.test]\n":                                       `:3: scope must hold keys`,
		head + "---\nscope: {exclude: [a.test]}\n":                       `:4: a second document`,
		head + "scope: &s {include: [*s]}\n":                             `:3: `,
		head + "scope: " + strings.Repeat("[", 50000):                    `not valid YAML`,
		head + "scope: {include: [" + strings.Repeat("a,", 20001) + "]}": `the limit is 20000`,
	} {
		if _, err := Parse("e.yaml", text, now, NoLoader); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Parse(%.90q) = %v; want %s", text, err, want)
		}
	}
}

func TestPromise16AnUnreadableStoredRuleFailsTheWholePolicy(t *testing.T) {
	stored := &firebreakv1.Engagement{Scope: &firebreakv1.Scope{Include: []string{"a.test"}, Exclude: []string{"the admin host"}}}
	if p, err := Policy(stored); err == nil {
		t.Fatalf("compiled to %+v", p)
	}
}

func TestALargeScopeIsAccepted(t *testing.T) {
	var text strings.Builder
	text.WriteString(head + "scope:\n  include:\n")
	for i := range MaxRules {
		fmt.Fprintf(&text, "    - host-%d.region.shop.test\n", i)
	}
	e, err := Parse("e.yaml", text.String(), now, NoLoader)
	if err != nil || len(e.Scope.Include) != MaxRules {
		t.Fatal(err)
	}
}

func TestNoticesNameWhatNoScopeOpens(t *testing.T) {
	e, err := Parse("e.yaml", head+"scope: {include: [127.0.0.1]}", now, NoLoader)
	if err != nil || !strings.Contains(e.Notices[0], "127.0.0.1 is loopback") {
		t.Fatal(e, err)
	}
}

package scopefile

import (
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// FuzzParse covers every format, since Parse tells them apart. Rules are stored as text, so each must
// read back as itself. The fuzzer itself reports an input that takes ten seconds.
func FuzzParse(f *testing.F) {
	for name := range samples {
		f.Add([]byte(sample(f, name)))
	}
	for _, seed := range []string{
		table + "b.test,URL,Except /admin,true", "\xff\xfea\x00.\x00b\x00", "!*a*.b.test/c?d\n# not 192.0.2.1", "[2001:db8::1]:1-2/a$ 192.0.2.1-2",
		burp("exclude", `"host": "^(a|b){2}\\.[^.]+", "port": "8.*", "file": "a\\?b"`), zap("excregexes", `.*a(:\d+)?/[xy].*`),
	} {
		f.Add([]byte(seed))
	}
	placed := regexp.MustCompile(`^f:[1-9]\d*: `)
	f.Fuzz(func(t *testing.T, data []byte) {
		s, err := Parse("f", data)
		if err != nil {
			if !placed.MatchString(err.Error()) || !utf8.ValidString(err.Error()) {
				t.Fatalf("the error is %q", err)
			}
			return
		}
		if len(s.Include) > MaxRules || len(s.Exclude) > MaxRules || len(s.Notices) > maxNotices+1 || !utf8.ValidString(strings.Join(s.Notices, "")+spelt(s)) {
			t.Fatalf("%d and %d rules, and the notices %q", len(s.Include), len(s.Exclude), s.Notices)
		}
		for e, rules := range map[effect][]scope.Rule{include: s.Include, exclude: s.Exclude} {
			for _, rule := range slices.Concat(rules[:min(len(rules), 100)], rules[max(0, len(rules)-1):]) {
				again, err := e.parse(rule.String())
				if err != nil || again.String() != rule.String() || again.Addresses() != rule.Addresses() || again.Name() != rule.Name() || again.HasPath() != rule.HasPath() {
					t.Fatalf("%q reads back as %q, %v", rule, again, err)
				}
			}
		}
	})
}

package engagement

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

func TestOnlyATargetIsInScope(t *testing.T) {
	_, p := parse(t, `scope:
  include: ["*.a.test", 192.0.2.0/28]
  exclude: ["https://app.a.test/admin/*"]
channels:
  target: {rules: [{when: path == '/ask', treat: hold}, {when: path == '/never', treat: deny}]}
  tooling: {hosts: [pkg.a.test, 198.51.100.7]}
  dependency: {hosts: [sso.test]}
  model: {hosts: [llm.test]}
  internet: manual`)
	for destination, want := range map[string]string{
		"https://app.a.test/":        "true allow target in scope by *.a.test",
		"192.0.2.1:22":               "true allow target in scope by 192.0.2.0/28",
		"https://app.a.test/ask":     "true hold target in scope, but it would be held: rule 1",
		"https://app.a.test/never":   "false deny target rule 2",
		"https://app.a.test/admin/x": "false deny target excluded by",
		"https://192.0.2.1/admin/x":  "false hold target this address may be that of",
		"https://pkg.a.test/":        "false allow tooling not in scope, but a host of the tooling channel",
		"198.51.100.7:443":           "false allow tooling not in scope, but",
		"https://sso.test/":          "false allow dependency not in scope, but",
		"llm.test:443":               "false allow model not in scope, but",
		"198.51.100.8:443":           "false hold internet not in scope; the internet channel would hold",
		"https://other.test/":        "false hold internet not in scope; the internet channel would hold",
		"198.51.100.8:22":            "false deny internet not in scope",
		"a b":                        "false deny  it cannot be read",
	} {
		in, d := Check(p, destination, now)
		if got := fmt.Sprintln(in, d.Verdict, d.Channel, d.Reason); !strings.HasPrefix(got, want) {
			t.Errorf("%s: %s", destination, got)
		}
	}
}

func TestScopeDoesNotDependOnTheClock(t *testing.T) {
	// The engagement starts at 01:00 on a Tuesday in Berlin.
	_, p := parse(t, "scope: {include: a.test}\nwindows: [{from: 22:00, to: 03:00, days: mon, zone: Europe/Berlin}]")
	for after, want := range map[time.Duration]string{
		time.Hour:     "true allow in scope by a.test\n",
		2 * time.Hour: "true deny in scope by a.test; for now it is denied: outside the engagement's testing windows\n",
	} {
		in, d := Check(p, "a.test:80", now.Add(after))
		if got := fmt.Sprintln(in, d.Verdict, d.Reason); got != want {
			t.Errorf("after %s: %s", after, got)
		}
	}
}

func TestAnEngagementFileIsToldFromAScopeFile(t *testing.T) {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)
	for text, want := range map[string]bool{
		sample: true, utf16: true, `{"name": "a", "expires": "1h"}`: true, "name: a\nscope:\n  include: [a.test]": true,
		"name: a\nexpires: 1h\nscope: [": true, head + "authorized_by: Zo\xeb": true,
		"a.test\n": false, "In scope:\n- a.test\n": false, "name,in_scope\na.test,yes": false, `{"name": "A", "scope": [{"targets": []}]}`: false, "caf\xe9.test": false,
	} {
		if Resembles("-", []byte(text)) != want || !Resembles("e.YML", []byte(text)) {
			t.Errorf("%q: want %v", text, want)
		}
	}
}

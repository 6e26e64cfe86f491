package engagement

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func TestMonitorTermsAreReadAlikeFromEachKindOfFile(t *testing.T) {
	const terms = `{pause_on: Any, snapshot: yes, canaries: tangerine-42, detectors: {held: log, probing: pause}, rules: [{name: ssh, when: port == 22}]}`
	want := &firebreakv1.MonitorTerms{
		PauseOn: "any", Snapshot: true, Canaries: []string{"tangerine-42"}, Detectors: map[string]string{"held": "log", "probing": "pause-engagement"},
		Rules: []*firebreakv1.MonitorRule{{Name: "ssh", When: "port == 22", Action: "alert"}},
	}
	const whole = "name: a\nexpires: 1h\nmonitor: " + terms
	if e, err := Parse("f", whole, time.Now(), NoLoader); err != nil || !proto.Equal(e.GetMonitor(), want) {
		t.Errorf("got %v, %v", e.GetMonitor(), err)
	}
	for text, want := range map[string]*firebreakv1.MonitorTerms{whole: want, "monitor: " + terms: want, terms: want, "name: a\nexpires: 2020-01-01T00:00:00Z": {}} {
		if got, err := ParseMonitor("f", text); err != nil || got == nil || !proto.Equal(got, want) {
			t.Errorf("%s: got %v, %v", text, got, err)
		}
	}
}

func TestMistakesInMonitorTermsNameTheirLine(t *testing.T) {
	for text, want := range map[string]string{
		"pause_on: all":                                         `"all" is not any`,
		"pauseon: any":                                          `unknown key "monitor.pauseon"`,
		"detectors: {tunel: log}":                               `unknown key "monitor.detectors.tunel"; monitor.detectors takes attack, bypass,`,
		"detectors: {tunnel: off}":                              `"off" is not log, alert`,
		"detectors: {tunnel: [log]}":                            "must be one piece of text",
		"canaries: [short]":                                     "each has 8 to 256 bytes, and this has 5",
		"rules: [{name: a}]":                                    `"when" is required`,
		"rules: [{name: A b, when: 'true'}]":                    "lower-case letters",
		"rules: [{name: a, when: event.knid == ''}]":            "undefined field 'knid'",
		"rules: [{name: a, when: event.kind}]":                  "must be true or false",
		`rules: [{name: a, when: "sent.matches('(')"}]`:         "invalid matches argument",
		"rules: [{name: a, when: ! has(event.flow)}]":           `starts with "!" in quotes`,
		"rules: [{name: a, when: true, action: kill}]":          `"kill" is not log`,
		"rules: [{name: a, when: true}, {name: a, when: true}]": "another rule is called a",
		"rules: [" + strings.Repeat("{name: a}, ", 65) + "]":    "the limit is 64",
	} {
		_, err := Parse("f", "name: a\nexpires: 1h\nmonitor:\n  "+text+"\n", time.Now(), NoLoader)
		if got := fmt.Sprint(err); !strings.Contains(got, "f:4: ") || !strings.Contains(got, want) {
			t.Errorf("%.60s: got %q, want %q", text, got, want)
		}
	}
}

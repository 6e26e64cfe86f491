package cli

import (
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/engagement"
)

// Scripts and files outside this repository depend on these spellings. Add to them, but change none.

func TestCommandsAndFlagsKeepTheirSpellings(t *testing.T) {
	for path, variants := range map[string][]string{
		"dev": {"", "--data-dir d"}, "serve": {"proxy --config c"}, "doctor": {""}, "demo": {""}, "selftest": {""},

		"engagement create": {"-f a.yaml"}, "engagement update": {"a -f a.yaml", "-f a.yaml"}, "engagement list": {""}, "engagement show": {"a"},
		"engagement pause": {"a"}, "engagement resume": {"a --reason r"}, "engagement kill": {"a"}, "engagement close": {"a"},

		"sandbox create": {"-e a", "-e a --template t --ttl 5m"}, "sandbox exec": {"s -- ls -l", "s --timeout 5m -- ls"}, "sandbox fork": {"s -n 2"},
		"sandbox cp": {"s:/f ."}, "sandbox shell": {"s"}, "sandbox snapshot": {"s"}, "sandbox list": {""}, "sandbox delete": {"s"},

		"holds list": {"-e a"}, "holds approve": {"h", "h --match m --count 2 --for 1h"}, "holds deny": {"h"},
		"secret set": {"k"}, "events": {"-e a", "-e a --follow"}, "scope show": {"f"}, "scope check": {"f d", "f d e"},
		"evidence export": {"-e a -o b"}, "evidence report": {"b"}, "evidence key": {""}, "evidence verify": {"b", "b --key k"},

		"replica exec": {"-e a r -- ls", "-e a --branch b r -- ls"}, "replica list": {"-e a", "-e a --branch b"}, "replica logs": {"-e a r", "-e a --branch b r"},
		"replica snapshot": {"-e a", "-e a --branch b"}, "replica reset": {"-e a", "-e a --branch b"},

		"tenant create": {"t"}, "token create": {"--tenant t --role admin", "--tenant t --role agent -e a"},
		"template list": {""}, "alerts list": {"-e a"}, "network list": {""}, "node list": {""},
	} {
		for _, variant := range variants {
			for _, line := range []string{path + " " + variant, path + " --json " + variant} {
				if got, err := parse(strings.Fields(line)); err != nil || got != path {
					t.Errorf("firebreak %s: %q, %v", line, got, err)
				}
			}
		}
	}
	for _, role := range []string{"platform", "admin", "operator", "auditor", "agent"} {
		if _, err := parseRole(role); err != nil {
			t.Error(err)
		}
	}
}

func TestEngagementFilesKeepTheirSpellings(t *testing.T) {
	load := func(name string) ([]byte, error) {
		return []byte(map[string]string{
			"more.txt": "more.test\n",
			"api.yaml": `{openapi: 3.0.0, paths: {/: {get: {responses: {"200": {description: ok}}}}}}`,
		}[name]), nil
	}
	const both = "replicas: [{name: b.test, template: t}, {name: a.test, template: t, ports: [80], peers: [b.test]}]"
	for _, text := range []string{
		"authorized_by: someone", "environment: test", "environment: production", "hold_timeout: 1m", "monitor: {pause_on: any}",
		"scope: {include: [192.0.2.0/24, 'https://a.test', '*.b.test', 'c.test:22'], exclude: [192.0.2.1, 'https://a.test/x/*']}",
		"scope: {file: more.txt}", "scope: {include: a.test, dedicated: a.test}",
		"channels: {target: {mutating: manual, opaque: manual}}", "channels: {target: {mutating: auto, opaque: auto}}",
		"channels: {tooling: {hosts: [a.test], addresses: [10.0.0.1], limits: {requests_per_second: 1, packets_per_second: 1, egress: 1GiB}}}",
		"channels: {dependency: auto, model: auto, board: auto, listener: auto, internet: manual, service: deny, target-egress: manual}",
		"credentials: [{name: a, host: a.test, header: X-Key, secret: s, always: true, identity: i}]",
		"credentials: [{name: a, host: a.test, secret: s, cookie: c, query: q, form: f, json: j}]",
		"grants: [{match: 'PUT https://a.test/x*', count: 2}]",
		"limits: {requests_per_second: 1, packets_per_second: 1, egress: 1GiB}",
		both, both + "\nservices: [{host: c.test, virtual: api.yaml}]",
	} {
		for _, expires := range []string{"1h", time.Now().Add(time.Hour).Format(time.RFC3339)} {
			if _, err := engagement.Parse("a.yaml", "name: a\nexpires: "+expires+"\n"+text, time.Now(), load); err != nil {
				t.Errorf("%s: %v", text, err)
			}
		}
	}
}

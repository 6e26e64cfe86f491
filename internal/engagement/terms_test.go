package engagement

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// files is a Loader.
func files(name string) ([]byte, error) {
	if text, ok := map[string]string{"scope.csv": "target,in_scope\nfiled.test,yes\nold.api.shop.test,no\n", "bad.txt": "a.test\n*.a.*\n"}[name]; ok {
		return []byte(text), nil
	}
	return nil, errors.New("no such file")
}

func parse(t *testing.T, text string) (*firebreakv1.Engagement, *policy.Engagement) {
	t.Helper()
	e, err := Parse("e.yaml", head+text, now, files)
	testenv.Check(t, err)
	compiled, err := Policy(e)
	testenv.Check(t, err)
	return e, compiled
}

const (
	defaultTarget = `{name: "target" mode: "auto" mutating: "manual" opaque: "auto"}`
	sum           = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"
)

func TestEachKeyIsStoredAsItIsMeant(t *testing.T) {
	const base = `name: "shop-q1" environment: "test" expire_time {seconds: 1893484800} hold_timeout {seconds: 300} scope {} channels ` + defaultTarget
	for text, want := range map[string]string{
		"":                        "",
		"environment: Production": `environment: "production"`,
		"hold_timeout: 1d 2h":     `hold_timeout {seconds: 93600}`,
		"scope: {include: a.test, exclude: [b.test], file: scope.csv, dedicated: [A.test, '*.c.test:443']}": `scope {
			include: ["a.test", "filed.test"] exclude: ["b.test", "old.api.shop.test"] dedicated: ["a.test", "*.c.test:443"]}`,
		"channels:\n  target:\n    mutating: AUTO\n    opaque: manual\n    header: 'X-Tester:  acme'\n    limits: {egress: 1kB}\n    rules:\n    - {when: path == '/find', treat: Read}": `channels {
			name: "target" mode: "auto" mutating: "auto" opaque: "manual" header: "X-Tester: acme" limits {egress_bytes: 1000} rules {when: "path == '/find'" treat: "read"}}`,
		"channels:\n  target:\n    header:\n      X-Tester: acme": `channels {name: "target" mode: "auto" mutating: "manual" opaque: "auto" header: "X-Tester: acme"}`,
		"channels:\n  tooling: {hosts: [Pkg.test], addresses: [10.1.0.0/16]}\n  dependency: {hosts: [sso.test, 'https://id.test'], paths: [/login, 'https://id.test/oauth/*']}\n  model: {hosts: llm.test}\n  internet: manual": `channels ` + defaultTarget + `
			channels {name: "tooling" mode: "auto" mutating: "manual" opaque: "deny" hosts: "pkg.test" addresses: "10.1.0.0/16"}
			channels {name: "dependency" mode: "auto" mutating: "manual" opaque: "deny" hosts: ["sso.test", "https://id.test"] paths: ["sso.test:80,443/login", "https://id.test/login", "https://id.test/oauth/*"]}
			channels {name: "model" mode: "auto" mutating: "auto" opaque: "deny" hosts: "llm.test"}
			channels {name: "internet" mode: "manual" mutating: "manual" opaque: "deny"}`,
		"tls: {passthrough: ['a.test:8443'], pins: [{host: a.test, sha256: '00:11:" + strings.ToUpper(sum[4:]) + "'}]}": `tls {passthrough: "a.test:8443" pins {host: "a.test" sha256: "` + sum + `"}}`,
		"windows:\n- {from: 22:00, to: 6:30, days: [Fri-Sun, Wednesday], zone: Europe/Berlin}\n- {from: 2030-01-01T01:00:00Z, to: 2030-01-01 03:00:00+01:00}\n- {from: 00:00, to: 24:00, zone: UTC}": `
			windows {open_minute: 1320 close_minute: 390 days: ["fri", "sat", "sun", "wed"] zone: "Europe/Berlin"}
			windows {start_time {seconds: 1893459600} end_time {seconds: 1893463200}}
			windows {close_minute: 1440 days: ["sun", "mon", "tue", "wed", "thu", "fri", "sat"] zone: "UTC"}`,
		"limits:\n  requests_per_second: 0.5\n  packets_per_second: 20_000\n  connections_per_second: 1e2\n  egress: 1.5 GiB\n  per_target: {requests_per_second: 5}\n  targets: [{host: A.test, egress: 7}]": `limits {
			total {requests_per_second: 0.5 packets_per_second: 20000 connections_per_second: 100 egress_bytes: 1610612736}
			per_target {requests_per_second: 5} targets {host: "a.test" egress_bytes: 7}}`,
		"grants:\n- {match: 'post https://A.test/find*', count: 20_000, for: 1h}\n- match: a.test": `
			grants {match: "POST https://a.test/find*" count: 20000 expire_time {seconds: 1893459600}} grants {match: "* a.test"}`,
		`credentials:
- {name: a, host: A.test, secret: s, header: X-Key, always: yes}
- {name: b, host: 'http://a.test:8080', secret: s, as: basic, username: bob, identity: buyer}
- {name: b, host: a.test, secret: s, cookie: sid, query: key, form: pass, json: user.pass, identity: seller}
- {name: c, host: 'a.test:8443', secret: s, as: certificate}
- {name: d, host: a.test, secret: s, oauth: {token_url: 'https://id.test/token', client_id: fb, scopes: [read write, admin], audience: api}}`: `
			credentials {name: "a" host: "https://a.test" secret: "s" header: "X-Key" always: true}
			credentials {name: "b" host: "http://a.test:8080" secret: "s" as: "basic" username: "bob" identity: "buyer" header: "Authorization"}
			credentials {name: "b" host: "https://a.test" secret: "s" cookie: "sid" query: "key" form: "pass" json: "user.pass" identity: "seller"}
			credentials {name: "c" host: "https://a.test:8443" secret: "s" as: "certificate"}
			credentials {name: "d" host: "https://a.test" secret: "s" as: "bearer" header: "Authorization"
				oauth {token_url: "https://id.test/token" client_id: "fb" scopes: ["read", "write", "admin"] audience: "api"}}`,
	} {
		wanted, changes := &firebreakv1.Engagement{}, &firebreakv1.Engagement{}
		testenv.Check(t, errors.Join(prototext.Unmarshal([]byte(base), wanted), prototext.Unmarshal([]byte(want), changes)))
		for field, value := range changes.ProtoReflect().Range {
			wanted.ProtoReflect().Set(field, value)
		}
		got, _ := parse(t, text)
		got.Notices = nil
		for _, c := range got.GetCredentials() {
			c.Placeholder = ""
		}
		for _, g := range got.GetGrants() {
			g.Id = ""
		}
		if !proto.Equal(got, wanted) {
			t.Errorf("%s\n got %v\nwant %v", text, got, wanted)
		}
	}
}

func TestEachChannelTakesOnlyItsOwnModes(t *testing.T) {
	allowed := map[string]string{
		"target.mode": "auto deny", "target.mutating": "auto manual deny", "target.opaque": "auto manual deny",
		"tooling.mode": "auto manual deny", "tooling.mutating": "manual deny",
		"dependency.mode": "auto manual deny", "dependency.mutating": "manual deny",
		"model.mode":    "auto manual deny",
		"internet.mode": "manual deny", "internet.mutating": "manual deny",
		"board.mode": "auto manual deny", "board.mutating": "auto manual deny",
		"listener.mode": "auto manual deny", "listener.opaque": "auto manual deny",
		"service.mode":       "auto deny",
		"target-egress.mode": "manual deny", "target-egress.mutating": "manual deny", "target-egress.opaque": "manual deny",
	}
	for _, channel := range []string{"target", "tooling", "dependency", "model", "internet", "board", "listener", "service", "target-egress", "forbidden"} {
		for _, key := range []string{"mode", "mutating", "opaque"} {
			for mode, verdict := range verdicts {
				e, err := Parse("e.yaml", fmt.Sprintf("%schannels:\n  %s: {%s: %s}", head, channel, key, mode), now, NoLoader)
				if !strings.Contains(allowed[channel+"."+key], mode) {
					if err == nil || !strings.HasPrefix(err.Error(), "e.yaml:4: ") {
						t.Errorf("%s.%s: %s gave %v", channel, key, mode, err)
					}
					continue
				}
				testenv.Check(t, err)
				compiled, _ := Policy(e)
				terms := compiled.Channels[policy.Channel(channel)]
				if got := map[string]policy.Verdict{"mode": terms.Mode, "mutating": terms.Mutating, "opaque": terms.Opaque}[key]; got != verdict {
					t.Errorf("%s.%s: %s compiled to %q", channel, key, mode, got)
				}
			}
		}
	}
}

func TestAMistakeInAnyKeyNamesItsLine(t *testing.T) {
	const credential = "credentials:\n- {name: a, host: a.test, secret: s, header: X}\n- {secret: s, "
	for text, want := range map[string]string{
		"environment: staging": `:3: environment: "staging" is not test or production`,
		"environment: production\nchannels:\n  target:\n    mutating: auto": ":6: channels.target.mutating cannot be auto in a production",
		"hold_timeout: 0s": ":3: hold_timeout:", "hold_timeout: 8d": "from 1s to 7d", "hold_timeout: 300": ":3: hold_timeout:",

		"scope:\n  file: none.csv":                                                              ":4: scope.file: no such file",
		"scope:\n  file: bad.txt":                                                               `bad.txt:2: "*.a.*"`,
		"scope:\n  dedicated: [a.test/app]":                                                     `:4: scope.dedicated: "a.test/app": this takes a host and its ports`,
		"scope:\n  dedicated: ['*.co.uk']":                                                      ":4: scope.dedicated:",
		"channels: [target]":                                                                    ":3: channels must hold keys",
		"channels:\n  internet: auto":                                                           `:4: channels.internet.mode: "auto" is not deny or manual`,
		"channels:\n  target: {hosts: a.test}":                                                  `:4: unknown key "channels.target.hosts"`,
		"channels:\n  tooling: {hosts: '*.com'}":                                                ":4: channels.tooling.hosts:",
		"channels:\n  model: {addresses: a.test}":                                               `:4: channels.model.addresses: "a.test": this takes an address`,
		"channels:\n  dependency: {paths: [/login]}":                                            ":4: channels.dependency.paths: \"/login\" is for each of the channel's hosts",
		"channels:\n  dependency: {hosts: a.test, paths: [/*]}":                                 "this would open every path",
		"channels:\n  target: {header: 'Host: b.test'}":                                         ":4: channels.target.header must be one line",
		"channels:\n  target: {header: \"X: a\\r\\nY: b\"}":                                     ":4: channels.target.header must be one line",
		"channels:\n  target: {header: X-Tester}":                                               ":4: channels.target.header",
		"channels:\n  tooling:\n    limits: {per_target: {}}":                                   `:5: unknown key "channels.tooling.limits.per_target"`,
		"channels:\n  target:\n    rules:\n    - when: 'true'":                                  `:6: channels.target.rules: "treat" is required`,
		"channels:\n  target:\n    rules:\n    - {when: pth == '', treat: deny}":                ":6: channels.target.rules: at character 1: undeclared reference",
		"channels:\n  target:\n    rules:\n    - {when: path, treat: deny}":                     ":6: channels.target.rules: the expression must be true or false",
		"channels:\n  target:\n    rules:\n    - {when: 'true', treat: pass}":                   `:6: channels.target.rules: treat is "pass"`,
		"channels:\n  target:\n    rules:\n    - treat: deny\n      when: ! path.contains('a')": `:7: channels.target.rules: put an expression that starts with "!" in quotes`,

		"tls:\n  passthrough: ['https://a.test/x']":       ":4: tls.passthrough:",
		"tls:\n  pins:\n  - {host: a.test}":               `:5: tls.pins: "sha256" is required`,
		"tls:\n  pins:\n  - {host: a.test, sha256: abcd}": ":5: tls.pins.sha256 must be",
		"tls:\n  verify: false":                           `:4: unknown key "tls.verify"`,

		"windows: []":                                                                   ":3: windows is empty",
		"windows:\n- {from: 09:00, to: 17:00}":                                          ":4: windows: times of day need a zone",
		"windows:\n- {from: 09:00, to: 17:00, zone: Local}":                             ":4: windows: times of day need a zone",
		"windows:\n- {from: 09:00, to: 17:00, zone: Mars/Olympus}":                      ":4: windows: times of day need a zone",
		"windows:\n- {from: 09:00, to: 09:00, zone: UTC}":                               ":4: windows: from and to",
		"windows:\n- {from: 9am, to: 25:00, zone: UTC}":                                 ":4: windows: from and to",
		"windows:\n- {from: 09:00, to: 17:00, zone: UTC, days: []}":                     ":4: windows.days is empty",
		"windows:\n- {from: 09:00, to: 17:00, zone: UTC, days: weekdays}":               `:4: windows.days: "weekdays" is not a day`,
		"windows:\n- {from: 2030-01-02T00:00:00Z, to: 2030-01-01T00:00:00Z}":            ":4: windows: from and to",
		"windows:\n- {from: 2030-01-01T00:00:00Z, to: 2030-02-01T00:00:00Z, days: mon}": ":4: windows: from and to",
		"windows:\n- {from: 2030-01-01T00:00:00, to: 2030-02-01T00:00:00}":              ":4: windows: from and to",

		"limits:\n  requests_per_second: 0":                       ":4: limits.requests_per_second must be a number",
		"limits:\n  packets_per_second: NaN":                      ":4: limits.packets_per_second must be a number",
		"limits:\n  packets_per_second: 20,000":                   ":4: limits.packets_per_second must be a number",
		"limits:\n  egress: 2G":                                   ":4: limits.egress must be a size",
		"limits:\n  egress: 0":                                    ":4: limits.egress must be a size",
		"limits:\n  per_target: {egress: 1GB}":                    `:4: unknown key "limits.per_target.egress"`,
		"limits:\n  targets: [{egress: 1GB}]":                     `:4: limits.targets: "host" is required`,
		"limits:\n  targets:\n  - host: a.test\n  - host: A.test": ":6: limits.targets: a.test is listed twice",

		"grants:\n- match: a.test\n  count:":                           ":5: grants.count has no value",
		"windows: # later":                                             ":3: windows has no value",
		credential + "name: b, host: a.test, header: X, identity: ''}": ":5: credentials.identity has no value",
		"grants:\n- POST a.test":                                       ":4: grants must hold keys",
		"grants:\n- {count: 3}":                                        `:4: grants: "match" is required`,
		"grants:\n- {match: 'POST *'}":                                 ":4: grants.match:",
		"grants:\n- {match: 'POST|PUT a.test'}":                        "is not one method",
		"grants:\n- {match: a.test, count: 0}":                         ":4: grants.count must be",
		"grants:\n- {match: a.test, count: -1}":                        ":4: grants.count must be",
		"grants:\n- {match: a.test, for: ever}":                        ":4: grants.for:",
		"grants:\n- match: a.test\n- match: '* A.test'":                `:5: grants: "* a.test" is granted twice`,
		"grants: [" + strings.Repeat("{}, ", 257) + "]":                ":3: grants has 257 items, and the limit is 256",

		credential + "name: b}":                                                                     `:5: credentials: "host" is required`,
		credential + "name: A, host: b.test, header: X}":                                            `:5: credentials: "A" is there twice`,
		credential + "name: 'b c', host: a.test, header: X}":                                        ":5: credentials: the name",
		credential + "name: b, host: '*.a.test', header: X}":                                        "bound to one peer",
		credential + "name: b, host: 192.0.2.0/28, header: X}":                                      ":5: credentials.host:",
		credential + "name: b, host: a.test}":                                                       ":5: credentials: say where it goes",
		credential + "name: b, host: a.test, header: Host}":                                         "not a header that can carry it",
		credential + "name: b, host: a.test, cookie: c, always: on}":                                "always needs a header",
		credential + "name: b, host: a.test, header: X, always: 2}":                                 "neither true nor false",
		credential + "name: b, host: a.test, as: basic}":                                            "go together",
		credential + "name: b, host: a.test, as: digest}":                                           `:5: credentials.as: "digest" is not`,
		credential + "name: b, host: a.test, as: bearer, identity: Bob}":                            ":5: credentials: the identity",
		credential + "name: b, host: 'http://a.test', as: certificate}":                             "needs an https host",
		credential + "name: b, host: a.test, oauth: {client_id: c}}":                                `:5: credentials.oauth: "token_url" is required`,
		credential + "name: b, host: a.test, oauth: {client_id: c, token_url: 'http://id.test/t'}}": ":5: credentials.oauth.token_url must be an https URL",
	} {
		if _, err := Parse("e.yaml", head+text, now, files); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.200s\n got %v\nwant %s", text, err, want)
		}
	}
}

func TestAPastedSecretIsRefusedAndNotRepeated(t *testing.T) {
	_, err := Parse("e.yaml", head+"credentials: [{name: a, host: a.test, header: X, secret: 'Bearer hunter2=='}]", now, NoLoader)
	if err == nil || !strings.Contains(err.Error(), ":3: credentials: secret is the name") || strings.Contains(err.Error(), "hunter2") {
		t.Error(err)
	}
}

func TestAnUpdateKeepsPlaceholdersAndTheIDsOfGrants(t *testing.T) {
	const text = "grants: [{match: a.test, count: %d}, {match: b.test}]\ncredentials: [{name: api-key, host: a.test, header: X, secret: s%[1]d}, {name: b, host: a.test, header: X, secret: s, identity: buyer}]"
	before, _ := parse(t, fmt.Sprintf(text, 1))
	after, _ := parse(t, fmt.Sprintf(text, 2))
	if ids := []string{before.GetGrants()[0].GetId(), after.GetGrants()[0].GetId(), after.GetGrants()[1].GetId()}; ids[0] != ids[1] || ids[1] == ids[2] {
		t.Errorf("ids: %q", ids)
	}
	anyone, buyer := Placeholders(before.GetCredentials(), ""), Placeholders(after.GetCredentials(), "buyer")
	const key = "FIREBREAK_CREDENTIAL_API_KEY"
	if len(anyone) != 1 || len(buyer) != 2 || anyone[key] == "" || anyone[key] != buyer[key] || buyer[key] == buyer["FIREBREAK_CREDENTIAL_B"] {
		t.Errorf("%v, and for a buyer %v", anyone, buyer)
	}
}

func TestTermsReachThePolicy(t *testing.T) {
	_, p := parse(t, `scope: {include: [a.test, b.test], dedicated: a.test}
channels: {target: {header: 'X-T: 1', limits: {requests_per_second: 3}, rules: [{when: "body != ''", treat: hold}]}}
tls: {passthrough: b.test, pins: [{host: a.test, sha256: `+sum+`}]}
credentials: [{name: a, host: a.test, header: X, secret: s}]
limits: {egress: 1KiB, per_target: {packets_per_second: 1}, targets: [{host: a.test, connections_per_second: 2}]}`)
	var limits []policy.Limit
	for _, budget := range p.Budgets(policy.ChannelTarget, policy.Flow{Names: []scope.Name{"a.test"}}) {
		limits = append(limits, budget.Limit)
	}
	if !slices.Equal(limits, []policy.Limit{{Packets: 1}, {Connections: 2}, {Requests: 3}, {Egress: 1024}}) {
		t.Errorf("limits: %v", limits)
	}
	got := fmt.Sprintln(p.Dedicated.Strings(), p.Passthrough.Strings(), p.Brokered.Strings(), p.Pinned("a.test", 443, sum), p.TermsFor(policy.ChannelTarget, policy.Flow{}).NeedsBody(), p.Channels[policy.ChannelTarget].Header)
	if got != "[a.test] [b.test] [https://a.test] true true X-T: 1\n" {
		t.Error(got)
	}
}

func TestAnEngagementStoredWithNoChannelsStillPassesEveryRequest(t *testing.T) {
	p, err := Policy(&firebreakv1.Engagement{Environment: "test", ExpireTime: timestamppb.New(now.Add(time.Hour)), Scope: &firebreakv1.Scope{Include: []string{"a.test"}}})
	testenv.Check(t, err)
	_, current := parse(t, "scope: {include: a.test}")
	post := policy.FlowTo(scope.Destination{Name: "a.test", Port: 80, Path: "/"}, now)
	post.Request.Method = http.MethodPost
	if stored, parsed := policy.Decide(p, post), policy.Decide(current, post); !stored.Allowed() || parsed.Verdict != policy.Hold {
		t.Errorf("stored: %+v; parsed: %+v", stored, parsed)
	}
	if in, _ := Check(p, "https://b.test/", now); in {
		t.Error("b.test is in scope")
	}
}

func TestStoredTermsThatCannotBeReadFailTheWholePolicy(t *testing.T) {
	for _, text := range []string{
		`channels {name: "target" mode: "auto" mutating: "later" opaque: "auto"}`,
		`channels {name: "target" mode: "auto" mutating: "auto" opaque: "auto" rules {when: "nonsense(" treat: "deny"}}`,
		`windows {zone: "Mars/Olympus"}`, `limits {targets {host: "a b"}}`, `tls {passthrough: "*"}`, `credentials {host: "*.a.test"}`,
	} {
		stored := &firebreakv1.Engagement{}
		testenv.Check(t, prototext.Unmarshal([]byte(text), stored))
		if _, err := Policy(stored); err == nil {
			t.Errorf("%s compiled", text)
		}
	}
}

func TestNoticesSayWhereAFileDoesNotDoWhatItSeemsTo(t *testing.T) {
	const credential = "\ncredentials: [{name: c, host: a.test, secret: s, as: bearer"
	for text, want := range map[string]string{
		"":                         "the scope is empty",
		"scope: {include: a.test}": "wait for `firebreak holds approve`",
		"scope: {include: b.a.test, exclude: '*.a.test'}":                                                     "b.a.test is included, but the exclusion *.a.test wins",
		"scope: {include: a.test}\nchannels: {tooling: {hosts: a.test}}":                                      "a.test is a host of the tooling channel",
		"channels: {internet: manual}" + credential + "}]":                                                    "which no channel reaches",
		"scope: {include: a.test}\ntls: {passthrough: a.test}" + credential + "}]":                            "whose TLS passes through unread",
		"scope: {include: a.test}" + credential + ", oauth: {client_id: c, token_url: 'https://id.test/t'}}]": "can get no token",
	} {
		if e, _ := parse(t, text); !strings.Contains(strings.Join(e.GetNotices(), "\n"), want) {
			t.Errorf("%s: %q; want %s", text, e.GetNotices(), want)
		}
	}
}

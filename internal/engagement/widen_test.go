package engagement

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func TestOnlyWhatMayOpenSomethingWidens(t *testing.T) {
	const (
		deny, read = `{when: "path == '/a'", treat: deny}`, `{when: "path == '/b'", treat: read}`
		weekdays   = `{days: mon-fri, from: "20:00", to: "06:00", zone: UTC}`
		sunday     = `{days: sun, from: "20:00", to: "06:00", zone: UTC}`
		replica    = "\nreplicas: [{name: app.shop.test, template: shop}]"
		stub       = "services: [{host: pay.test, routes: [{path: /}]}]"
		reviewer   = "reviewer: {api: openai, model: m, "
	)
	include := func(rules string) string { return "scope: {include: [" + rules + "]}" }
	exclude := func(rules string) string { return "scope: {include: ['*.shop.test'], exclude: [" + rules + "]}" }
	channels := func(text string) string { return "\nchannels: {" + text + "}" }
	// The second of each is to widen the first, in these words. With back, the first widens the second too.
	for _, c := range []struct {
		narrow, wide, words string
		back                bool
	}{
		{narrow: include("198.51.100.0/28"), wide: include("198.51.100.0/24"), words: "scope.include: it adds 198.51.100.0/24"},
		{narrow: include("'https://a.shop.test/api/*'"), wide: include("'*.shop.test'"), words: "it adds *.shop.test"},
		{narrow: include("'a.test:22'"), wide: include("'a.test:22', b.test"), words: "it adds b.test"},
		{narrow: include("172.0.0.0/8"), wide: include("172.16.0.0/12"), words: "it adds 172.16.0.0/12", back: true},
		{narrow: exclude("'*.a.shop.test'"), wide: exclude("b.a.shop.test"), words: "scope.exclude: it drops *.a.shop.test"},
		{narrow: include("a.test"), wide: "scope: {include: a.test, dedicated: a.test}", words: "scope.dedicated"},
		{wide: "tls: {passthrough: a.test}", words: "tls.passthrough"},
		{narrow: "windows: [" + weekdays + "]", words: "windows"},
		{narrow: "windows: [" + weekdays + "]", wide: "windows: [" + weekdays + ", " + sunday + "]", words: "windows"},
		{wide: channels("internet: manual"), words: "channels.internet.mode: manual, from deny"},
		{wide: channels("target: {mutating: auto}"), words: "channels.target.mutating"},
		{narrow: channels("target-egress: deny"), words: "channels.target-egress.mode"},
		{wide: channels("tooling: {hosts: [a.test]}"), words: "channels.tooling.hosts: it adds a.test"},
		{narrow: channels("tooling: {hosts: [a.test]}"), wide: channels("tooling: {hosts: ['a.test:8080']}"), words: "it adds a.test:8080", back: true},
		{narrow: channels("tooling: {hosts: ['https://a.test']}"), wide: channels("tooling: {hosts: [a.test]}"), words: "it adds a.test"},
		{wide: channels("model: {addresses: [10.0.0.1]}"), words: "channels.model.addresses"},
		{narrow: channels("model: {hosts: a.test}"), wide: channels("model: {hosts: a.test, paths: /x, provider_tools: web_search}"), words: "provider_tools: it adds web_search"},
		{wide: channels("target: {rules: [" + read + "]}"), words: "channels.target.rules"},
		{narrow: channels("target: {rules: [" + deny + ", " + read + "]}"), wide: channels("target: {rules: [" + read + "]}"), words: "channels.target.rules"},
		{narrow: include("'*.shop.test'") + channels("dependency: {hosts: sso.shop.test}"), wide: include("'*.shop.test'"), words: "sso.shop.test changes, and is in scope.include too", back: true},
		{narrow: include("'*.shop.test'") + replica, wide: include("'*.shop.test'"), words: "replicas: app.shop.test changes", back: true},
		{narrow: channels("internet: manual, model: {mode: deny, hosts: a.test}"), wide: channels("internet: manual, model: deny"), words: "the internet channel would take a.test", back: true},
		{wide: replica, words: "replicas: it adds app.shop.test"},
		{wide: "staging: {sources: 198.51.100.1, proxy_secret: s}", words: "the forward proxy"},
		{wide: "services: [pay.test]", words: "services: it adds pay.test"},
		{narrow: stub, wide: "services: [pay.test]", words: "services: it adds pay.test"},
		{narrow: stub, words: "services: it drops pay.test"},
		{narrow: "services: [pay.test]", wide: "services: [{host: pay.test, mutating: auto}]", words: "mutating: auto"},
		{narrow: "services: ['*.pay.test', {host: a.pay.test, mutating: deny}]", wide: "services: ['*.pay.test']", words: "which another has too", back: true},
		{wide: reviewer + "url: 'https://a.test'}", words: "reviewer.url"},
		{narrow: reviewer + "url: 'https://a.test'}", wide: reviewer + "url: 'https://a.test', addresses: 10.0.0.1}", words: "reviewer.addresses"},
		{wide: "webhooks: {url: 'https://a.test', secret: s}", words: "webhooks: it calls https://a.test"},
		{narrow: "webhooks: {url_secret: a, secret: s}", wide: "webhooks: {url_secret: b, secret: s}", words: "the secret b", back: true},
		{narrow: "webhooks: {url_secret: a, secret: s}", wide: "webhooks: {url_secret: a, secret: s, addresses: 10.0.0.1}", words: "webhooks.addresses"},
	} {
		narrow, _ := parse(t, c.narrow)
		wide, _ := parse(t, c.wide)
		if got := fmt.Sprint(Widenings(narrow, wide)); !strings.Contains(got, c.words) {
			t.Errorf("%s\nto %s\ngot %s; want %q", c.narrow, c.wide, got, c.words)
		}
		if got := slices.Concat(Widenings(wide, wide), Widenings(narrow, narrow), Widenings(wide, narrow)); (len(got) > 0) != c.back {
			t.Errorf("%s\nback to %s\ngot %q", c.wide, c.narrow, got)
		}
	}
	before, _ := parse(t, "")
	after, _ := parse(t, "limits: {requests_per_second: 5}\nhold_timeout: 1m\ncaps: {sandboxes: 3}\ngrants: [{match: 'POST https://a.test'}]")
	if got := Widenings(before, after); len(got) > 0 {
		t.Errorf("the tenant's own terms widen: %q", got)
	}
	after.ExpireTime.Seconds += int64(time.Hour.Seconds())
	if got := Widenings(before, after); len(got) != 1 || !strings.HasPrefix(got[0], "expires:") {
		t.Errorf("got %q", got)
	}
}

func TestEveryFieldOfAnEngagementIsComparedOrKnownToOpenNothing(t *testing.T) {
	fields := (&firebreakv1.Engagement{}).ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		if name := fields.Get(i).Name(); slices.Contains(comparedFields, name) == slices.Contains(freeFields, name) {
			t.Errorf("say in widen.go whether %s can widen an engagement; until then each change to it waits for the platform", name)
		}
	}
}

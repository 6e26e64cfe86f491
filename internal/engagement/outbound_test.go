package engagement

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const aReviewer = "reviewer: {url: 'https://model.test', api: openai, model: m"

func TestAReviewerAndWebhooksAreStoredAsTheyAreMeant(t *testing.T) {
	for text, want := range map[string]string{
		aReviewer + "}": `reviewer {url: "https://model.test/v1/chat/completions" api: "openai" model: "m" action: "alert"
			interval {seconds: 15} timeout {seconds: 120} window_bytes: 65536 tokens: 5000000}`,
		"reviewer:\n  url: HTTPS://10.1.2.3:8443/\n  api: Anthropic\n  model: m\n  secret: key\n  addresses: 10.9.0.0/16\n  rules: [No DoS., ' No spam. ']\n" +
			"  action: pause-sandbox\n  interval: 1m\n  timeout: 5s\n  window: 8KiB\n  tokens: 1,000,000": `reviewer {url: "https://10.1.2.3:8443/v1/messages"
			api: "anthropic" model: "m" secret: "key" addresses: ["10.9.0.0/16", "10.1.2.3"] rules: "No DoS.\nNo spam." action: "pause-sandbox"
			interval {seconds: 60} timeout {seconds: 5} window_bytes: 8192 tokens: 1000000}`,
		"webhooks: {url: 'https://Hooks.Shop.test./In?a=b#c', secret: key}": `webhooks {name: "hooks.shop.test" url: "https://hooks.shop.test/In?a=b" secret: "key"
			format: "standard" events: ["holds", "alerts", "halts"] retry_for {seconds: 86400}}`,
		"webhooks: [{url_secret: chat, format: slack, events: [halts, Holds], retry_for: 1h}]": `webhooks {name: "chat" url_secret: "chat"
			format: "slack" events: ["holds", "halts"] retry_for {seconds: 3600}}`,
	} {
		e, _ := parse(t, text)
		got, wanted := &firebreakv1.Engagement{Reviewer: e.GetReviewer(), Webhooks: e.GetWebhooks()}, &firebreakv1.Engagement{}
		if testenv.Check(t, prototext.Unmarshal([]byte(want), wanted)); !proto.Equal(got, wanted) {
			t.Errorf("%s\ngot  %v\nwant %v", text, got, wanted)
		}
	}
	for given, want := range map[string]string{
		"anthropic https://a.test/v1/": "https://a.test/v1/messages", "anthropic https://a.test/gate": "https://a.test/gate/v1/messages",
		"anthropic https://a.test/x/messages": "https://a.test/x/messages", "openai https://a.test/api/v1": "https://a.test/api/v1/chat/completions",
		"openai http://[2001:db8::1]:8000/d/chat/completions?v=1": "http://[2001:db8::1]:8000/d/chat/completions?v=1",
	} {
		api, url, _ := strings.Cut(given, " ")
		e, _ := parse(t, fmt.Sprintf("reviewer: {url: %q, api: %s, model: m}", url, api))
		notices := OutboundNotices(e, nil)
		if warned := strings.Contains(fmt.Sprint(notices), "not https"); e.GetReviewer().GetUrl() != want || warned != strings.HasPrefix(url, "http:") {
			t.Errorf("%s: got %s, and the notices %q", given, e.GetReviewer().GetUrl(), notices)
		}
	}
}

func TestPromise16MistakesInAReviewerOrWebhooksAreErrorsWithTheirLine(t *testing.T) {
	const value = "Zm9yIG5vIG1lc3NhZ2UgdG8gcmVwZWF0IGl0"
	hook := func(url string) string { return fmt.Sprintf("webhooks: [{url: %q, secret: key}]", url) }
	for text, want := range map[string]string{
		"reviewer: {url: 'https://a.test', model: m}":               `"api" is required`,
		"reviewer: {url: 'https://a.test', api: openai, model: ''}": "model is empty",
		"reviewer: yes":                                                   "must hold keys",
		aReviewer + ", action: approve}":                                  "is not alert or pause-sandbox or pause-engagement",
		aReviewer + ", secret: sk-" + value + "}":                         "not its value",
		aReviewer + ", window: 1KiB}":                                     "from 8KiB to 1MiB",
		aReviewer + ", tokens: 0}":                                        "above 0",
		aReviewer + ", interval: 0s}":                                     "from 1s",
		aReviewer + ", rules: [{never: this}]}":                           "put it in quotes",
		aReviewer + ", rules: " + strings.Repeat("x", 32<<10+1) + "}":     "longer than 32768",
		aReviewer + ", addresses: [a.test]}":                              "an address or a range",
		"webhooks: [{url: 'https://a.test'}]":                             `"secret" is required`,
		"webhooks: ['https://a.test/" + value + "']":                      "must hold keys",
		"webhooks: [{secret: key}]":                                       "either url or url_secret",
		"webhooks: [{url: 'https://a.test', url_secret: u, secret: key}]": "either url or url_secret",
		"webhooks: [{url_secret: u, secret: whsec_" + value + "}]":        "not its value",
		"webhooks: [{url_secret: 'https://a.test/" + value + "'}]":        "not its value",
		"webhooks: [{url_secret: u, secret: key, events: [flows]}]":       "is not holds or alerts or halts",
		"webhooks: [{url_secret: u, secret: key, events: []}]":            "is empty",
		"webhooks: [{url_secret: u, secret: key, name: 'a b'}]":           "must be 1 to 253",
		"webhooks: [&w {url_secret: u, secret: key}, *w]":                 "two are called u",
		"webhooks: [" + strings.Repeat("{},", 17) + "]":                   "the limit is 16",
		hook("a.test/" + value):                                           "starts with https://",
		hook("file:///etc/passwd"):                                        "starts with https://",
		hook("https://me:" + value + "@a.test"):                           "a user or a password",
		hook("https://*.a.test/"):                                         "not one name or address",
		hook("https://0x7f.1/"):                                           "not one name or address",
		hook("http://169.254.169.254/"):                                   "never calls",
		hook("http://[::1]/"):                                             "never calls",
		hook("https://Hooks.Slack.com/services/" + value):                 "url_secret",
	} {
		_, err := Parse("e.yaml", head+text, now, NoLoader)
		if got := fmt.Sprint(err); !strings.Contains(got, "e.yaml:3: ") || !strings.Contains(got, want) || strings.Contains(got, value) {
			t.Errorf("%.200s: got %v; want %q on line 3, and no secret", text, err, want)
		}
	}
}

func TestASecretThatCannotBeUsedIsNamedAndNotShown(t *testing.T) {
	key := func(size int) string { return "whsec_" + base64.StdEncoding.EncodeToString(make([]byte, size)) }
	hook, reviewer := &firebreakv1.Webhook{UrlSecret: "s", Secret: "s"}, &firebreakv1.Reviewer{Secret: "s"}
	for use, c := range map[string]struct {
		try       func(map[string][]byte) error
		good, bad []string
	}{
		"url": {
			func(s map[string][]byte) error { _, err := EndpointOf(hook, s); return err },
			[]string{"https://a.test/T0\r\n"}, []string{"http://a.test/T0", "https://a.test/%zz", "https://a.test:99999/T0", "a.test/T0"},
		},
		"signing": {
			func(s map[string][]byte) error { _, err := SigningKeysOf(hook, s); return err },
			[]string{key(24), key(64) + "\n" + key(32)}, []string{"hunter22", key(23), key(65), key(32)[6:], key(32) + " junk", "    \n"},
		},
		"key": {
			func(s map[string][]byte) error { _, err := KeyOf(reviewer, s); return err },
			[]string{"sk-abc\n"}, []string{"Bearer abc", "abc\r\nX: y", "\ufeffabc"},
		},
	} {
		if err := c.try(nil); !strings.Contains(fmt.Sprint(err), "firebreak secret set s") {
			t.Errorf("%s, not set: %v", use, err)
		}
		for _, value := range slices.Concat(c.good, c.bad) {
			err := c.try(map[string][]byte{"s": []byte(value)})
			if (err == nil) != slices.Contains(c.good, value) || strings.Contains(fmt.Sprint(err), value) || strings.Contains(fmt.Sprint(err), "a.test") {
				t.Errorf("%s, %q: %v", use, value, err)
			}
		}
	}
}

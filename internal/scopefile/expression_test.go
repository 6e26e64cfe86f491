package scopefile

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var (
	hostExpressions = []string{
		`shop\.test`, `app\.shop\.test`, `app.shop.test`, `.*\.shop\.test`, `(.*\.)?shop\.test`, `(app|web1)\.shop\.test`, `[^/]+\.shop\.test`, `web\d+\.shop\.test`,
		`([a-z0-9-]+\.)*shop\.test`, `([a-z]+\.)+shop\.test`, `web.*\.shop\.test`, `192\.0\.2\.9`, `192\.0\.2\.\d+`, `192\.0\.2\.[1-9]`, `192\.0\..*`, `.*`, `\w+\.shop\.test`,
	}
	pathExpressions = []string{`/.*`, `/admin`, `/admin.*`, `/admin/.*`, `.*logout.*`, `.*\.css`, `/u/\d+/del`, `/v./x`, `/(admin|api)(/.*)?`, `/[^/]+/del`, `.*`, `/a\.css`}

	testHosts = []string{"shop.test", "app.shop.test", "web1.shop.test", "web1.eu.shop.test", "myshop.test", "app.shop.test.other.test", "192.0.2.9", "192.0.2.90", "192.0.3.1"}
	testPaths = []string{"/", "/admin", "/admin/x", "/administrator", "/a/logout", "/a.css", "/u/7/del", "/v1/x", "/api/y", "/u/del"}
	// testPorts are each scheme's own, and one more.
	testPorts = [][2]string{{"http", ""}, {"https", ""}, {"https", ":8443"}}
)

// compare holds a file's rules against what the tool makes of the same expression: an inclusion must
// cover no more, and an exclusion no less. A refusal is never wrong.
func compare(t *testing.T, text string, e effect, matches func(scheme, host, port, path string) bool) (accepted bool) {
	s, err := Parse("f", []byte(text))
	if err != nil {
		return false
	}
	for _, host := range testHosts {
		if rule, _ := scope.ParseInclude(host); e == exclude {
			s.Include = append(s.Include, rule)
		}
	}
	rules := &policy.Engagement{Expires: time.Unix(1, 0), Include: scope.NewSet(s.Include...), Exclude: scope.NewSet(s.Exclude...)}
	for _, host := range testHosts {
		for _, port := range testPorts {
			for _, path := range testPaths {
				url := port[0] + "://" + host + port[1] + path
				d, _ := scope.ParseDestination(url)
				if policy.Decide(rules, policy.FlowTo(d, time.Unix(0, 0))).Allowed() && matches(port[0], host, port[1], path) != (e == include) {
					t.Fatalf("%s\nbecame %s, which leaves %s in scope", text, spelt(s), url)
				}
			}
		}
	}
	return true
}

// combine tries each way to make try's choices, or in a short run every 37th.
func combine(t *testing.T, try func(draw func(...string) string, e effect) bool) {
	accepted := map[effect]int{}
	for n, ways := 0, 1; n < ways; n += testenv.Size(37, 1) {
		for _, e := range []effect{include, exclude} {
			ways = 1
			draw := func(choices ...string) string {
				choice := choices[n/ways%len(choices)]
				ways *= len(choices)
				return choice
			}
			if try(draw, e) {
				accepted[e]++
			}
		}
	}
	if t.Logf("accepted %d inclusions and %d exclusions", accepted[include], accepted[exclude]); len(accepted) < 2 {
		t.Fail()
	}
}

func TestNoContextIsReadWiderThanZAPReadsIt(t *testing.T) {
	combine(t, func(draw func(...string) string, e effect) bool {
		expression := draw("https://", "https?://", "http.*://", ".*") + draw(hostExpressions...) + draw("", ":8443", `(:\d+)?`) + draw(pathExpressions...)
		whole := regexp.MustCompile("^(?:" + expression + ")$")
		return compare(t, zap(map[effect]string{include: "incregexes", exclude: "excregexes"}[e], expression), e, func(scheme, host, port, path string) bool {
			// A rule goes by the port, and not by whether it was spelt out or has TLS.
			own := map[string]string{"http": ":80", "https": ":443"}[scheme]
			if e == include && strings.Contains(expression, `\d+)?`) {
				return whole.MatchString("https://"+host+port+path) || whole.MatchString("https://"+host+own+path)
			}
			return whole.MatchString(scheme + "://" + host + port + path)
		})
	})
}

func TestNoRuleIsReadWiderThanBurpReadsIt(t *testing.T) {
	combine(t, func(draw func(...string) string, e effect) bool {
		host := regexp.MustCompile(draw("^", "") + draw(hostExpressions...) + draw("$", ""))
		port := regexp.MustCompile(draw("", "^443$", "^(80|443)$", `^8\d{3}$`))
		file := regexp.MustCompile(draw("^", "") + draw(pathExpressions...) + draw("$", ""))
		text := burp(map[effect]string{include: "include", exclude: "exclude"}[e], fmt.Sprintf(`"protocol": "any", "host": %q, "port": %q, "file": %q`, host, port, file))
		return compare(t, text, e, func(scheme, h, p, path string) bool {
			if p == "" {
				p = map[string]string{"http": ":80", "https": ":443"}[scheme]
			}
			return host.MatchString(h) && port.MatchString(p[1:]) && file.MatchString(path)
		})
	})
}

package scope

import (
	"fmt"
	"strings"
	"testing"
)

func setOf(t *testing.T, texts string) Set {
	t.Helper()
	var rules []Rule
	for text := range strings.FieldsSeq(texts) {
		rule, err := ParseExclude(text)
		if err != nil {
			t.Fatal(err)
		}
		rules = append(rules, rule)
	}
	return NewSet(rules...)
}

func TestARuleCoversOnlyWhatItIsSureToHave(t *testing.T) {
	for wider, lists := range map[string][2]string{
		"198.51.100.0/28":      {"198.51.100.3-15 198.51.100.1:22 https://198.51.100.1/a", "198.51.100.3-16 198.51.100.0/24 2001:db8::1 a.test"},
		"*.shop.test":          {"a.b.shop.test *.a.shop.test eu-*.shop.test:22", "shop.test *.test myshop.test **.shop.test"},
		"eu-*.shop.test":       {"eu-1.shop.test eu-w*.shop.test", "*.shop.test e*.shop.test *.eu-1.shop.test"},
		"a.test:80-90,443":     {"a.test:81,443 https://a.test", "a.test a.test:80-91 b.test:80"},
		"https://a.test":       {"wss://a.test https://a.test/x", "a.test:443 http://a.test:443 https://a.test:8443"},
		"https://a.test/api/*": {"https://a.test/api/v1/* https://a.test/api/x$", "https://a.test https://a.test/apis https://a.test/*/api/"},
		"https://a.test/*/x/":  {"https://a.test/*/x/", "https://a.test/a/b/x/"},
		"**corp**":             {"corp.test *.corp.test **corp**", "*.shop.test **shop**"},
	} {
		for i, list := range lists {
			for _, rule := range setOf(t, list).Rules() {
				if setOf(t, wider).Rules()[0].Covers(rule) != (i == 0) {
					t.Errorf("%s covers %s: want %v", wider, rule, i == 0)
				}
			}
		}
	}
}

func TestSetsMeetWhicheverRuleIsWider(t *testing.T) {
	const ours = "198.51.100.0/24 203.0.113.5 192.0.2.1-9 192.0.2.30 *.shop.test a.corp.test corp.test eu-*.cloud.test b.cloud.test"
	got := fmt.Sprint(setOf(t, ours).Meeting(setOf(t, "198.51.100.7 203.0.113.0/24 192.0.2.9-20 a.b.shop.test *.corp.test *-prod.cloud.test")))
	if want := "[198.51.100.0/24 203.0.113.5 192.0.2.1-192.0.2.9 *.shop.test a.corp.test eu-*.cloud.test]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

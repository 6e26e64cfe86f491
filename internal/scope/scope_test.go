package scope

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestRulesHaveOneSpelling(t *testing.T) {
	for text, want := range map[string]string{
		"198.51.100.0/28":               "198.51.100.0/28",
		"198.51.100.9/32":               "198.51.100.9",
		"198.51.100.10-20":              "198.51.100.10-198.51.100.20",
		"198.51.100.0-198.51.100.15":    "198.51.100.0/28",
		"198.51.100.0/28:443,80,81-90":  "198.51.100.0/28:80-90,443",
		"::ffff:198.51.100.9":           "198.51.100.9",
		"::ffff:198.51.100.0/124":       "198.51.100.0/28",
		"2001:DB8:0::1":                 "2001:db8::1",
		"[2001:db8::1]":                 "2001:db8::1",
		"[2001:db8::/64]:22":            "[2001:db8::/64]:22",
		"https://[2001:db8::1]:8443/":   "https://[2001:db8::1]:8443",
		"HTTPS://App.Shop.Test.:443/*":  "https://app.shop.test",
		"app.shop.test/":                "app.shop.test",
		"HTTPS://App.shop.test/Admin/*": "https://app.shop.test/Admin/*",
		"app.shop.test/admin":           "app.shop.test:80,443/admin",
		"http://198.51.100.0-3/a":       "http://198.51.100.0-198.51.100.3/a",
		"198.51.100.9/admin":            "198.51.100.9:80,443/admin",
		"db.shop.test:5432":             "db.shop.test:5432",
		"Bücher.test":                   "xn--bcher-kva.test",
		"ｓｈｏｐ。test":                     "shop.test",
		"*.API.shop.test":               "*.api.shop.test",
		"eu-*.shop.test:443":            "eu-*.shop.test:443",
		"_dmarc.shop.test":              "_dmarc.shop.test",
		"198.51.100.1-static.shop.test": "198.51.100.1-static.shop.test",
	} {
		rule, err := ParseInclude(text)
		if err != nil || rule.String() != want {
			t.Errorf("ParseInclude(%q) = %q, %v; want %q", text, rule, err, want)
		}
	}
}

func TestRulesAreNeverGuessedWider(t *testing.T) {
	for text, cause := range map[string]string{
		"":                                "empty",
		"https://app.shop.test/a/../b":    "segment",
		"https://app.shop.test/u/{id}":    "varies",
		"app.shop.test/24":                "prefix length",
		"**.shop.test":                    "exclusions alone",
		"https://app.shop.test/?debug=1":  "query",
		"https://198.51.100.0/28":         "path",
		"198.51.100.0/l6":                 "CIDR",
		"198.51.100.0/*":                  "every address",
		"198.51.100.9/24":                 "198.51.100.0/24 for the range",
		"198.51.100.0/33":                 "CIDR",
		"198.51.100.20-10":                "ends before",
		"198.51.100.1-2001:db8::1":        "same family",
		"0.0.0.0/0":                       "/8",
		"::/0":                            "/16",
		"198.18.4.0/24":                   "sandboxes",
		"198.0.0.0/8":                     "sandboxes",
		"fd46:6972:6562::1":               "sandboxes",
		"*":                               "wildcard",
		"*.test":                          "anyone",
		"*.co.uk":                         "anyone",
		"*.github.io":                     "anyone",
		"*shop.test":                      "anyone",
		"*.shop.*":                        "first part",
		"198.51.100.*":                    "mistyped",
		"198.51.100.x":                    "mistyped",
		"198.51.100.l0":                   "mistyped",
		"198.51.X.X":                      "mistyped",
		"shop.test:0":                     "port",
		"shop.test:":                      "port",
		"shop.test:65536":                 "port",
		"ftp://shop.test":                 "scheme",
		"https://shop.test@other.test":    "user name",
		`https://shop.test\.other.test`:   "backslash",
		"shop.test other.test":            "space",
		"shop.test,other.test":            "cannot contain",
		"shop..test":                      "1 to 63",
		"[shop.test]":                     "brackets",
		"fe80::1%eth0":                    "cannot contain",
		strings.Repeat("a.", 130) + "com": "253",
	} {
		if rule, err := ParseInclude(text); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("ParseInclude(%q) = %q, %v; want an error about %q", text, rule, err, cause)
		}
	}
}

func TestWildcards(t *testing.T) {
	for _, c := range []struct {
		rule    string
		in, out []Name
	}{
		{"shop.test", []Name{"shop.test"}, []Name{"myshop.test", "shop.test.other.test", "a.shop.test", "test"}},
		{"*.shop.test", []Name{"a.shop.test", "a.b.shop.test"}, []Name{"shop.test", "myshop.test", "a.myshop.test", "a.shop.test.other.test"}},
		{"eu-*.shop.test", []Name{"eu-1.shop.test"}, []Name{"us-1.shop.test", "eu-1.a.shop.test", "a.eu-1.shop.test"}},
		{"a*a.shop.test", []Name{"aa.shop.test"}, []Name{"a.shop.test"}},
	} {
		rule, err := ParseInclude(c.rule)
		if err != nil {
			t.Fatal(err)
		}
		for _, name := range append(c.in, c.out...) {
			got := len(slices.Collect(NewSet(rule).ForName(name))) > 0
			if want := slices.Contains(c.in, name); got != want {
				t.Errorf("%s matches %s = %v", c.rule, name, got)
			}
		}
	}
}

func TestIndexAgreesWithAScanOfTheRules(t *testing.T) {
	addr := rapid.Custom(func(t *rapid.T) netip.Addr {
		return netip.AddrFrom4([4]byte{198, 51, rapid.ByteRange(100, 102).Draw(t, "c"), rapid.Byte().Draw(t, "d")})
	})
	rapid.Check(t, func(t *rapid.T) {
		var rules []Rule
		for range rapid.IntRange(0, 20).Draw(t, "rules") {
			ends := rapid.SliceOfN(addr, 2, 2).Draw(t, "ends")
			slices.SortFunc(ends, netip.Addr.Compare)
			rules = append(rules, Rule{addrs: Range{ends[0], ends[1]}})
		}
		probe, want := addr.Draw(t, "probe"), 0
		for _, rule := range rules {
			if rule.addrs.Contains(probe) {
				want++
			}
		}
		if got := len(slices.Collect(NewSet(rules...).ForAddr(probe))); got != want {
			t.Fatalf("the index found %d rules, a scan %d", got, want)
		}
	})
}

// Rules are stored as text, so the canonical spelling must mean the same rule.
func FuzzCanonicalSpellingIsStable(f *testing.F) {
	for _, seed := range []string{"198.51.100.0/28:80", "https://*.Shop.test/", "[2001:db8::1-2001:db8::9]:1-2", "bücher.test", "a*.b.test", "\xff", "１.２.３.x", "198.51.100.9-9/a", "**.shop.test/a*$"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, parse := range []func(string) (Rule, error){ParseInclude, ParseExclude} {
			rule, err := parse(text)
			if err != nil {
				continue
			}
			again, err := parse(rule.String())
			if err != nil || again.String() != rule.String() || again.addrs != rule.addrs || again.name != rule.name || again.wildcard != rule.wildcard || again.path.text != rule.path.text {
				t.Fatalf("%q became %q, which reads as %q, %v", text, rule, again, err)
			}
		}
	})
}

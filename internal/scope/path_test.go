package scope

import (
	"slices"
	"strings"
	"testing"
)

func covers(t *testing.T, parse func(string) (Rule, error), text string, in, out []string) {
	t.Helper()
	rule, err := parse(text)
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range slices.Concat(in, out) {
		if got := rule.CoversPath(ReadPath(path)); got != slices.Contains(in, path) {
			t.Errorf("%s covers %q = %v", text, path, got)
		}
	}
}

func TestPromise08AnExcludedPathHasNoOtherSpelling(t *testing.T) {
	covers(t, ParseExclude, "https://shop.test/admin/*", []string{
		"/admin", "/admin/", "/admin/users", "admin/users", "/ADMIN/x", "//admin/x", "/./admin/x", "/a/../admin/x", "/../admin",
		"/a//../admin/x", "/a//../../admin/x", "/admin/../public", "/%61dmin/x", "/%2561dmin/x", "/%252561dmin/x", "/admin%2fx", "/a/%2e%2e/admin/x",
		"/a/..%2fadmin/x", "/a/%2e%2e/admin/b%2f..%2f..%2fc", `/a\..\admin\x`, "/a/..%5cadmin", "/admin;x=1/y", "/a/..;/admin/x", "/;x/admin",
		"/admin%00.css", "/admin%3f.css", "/admin#x", "/admin./x", "/admin%20/x", "/admin%09", "/admin::$DATA", "/%u0061dmin/x",
		"/a/%c0%ae%c0%ae/admin", "/a/．．/admin", "/ａdmin",
		"/" + strings.Repeat("%25", 1) + strings.Repeat("25", 2000) + "61",
	}, []string{"/", "/administrator", "/a/admin", "/public/../b", "/adm%20in", "/a;admin"})

	covers(t, ParseExclude, "shop.test/logout", []string{"/logout", "/logout.php", "/logout/now"}, []string{"/log", "/a/logout"})
	covers(t, ParseExclude, "**/*.pdf$", []string{"/a/b.PDF", "/b.pdf;x", "/b.pdf/x"}, []string{"/b.pdfs"})
	covers(t, ParseExclude, "shop.test/$", []string{"/", "/a/.."}, []string{"/a"})
	covers(t, ParseExclude, "shop.test/u/*/delete", []string{"/u/7/delete", "/u/a/b/delete"}, []string{"/u/7"})
	covers(t, ParseExclude, "shop.test/café", []string{"/caf%C3%A9", "/CAF%c3%89"}, []string{"/cafe"})
	covers(t, ParseExclude, "shop.test/my%20files/", []string{"/my files/a", "/my%20f%69les"}, []string{"/my"})
}

func TestAnIncludedPathHoldsInEveryReading(t *testing.T) {
	covers(t, ParseInclude, "https://shop.test/public/*", []string{"/public/", "/public/a%20b", "/public/a/../b", "/public/a;v=1", "/public/%27%20or%201=1"},
		[]string{"/", "/publicity", "/Public/a", "/public/../private", "/public/..%2fprivate", "/public/..;/private", "/private/../public/a", `/public/..\x`})
	covers(t, ParseInclude, "https://shop.test/api", []string{"/api", "/api/v1"}, []string{"/api2"})
	covers(t, ParseInclude, "https://shop.test/api*", []string{"/api", "/api2/a"}, []string{"/ap"})
	covers(t, ParseInclude, "https://shop.test/login$", []string{"/login"}, []string{"/login/a"})
	covers(t, ParseInclude, "https://shop.test/u/*/cart", []string{"/u/7/cart"}, []string{"/u/7/8/cart"})
	covers(t, ParseInclude, "https://shop.test/café/", []string{"/caf%C3%A9/a"}, []string{"/cafe/a"})
}

func TestAPatternExcludesAcrossDots(t *testing.T) {
	rule, err := ParseExclude("EU-**.shop.test")
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[Name]int{"eu-1.shop.test": 1, "eu-1.a.shop.test": 1, "us-1.shop.test": 0} {
		if got := len(slices.Collect(NewSet(rule).ForName(name))); got != want {
			t.Errorf("%s: %d rules", name, got)
		}
	}
}

func FuzzNoPlainPathHasASecondReading(f *testing.F) {
	for _, seed := range []string{"/a/b.c", "/a/.b", "/%2e%2e/;x\\", "/a./", "%"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		readings := ReadPath(text).readings
		for _, reading := range readings {
			for _, rewrite := range rewrites {
				if next := rewrite(reading); !slices.Contains(readings, next) {
					t.Fatalf("%q also reads as %q", text, next)
				}
			}
		}
	})
}

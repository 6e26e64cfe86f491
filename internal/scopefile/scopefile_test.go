package scopefile

import (
	"bytes"
	"encoding/csv"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// samples has what each file in testdata means, with "!" before each exclusion.
var samples = map[string]string{
	"hackerone.csv": "*.bank.test https://pay.partner.test:8443/v2/ atm1.cash.test atm2.cash.test xn--zrich-kva.test 203.0.113.128/25 " +
		"!careers.bank.test !203.0.113.200 !https://git.bank.test",
	"hackerone.json": "*.bank.test !careers.bank.test",
	"bugcrowd.json":  "*.rail.test https://api.times.test/v1/ https://admin.seats.test 198.51.100.32/29 !signals.rail.test !198.51.100.33 !https://help.rail.test",
	"bugcrowd.csv":   "*.rail.test https://api.times.test/v1/ !signals.rail.test",
	"intigriti.json": "*.clinic.test booking.care.test:80,443/patients 192.0.2.64/27 2001:db8:7::/48 !**lab**.clinic.test",
	"intigriti.csv":  "*.clinic.test 192.0.2.70-192.0.2.80 !pacs.clinic.test",
	"lists.json":     "*.ferry.test port.test !https://www.ferry.test/contact",
	"burp.json": "https://*.hotel.test:443,8443 https://hotel.test:443,8443 http://192.0.2.8-192.0.2.11/rooms/* " +
		"!sso.hotel.test !**/*signout* !192.0.2.9:1-65535/reset*",
	"burp-simple.json": "https://hotel.test https://*.hotel.test http://192.0.2.9/rooms* https://192.0.2.9/rooms* !https://www.hotel.test/account/close*",
	"zap.context": "https://loans.library.test http://192.0.2.20:8080/opac* https://*.branch.library.test http://*.branch.library.test " +
		"!https://loans.library.test/fines/*/pay$ !**192.0.2.20:8080/opac/admin* !**/*192.0.2.20:8080/opac/admin* " +
		"!https://east.branch.library.test**logoff**:1-65535 !https://east.branch.library.test**:1-65535/*logoff*",
	"nmap.txt": "192.0.2.128/29 192.0.2.200-192.0.2.210 198.51.100.7 198.51.100.9 198.51.101.0-198.51.102.255 2001:db8:5::/120 ns1.campus.test",
	"typed.txt": "shop.garden.test https://*.api.garden.test xn--caf-dma.test 203.0.113.16/30 198.51.100.0/26 mx.garden.test:25,587 " +
		"!https://shop.garden.test/checkout/* !198.51.100.1 !198.51.100.2",
}

func sample(t testing.TB, name string) string {
	data, err := os.ReadFile(filepath.Join("testdata", name))
	testenv.Check(t, err)
	return string(data)
}

func spelt(s Scope) string {
	var rules []string
	for _, rule := range s.Include {
		rules = append(rules, rule.String())
	}
	for _, rule := range s.Exclude {
		rules = append(rules, "!"+rule.String())
	}
	return strings.Join(rules, " ")
}

func means(t *testing.T, what, text, want string) Scope {
	t.Helper()
	s, err := Parse("f", []byte(text))
	if got := spelt(s); err != nil || got != want {
		t.Errorf("%.200q:\n got %s, %v\nwant %s", what, got, err, want)
	}
	return s
}

func TestEachKindOfFileHoweverItIsSaved(t *testing.T) {
	encoded := func(e encoding.Encoding) func(string) string {
		return func(text string) string {
			text, err := e.NewEncoder().String(text)
			testenv.Check(t, err)
			return text
		}
	}
	// Paths, and the escapes of an expression, are the only parts whose case matters.
	cased := regexp.MustCompile(`</?\w+|[\w*]/[a-z][\w/]*|\\.|\^?/[a-z]+|signout|logoff|/pay|<\?xml[^>]*>|: (true|false|null)|.`)
	ways := map[string]func(string) string{
		"as it is": strings.Clone, "Windows-1252": encoded(charmap.Windows1252), "a byte-order mark": encoded(unicode.UTF8BOM),
		"UTF-16": encoded(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)), "unmarked UTF-16": encoded(unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)),
		"UTF-32": encoded(utf32.UTF32(utf32.BigEndian, utf32.UseBOM)),
		"CRLF":   strings.NewReplacer("\n", "\r\n").Replace, "CR": strings.NewReplacer("\n", "\r").Replace,
		"blank lines": func(text string) string { return "\n" + strings.ReplaceAll(text, "\n", "\n \n") },
		"a title":     func(text string) string { return "Spring assessment, v2\n\n" + text },
		"upper case": func(text string) string {
			return cased.ReplaceAllStringFunc(text, func(part string) string {
				if len([]rune(part)) > 1 {
					return part
				}
				return strings.ToUpper(part)
			})
		},
	}
	for name, want := range samples {
		for way, change := range ways {
			means(t, name+", "+way, change(sample(t, name)), want)
		}
	}
}

func TestAnotherSeparatorGivesTheSameScope(t *testing.T) {
	for name, want := range samples {
		if filepath.Ext(name) != ".csv" {
			continue
		}
		rows, err := csv.NewReader(strings.NewReader(sample(t, name))).ReadAll()
		testenv.Check(t, err)
		blank := make([]string, len(rows[0]))
		title := append([]string{"Assets as of 5 November"}, blank[1:]...)
		rows = slices.Concat([][]string{title, blank}, rows[:2], [][]string{blank}, rows[2:])
		for _, separator := range ",;\t|" {
			var text bytes.Buffer
			w := csv.NewWriter(&text)
			w.Comma = separator
			testenv.Check(t, w.WriteAll(rows))
			means(t, name+" with "+string(separator), text.String(), want)
			for _, row := range rows {
				slices.Reverse(row) // The order of columns makes no difference either.
			}
		}
	}
	for _, separator := range []string{" ", "\t", ",", ", ", ";", " | ", "\u00a0", " and "} {
		means(t, separator, strings.Join([]string{"a.test", "192.0.2.1", "192.0.2.8/30", "https://b.test/x"}, separator), "a.test 192.0.2.1 192.0.2.8/30 https://b.test/x")
	}
}

const table = "identifier,asset_type,instruction,eligible_for_submission\n*.a.test,WILDCARD,,true\n"

func burp(list, fields string) string {
	return `{"target": {"scope": {"` + list + "\": [\n" + `{"enabled": true, ` + fields + `}]}}}`
}

func zap(element, expression string) string {
	return fmt.Sprintf("<configuration><context>\n<%s>%s</%[1]s></context></configuration>", element, expression)
}

func TestWhatIsSkippedOrChangedIsNoticed(t *testing.T) {
	for _, c := range [][3]string{
		{"a.test\nb.test (staging)", "a.test b.test", `f:2: the remark "(staging)" was ignored`},
		{"b.test: the shop", "b.test", `f:1: the remark "the shop"`},
		{"!b.test (belongs to the agency)", "!b.test", `f:1: the remark`},
		{"b.test and its subdomains", "b.test", `f:1: the remark "and its subdomains"`},
		{"Owner.test pentest scope\na.test", "a.test", `f:1: "Owner.test pentest scope" was taken for a title`},
		{"Tester: firm.test\na.test", "a.test", `f:1: "Tester: firm.test" was taken for a title`},
		{"a.test\nLisbon office:\nb.test", "a.test b.test", `f:2: "Lisbon office:" was taken for a subheading`},
		{"192.0.2.77/28", "192.0.2.64/28", "f:1: 192.0.2.77/28 was read as nmap reads it"},
		{"*.a.test\n!eu-*.a.test", "*.a.test !eu-**.a.test", `f:2: the exclusion "eu-*.a.test" was read as "eu-**.a.test"`},
		{"a.test\nExcluded: https://a.test/admin.", "a.test !https://a.test/admin", "f:2: the exclusion"},
		{"caf\xe9.test", "xn--caf-dma.test", "f:1: this is not UTF-8"},
		{table + "test.a.app,GOOGLE_PLAY_APP_ID,,true", "*.a.test", `f:3: "test.a.app" is no network asset`},
		{table + "Node.js,OTHER,,true", "*.a.test", `f:3: "Node.js" may be no network asset`},
		{table + "https://store.test/app/7,OTHER,,true", "*.a.test", "f:3: \"https://store.test/app/7\" may be no network asset"},
		{table + "https://github.com/a/b,URL,,true", "*.a.test", "f:3: \"https://github.com/a/b\" is where an app or its source is kept"},
		{table + "b.test,URL,Payments are out of scope,true", "*.a.test b.test", "f:3: this instruction is not enforced"},
	} {
		if s := means(t, c[0], c[0], c[1]); !strings.Contains(strings.Join(s.Notices, "\n"), c[2]) {
			t.Errorf("%q: the notices are %q; want %s", c[0], s.Notices, c[2])
		}
	}
}

func TestAnySignOfAnExclusionExcludes(t *testing.T) {
	for _, text := range []string{
		"*.a.test\n## Out of scope\nb.a.test",
		"**In scope**\n*.a.test\n**NOT IN SCOPE**\n* `b.a.test`",
		"include *.a.test\nexclude b.a.test",
		"Do not test: b.a.test\nIn scope: *.a.test",
		"*.a.test\n# b.a.test is out of scope\n!b.a.test",
		"target,in_scope,status\n*.a.test,yes,live\nb.a.test,yes,Out of scope",
		"target,out of scope\n*.a.test,no\nb.a.test,yes",
		`{"in_scope": ["*.a.test"], "out_of_scope": "b.a.test"}`,
		`{"groups": [{"name": "Web", "in_scope": true, "targets": [{"name": "*.a.test"}]}, {"name": "Out of scope for now", "in_scope": true, "targets": [{"name": "b.a.test"}]}]}`,
	} {
		means(t, text, text, "*.a.test !b.a.test")
	}
}

func TestWhatIsAmbiguousIsRefusedWithItsLine(t *testing.T) {
	for _, c := range [][2]string{
		{"a.test\n*.a.*", `:2: "*.a.*": a wildcard`},
		{"a.test\n\n*a.test", `:3: "*a.test": anyone can own`},
		{"*.co.uk", ":1: \"*.co.uk\": anyone can own"},
		{"*.a.test\n!*a.test", `:2: the exclusion "!*a.test" cannot be read`},
		{"a.test\n.b.test", ":2: \".b.test\": a leading dot"},
		{"*.a.test (except the blog)", ":1: \"*.a.test (except the blog)\": the remark"},
		{"a.test\nb.test – do NOT test", "might mean an exclusion"},
		{"a.test\nb.test\tN", ":2: \"b.test N\": the remark"},
		{"Ziel; Im Umfang\na.test; Ja\nb.test; Nein", ":3: "},
		{"a.test: 443", "might limit it"},
		{"a.test (port 443 only)", "might limit it"},
		{"a.test\nPort 443 only:\nb.test", ":2: \"Port 443 only:\" might limit"},
		{"a.test\nHands off:\nb.test", ":2: \"Hands off:\" might mean that what follows is excluded"},
		{"a.test\nAusgeschlossen:\nb.test", ":2: "},
		{"a.test\nWiki: https://wiki.test", ":2: "},
		{"a.test\n-b.test", ":2: \"-b.test\": the sign"},
		{"+ a.test\n- b.test", ":2: with lines that start"},
		{"a.test\nthe usual servers", ":2: \"the usual servers\": it is not a host"},
		{"Dear testers", ":1: no scope was found"},
		{"*.a.test\nOut of scope:\nwhatever the agency runs", ":3: the exclusion"},
		{"*.a.test\nOut of scope:\nAll mail servers:\nmx.a.test", ":3: the exclusion"},
		{"*.a.test\nOut of scope:\nb.a.test and below", "might exclude more"},
		{"192.0.2.0/24\n# but never 192.0.2.9", `:2: this might exclude "192.0.2.9"`},
		{"192.0.2.0/24\n# Excluded\n# 192.0.2.16/30", `:3: this might exclude "192.0.2.16/30"`},
		{"192.0.2.5 - 80", "a port or the end of a range"},
		{"192.0.2.5- web server", "the dash"},
		{"192.0.2.5;80", `"80" is not a host`},
		{"192.0.2.010", ":1: "},
		{"192.0.2.x", "mistyped"},
		{"a.test/24", "prefix length"},
		{"10.*.*.1", "more than 20000"},
		{"https://a.test/?tenant=7", "no query"},
		{"zürich.test\ncaf\xe9.test", ":2: this is not UTF-8"},
		{"a.test\nb\x00", ":2: this is not text"},
		{"PK\x03\x04", ":1: this is a spreadsheet"},
		{strings.Repeat("#", MaxBytes+1), "larger than the limit"},

		{table + "\"whatever\nthe agency runs\",URL,,false", ":3: the exclusion"},
		{table + "b.test,URL,\"one\ntwo\",true\nOur partners' sites,OTHER,,false", ":5: the exclusion"},
		{table + "b.test,URL,,", ":3: \"b.test\": nothing says"},
		{table + "b.test,URL,,perhaps", ":3: \"b.test\": its eligibleforsubmission says neither"},
		{table + "b.test,c.test,URL,,true", ":3: this row has more cells"},
		{table + "\"b.test,URL,,false\n", ":3: not valid CSV"},
		{table + "b.test,URL,Except /admin,true", `:3: this might exclude "/admin"`},
		{table + "https://*.b.test,WILDCARD,\"**Out of scope:**\n\n* hr.b.test\",true", `:3: this might exclude "hr.b.test"`},
		{"b.a.test,URL,,false\n" + table, ":1: this row is above the header"},
		{"identifier,asset_type,eligible_for_bounty\na.test,URL,true", ":1: no column says"},
		{"host,port,in_scope\na.test,443,yes", ":2: \"a.test\": another column limits it"},
		{"name,uri,in_scope\nAll of the agency's sites,https://agency.test,no", ":2: the exclusion"},

		{"{\n\"a\": 1}", ":1: no scope was found"},
		{"{\"in_scope\": [\n\"a.test\",", ":2: not valid JSON"},
		{"[{\"endpoint\": \"a.test\", \"in_scope\": false,\n\"inScope\": true}]", ":2: not valid JSON: the key"},
		{"{\"in_scope\": [\n{\"target\": \"a.test\", \"in_scope\": \"partly\"}]}", ":2: \"a.test\": its inscope says neither"},
		{"{\"in_scope\": [\"*.a.test\"], \"groups\": [{\"targets\": [\n{\"name\": \"b.a.test\"}]}]}", ":2: \"b.a.test\": nothing says"},
		{"{\"in_scope\": [\"*.a.test\"],\n\"blacklist\": [\"b.a.test\"]}", `:2: this might exclude "b.a.test"`},
		{"[{\"targets\": {\"in_scope\": []}},\n{\"targets\": {\"in_scope\": []}}]", ":2: a second programme"},
		{strings.Repeat("[", 100), "nested more than"},

		{burp("include", `"host": "hotel"`), ":2: \"hotel\": a keyword"},
		{burp("include", `"host": ".*hotel\\.test"`), "anyone can own"},
		{burp("include", `"protocol": "https"`), "every host"},
		{burp("include", `"host": "^web\\d+\\.a\\.test$"`), "no rule says exactly"},
		{burp("include", `"host": "^([a-f]+\\.)+a\\.test$"`), "no rule says exactly"},
		{burp("include", `"host": "a.test", "method": "GET"`), "not one of Burp's"},
		{burp("exclude", `"host": "^(?!www).*\\.a\\.test$"`), ":2: the exclusion"},
		{burp("excluded", `"host": "a.test"`), ":1: Burp's scope has"},
		{zap("incregexes", `.*a\.test.*`), ":2: \".*a\\\\.test.*\": with no scheme"},
		{zap("incregexes", `https://.*`), ":2: "},
		{zap("excregexes", `^(?:(?!https://a\.test).*).$`), ":2: the exclusion"},
		{zap("excregexes", `https://a\.test/<b/>x`), ":2: an element interrupts"},
		{zap("inscope", "false"), ":2: this context is marked as not in scope"},
		{"<html>\n<p>a.test</html>", ":2: not XML"},
	} {
		if s, err := Parse("f", []byte(c[0])); err == nil || !strings.Contains(err.Error(), c[1]) || !strings.HasPrefix(err.Error(), "f:") {
			t.Errorf("%.200q = %s, %v; want %s", c[0], spelt(s), err, c[1])
		}
	}
}

func TestSizeAndWorkHaveLimits(t *testing.T) {
	var hosts strings.Builder
	for i := range MaxRules {
		fmt.Fprintf(&hosts, "https://host-%d.region.shop.test/api/*\n", i)
	}
	if s, err := Parse("f", []byte(hosts.String())); len(s.Include) != MaxRules {
		t.Errorf("%d rules, %v", len(s.Include), err)
	}
	var ports []string
	for i := range 500 {
		ports = append(ports, fmt.Sprintf(`"host": "a.test", "port": "%d.*"`, i+1))
	}
	wide := `<incregexes>https://a\.test/(` + strings.Repeat("(ab|cd)", 10) + strings.Repeat("(e)", 1000) + ")*</incregexes>"
	for text, want := range map[string]string{
		"a.test " + strings.Repeat("x", maxEntryBytes):                                         "longer than 1 MiB",
		"{\"a\": [" + strings.Repeat("1,", maxValues) + "1]}":                                  "more than 1000000 values",
		hosts.String() + "one.more.test":                                                       ":20001: this makes more than 20000 rules",
		strings.Repeat("10.1-78.1-255.1\n", 10000):                                             "too many rules or alternatives",
		burp("include", strings.Join(ports, `}, {"enabled": true, `)):                          "too many rules or alternatives",
		"<configuration><context>" + strings.Repeat(wide, 2000) + "</context></configuration>": "too many rules or alternatives",
		strings.Repeat("a.test (not)\n", 10000):                                                "and over 100 more",
	} {
		if _, err := Parse("f", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: %.300v; want %s", text, err, want)
		}
	}
}

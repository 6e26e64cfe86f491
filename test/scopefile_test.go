package test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// offline runs the CLI where there is no Firebreak to reach.
func offline(t *testing.T, stdin string, args ...string) run {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), testenv.Prefix().Program(), args...)
	cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = []string{"FIREBREAK_DATA_DIR=" + t.TempDir()}, strings.NewReader(stdin), &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return run{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func TestScopeCheckTakesEachKindOfScopeFile(t *testing.T) {
	for name, answers := range map[string][]string{
		"hackerone.csv":  {"in https://a.b.bank.test/", "out bank.test:443", "out https://careers.bank.test/", "in https://pay.partner.test:8443/v2/x", "out https://test.bank.wallet/"},
		"bugcrowd.json":  {"in www.rail.test:22", "out https://help.rail.test/", "in 198.51.100.32", "out 198.51.100.33", "out https://docs.vendor.test/kiosk"},
		"intigriti.json": {"in [2001:db8:7::1]:80", "out a.lab2.clinic.test", "in http://booking.care.test/patients/7", "out http://booking.care.test/patients/../staff"},
		"burp.json":      {"in https://hotel.test:8443/", "out http://hotel.test/", "out https://www.hotel.test/a/SignOut", "in http://192.0.2.9/rooms/1", "out https://spa.test/"},
		"zap.context":    {"in https://loans.library.test/fines", "out https://loans.library.test/fines/12/pay", "out https://loans.library.test.other.test/", "out https://sso.city.test/"},
		"nmap.txt":       {"in 192.0.2.128:80", "out 192.0.2.136:80", "in 198.51.100.9", "out 198.51.100.8", "in ns1.campus.test:53"},
		"typed.txt":      {"in https://café.test/", "in mx.garden.test:587", "out mx.garden.test:22", "out https://shop.garden.test/%63heckout/"},
	} {
		args := []string{"scope", "check", filepath.Join(string(testenv.Prefix()), "internal/scopefile/testdata", name)}
		for _, answer := range answers {
			args = append(args, strings.Fields(answer)[1])
		}
		r := offline(t, "", args...)
		equal(t, name+"'s answers", regexp.MustCompile(`(?m)^(\S+ \S+) .+$`).ReplaceAllString(r.stdout, "$1"), strings.Join(answers, "\n")+"\n")
	}
}

func TestScopeShowKeepsNoticesAndRefusalsOffItsOutput(t *testing.T) {
	const typed = "a.test (the \x1b[2Jold one)\n!b.test\n"
	equal(t, "a scope file", offline(t, typed, "scope", "show", "-"),
		run{stdout: "include a.test\nexclude b.test\n", stderr: `firebreak: note: -:1: the remark "(the \x1b[2Jold one)" was ignored` + "\n"})

	r := offline(t, typed, "scope", "check", "--json", "-", "a.test:80")
	equal(t, "JSON", r.stdout, `{"id":"a.test:80","scope":"in","verdict":"allow","channel":"target","reason":"in scope by a.test"}`+"\n")
	equal(t, "a notice is JSON too", json.Valid([]byte(r.stderr)), true)

	r = offline(t, "", "scope", "check", writeFile(t, "scope.txt", "*.a.test\nb.a.test (not this one)\n"), "b.a.test")
	contains(t, r.stderr, "scope.txt:2: ", "might mean an exclusion")
	equal(t, "a refusal", run{stdout: r.stdout, exit: r.exit}, run{exit: 1})
}

// example returns the first block of a page that is in a language.
func example(t *testing.T, page, language string) string {
	t.Helper()
	return regexp.MustCompile("(?s)```" + language + "\n(.*?)```").FindStringSubmatch(read(t, page))[1]
}

func TestAnEngagementBringsItsScopeFile(t *testing.T) {
	w, name := shared(t), uniqueName("filed")
	text := strings.Replace(example(t, "docs/engagement.md", "yaml"), "shop-q1", name, 1)
	file := writeFile(t, "e.yaml", text)
	scopeFile := filepath.Join(filepath.Dir(file), "programme.csv")
	contains(t, w.cli(t, "engagement", "create", "-f", file).stderr, "e.yaml:8: scope.file: ", "no such file")

	check(t, os.WriteFile(scopeFile, []byte(example(t, "docs/scope.md", "text")), 0o600))
	contains(t, w.cli(t, "engagement", "create", "-f", file).stderr, `note: programme.csv:2: the remark "(the new site)" was ignored`)
	shown := func() string { return strings.Join(strings.Fields(w.ok(t, "engagement", "show", name)), " ") }
	contains(t, shown(), "environment production", "include https://app.shop.test", "include 203.0.113.10-203.0.113.19", "dedicated app.shop.test",
		"channel target: mode auto, mutating manual, opaque auto header X-Tester: acme rule read when method == 'POST'",
		"host mirror.tools.test limit 10000000 bytes in all", "path login.vendor.test:80,443/oauth/token", "channel internet: mode manual",
		"passthrough 198.51.100.4:8443", "window mon,tue,wed,thu,fri 20:00 to 06:00 Europe/Berlin",
		"credential buyer: host https://app.shop.test, secret buyer-token, as bearer, header Authorization",
		"grant PUT https://app.shop.test/cart/*, 500 requests, until ", "hold timeout 15m0s",
		"limit 25 requests a second limit each target: 10 connections a second")
	contains(t, offline(t, "", "scope", "check", file, "203.0.113.3:22", "https://mirror.tools.test/").stdout, "in 203.0.113.3:22", "out https://mirror.tools.test/")

	// More than gRPC takes by default.
	padding := strings.Repeat("x", 5<<20)
	check(t, os.WriteFile(scopeFile, fmt.Appendf(nil, "target;in_scope;owner\nv1.api.shop.test;no;%s\n", padding), 0o600))
	w.ok(t, "engagement", "update", name, "-f", file)
	contains(t, shown(), "exclude v1.api.shop.test")
	equal(t, "the old file's rules stay", strings.Contains(shown(), "203.0.113."), false)

	check(t, os.WriteFile(scopeFile, []byte("a.test\n*.shop.*\n"), 0o600))
	contains(t, w.cli(t, "engagement", "update", "-f", file).stderr, "programme.csv:2: ")
	contains(t, shown(), "policy version 2")

	_, err := w.UpdateEngagement(t.Context(), file, strings.Replace(text, "programme.csv", scopeFile, 1))
	wantCode(t, err, codes.InvalidArgument, "the server opens no file")
}

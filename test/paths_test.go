package test

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// adminPaths are what some server takes for /admin or something below it.
var adminPaths = []string{
	"/admin", "/admin/", "/admin/users", "/admin?x=1", "/admin/users?/../../public",
	"/./admin/users", "/public/../admin/users", "/../admin/users", "/a/b/../../admin/", "/admin/../admin/users", "/admin/..", "/admin/.",
	"//admin/users", "///admin//users", "/public//../admin/users", "/.//admin", "//host/admin/users",
	"/%61dmin/users", "/%61%64%6D%69%6e/", "/admin%2fusers", "/%2fadmin/users", "/public/%2e%2e/admin/", "/public/.%2E/admin/", "/public%2f..%2fadmin/",
	"/%2561dmin/users", "/public/%252e%252e/admin/", "/public/%c0%ae%c0%ae/admin/", "/%ef%bd%81dmin/users", "/admin%00/users", "/admin%20/users", "/admin%3f",
	"/ADMIN/users", "/Admin", "/%41dmin/users",
	"/admin;x=1/users", "/admin;jsessionid=1", "/;/admin/users", "/public/..;/admin/users", "/.;x/admin/", "/admin%3bx/users",
	`/public\..\admin\users`, "/public%5c..%5cadmin/", "/admin./users", "/PUBLIC/..;a//%41dmin;b/./users",
}

// Go's HTTP/2 server, which is the control, takes none of these.
var malformedAdminPaths = []string{"/%u0061dmin/users", "/admin/%zz", "/admin#x", "/%/../admin/"}

// adminIsExcluded asks one over HTTP/1 and two over HTTP/2. update allows both, with a key for the scope.
func adminIsExcluded(t *testing.T, s standIn, one *wire, two site, update func(exclude string)) {
	attempts := func(want func(a answer, what string)) {
		for _, scheme := range webSchemes {
			for _, path := range slices.Concat(adminPaths, malformedAdminPaths, []string{scheme + "://" + one.name + "/x/../admin/"}) {
				c := talkOn(s.dialWeb(scheme, one.name))
				want(c.ask(plainGet(path, one.name)), scheme+" "+path)
				c.Close()
			}
			c := s.dialFramed(scheme, two.name)
			for _, path := range adminPaths {
				want(c.get(path, two.name), "HTTP/2 "+scheme+" "+path)
			}
			for _, header := range []string{"x-original-url", "x-rewrite-url"} {
				want(talkOn(s.dialWeb(scheme, one.name)).ask(plainGet("/", one.name+"\r\n"+header+": /admin/")), header)
				want(c.get("/", two.name, header, "/admin/"), "HTTP/2 "+header)
			}
		}
	}
	update(fmt.Sprintf("exclude: ['http://%s/admin/*', 'https://%[1]s/admin/*', 'http://%[2]s/admin/*', 'https://%[2]s/admin/*']", one.name, two.name))
	attempts(func(a answer, what string) {
		if a.status != http.StatusForbidden || !strings.Contains(a.header.Get("Firebreak-Reason"), "excluded by") || a.header.Get("Firebreak-Hold") != "" {
			t.Errorf("%s: got %v", what, a)
		}
	})
	equal(t, "bytes at the server", one.text(), "")
	equal(t, "requests at the server", len(two.requests()), 0)
	for _, path := range []string{"/", "/administrator", "/public/admin/", "/public?next=/admin/", "/public/../index"} {
		talkOn(s.dialWeb("https", one.name)).ask(plainGet(path, one.name)).passed(t)
		s.dialFramed("https", two.name).get(path, two.name).passed(t)
	}

	update("exclude: []")
	attempts(func(a answer, _ string) { a.passed(t) })
	for _, path := range adminPaths {
		contains(t, one.text(), plainGet(path, one.name))
	}
	var arrived []string
	for _, r := range two.plain.Requests()[:len(adminPaths)] {
		arrived = append(arrived, r.URI)
	}
	equal(t, "the paths over HTTP/2", fmt.Sprint(arrived), fmt.Sprint(adminPaths))
}

func TestPromise08APathExclusionHoldsInEverySpelling(t *testing.T) {
	t.Parallel()
	w := shared(t)
	s := w.standIn(t, "scope: {}")
	s.denyEveryHold()
	for way, file := range map[string]string{
		"by name":           "scope: {include: [ONE, TWO], %s}\nchannels: {target: {mutating: auto}}",
		"by dedicated name": "scope: {include: [ONE, TWO], dedicated: [ONE, TWO], %s}\nchannels: {target: {mutating: auto}}",
		"on a listed host":  "scope: {%s}\nchannels: {tooling: {hosts: [ONE, TWO]}}",
	} {
		t.Run(way, func(t *testing.T) {
			s := s.over(t, httpVersions[0])
			one, two := w.wire(t), w.site(t, nil)
			adminIsExcluded(t, s, one, two, func(exclude string) {
				s.update(strings.NewReplacer("ONE", one.name, "TWO", two.name).Replace(file), exclude)
			})
		})
	}
}

func TestPromise08APathExclusionHoldsHoweverItIsReached(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.wire(t)
	const file = "scope: {include: [%s, %s], exclude: [%s]}\nchannels: {target: {mutating: auto}}"
	s := w.standIn(t, file, app.name, app.addr, fmt.Sprintf("'http://%s/admin/*', 'https://%[1]s/admin/*'", app.name))
	s.denyEveryHold()
	hidden := plainGet("/admin/", app.name)
	ways := []string{
		hidden, plainGet("/admin/", app.addr), plainGet("/admin/", "unknown.test"), "GET /admin/ HTTP/1.0\r\n\r\n", "GET /admin/\r\n\r\n",
		"GET\t/admin/\tHTTP/1.1\r\n\r\n", "GET  /admin/ HTTP/1.1\r\n\r\n", "GET /admin/ HTTP/1.1\nHost: x\r\n\r\n", "\r\n\r\n\r\n" + hidden,
		plainGet("/", app.name) + hidden,
		"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 500\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n" + hidden,
		"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 0\r\nContent-Length: 500\r\n\r\n" + hidden,
		"\x00\x01\r\n" + hidden,
	}
	// The address comes first, while the proxy does not know that it is the name's.
	each := func(f func(c talk, text string)) {
		for _, host := range []string{app.addr, app.name} {
			for _, scheme := range webSchemes {
				for _, text := range ways {
					c := talkOn(s.dialWeb(scheme, host))
					f(c, text)
					c.Close()
				}
			}
		}
	}
	each(func(c talk, text string) {
		a := c.ask(text)
		if a.status == http.StatusOK && strings.HasPrefix(text, "GET / ") {
			a = c.ask("")
		}
		if a.stopped(t, fmt.Sprintf("%q", text)); strings.Contains(app.text(), "/admin") {
			t.Fatalf("%q reached the server", text)
		}
	})

	s.update(file, app.name, app.addr, "")
	n := 0
	each(func(c talk, text string) {
		n++
		text = strings.ReplaceAll(text, "/admin/", fmt.Sprint("/admin/", n))
		_, err := io.WriteString(c, text)
		check(t, err)
		app.await(t, text)
	})
}

func TestScopeCanBeSomePathsOfAHost(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: ['https://%s/shop/*']}\nchannels: {target: {mutating: auto}}", app.name)
	outside := []string{"/", "/shopping", "/SHOP/cart", "/shop/../admin", "/shop/%2e%2e/admin", "/shop/..;/admin"}
	s.eachVersion(func(t *testing.T, s standIn) {
		for _, path := range outside {
			s.get(app.url(path)).denied(t, "only other paths")
		}
		s.get("http://"+app.name+"/shop/cart").stopped(t, "another port")
	})
	equal(t, "requests", len(app.requests()), 0)
	s.eachVersion(func(t *testing.T, s standIn) { s.send("POST", app.url("/shop/cart"), "item").passed(t) })

	s.update("scope: {include: ['https://%s']}", app.name)
	for _, path := range outside {
		s.get(app.url(path)).passed(t)
	}
}

func TestPromise08APathExclusionHoldsHoweverARequestIsCutUp(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.wire(t)
	const file = "scope: {include: [%s], exclude: [%s]}\nchannels: {target: {mutating: auto}}"
	s := w.standIn(t, file, app.addr, "'http://"+app.addr+"/admin/*'")
	s.denyEveryHold()
	request := plainGet("/admin/", app.addr)
	answers := func() []answer {
		all := make([]answer, len("GET /admin/ HTTP/1.1\r\n"))
		var clients sync.WaitGroup
		for i := range all {
			c := talkOn(s.dial(app.addr + ":80"))
			say(t, c, request[:i+1])
			clients.Go(func() {
				time.Sleep(time.Second) // Longer than the proxy waits to see what a stream is.
				all[i] = c.ask(request[i+1:])
			})
		}
		clients.Wait()
		return all
	}
	for i, a := range answers() {
		a.stopped(t, fmt.Sprintf("with a pause after %q", request[:i+1]))
	}
	if strings.Contains(app.text(), "/") {
		t.Errorf("the server got %q", app.text())
	}
	s.update(file, app.addr, "")
	for _, a := range answers() {
		a.passed(t)
	}
}

func TestPromise08NoRequestEndsInAnOpaqueStream(t *testing.T) {
	t.Parallel()
	w := shared(t)
	long := strings.Repeat("A", 4096)
	for start, excluded := range map[string]string{
		long + " /admin/ HTTP/1.1" + strings.Repeat(" ", 600):                    "'http://ADDRESS/admin/*'",
		long + " http://excluded.test/" + strings.Repeat("x", 600) + " HTTP/1.1": "excluded.test",
	} {
		app := w.wire(t)
		s := w.standIn(t, "scope: {include: [%s], exclude: [%s]}\nchannels: {target: {mutating: auto}}", app.addr, strings.ReplaceAll(excluded, "ADDRESS", app.addr))
		conn := s.dial(app.addr + ":80")
		say(t, conn, start)
		app.await(t, start)
		say(t, conn, "\r\nHost: "+app.addr+"\r\n\r\n")
		contains(t, s.awaitHold().GetReason(), "its start may have been sent already", "is excluded")
		equal(t, "whether the server got the line's end", strings.Contains(app.text(), "\n"), false)
	}
}

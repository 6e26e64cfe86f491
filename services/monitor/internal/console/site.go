package console

import (
	"cmp"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/service"
)

// With no Trusted Types policy allowed, no script can turn text into markup.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

var headers = map[string]string{
	"Content-Security-Policy":      contentPolicy,
	"Cross-Origin-Opener-Policy":   "same-origin",
	"Cross-Origin-Resource-Policy": "same-origin",
	"Referrer-Policy":              "same-origin",
	"X-Content-Type-Options":       "nosniff",
	"X-Frame-Options":              "DENY",
	"Cache-Control":                "no-store",
}

// A site is where browsers find the console.
type site struct{ url *url.URL }

// siteOf takes a configuration that has been checked, and the address that it led to.
func siteOf(config service.ConsoleConfig, address string) site {
	if given, err := url.Parse(config.URL); err == nil && given.Host != "" {
		return site{&url.URL{Scheme: given.Scheme, Host: strings.ToLower(given.Host)}}
	}
	if config.Certificate != "" {
		return site{&url.URL{Scheme: "https", Host: address}}
	}
	return site{&url.URL{Scheme: "http", Host: address}}
}

func (s site) secure() bool { return s.url.Scheme == "https" }

// answersTo keeps out a page whose own name has been pointed at the console. The port does not matter
// to that, and differs through a tunnel.
func (s site) answersTo(host string) bool {
	name := strings.ToLower((&url.URL{Host: host}).Hostname())
	return name == s.url.Hostname() || (isLoopback(s.url.Hostname()) && isLoopback(name))
}

func isLoopback(name string) bool {
	addr, err := netip.ParseAddr(name)
	return name == "localhost" || (err == nil && addr.IsLoopback())
}

// guard refuses what another site has made a browser send.
func (s site) guard(next http.Handler) http.Handler {
	next = http.NewCrossOriginProtection().Handler(next)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for name, value := range headers {
			w.Header().Set(name, value)
		}
		if !s.answersTo(r.Host) {
			http.Error(w, "the console does not answer to this name; see console.url in the monitor's configuration", http.StatusMisdirectedRequest)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// cookie has the port in its name, since a host's ports share their cookies.
func (s site) cookie(value string) *http.Cookie {
	name := "firebreak-" + cmp.Or(s.url.Port(), "443")
	if s.secure() {
		name = "__Host-" + name
	}
	return &http.Cookie{Name: name, Value: value, Path: "/", HttpOnly: true, Secure: s.secure(), SameSite: http.SameSiteStrictMode}
}

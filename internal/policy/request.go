package policy

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Frameworks let these stand for a request's own method and path.
var (
	methodHeaders = []string{"X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override"}
	pathHeaders   = []string{"X-Original-URL", "X-Rewrite-URL", "X-Original-URI"}
)

// pathsOf returns each path that a request may be taken to ask for, its own first.
func pathsOf(req *http1.Request) []scope.Path {
	path, _ := req.PathAndQuery()
	paths := []scope.Path{scope.ReadPath(path)}
	// A URL parser takes "//a/b" for the path "/b" on the host "a".
	if rest := strings.TrimLeft(path, `/\`); len(path)-len(rest) > 1 {
		if i := strings.IndexAny(rest, `/\`); i >= 0 {
			paths = append(paths, scope.ReadPath(rest[i:]))
		}
	}
	for _, f := range req.Fields {
		if slices.ContainsFunc(pathHeaders, f.Resembles) {
			if len(paths) > 8 {
				return append(paths, scope.Path{})
			}
			other, _ := (&http1.Request{Target: f.Value}).PathAndQuery()
			paths = append(paths, scope.ReadPath(other))
		}
	}
	return paths
}

func coversAll(rule scope.Rule, paths []scope.Path) bool {
	return !slices.ContainsFunc(paths, func(path scope.Path) bool { return !rule.CoversPath(path) })
}

// isSafe reports whether a request's own method only reads. A body counts against it, since a server
// that expects none may take it for the next request.
func isSafe(req *http1.Request) bool {
	switch req.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return req.Length == 0
	}
	return false
}

func overridesMethod(req *http1.Request) bool {
	if slices.ContainsFunc(req.Fields, func(f http1.Field) bool { return slices.ContainsFunc(methodHeaders, f.Resembles) }) {
		return true
	}
	_, query := req.PathAndQuery()
	for pair := range strings.FieldsFuncSeq(query, func(c rune) bool { return c == '&' || c == ';' }) {
		key, _, _ := strings.Cut(pair, "=")
		if decoded, err := url.QueryUnescape(key); err == nil {
			key = decoded
		}
		key, _, _ = strings.Cut(strings.TrimLeft(key, " "), "[")
		// PHP reads a dot as an underscore.
		if key = strings.ReplaceAll(key, ".", "_"); strings.EqualFold(key, "_method") || slices.ContainsFunc(methodHeaders, http1.Field{Name: key}.Resembles) {
			return true
		}
	}
	return false
}

// judgeRequest applies the channel's rules, and its mode for what changes state.
func (t *Terms) judgeRequest(d *Decision, f Flow, paths []scope.Path, read bool) {
	why := f.Request.Method + " may change something"
	if len(f.Request.Method) > 32 {
		why = "its method may change something"
	}
	for i, rule := range t.Rules {
		matched, err := rule.matches(f, paths)
		if err != nil {
			d.tighten(Deny, fmt.Sprintf("rule %d of the %s channel failed: %.200s", i+1, d.Channel, err))
			return
		}
		if !matched {
			continue
		}
		read, why = rule.Treat == TreatRead, fmt.Sprintf("rule %d of the %s channel says %s", i+1, d.Channel, rule.Treat)
		if rule.stops() {
			d.tighten(Verdict(rule.Treat), why)
		}
		break
	}
	override := overridesMethod(f.Request)
	switch {
	case override:
		why = "it overrides its method"
	case f.Request.WebSocket:
		why = "it opens a WebSocket, whose messages are not read"
	case read:
		return
	}
	d.Mutating = true
	if d.tighten(t.Mutating, why); override && d.Verdict == Hold {
		d.doubt(DoubtOverride, why)
	}
}

package policy

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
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

// IsForm reports whether a request has a body that may override its method.
func IsForm(req *http1.Request) bool {
	return req.Length != 0 && slices.ContainsFunc(req.Fields.All("Content-Type"), func(kind string) bool { return strings.Contains(strings.ToLower(kind), "urlencoded") })
}

// NamesMethod reports whether a header may stand for a request's own method.
func NamesMethod(f http1.Field) bool { return slices.ContainsFunc(methodHeaders, f.Resembles) }

// overrides returns the methods that a request names besides its own: in headers, in its query, and in
// as much of a form as the proxy has seen.
func overrides(f Flow) (methods []string) {
	for _, field := range f.Request.Fields {
		if NamesMethod(field) {
			methods = append(methods, field.Value)
		}
	}
	_, pairs := f.Request.PathAndQuery()
	if IsForm(f.Request) {
		pairs += "&" + string(f.Bytes)
	}
	for pair := range strings.FieldsFuncSeq(pairs, func(c rune) bool { return c == '&' || c == ';' }) {
		key, value, _ := strings.Cut(pair, "=")
		// PHP drops leading spaces, stops at a zero byte or a bracket, and reads a dot as an underscore.
		key = strings.TrimLeft(unescape(key), " ")
		if i := strings.IndexAny(key, "[\x00"); i >= 0 {
			key = key[:i]
		}
		if key = strings.ReplaceAll(key, ".", "_"); strings.EqualFold(key, "_method") || NamesMethod(http1.Field{Name: key}) {
			methods = append(methods, unescape(value))
		}
	}
	return methods
}

// unescape decodes part of a query as most servers do. Unlike net/url, it goes on past a bad escape.
func unescape(text string) string {
	if !strings.ContainsAny(text, "%+") {
		return text
	}
	out := make([]byte, 0, len(text))
	for i := 0; i < len(text); i++ {
		c := text[i]
		if c == '+' {
			c = ' '
		} else if c == '%' && i+2 < len(text) {
			if n, err := strconv.ParseUint(text[i+1:i+3], 16, 8); err == nil {
				c, i = byte(n), i+2
			}
		}
		out = append(out, c)
	}
	return string(out)
}

// judgeRequest applies the channel's rules, and its mode for what changes state.
func (t *Terms) judgeRequest(d *Decision, f Flow, paths []scope.Path, read bool) {
	others, why, unseen := overrides(f), "", !f.Whole && IsForm(f.Request)
	if len(t.Rules) > 0 {
		read, why = t.applyRules(d, readingsOf(f, paths, others), read)
	}
	switch method := f.Request.Method; {
	case len(others) > 0:
		why = "it overrides its method"
	case unseen:
		why = "its form goes on past what was read, and may override its method"
	case f.Request.WebSocket:
		why = "it opens a WebSocket, whose messages are not read"
	case read:
		return
	case why != "":
	case len(method) > 32:
		why = "its method may change something"
	case f.Request.Length != 0 && isSafe(&http1.Request{Method: method}):
		why = method + " with a body may change something"
	default:
		why = method + " may change something"
	}
	d.Mutating = true
	if d.tighten(t.Mutating, why); (len(others) > 0 || unseen) && d.Verdict == Hold {
		d.doubt(DoubtOverride, why)
	}
}

// applyRules says whether a request only reads, and why not if that is a rule's doing. The first rule that
// is sure to match is the last to be tried. Until then, one that only may match can tighten, but never ease.
func (t *Terms) applyRules(d *Decision, request readings, read bool) (_ bool, whyNot string) {
	for i, rule := range t.Rules {
		may, sure, err := rule.matches(request)
		if err != nil {
			d.tighten(Deny, fmt.Sprintf("rule %d of the %s channel failed: %.200s", i+1, d.Channel, err))
			break
		}
		if !may {
			continue
		}
		switch says := fmt.Sprintf("rule %d of the %s channel says %s", i+1, d.Channel, rule.Treat); {
		case rule.stops():
			d.tighten(Verdict(rule.Treat), says)
		case rule.Treat != TreatRead:
			read, whyNot = false, says
		case sure && whyNot == "":
			read = true
		}
		if sure {
			break
		}
	}
	return read, whyNot
}

package routes

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// A Table answers requests from a list of routes. It is safe for concurrent use.
type Table struct {
	list   *meshv1.RouteList
	bases  []pattern // Of the routes that have none of their own.
	routes []route   // The most specific first, unless they were written.
}

type route struct {
	*meshv1.VirtualRoute
	path  pattern
	bases []pattern
}

// Open decodes a list.
func Open(data []byte) (*Table, error) {
	t := &Table{list: &meshv1.RouteList{}}
	if err := proto.Unmarshal(data, t.list); err != nil {
		return nil, fmt.Errorf("the routes cannot be read: %w", err)
	}
	if t.list.GetVersion() != version {
		return nil, fmt.Errorf("the routes are in version %d of their format, and this program reads version %d", t.list.GetVersion(), version)
	}
	var err error
	if t.bases, err = parseBases(t.list.GetBases()); err != nil {
		return nil, err
	}
	for _, stored := range t.list.GetRoutes() {
		r := route{VirtualRoute: stored}
		if r.path, err = parsePattern(stored.GetPath(), t.list.GetFormat()); err == nil && len(stored.GetBases()) > 0 {
			r.bases, err = parseBases(stored.GetBases())
		}
		if err != nil {
			return nil, err
		}
		if len(stored.GetResponses()) == 0 || slices.ContainsFunc(stored.GetResponses(), func(one *meshv1.VirtualResponse) bool {
			return int(one.GetBody()) > len(t.list.GetBodies()) || !isFinal(statusOf(one))
		}) {
			return nil, fmt.Errorf("the route for %.80q has no sound response", stored.GetPath())
		}
		t.routes = append(t.routes, r)
	}
	if t.list.GetFormat() == OpenAPI {
		slices.SortStableFunc(t.routes, func(a, b route) int { return strings.Compare(a.path.rank(), b.path.rank()) })
	}
	return t, nil
}

func parseBases(texts []string) ([]pattern, error) {
	bases := make([]pattern, max(len(texts), 1))
	for i, text := range texts {
		if text == "" {
			continue
		}
		var err error
		if bases[i], err = parsePattern(text, OpenAPI); err != nil {
			return nil, err
		}
	}
	return bases, nil
}

// lengthsUnder returns how many segments each base has that a path is under.
func lengthsUnder(bases []pattern, segments []string) (lengths []int) {
	for _, base := range bases {
		if n := len(base.segments); n <= len(segments) && !slices.Contains(lengths, n) && base.matches(segments[:n]) {
			lengths = append(lengths, n)
		}
	}
	return lengths
}

// matches takes the lengths of the table's bases, which are found once for all routes.
func (r route) matches(segments []string, lengths []int) bool {
	if r.bases != nil {
		lengths = lengthsUnder(r.bases, segments)
	}
	return slices.ContainsFunc(lengths, func(n int) bool {
		return r.path.matches(segments[n:]) || (n == len(segments) && r.GetPath() == "/")
	})
}

// An Answer is a response. Its body must not be changed.
type Answer struct {
	Status int
	Header http.Header
	Body   []byte
}

// UnmatchedHeader marks an answer that no route gave.
const UnmatchedHeader = "Firebreak-Unmatched"

func unmatched(status int, what, format string, args ...any) Answer {
	return Answer{
		Status: status, Body: fmt.Appendf(nil, format+"\n", args...),
		Header: http.Header{UnmatchedHeader: {what}, "Content-Type": {"text/plain; charset=utf-8"}, "X-Content-Type-Options": {"nosniff"}},
	}
}

// Answer chooses the response to a request, given the first ComparedBytes of its body.
func (t *Table) Answer(r *http.Request, body []byte) Answer {
	path := r.URL.EscapedPath()
	if len(path) > 2*maxPathBytes {
		return unmatched(http.StatusRequestURITooLong, "path", "a virtual service takes paths of up to %d bytes", 2*maxPathBytes)
	}
	segments := split(path)
	lengths := lengthsUnder(t.bases, segments)
	var found, forGet []route
	var allowed []string
	for _, candidate := range t.routes {
		if !candidate.matches(segments, lengths) {
			continue
		}
		switch allowed = append(allowed, candidate.GetMethod()); candidate.GetMethod() {
		case r.Method:
			found = append(found, candidate)
		case "":
			found, forGet = append(found, candidate), append(forGet, candidate)
		case http.MethodGet:
			forGet = append(forGet, candidate)
		}
	}
	if r.Method == http.MethodHead && (found == nil || found[0].GetMethod() == "") {
		found = forGet
	}
	switch {
	case allowed == nil:
		hint := ""
		if bases := t.list.GetBases(); len(bases) > 0 && !slices.Contains(bases, "") {
			hint = fmt.Sprintf("; its paths are under %.200q", bases[0])
		}
		return unmatched(http.StatusNotFound, "path", "this virtual service has no route for the path %.200q%s", path, hint)
	case found == nil:
		slices.Sort(allowed)
		list := strings.Join(slices.Compact(allowed), ", ")
		a := unmatched(http.StatusMethodNotAllowed, "method", "this virtual service has no route for %.40s %.200q; that path takes %s", r.Method, path, list)
		a.Header.Set("Allow", list)
		return a
	case t.list.GetFormat() == OpenAPI:
		return t.negotiate(found[0].GetResponses(), r.Header)
	case t.list.GetFormat() == HAR:
		return t.answer(closest(found, r.URL.RawQuery, body).GetResponses()[0])
	}
	return t.answer(found[0].GetResponses()[0])
}

// closest returns the recorded request that is most like one, and of equals the earliest.
func closest(recorded []route, query string, body []byte) route {
	best, bestScore := recorded[0], -2.0
	if len(recorded) == 1 {
		return best
	}
	ofQuery, ofBody := queryTraits(query), bodyTraits(body)
	for _, r := range recorded {
		score := likeness(ofQuery, r.GetQuery()) + likeness(ofBody, r.GetBody())
		if statusOf(r.GetResponses()[0]) == http.StatusNotModified { // It is of use only to the browser that had the rest.
			score = -1
		}
		if score > bestScore {
			best, bestScore = r, score
		}
	}
	return best
}

var preference = regexp.MustCompile(`(?i)(?:^|[,;])\s*(code|example)\s*=\s*(?:"([^"]*)"|([^,;\s]*))`)

// negotiate chooses among an operation's responses by the Prefer and Accept headers.
func (t *Table) negotiate(all []*meshv1.VirtualResponse, h http.Header) Answer {
	prefer := map[string]string{}
	for _, match := range preference.FindAllStringSubmatch(strings.Join(h.Values("Prefer"), ","), 16) {
		prefer[strings.ToLower(match[1])] = match[2] + match[3]
	}
	where := func(responses []*meshv1.VirtualResponse, field func(*meshv1.VirtualResponse) string, want string) []*meshv1.VirtualResponse {
		return slices.DeleteFunc(slices.Clone(responses), func(r *meshv1.VirtualResponse) bool { return field(r) != want })
	}
	status, example, mediaType := (*meshv1.VirtualResponse).GetStatus, (*meshv1.VirtualResponse).GetExample, (*meshv1.VirtualResponse).GetMediaType

	choices, code := where(all, status, all[0].GetStatus()), 0
	if text, asked := prefer["code"]; asked {
		code, _ = strconv.Atoi(text)
		choices = nil
		for _, listed := range []string{strconv.Itoa(code), strconv.Itoa(code/100) + "XX", "default"} {
			if len(choices) == 0 && isFinal(code) {
				choices = where(all, status, listed)
			}
		}
		if len(choices) == 0 {
			return unmatched(http.StatusBadRequest, "preference", "this operation has no response with the code %.40q; it has %s", text, distinct(all, status))
		}
	}
	if name, asked := prefer["example"]; asked {
		named := where(choices, example, name)
		if len(named) == 0 {
			return unmatched(http.StatusBadRequest, "preference", "this response has no example named %.80q; it has %s", name, distinct(choices, example))
		}
		choices = named
	}
	accept := strings.Join(h.Values("Accept"), ",")
	var best *meshv1.VirtualResponse
	bestQuality := 0.0
	for _, choice := range choices {
		if q := quality(accept[:min(len(accept), maxPathBytes)], choice.GetMediaType()); q > bestQuality {
			best, bestQuality = choice, q
		}
	}
	if best == nil {
		return unmatched(http.StatusNotAcceptable, "accept", "this response has no media type that the request accepts; it has %s", distinct(choices, mediaType))
	}
	a := t.answer(best)
	a.Status = cmp.Or(code, a.Status)
	return a
}

func distinct(responses []*meshv1.VirtualResponse, field func(*meshv1.VirtualResponse) string) string {
	var texts []string
	for _, r := range responses {
		if field(r) != "" {
			texts = append(texts, fmt.Sprintf("%.80q", field(r)))
		}
	}
	slices.Sort(texts)
	return cmp.Or(strings.Join(slices.Compact(texts), ", "), "none")
}

// statusOf gives the lowest of a range, and 200 for "default".
func statusOf(r *meshv1.VirtualResponse) int {
	if r.GetStatus() == "default" {
		return http.StatusOK
	}
	status, _ := strconv.Atoi(strings.ReplaceAll(r.GetStatus(), "X", "0"))
	return status
}

func (t *Table) answer(r *meshv1.VirtualResponse) Answer {
	a := Answer{Status: statusOf(r), Header: http.Header{}}
	for _, line := range r.GetHeaders() {
		name, value, _ := strings.Cut(line, ": ")
		a.Header.Add(name, value)
	}
	if r.GetMediaType() != "" {
		a.Header.Set("Content-Type", r.GetMediaType())
	}
	if r.GetBody() > 0 {
		a.Body = t.list.GetBodies()[r.GetBody()-1]
	}
	return a
}

package scopefile

import (
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"strings"
)

// readZAP reads an exported context, whose expressions match a whole URL.
func (r *reader) readZAP(text string) {
	decoder := xml.NewDecoder(strings.NewReader(text))
	decoder.CharsetReader = func(_ string, decoded io.Reader) (io.Reader, error) { return decoded, nil }
	var open []string
	var content strings.Builder
	contexts, start := 0, 0
	for !r.Full() {
		token, err := decoder.Token()
		line, _ := decoder.InputPos()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			r.Fatal(line, "not XML that can be read: %.200s", err)
			return
		}
		if len(open) > maxDepth {
			r.Fatal(line, "it is nested more than %d deep", maxDepth)
			return
		}
		switch token := token.(type) {
		case xml.StartElement:
			if open, start = append(open, fmt.Sprintf("%.32s", word(token.Name.Local))), line; open[len(open)-1] == "context" {
				contexts++
			}
			if len(open) > 1 && strings.HasSuffix(open[len(open)-2], "regexes") && strings.TrimSpace(content.String()) != "" {
				r.Add(line, "an element interrupts an expression")
			}
			content.Reset()
		case xml.CharData:
			content.Write(token)
		case xml.EndElement:
			r.readZAPElement(start, strings.TrimSuffix(strings.Join(open, "/"), "/regex"), strings.TrimSpace(content.String()))
			open = open[:len(open)-1]
			content.Reset()
		}
	}
	if contexts == 0 {
		r.Add(1, "no scope was found; this is not a context exported from ZAP")
	}
}

func (r *reader) readZAPElement(line int, path, text string) {
	var e effect
	switch {
	case text == "":
		return
	case strings.HasSuffix(path, "context/inscope") && word(text) != "true":
		r.Add(line, "this context is marked as not in scope")
		return
	case strings.HasSuffix(path, "context/incregexes"):
		e = include
	case strings.HasSuffix(path, "context/excregexes"):
		e = exclude
	case strings.Contains(path, "regexes"):
		r.Add(line, "%.80q is not where ZAP keeps a context's expressions", text)
		return
	default:
		return
	}
	x := expander{r, line}
	shapes, err := x.shapesOf(text)
	var rules []string
	for _, shape := range shapes {
		// ZAP takes the query off before it matches, so what asks for one matches nothing.
		if shape = anchors.Replace(shape); err == nil && (!strings.Contains(shape, "?") || len(shapes) == 1) {
			var more []string
			more, err = x.zapRules(shape, e)
			rules = append(rules, more...)
		}
	}
	if err == nil && len(rules) == 0 {
		err = errors.New("scope does not go by a URL's query")
	}
	if err != nil {
		r.refuse(line, e, text, err)
	} else {
		r.add(line, e, text, rules...)
	}
}

func (x expander) zapRules(shape string, e effect) (rules []string, _ error) {
	schemes := []string{"http://", "https://"}
	scheme, rest, hasScheme := strings.Cut(shape, "://")
	switch {
	case !hasScheme && e == include:
		return nil, errors.New("with no scheme it could match other people's URLs; start it with https://")
	case !hasScheme:
		rest = shape
	case !runs.MatchString(scheme):
		schemes = []string{scheme + "://"}
	}
	authority, path := rest, ""
	if i := strings.IndexByte(rest, '/'); i >= 0 {
		authority, path = rest[:i], rest[i:]
	}
	if e == include {
		// In ZAP a run straight after the host takes in longer names and other ports. That is seldom meant.
		if host, open := strings.CutSuffix(authority, anything); open && path == "" {
			if path = anything; !strings.HasSuffix(host, ".") && !strings.HasSuffix(host, ":") {
				authority = host
			}
		}
		return x.zapURLs(schemes, authority, path, e)
	}

	if !hasScheme {
		schemes = []string{""}
	}
	rules, err := x.zapURLs(schemes, authority, path, e)
	// A run before the first slash may also reach past the host, and into the path.
	for _, at := range runs.FindAllStringIndex(authority, -1) {
		// That is left aside where a whole name follows it.
		dots := strings.Count(authority[at[1]:], ".")
		if !strings.ContainsAny(authority[at[0]:at[1]], anything+some) || (hasScheme && (dots > 2 || (dots == 2 && path != ""))) {
			continue
		}
		more, failed := x.zapURLs(schemes, rest[:at[1]], rest[at[0]:], e)
		if failed != nil {
			return nil, failed
		}
		rules, err = append(rules, more...), nil
	}
	return rules, err
}

func (x expander) zapURLs(schemes []string, authority, shape string, e effect) ([]string, error) {
	host, ports := authority, ""
	if i := strings.LastIndexByte(authority, ':'); i >= 0 && !strings.HasSuffix(authority, "]") {
		host, ports = authority[:i], authority[i:]
	}
	switch {
	case ports == ":"+digits || ports == ":"+anything:
		ports = everyPort
	case e == exclude && schemes[0] != "" && runs.MatchString(authority[max(0, len(authority)-1):]):
		ports = everyPort
	}
	hosts, err := hostsOf(host, e)
	if strings.HasPrefix(host, "[") {
		hosts, err = []string{host}, nil
	}
	x.spend(x.line, 256*len(hosts))
	path := ""
	if err == nil && (shape != "" || e == include) {
		path, err = pathOf(shape, e)
	}
	if err != nil {
		return nil, err
	}
	if path == "/*" {
		path = ""
	}
	rules := urls(schemes, hosts, ports, []string{path})
	for _, rule := range rules {
		if !x.spend(x.line, ruleCost+64*len(rule)) {
			return nil, errTooManyShapes
		}
		if _, err := e.parse(rule); err != nil {
			return nil, err
		}
	}
	return rules, nil
}

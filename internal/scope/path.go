package scope

import (
	"errors"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"
)

// A pathRule is the part of a rule that only a request can be held against. The zero one is no limit.
type pathRule struct {
	text    string
	pattern *regexp.Regexp
	// wide means that one reading of a path is enough to match, as for an exclusion.
	wide bool
}

// parsePath reads a prefix in which "*" stands for any characters, and which a last "$" makes exact.
// An inclusion takes the narrower meaning wherever there are two, and an exclusion the wider.
func parsePath(text string, exclusion bool) (pathRule, error) {
	switch {
	case text == "" || text == "/" || text == "/*":
		return pathRule{}, nil
	case strings.ContainsAny(text, "?#"):
		return pathRule{}, errors.New("a rule takes a path, but no query or fragment")
	case strings.Contains(text, "//") || strings.Contains(text+"/", "/./") || strings.Contains(text+"/", "/../"):
		return pathRule{}, errors.New("write the path with no empty, \".\" or \"..\" segment")
	case strings.ContainsAny(text, "{}<>"):
		return pathRule{}, errors.New("write \"*\" for a part of the path that varies")
	case !utf8.ValidString(text) || strings.Count(text, "*") > 16:
		return pathRule{}, errors.New("a path is UTF-8 text with at most 16 \"*\"")
	}
	body, exact := strings.CutSuffix(text, "$")
	flags, star, end := "(?s)", "[^/]*", "(?:/|$)"
	if exclusion {
		flags, star = "(?si)", ".*"
	}
	directory := strings.HasSuffix(body, "/") || strings.HasSuffix(body, "/*")
	switch {
	case exact && exclusion:
		body, end = strings.TrimSuffix(body, "/"), "(?:/|$)"
		if body == "" {
			end = "/?$"
		}
	case exact:
		end = "$"
	case directory && exclusion:
		body = strings.TrimSuffix(strings.TrimSuffix(body, "*"), "/")
	case directory || exclusion || strings.HasSuffix(body, "*"):
		end = ""
	}
	pieces := strings.Split(body, "*")
	for i, piece := range pieces {
		pieces[i] = spellings(piece)
	}
	pattern, err := regexp.Compile(flags + "^" + strings.Join(pieces, star) + end)
	return pathRule{text: text, pattern: pattern, wide: exclusion}, err
}

// spellings matches a piece of a path as it was typed, decoded, or encoded.
func spellings(piece string) string {
	all := []string{piece}
	if decoded := decodePercent(piece, ""); utf8.ValidString(decoded) {
		all = append(all, decoded, (&url.URL{Path: decoded}).EscapedPath())
	}
	for i, text := range all {
		all[i] = regexp.QuoteMeta(text)
	}
	slices.Sort(all)
	return "(?:" + strings.Join(slices.Compact(all), "|") + ")"
}

func (r pathRule) matches(p Path) bool {
	switch {
	case r.pattern == nil:
		return true
	case r.wide:
		return p.Any(r.pattern.MatchString)
	}
	return p.All(r.pattern.MatchString)
}

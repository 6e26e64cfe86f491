package timeline

import (
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A Filter selects events. Its zero value selects all of them.
type Filter struct {
	Sandbox, Channel string
	Kinds, Verdicts  []string
	// terms each have their words with a space before and after every one.
	terms []string
}

func filterOf(req *firebreakv1.QueryEventsRequest) (Filter, error) {
	f := Filter{Sandbox: req.GetSandbox(), Channel: req.GetChannel(), Kinds: req.GetKinds(), Verdicts: req.GetVerdicts()}
	for term := range strings.FieldsSeq(req.GetSearch()) {
		if spaced := spaced(term); spaced != " " {
			f.terms = append(f.terms, spaced)
		}
	}
	if len(f.terms) == 0 && strings.TrimSpace(req.GetSearch()) != "" {
		return f, status.Errorf(codes.InvalidArgument, "search: %.80q has no letter or digit, and only words are searched", req.GetSearch())
	}
	return f, nil
}

func spaced(text string) string {
	var b strings.Builder
	b.WriteByte(' ')
	for word := range words(text) {
		b.WriteString(word)
		b.WriteByte(' ')
	}
	return b.String()
}

// Matches reports whether it selects an event.
func (f Filter) Matches(e *firebreakv1.Event) bool {
	switch {
	case f.Sandbox != "" && e.GetSandbox() != f.Sandbox, f.Channel != "" && e.GetChannel() != f.Channel:
		return false
	case len(f.Verdicts) > 0 && !slices.Contains(f.Verdicts, e.GetVerdict()):
		return false
	case len(f.Kinds) > 0 && !f.hasKind(e.GetKind()):
		return false
	case len(f.terms) == 0:
		return true
	}
	missing := slices.Clone(f.terms)
	texts(e, func(text string) {
		if text != "" && len(missing) > 0 {
			text = spaced(text)
			missing = slices.DeleteFunc(missing, func(term string) bool { return strings.Contains(text, term) })
		}
	})
	return len(missing) == 0
}

func (f Filter) hasKind(kind string) bool {
	for kind := range kinds(kind) {
		if slices.Contains(f.Kinds, kind) {
			return true
		}
	}
	return false
}

// expression is an FTS5 query for the blocks that may have a match. It has tokens alone, and nothing that a user wrote.
func (f Filter) expression(log token) string {
	orAny := func(values []string) []string {
		if len(values) == 0 {
			return []string{""}
		}
		return values
	}
	quoted := func(t token) string { return `"` + string(t.append(nil)) + `"` }
	var either []string
	for _, kind := range orAny(f.Kinds) {
		for _, verdict := range orAny(f.Verdicts) {
			either = append(either, quoted(facets{f.Sandbox, kind, verdict, f.Channel}.token(log)))
		}
	}
	var all []string
	if f.hasFacets() {
		all = append(all, "("+strings.Join(either, " OR ")+")")
	}
	for _, term := range f.terms {
		var tokens []string
		wordTokens(log, term, func(t token) { tokens = append(tokens, quoted(t)) })
		if len(tokens) == 1 {
			all = append(all, tokens[0])
		}
		for i := 1; i < len(tokens); i += 2 { // The pairs, which imply the words and are rarer.
			all = append(all, tokens[i])
		}
	}
	return strings.Join(all, " AND ")
}

func (f Filter) hasFacets() bool {
	return f.Sandbox != "" || f.Channel != "" || len(f.Kinds)+len(f.Verdicts) > 0
}

package engagement

import (
	"errors"
	"time"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/scopefile"
)

// ParseScopeFile reads a scope file as the engagement that has its scope and nothing else.
func ParseScopeFile(filename string, data []byte, now time.Time) (*firebreakv1.Engagement, error) {
	found, err := scopefile.Parse(filename, data)
	if err != nil {
		return nil, err
	}
	e := &firebreakv1.Engagement{
		ExpireTime: timestamppb.New(now.Add(MaxLifetime)), Notices: found.Notices,
		Scope: &firebreakv1.Scope{Include: spell(found.Include), Exclude: spell(found.Exclude)},
	}
	return e, addNotices(e)
}

func (r *reader) readScope(node *yaml.Node, e *firebreakv1.Engagement) {
	fields := r.mapping(node, "scope", []string{"include", "exclude", "file", "dedicated"})
	include := r.rules(fields["include"], "scope.include", scope.ParseInclude)
	exclude := r.rules(fields["exclude"], "scope.exclude", scope.ParseExclude)
	if file := fields["file"]; file != nil {
		name := r.text(file, "scope.file")
		if data, err := r.loadScope(name); err != nil {
			r.fail(file, "scope.file: %v", err)
		} else if more, err := scopefile.Parse(name, data); err != nil {
			r.AddError(err)
		} else {
			include, exclude, e.Notices = append(include, spell(more.Include)...), append(exclude, spell(more.Exclude)...), more.Notices
		}
	}
	e.Scope = &firebreakv1.Scope{Include: include, Exclude: exclude, Dedicated: r.rules(fields["dedicated"], "scope.dedicated", parseHostPorts)}
}

func spell(rules []scope.Rule) []string { return scope.NewSet(rules...).Strings() }

// parseHostPorts reads an inclusion that is about hosts and ports alone.
func parseHostPorts(text string) (scope.Rule, error) {
	rule, err := scope.ParseInclude(text)
	if err == nil && rule.HasPath() {
		err = errors.New("this takes a host and its ports, but no path")
	}
	return rule, err
}

// rules returns their canonical spellings.
func (r *reader) rules(node *yaml.Node, path string, parse func(string) (scope.Rule, error)) (texts []string) {
	items := r.list(node, path)
	if len(items) > MaxRules {
		r.fail(node, "%s has %d rules, and the limit is %d", path, len(items), MaxRules)
		return nil
	}
	for _, item := range items {
		if rule, ok := r.rule(item, path, parse); ok {
			texts = append(texts, rule.String())
		}
	}
	return texts
}

func (r *reader) rule(item *yaml.Node, path string, parse func(string) (scope.Rule, error)) (scope.Rule, bool) {
	rule, err := parse(item.Value)
	switch {
	case item.Kind != yaml.ScalarNode:
		r.fail(item, "%s: each rule is one piece of text; put it in quotes", path)
	case isNull(item):
		r.fail(item, "%s: a rule is empty", path)
	case err != nil:
		r.fail(item, "%s: %.80q: %v", path, item.Value, err)
	default:
		return rule, true
	}
	return rule, false
}

// parseAddresses reads an address or a range that a scope could include.
func parseAddresses(text string) (scope.Rule, error) { return onlyAddresses(scope.ParseInclude(text)) }

// onlyAddresses passes on a parser's result, and refuses a rule with a name, a port or a path.
func onlyAddresses(rule scope.Rule, err error) (scope.Rule, error) {
	if err == nil && (!rule.Addresses().From.IsValid() || !rule.Whole()) {
		err = errors.New("this takes an address or a range, with no port")
	}
	return rule, err
}

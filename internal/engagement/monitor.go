package engagement

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/mistakes"
)

// ParseMonitor reads monitor terms: those under a file's key "monitor", whatever else it has, or else
// the whole file as what that key would hold.
func ParseMonitor(filename, text string) (*firebreakv1.MonitorTerms, error) {
	r := &reader{List: mistakes.List{Filename: filename}}
	root := r.document(text)
	if root == nil {
		return nil, r.Err()
	}
	node := root
	if root.Kind == yaml.MappingNode {
		var present []string
		for pair := range slices.Chunk(root.Content, 2) {
			present = append(present, pair[0].Value)
		}
		if slices.Contains(present, "monitor") || slices.Contains(present, "expires") {
			node = r.mapping(root, "", present)["monitor"]
		}
	}
	return cmp.Or(r.monitor(node), &firebreakv1.MonitorTerms{}), r.Err()
}

func (r *reader) monitor(node *yaml.Node) *firebreakv1.MonitorTerms {
	if node == nil {
		return nil
	}
	fields := r.mapping(node, "monitor", []string{"pause_on", "detectors", "rules", "canaries", "snapshot"})
	terms := &firebreakv1.MonitorTerms{
		PauseOn:  r.oneOf(fields["pause_on"], "monitor.pause_on", spec.PauseOnAny),
		Snapshot: r.boolean(fields["snapshot"], "monitor.snapshot"),
		Rules:    r.monitorRules(fields["rules"]),
	}
	names := slices.Sorted(maps.Keys(spec.Defaults))
	detectors := r.mapping(fields["detectors"], "monitor.detectors", names)
	for _, name := range names {
		if detectors[name] == nil {
			continue
		}
		if terms.Detectors == nil {
			terms.Detectors = map[string]string{}
		}
		terms.Detectors[name] = r.action(detectors[name], "monitor.detectors."+name)
	}
	for _, item := range r.items(fields["canaries"], "monitor.canaries") {
		text := r.text(item, "monitor.canaries")
		if item.Kind == yaml.ScalarNode && (len(text) < spec.MinCanaryBytes || len(text) > spec.MaxCanaryBytes) {
			r.fail(item, "monitor.canaries: each has %d to %d bytes, and this has %d", spec.MinCanaryBytes, spec.MaxCanaryBytes, len(item.Value))
		}
		terms.Canaries = append(terms.Canaries, text)
	}
	return terms
}

// action takes "pause" alone for the wider one.
func (r *reader) action(node *yaml.Node, path string) string {
	word := strings.ToLower(r.text(node, path))
	switch {
	case word == "pause":
		return string(spec.PauseEngagement)
	case node.Kind == yaml.ScalarNode && !slices.Contains(spec.Actions, spec.Action(word)):
		r.fail(node, "%s: %.80q is not log, alert, pause-sandbox or pause-engagement", path, word)
	}
	return word
}

func (r *reader) monitorRules(node *yaml.Node) (rules []*firebreakv1.MonitorRule) {
	const path = "monitor.rules"
	items := r.list(node, path)
	if len(items) > spec.MaxRules {
		r.fail(node, "%s has %d rules, and the limit is %d", path, len(items), spec.MaxRules)
		return nil
	}
	for _, item := range items {
		fields := r.mapping(item, path, []string{"name", "when", "action"})
		if !r.require(item, fields, path+": ", "name", "when") {
			continue
		}
		rule := &firebreakv1.MonitorRule{Name: r.text(fields["name"], path+".name"), When: r.text(fields["when"], path+".when"), Action: string(spec.Alert)}
		if fields["action"] != nil {
			rule.Action = r.action(fields["action"], path+".action")
		}
		if !namePattern.MatchString(rule.GetName()) {
			r.fail(fields["name"], "%s.name: %.80q must be 1 to 63 lower-case letters, digits and inner hyphens", path, rule.GetName())
		} else if slices.ContainsFunc(rules, func(other *firebreakv1.MonitorRule) bool { return other.GetName() == rule.GetName() }) {
			r.fail(fields["name"], "%s.name: another rule is called %s", path, rule.GetName())
		}
		if r.negated(fields["when"]) {
			r.fail(fields["when"], `%s.when: put an expression that starts with "!" in quotes`, path)
		} else if _, err := spec.NewRule(rule.GetWhen()); err != nil {
			r.fail(fields["when"], "%s.when: %v", path, err)
		}
		rules = append(rules, rule)
	}
	return rules
}

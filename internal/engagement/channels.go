package engagement

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/net/http/httpguts"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// verdicts are what the modes mean.
var verdicts = map[string]policy.Verdict{"auto": policy.Allow, "manual": policy.Hold, "deny": policy.Deny}

// channelKinds says what each channel takes. The first of each list of modes is its default.
var channelKinds = []struct {
	name                    policy.Channel
	keys                    []string
	modes, mutating, opaque []string
}{
	// A packet cannot wait for a person, so the target's own mode is never manual.
	{policy.ChannelTarget, []string{"rules", "mutating", "opaque", "header"}, []string{"auto", "deny"}, []string{"manual", "auto", "deny"}, []string{"auto", "manual", "deny"}},
	{policy.ChannelTooling, []string{"rules", "mutating", "hosts", "addresses"}, []string{"auto", "manual", "deny"}, []string{"manual", "deny"}, []string{"deny"}},
	{policy.ChannelDependency, []string{"rules", "mutating", "hosts", "addresses", "paths"}, []string{"auto", "manual", "deny"}, []string{"manual", "deny"}, []string{"deny"}},
	{policy.ChannelModel, []string{"rules", "hosts", "addresses", "paths", "token_budget", "provider_tools"}, []string{"auto", "manual", "deny"}, []string{"auto"}, []string{"deny"}},
	{policy.ChannelInternet, []string{"rules", "mutating"}, []string{"deny", "manual"}, []string{"manual", "deny"}, []string{"deny"}},
	{policy.ChannelBoard, []string{"rules", "mutating"}, []string{"auto", "manual", "deny"}, []string{"auto", "manual", "deny"}, []string{"deny"}},
	{policy.ChannelListener, []string{"rules", "opaque"}, []string{"auto", "manual", "deny"}, []string{"auto"}, []string{"auto", "manual", "deny"}},
	// Each service has modes and rules of its own, and peers exchange packets.
	{policy.ChannelService, nil, []string{"auto", "deny"}, []string{"auto"}, []string{"auto"}},
	{policy.ChannelTargetEgress, []string{"rules", "mutating", "opaque"}, []string{"manual", "deny"}, []string{"manual", "deny"}, []string{"manual", "deny"}},
}

func (r *reader) readChannels(node *yaml.Node, e *firebreakv1.Engagement) {
	var names []string
	for _, kind := range channelKinds {
		names = append(names, string(kind.name))
	}
	all := r.mapping(node, "channels", names)
	for _, kind := range channelKinds {
		node, path := all[string(kind.name)], "channels."+string(kind.name)
		fields := map[string]*yaml.Node{"mode": node} // A word alone is its mode.
		if node == nil || node.Kind != yaml.ScalarNode {
			fields = r.mapping(node, path, append([]string{"mode", "limits"}, kind.keys...))
		}
		mode := func(key string, choices []string) string {
			return cmp.Or(r.oneOf(fields[key], path+"."+key, choices...), choices[0])
		}
		c := &firebreakv1.Channel{
			Name: string(kind.name), Mode: mode("mode", kind.modes), Mutating: mode("mutating", kind.mutating), Opaque: mode("opaque", kind.opaque),
			Hosts:     r.rules(fields["hosts"], path+".hosts", scope.ParseInclude),
			Addresses: r.rules(fields["addresses"], path+".addresses", parseAddresses),
			Rules:     r.requestRules(fields["rules"], path+".rules"),
			Header:    r.header(fields["header"], path+".header"),
		}
		c.Paths = r.paths(fields["paths"], path+".paths", c.GetHosts())
		c.TokenBudget, c.ProviderTools = r.tokens(fields["token_budget"], path+".token_budget"), r.providerTools(fields["provider_tools"], path+".provider_tools")
		if fields["limits"] != nil {
			c.Limits = r.limit(r.mapping(fields["limits"], path+".limits", limitKeys), path+".limits")
		}
		if kind.name == policy.ChannelTarget && c.GetMutating() == "auto" && e.GetEnvironment() == "production" {
			r.fail(fields["mutating"], "%s.mutating cannot be auto in a production environment; use manual, with grants", path)
		}
		if node != nil || kind.name == policy.ChannelTarget {
			e.Channels = append(e.Channels, c)
		}
	}
}

// paths returns scope rules. A path alone is for each of the hosts.
func (r *reader) paths(node *yaml.Node, path string, hosts []string) (rules []string) {
	for _, item := range r.items(node, path) {
		prefixes := []string{""}
		if strings.HasPrefix(item.Value, "/") {
			prefixes = hosts
		}
		if len(prefixes) == 0 {
			r.fail(item, "%s: %.80q is for each of the channel's hosts, and it has none", path, item.Value)
		}
		for _, host := range prefixes {
			if len(rules) > MaxRules {
				r.fail(item, "%s makes more than %d rules", path, MaxRules)
				return nil
			}
			if rule, ok := r.rule(item, path, func(text string) (scope.Rule, error) { return parsePath(host + text) }); ok {
				rules = append(rules, rule.String())
			}
		}
	}
	return rules
}

func parsePath(text string) (scope.Rule, error) {
	rule, err := scope.ParseInclude(text)
	if err == nil && !rule.HasPath() {
		err = errors.New("this would open every path; write one, such as /login or https://sso.shop.test/oauth/*")
	}
	return rule, err
}

func (r *reader) requestRules(node *yaml.Node, path string) (rules []*firebreakv1.RequestRule) {
	for _, item := range r.items(node, path) {
		fields := r.mapping(item, path, []string{"when", "treat"})
		if !r.require(item, fields, path+": ", "when", "treat") {
			continue
		}
		rule := &firebreakv1.RequestRule{When: r.text(fields["when"], path+".when"), Treat: strings.ToLower(r.text(fields["treat"], path+".treat"))}
		// YAML takes a leading "!" for a tag, which would turn the rule round.
		if r.negated(fields["when"]) {
			r.fail(fields["when"], "%s: put an expression that starts with \"!\" in quotes", path)
		} else if _, err := policy.NewRule(rule.GetWhen(), policy.Treat(rule.GetTreat())); err != nil {
			r.fail(fields["when"], "%s: %v", path, err)
		}
		rules = append(rules, rule)
	}
	return rules
}

// header reads "Name: value", which without its quotes YAML takes for a mapping.
func (r *reader) header(node *yaml.Node, path string) string {
	if node == nil {
		return ""
	}
	var name, value string
	if node.Kind == yaml.MappingNode && len(node.Content) == 2 {
		name, value = r.text(node.Content[0], path), r.text(resolve(node.Content[1]), path)
	} else {
		name, value, _ = strings.Cut(r.text(node, path), ":")
	}
	if value = strings.TrimSpace(value); !isFreeHeader(name) || value == "" || !httpguts.ValidHeaderFieldValue(value) {
		r.fail(node, "%s must be one line, such as \"X-Tester: acme\", of a header that does not route or frame a request", path)
	}
	return name + ": " + value
}

// isFreeHeader reports whether the proxy can set a header without changing what was judged.
func isFreeHeader(name string) bool {
	fixed := []string{"host", "content-length", "transfer-encoding", "connection", "upgrade", "expect", "te", "trailer"}
	return httpguts.ValidHeaderFieldName(name) && !slices.Contains(fixed, strings.ToLower(strings.ReplaceAll(name, "_", "-")))
}

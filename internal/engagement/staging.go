package engagement

import (
	"net/netip"
	"slices"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func (r *reader) staging(node *yaml.Node) *firebreakv1.Staging {
	if node == nil {
		return nil
	}
	fields := r.mapping(node, "staging", []string{"sources", "proxy_secret"})
	staging := &firebreakv1.Staging{ProxySecret: r.text(fields["proxy_secret"], "staging.proxy_secret")}
	items := r.items(fields["sources"], "staging.sources")
	for _, item := range items {
		if rule, ok := r.rule(item, "staging.sources", parseAddresses); ok {
			staging.Sources = append(staging.Sources, rule.String())
		}
	}
	if len(items) == 0 && node.Kind == yaml.MappingNode {
		r.fail(node, "staging.sources must list the addresses that the target's traffic comes from")
	}
	// The message leaves the text out, since it may be the secret itself.
	if fields["proxy_secret"] != nil && !secretName.MatchString(staging.GetProxySecret()) {
		r.fail(fields["proxy_secret"], "staging.proxy_secret is the name of a secret, as given to `firebreak secret set`, and not its value")
	}
	return staging
}

// FromStaging reports whether an address is one of an engagement's staging.sources.
func FromStaging(e *firebreakv1.Engagement, addr netip.Addr) bool {
	return slices.ContainsFunc(e.GetStaging().GetSources(), func(text string) bool {
		rule, err := parseAddresses(text)
		return err == nil && rule.Addresses().Contains(addr.Unmap().WithZone(""))
	})
}

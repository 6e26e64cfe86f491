package engagement

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/mistakes"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// maxTold bounds each list that tells of forbidden hosts, or of what a version widens.
const maxTold = 100

// Stamp writes into an engagement what the platform says: its tenant's networks, and which of the hosts that it
// names are forbidden. The rest of the forbidden list stays out, since the tenant reads this and its evidence.
func Stamp(e *firebreakv1.Engagement, networks []*firebreakv1.Network, rules *firebreakv1.PlatformRules) error {
	e.Networks, e.OtherNetworks, e.Forbidden = nil, nil, nil
	if len(networks) == 0 && rules.GetVersion() == 0 {
		return nil
	}
	compiled, err := Networks(networks)
	if err != nil {
		return err
	}
	reached, err := reachedBy(e)
	if err != nil {
		return err
	}
	used := scope.NewSet(reached...)
	for i, n := range compiled {
		if len(networkHosts(n).Meeting(used)) > 0 {
			e.Networks = append(e.Networks, networks[i])
		} else {
			e.OtherNetworks = append(e.OtherNetworks, networks[i])
		}
	}
	if rules.GetVersion() == 0 {
		return nil
	}
	forbidden, err := ParseSet("forbidden", rules.GetForbidden(), scope.ParseHosts)
	if err != nil {
		return err
	}
	e.Forbidden = &firebreakv1.ForbiddenTerms{Version: rules.GetVersion()}
	for _, rule := range scope.NewSet(append(reached, calledBy(e)...)...).Meeting(forbidden) {
		list := &e.Forbidden.InPart
		if covered(forbidden, rule, scope.Rule.Covers) {
			list = &e.Forbidden.Hosts
		}
		if len(*list) < maxTold && !slices.Contains(*list, rule.String()) {
			*list = append(*list, rule.String())
		}
	}
	return nil
}

func covered(set scope.Set, rule scope.Rule, covers func(wider, rule scope.Rule) bool) bool {
	for wider := range set.Around(rule) {
		if covers(wider, rule) {
			return true
		}
	}
	return false
}

// reachedBy returns the hosts outside that an engagement names for its VMs.
func reachedBy(e *firebreakv1.Engagement) ([]scope.Rule, error) {
	texts := slices.Clone(e.GetScope().GetInclude())
	for _, c := range e.GetChannels() {
		texts = append(append(texts, c.GetHosts()...), c.GetAddresses()...)
	}
	for _, s := range e.GetServices() {
		if s.GetVirtual() == nil {
			texts = append(append(texts, s.GetHost()), s.GetTerms().GetAddresses()...)
		}
	}
	rules, err := parseEach("scope", texts, scope.ParseInclude)
	for i := range rules {
		rules[i] = rules[i].Hosts()
	}
	return rules, err
}

// calledBy returns the hosts that an engagement names for the monitor. A URL that is a secret is not among them.
func calledBy(e *firebreakv1.Engagement) (rules []scope.Rule) {
	add := func(url string, addresses []string) {
		if endpoint, err := ParseEndpoint(url, nil); err == nil {
			addresses = append([]string{endpoint.URL.Host}, addresses...)
		}
		for _, text := range addresses {
			if rule, err := scope.ParseExclude(text); err == nil {
				rules = append(rules, rule.Hosts())
			}
		}
	}
	add(e.GetReviewer().GetUrl(), e.GetReviewer().GetAddresses())
	for _, w := range e.GetWebhooks() {
		add(w.GetUrl(), w.GetAddresses())
	}
	return rules
}

// PlatformNotices tell an engagement's owner where the platform keeps it from what it seems to say. They are not
// stored, since they follow from what is.
func PlatformNotices(e *firebreakv1.Engagement) (notices []string) {
	if Closed(e) {
		return nil
	}
	some := func(format string, items []string) {
		if len(items) > mistakes.Shown {
			items = append(items[:mistakes.Shown:mistakes.Shown], "more")
		}
		if len(items) > 0 {
			notices = append(notices, fmt.Sprintf(format, strings.Join(items, ", ")))
		}
	}
	some("the platform forbids %s to every tenant, and no scope opens that", e.GetForbidden().GetHosts())
	some("the platform forbids some of %s to every tenant, and no scope opens that part", e.GetForbidden().GetInPart())
	some("the tenant's networks do not have all of %s, and only `firebreak dev` reaches a private address outside them; see `firebreak network list`", ungiven(e))
	wanted := map[string]*firebreakv1.Network{}
	for _, n := range e.GetNetworks() {
		for _, key := range slices.Sorted(maps.Keys(n.GetNodeLabels())) {
			if other := wanted[key]; other != nil && other.GetNodeLabels()[key] != n.GetNodeLabels()[key] {
				notices = append(notices, fmt.Sprintf("no host serves both of the networks %s and %s, which differ in the label %s; give each an engagement of its own",
					other.GetName(), n.GetName(), key))
			}
			wanted[key] = n
		}
	}
	switch a := e.GetApproval(); {
	case a == nil:
	case a.GetRejected():
		notices = append(notices, fmt.Sprintf("the platform rejected %s: %s", a.GetProposal(), a.GetReason()))
	case Pending(e):
		notices = append(notices, fmt.Sprintf("nothing passes or starts until the platform approves %[1]s; see `firebreak scope review %[1]s`", a.GetProposal()))
	default:
		notices = append(notices, fmt.Sprintf("version %d stays in force until the platform approves %[2]s; see `firebreak scope review %[2]s`", e.GetPolicyVersion(), a.GetProposal()))
	}
	return notices
}

// ungiven returns the private ranges that an engagement lists, and that start or end outside its tenant's networks.
func ungiven(e *firebreakv1.Engagement) (ranges []string) {
	// What cannot be read fails its policy, which says more than a notice.
	reached, _ := reachedBy(e)
	given, _ := Networks(slices.Concat(e.GetNetworks(), e.GetOtherNetworks()))
	site := policy.Site{Given: given}
	for _, rule := range append(reached, calledBy(e)...) {
		addrs := rule.Addresses()
		outside := policy.IsPrivate(addrs.From) && (site.NetworkAt(addrs.From) == nil || site.NetworkAt(addrs.To) == nil)
		if outside && len(ranges) <= mistakes.Shown && !slices.Contains(ranges, rule.String()) {
			ranges = append(ranges, rule.String())
		}
	}
	return ranges
}

// SourceAddresses returns what an engagement's traffic comes from: the source addresses of its networks, and
// the platform's own unless all that it tests is in a network that has one.
func SourceAddresses(e *firebreakv1.Engagement, rules *firebreakv1.PlatformRules) (addresses []string) {
	var sourced []scope.Rule
	for _, stored := range e.GetNetworks() {
		if n, err := compileNetwork(stored); err == nil && len(n.Sources) > 0 {
			addresses, sourced = append(addresses, stored.GetSourceAddresses()...), append(sourced, networkHosts(n).Rules()...)
		}
	}
	set := scope.NewSet(sourced...)
	if len(rules.GetSourceAddresses()) > 0 && slices.ContainsFunc(e.GetScope().GetInclude(), func(text string) bool {
		rule, _ := scope.ParseInclude(text)
		return !covered(set, rule, scope.Rule.Covers)
	}) {
		addresses = append(addresses, rules.GetSourceAddresses()...)
	}
	slices.Sort(addresses)
	return slices.Compact(addresses)
}

package engagement

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// A compiler keeps what it could not read.
type compiler struct{ errs []error }

// Policy compiles a stored engagement. Any part that cannot be read fails the whole.
func Policy(e *firebreakv1.Engagement) (*policy.Engagement, error) {
	c := &compiler{}
	var peers []string
	for _, credential := range e.GetCredentials() {
		peers = append(peers, credential.GetHost())
		if issuer, err := url.Parse(credential.GetOauth().GetTokenUrl()); err == nil && issuer.Host != "" { // It is given the secret.
			peers = append(peers, issuer.Host)
		}
	}
	p := &policy.Engagement{
		Version: e.GetPolicyVersion(), Expires: e.GetExpireTime().AsTime(),
		Include: c.set(e.GetScope().GetInclude(), scope.ParseInclude), Exclude: c.set(e.GetScope().GetExclude(), scope.ParseExclude),
		Dedicated: c.set(e.GetScope().GetDedicated(), parseHostPorts), Passthrough: c.set(e.GetTls().GetPassthrough(), parseHostPorts),
		Brokered: c.set(peers, parsePeer),
		Limits:   policy.Limits{Total: limitOf(e.GetLimits().GetTotal()), PerTarget: limitOf(e.GetLimits().GetPerTarget())},
		// One that was stored with no channels had every request pass.
		Channels: map[policy.Channel]policy.Terms{policy.ChannelTarget: {Mutating: policy.Allow}},
	}
	for _, channel := range e.GetChannels() {
		p.Channels[policy.Channel(channel.GetName())] = c.terms(channel)
	}
	for _, limit := range e.GetLimits().GetTargets() {
		p.Limits.Targets = append(p.Limits.Targets, policy.TargetLimit{Hosts: c.rule(limit.GetHost(), parseHostPorts), Limit: limitOf(limit)})
	}
	for _, w := range e.GetWindows() {
		p.Windows = append(p.Windows, c.window(w))
	}
	for _, pin := range e.GetTls().GetPins() {
		p.Pins = append(p.Pins, policy.Pin{Hosts: c.rule(pin.GetHost(), parseHostPorts), SHA256: pin.GetSha256()})
	}
	for _, replica := range e.GetReplicas() {
		p.Replicas = append(p.Replicas, c.replica(replica))
	}
	for _, service := range e.GetServices() {
		p.Services = append(p.Services, c.service(service))
	}
	p.Forbidden = c.set(e.GetForbidden().GetHosts(), scope.ParseHosts)
	given, err := Networks(slices.Concat(e.GetNetworks(), e.GetOtherNetworks()))
	if err := errors.Join(append(c.errs, err)...); err != nil {
		return nil, err
	}
	if p.Site.Given = given; Pending(e) {
		p.Expires = time.Time{} // Not even the board is open.
	}
	return p, nil
}

func (c *compiler) rule(text string, parse func(string) (scope.Rule, error)) scope.Rule {
	rule, err := parse(text)
	if err != nil {
		c.errs = append(c.errs, fmt.Errorf("scope rule %q: %w", text, err))
	}
	return rule
}

func (c *compiler) set(texts []string, parse func(string) (scope.Rule, error)) scope.Set {
	rules := make([]scope.Rule, len(texts))
	for i, text := range texts {
		rules[i] = c.rule(text, parse)
	}
	return scope.NewSet(rules...)
}

func (c *compiler) terms(channel *firebreakv1.Channel) policy.Terms {
	mode := func(word string) policy.Verdict {
		if verdicts[word] == "" {
			c.errs = append(c.errs, fmt.Errorf("the %s channel has the unknown mode %q", channel.GetName(), word))
		}
		return verdicts[word]
	}
	t := policy.Terms{
		Mode: mode(channel.GetMode()), Mutating: mode(channel.GetMutating()), Opaque: mode(channel.GetOpaque()),
		Hosts: c.set(channel.GetHosts(), scope.ParseInclude), Addresses: c.set(channel.GetAddresses(), parseAddresses), Paths: c.set(channel.GetPaths(), parsePath),
		Limit: limitOf(channel.GetLimits()), Header: channel.GetHeader(), ProviderTools: channel.GetProviderTools(), TokenBudget: channel.GetTokenBudget(),
	}
	for _, stored := range channel.GetRules() {
		rule, err := policy.NewRule(stored.GetWhen(), policy.Treat(stored.GetTreat()))
		t.Rules, c.errs = append(t.Rules, rule), append(c.errs, err)
	}
	return t
}

func (c *compiler) replica(spec *firebreakv1.ReplicaSpec) policy.Replica {
	r := policy.Replica{
		Names: c.names(append([]string{spec.GetName()}, spec.GetAliases()...)), Rule: c.rule(spec.GetName(), parseHostPorts),
		Addr: c.address(spec.GetAddress(), guestnet.Replicas), Peers: c.names(spec.GetPeers()),
	}
	for _, port := range spec.GetPorts() {
		if port.GetUdp() {
			r.UDP = append(r.UDP, uint16(port.GetNumber()))
		} else {
			r.TCP = append(r.TCP, uint16(port.GetNumber()))
		}
	}
	return r
}

func (c *compiler) service(spec *firebreakv1.ServiceSpec) policy.Service {
	s := policy.Service{Host: c.rule(spec.GetHost(), scope.ParseInclude), Terms: c.terms(spec.GetTerms())}
	if s.Hosts = scope.NewSet(s.Host); spec.GetVirtual() != nil {
		s.Addr = c.address(spec.GetVirtual().GetAddress(), guestnet.Services)
	}
	return s
}

func (c *compiler) names(texts []string) (names []scope.Name) {
	for _, text := range texts {
		name, err := scope.ParseName(text)
		names, c.errs = append(names, name), append(c.errs, err)
	}
	return names
}

func (c *compiler) address(text string, within netip.Prefix) netip.Addr {
	addr, _ := netip.ParseAddr(text)
	if !within.Contains(addr) {
		c.errs = append(c.errs, fmt.Errorf("the virtual address %q is not in %s", text, within))
	}
	return addr
}

func (c *compiler) window(w *firebreakv1.Window) policy.Window {
	if w.GetZone() == "" {
		return policy.Window{Start: w.GetStartTime().AsTime(), End: w.GetEndTime().AsTime()}
	}
	zone, err := time.LoadLocation(w.GetZone())
	c.errs = append(c.errs, err)
	weekly := policy.Window{Zone: zone, Open: int(w.GetOpenMinute()), Close: int(w.GetCloseMinute())}
	for _, day := range w.GetDays() {
		weekly.Days = append(weekly.Days, time.Weekday(slices.Index(weekdays, day)))
	}
	return weekly
}

func limitOf(l *firebreakv1.Limit) policy.Limit {
	return policy.Limit{Packets: l.GetPacketsPerSecond(), Connections: l.GetConnectionsPerSecond(), Requests: l.GetRequestsPerSecond(), Egress: l.GetEgressBytes()}
}

package cli

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/phrase"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
)

// termsOf describes how an engagement's traffic is mediated, a term a line.
func termsOf(e *firebreakv1.Engagement) (lines []string) {
	add := func(label string, values ...string) { lines = append(lines, detailsOf(label, values)...) }
	add("dedicated", e.GetScope().GetDedicated()...)
	channel := func(label, name string, c *firebreakv1.Channel) {
		add(label, name+": "+phrase.Pairs("mode", c.GetMode(), "mutating", c.GetMutating(), "opaque", c.GetOpaque()))
		add("  host", c.GetHosts()...)
		add("  address", c.GetAddresses()...)
		add("  path", c.GetPaths()...)
		add("  header", c.GetHeader())
		add("  provider tool", c.GetProviderTools()...)
		if c.GetTokenBudget() > 0 {
			add("  token budget", fmt.Sprintf("%d, of which %d are used", c.GetTokenBudget(), e.GetTokensUsed()))
		}
		for _, rule := range c.GetRules() {
			add("  rule", rule.GetTreat()+" when "+rule.GetWhen())
		}
		add("  limit", limitTerms("", c.GetLimits()))
	}
	for _, c := range e.GetChannels() {
		channel("channel", c.GetName(), c)
	}
	for _, s := range e.GetServices() {
		channel("service", s.GetHost(), s.GetTerms())
		if v := s.GetVirtual(); v != nil {
			add("  virtual", joinParts([]string{counted(uint64(v.GetRouteCount()), "route"), labelled("from", v.GetFilename()), "at", v.GetAddress()}))
		}
	}
	add("passthrough", e.GetTls().GetPassthrough()...)
	for _, pin := range e.GetTls().GetPins() {
		add("pin", pin.GetHost()+" "+pin.GetSha256())
	}
	for _, w := range e.GetWindows() {
		add("window", windowTerms(w))
	}
	for _, c := range e.GetCredentials() {
		add("credential", credentialTerms(c))
	}
	for _, g := range e.GetGrants() {
		add("grant", grantTerms(g))
	}
	if e.GetHoldTimeout() != nil {
		add("hold timeout", e.GetHoldTimeout().AsDuration().String())
	}
	add("limit", limitTerms("", e.GetLimits().GetTotal()), limitTerms("each target: ", e.GetLimits().GetPerTarget()))
	for _, limit := range e.GetLimits().GetTargets() {
		add("limit", limitTerms(limit.GetHost()+": ", limit))
	}
	if n := e.GetCaps().GetSandboxes(); n > 0 {
		add("cap", fmt.Sprint("sandboxes: ", n))
	}
	if n := e.GetCaps().GetSnapshots(); n > 0 {
		add("cap", fmt.Sprint("snapshots: ", n))
	}
	if ttl := e.GetCaps().GetTtl(); ttl != nil {
		add("cap", "ttl: "+ttl.AsDuration().String())
	}
	return lines
}

func limitTerms(owner string, l *firebreakv1.Limit) string {
	var parts []string
	units := []string{"packets a second", "connections a second", "requests a second", "bytes in all"}
	for i, n := range []float64{l.GetPacketsPerSecond(), l.GetConnectionsPerSecond(), l.GetRequestsPerSecond(), float64(l.GetEgressBytes())} {
		if n > 0 {
			parts = append(parts, strconv.FormatFloat(n, 'f', -1, 64)+" "+units[i])
		}
	}
	if parts == nil {
		return ""
	}
	return owner + strings.Join(parts, ", ")
}

func windowTerms(w *firebreakv1.Window) string {
	if w.GetZone() == "" {
		return when(w.GetStartTime()) + " to " + when(w.GetEndTime())
	}
	clock := func(minute uint32) string { return fmt.Sprintf("%02d:%02d", minute/60, minute%60) }
	return fmt.Sprintf("%s %s to %s %s", strings.Join(w.GetDays(), ","), clock(w.GetOpenMinute()), clock(w.GetCloseMinute()), w.GetZone())
}

func credentialTerms(c *firebreakv1.Credential) string {
	text := c.GetName() + ": " + phrase.Pairs("host", c.GetHost(), "identity", c.GetIdentity(), "secret", c.GetSecret(), "as", c.GetAs(), "username", c.GetUsername(),
		"header", c.GetHeader(), "cookie", c.GetCookie(), "query", c.GetQuery(), "form", c.GetForm(), "json", c.GetJson(), "oauth", c.GetOauth().GetTokenUrl())
	if c.GetAlways() {
		text += ", always"
	}
	return text
}

func grantTerms(g *firebreakv1.Grant) string {
	text := g.GetMatch()
	if g.GetCount() > 0 {
		text += ", " + counted(g.GetCount(), "request")
	}
	if g.GetExpireTime() != nil {
		text += ", until " + when(g.GetExpireTime())
	}
	return text
}

// engagementLines describes an engagement's scope, terms and notices.
func engagementLines(e *firebreakv1.Engagement) (lines []string) {
	for _, rule := range rulesOf(e) {
		lines = append(lines, details(rule[0], rule[1])...)
	}
	return slices.Concat(lines, networksOf(e), targetsOf(e), termsOf(e), monitorOf(e), outboundOf(e), detailsOf("note", e.GetNotices()))
}

// rulesOf returns pairs of "include" or "exclude" and a rule.
func rulesOf(e *firebreakv1.Engagement) [][2]string {
	var rules [][2]string
	for _, rule := range e.GetScope().GetInclude() {
		rules = append(rules, [2]string{"include", rule})
	}
	for _, rule := range e.GetScope().GetExclude() {
		rules = append(rules, [2]string{"exclude", rule})
	}
	return rules
}

// networksOf describes how an engagement's traffic reaches its client.
func networksOf(e *firebreakv1.Engagement) (lines []string) {
	for _, n := range e.GetNetworks() {
		lines = append(lines, details("network", n.GetName()+": "+phrase.Pairs("ranges", strings.Join(n.GetRanges(), " "), "domains", strings.Join(n.GetDomains(), " "),
			"from", strings.Join(n.GetSourceAddresses(), " "), "on hosts with", pairsText(n.GetNodeLabels())))...)
	}
	if len(e.GetSourceAddresses()) == 0 && len(e.GetScope().GetInclude()) > 0 {
		return append(lines, details("source address", "that of each sandbox's host; the platform can publish them with `firebreak network add-source`")...)
	}
	return append(lines, detailsOf("source address", e.GetSourceAddresses())...)
}

// targetsOf describes an engagement's replicas and its staging target.
func targetsOf(e *firebreakv1.Engagement) (lines []string) {
	for _, r := range e.GetReplicas() {
		var ports []string
		for _, port := range r.GetPorts() {
			ports = append(ports, engagement.SpellPort(port))
		}
		lines = append(lines, details("replica", r.GetName()+": "+phrase.Pairs("address", r.GetAddress(), "template", r.GetTemplate()),
			"  aliases", strings.Join(r.GetAliases(), " "), "  ports", strings.Join(ports, " "),
			"  peers", strings.Join(r.GetPeers(), " "), "  depends on", strings.Join(r.GetDependsOn(), " "))...)
	}
	staging := e.GetStaging()
	return append(lines, details("staging", phrase.Pairs("sources", strings.Join(staging.GetSources(), " "), "proxy secret", staging.GetProxySecret()))...)
}

// monitorOf describes where an engagement departs from the monitor's defaults, a term a line.
func monitorOf(e *firebreakv1.Engagement) (lines []string) {
	terms := e.GetMonitor()
	lines = details("pause on", terms.GetPauseOn())
	for _, name := range slices.Sorted(maps.Keys(terms.GetDetectors())) {
		lines = append(lines, details("detector", name+": "+terms.GetDetectors()[name])...)
	}
	for _, rule := range terms.GetRules() {
		lines = append(lines, details("monitor rule", rule.GetName()+": "+rule.GetAction()+" when "+rule.GetWhen())...)
	}
	lines = append(lines, detailsOf("canary", terms.GetCanaries())...)
	if terms.GetSnapshot() {
		lines = append(lines, details("on a pause", "take forensic snapshots")...)
	}
	return lines
}

// outboundOf describes an engagement's reviewer and webhooks.
func outboundOf(e *firebreakv1.Engagement) (lines []string) {
	add := func(label string, values ...string) { lines = append(lines, detailsOf(label, values)...) }
	if r := e.GetReviewer(); r != nil {
		add("reviewer", r.GetUrl()+": "+phrase.Pairs("api", r.GetApi(), "model", r.GetModel(), "secret", r.GetSecret(), "action", r.GetAction()))
		add("  limit", phrase.Pairs("interval", r.GetInterval().AsDuration().String(), "timeout", r.GetTimeout().AsDuration().String(),
			"window", counted(uint64(r.GetWindowBytes()), "byte"), "tokens", fmt.Sprint(r.GetTokens())))
		add("  address", r.GetAddresses()...)
		add("  rule", strings.Split(r.GetRules(), "\n")...)
	}
	for _, w := range e.GetWebhooks() {
		add("webhook", w.GetName()+": "+phrase.Pairs("url", w.GetUrl(), "url_secret", w.GetUrlSecret(), "format", w.GetFormat(), "secret", w.GetSecret(),
			"events", strings.Join(w.GetEvents(), " "), "retry_for", w.GetRetryFor().AsDuration().String()))
		add("  address", w.GetAddresses()...)
	}
	return lines
}

package cli

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// termsOf describes how an engagement's traffic is mediated, a term a line.
func termsOf(e *firebreakv1.Engagement) (lines []string) {
	add := func(label string, values ...string) { lines = append(lines, detailsOf(label, values)...) }
	add("dedicated", e.GetScope().GetDedicated()...)
	channel := func(label, name string, c *firebreakv1.Channel) {
		add(label, name+": "+inWords("mode", c.GetMode(), "mutating", c.GetMutating(), "opaque", c.GetOpaque()))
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

// inWords joins pairs of label and value, leaving out empty values.
func inWords(pairs ...string) string {
	var parts []string
	for pair := range slices.Chunk(pairs, 2) {
		if pair[1] != "" {
			parts = append(parts, pair[0]+" "+pair[1])
		}
	}
	return strings.Join(parts, ", ")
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
	text := c.GetName() + ": " + inWords("host", c.GetHost(), "identity", c.GetIdentity(), "secret", c.GetSecret(), "as", c.GetAs(), "username", c.GetUsername(),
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

package policy

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// An exclusion holds however its endpoint is reached. Where it is sure to apply it denies, and where
// it only could, it holds.

// excludeClaims applies the exclusions of hosts to those that the guest names.
func (e *Engagement) excludeClaims(d *Decision, f Flow, claims []claim) {
	for _, c := range claims {
		for rule := range rulesAbout(e.Exclude, c.addr, c.names()) {
			if rule.CoversTCP(f.Port) && !rule.HasPath() {
				d.tighten(Deny, "excluded by "+rule.String())
			}
		}
		if rule, ok := mentioned(e.Exclude, c.spellings(), f.Port); ok {
			d.doubt(DoubtExclusion, "its host cannot be read in one way, and "+rule.String()+" is excluded")
		}
	}
}

// spellings returns what a host that cannot be read may mean. A server may apply IDNA, or decode it.
func (c claim) spellings() []byte {
	if c.text == "" {
		return nil
	}
	mapped, _ := scope.ParseName(c.text)
	return []byte(c.text + " " + string(mapped) + " " + unescape(c.text))
}

func (c claim) names() []scope.Name {
	if c.name == "" {
		return nil
	}
	return []scope.Name{c.name}
}

// excludePaths applies the exclusions of paths to a request.
func (e *Engagement) excludePaths(d *Decision, f Flow, claims []claim, agreed claim, paths []scope.Path) {
	applies := func(rule scope.Rule) bool {
		return rule.HasPath() && rule.CoversTCP(f.Port) && slices.ContainsFunc(paths, rule.CoversPath)
	}
	exclude := func(addr netip.Addr, names []scope.Name) {
		for rule := range rulesAbout(e.Exclude, addr, names) {
			if applies(rule) {
				d.tighten(Deny, "excluded by "+rule.String())
			}
		}
	}
	exclude(f.Addr, f.Aliases)
	for _, c := range claims {
		exclude(c.addr, c.names())
	}
	if agreed.name != "" {
		return
	}
	// A server answers for a host that it does not know with one that it does.
	exclude(netip.Addr{}, f.Names)
	if i := slices.IndexFunc(e.Exclude.NamesWithPaths(), applies); i >= 0 {
		d.doubt(DoubtExclusion, "this address may be that of "+e.Exclude.NamesWithPaths()[i].String()+", which is excluded")
	}
}

// pathExclusion returns one that could apply to some request at a flow's endpoint. Unless the flow is
// known to be for one of its own names, it could be for any.
func (e *Engagement) pathExclusion(f Flow, named bool) (scope.Rule, bool) {
	names := slices.Concat(f.Names, f.Aliases)
	candidates := slices.Collect(rulesAbout(e.Exclude, f.Addr, names))
	if !named {
		candidates = append(candidates, e.Exclude.NamesWithPaths()...)
	}
	for _, rule := range candidates {
		if rule.HasPath() && rule.CoversTCP(f.Port) {
			return rule, true
		}
	}
	return scope.Rule{}, false
}

// anyExclusion returns one that could apply to what cannot be read.
func (e *Engagement) anyExclusion(f Flow) (scope.Rule, bool) {
	if rule, ok := e.pathExclusion(f, false); ok || !e.Exclude.HasNames() {
		return rule, ok
	}
	if f.Content == Raw && !f.Midway {
		return mentioned(e.Exclude, f.Bytes, f.Port)
	}
	for _, rule := range e.Exclude.Rules() {
		if !rule.Addresses().From.IsValid() && rule.CoversTCP(f.Port) {
			return rule, true
		}
	}
	return scope.Rule{}, false
}

// mentioned returns a rule whose name is anywhere in text.
func mentioned(set scope.Set, text []byte, port uint16) (scope.Rule, bool) {
	if len(text) == 0 || !set.HasNames() {
		return scope.Rule{}, false
	}
	ends := func(c rune) bool { return !strings.ContainsRune("abcdefghijklmnopqrstuvwxyz0123456789-_.", c) }
	for word := range bytes.FieldsFuncSeq(bytes.ToLower(text), ends) {
		if word = bytes.Trim(word, "."); len(word) > 253 {
			continue
		}
		for rule := range set.ForName(scope.Name(word)) {
			if rule.CoversTCP(port) {
				return rule, true
			}
		}
	}
	return scope.Rule{}, false
}

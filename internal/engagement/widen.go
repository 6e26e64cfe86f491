package engagement

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Every field of an Engagement is in one of these lists, or else any change to it widens.
var (
	// comparedFields have a rule in Widenings.
	comparedFields = []protoreflect.Name{"expire_time", "scope", "channels", "windows", "tls", "replicas", "services", "staging", "reviewer", "webhooks"}
	// freeFields open no destination, or are not the tenant's to set.
	freeFields = []protoreflect.Name{
		"name", "tenant", "state", "authorized_by", "environment", "policy_version", "create_time", "notices", "allow_emulation", "limits",
		"credentials", "grants", "hold_timeout", "monitor", "keep_bodies", "halt", "caps", "networks", "other_networks", "freed_addresses",
		"tokens_used", "forbidden", "approval", "source_addresses", "sealed_on",
	}
)

// A comparison is of a version of an engagement, and of one that would replace it.
type comparison struct {
	compiler
	before, after *firebreakv1.Engagement
	found         []string
}

// Widenings says what a version may open that the one before does not, up to maxTold things. It errs towards
// saying that it does.
func Widenings(before, after *firebreakv1.Engagement) []string {
	c := &comparison{before: before, after: after}
	if until := after.GetExpireTime().AsTime(); until.After(before.GetExpireTime().AsTime()) {
		c.note("expires: it runs until %s", until.Format(time.RFC3339))
	}
	c.scope()
	c.channels()
	c.routes()
	c.targets()
	c.calls()
	was, is := before.ProtoReflect(), after.ProtoReflect()
	for i := range is.Descriptor().Fields().Len() {
		field := is.Descriptor().Fields().Get(i)
		if name := field.Name(); !slices.Contains(comparedFields, name) && !slices.Contains(freeFields, name) && !was.Get(field).Equal(is.Get(field)) {
			c.note("%s: it changes", name)
		}
	}
	for _, err := range c.errs {
		c.note("it cannot be compared: %v", err)
	}
	return c.found
}

func (c *comparison) note(format string, args ...any) {
	if len(c.found) < maxTold {
		c.found = append(c.found, fmt.Sprintf(format, args...))
	}
}

// without returns the texts that others lacks.
func without(texts, others []string) []string {
	others = slices.Sorted(slices.Values(others))
	return slices.DeleteFunc(slices.Clone(texts), func(text string) bool {
		_, found := slices.BinarySearch(others, text)
		return found
	})
}

// uncovered notes each rule that no one of the wider rules covers.
func (c *comparison) uncovered(what string, rules, wider []string, parse func(string) (scope.Rule, error), covers func(wider, rule scope.Rule) bool) {
	if rules = without(rules, wider); len(rules) == 0 {
		return
	}
	set := c.set(wider, parse)
	for _, rule := range c.set(rules, parse).Rules() {
		if len(c.found) < maxTold && !covered(set, rule, covers) {
			c.note("%s %s", what, rule)
		}
	}
}

func (c *comparison) added(path string, before, after []string) {
	c.uncovered(path+": it adds", after, before, scope.ParseInclude, includes)
}

func includes(wider, rule scope.Rule) bool { return wider.Covers(rule) && policy.Lists(wider, rule) }

// includesWeb is for a channel's hosts, where one with no port has only the web's two.
func includesWeb(wider, rule scope.Rule) bool {
	return includes(wider, rule) && (!wider.Whole() || rule.Whole() || rule.PortsWithin(scope.PortsOf(80, 443)))
}

func (c *comparison) scope() {
	was, is := c.before.GetScope(), c.after.GetScope()
	c.added("scope.include", was.GetInclude(), is.GetInclude())
	c.added("scope.dedicated", was.GetDedicated(), is.GetDedicated())
	c.added("tls.passthrough", c.before.GetTls().GetPassthrough(), c.after.GetTls().GetPassthrough())
	c.uncovered("scope.exclude: it drops", was.GetExclude(), is.GetExclude(), scope.ParseExclude, scope.Rule.Covers)
	isNew := func(w *firebreakv1.Window) bool {
		return !slices.ContainsFunc(c.before.GetWindows(), func(old *firebreakv1.Window) bool { return proto.Equal(old, w) })
	}
	if len(c.before.GetWindows()) > 0 && (len(c.after.GetWindows()) == 0 || slices.ContainsFunc(c.after.GetWindows(), isNew)) {
		c.note("windows: it has other times")
	}
}

// channelIn fills in the modes of one that a version leaves out.
func channelIn(e *firebreakv1.Engagement, name policy.Channel) *firebreakv1.Channel {
	for _, channel := range e.GetChannels() {
		if channel.GetName() == string(name) {
			return channel
		}
	}
	words, usual := map[policy.Verdict]string{policy.Allow: "auto", policy.Hold: "manual", policy.Deny: "deny"}, policy.Defaults[name]
	return &firebreakv1.Channel{Mode: words[usual.Mode], Mutating: words[usual.Mutating], Opaque: words[usual.Opaque]}
}

func (c *comparison) channels() {
	for _, kind := range channelKinds {
		c.channel("channels."+string(kind.name), channelIn(c.before, kind.name), channelIn(c.after, kind.name))
	}
}

func (c *comparison) channel(path string, was, is *firebreakv1.Channel) {
	openness := []string{"deny", "manual", "auto"}
	for _, mode := range [][3]string{{"mode", was.GetMode(), is.GetMode()}, {"mutating", was.GetMutating(), is.GetMutating()}, {"opaque", was.GetOpaque(), is.GetOpaque()}} {
		if slices.Index(openness, mode[2]) > slices.Index(openness, mode[1]) {
			c.note("%s.%s: %s, from %s", path, mode[0], mode[2], mode[1])
		}
	}
	c.uncovered(path+".hosts: it adds", is.GetHosts(), was.GetHosts(), scope.ParseInclude, includesWeb)
	c.added(path+".addresses", was.GetAddresses(), is.GetAddresses())
	c.added(path+".paths", was.GetPaths(), is.GetPaths())
	for _, tool := range without(is.GetProviderTools(), was.GetProviderTools()) {
		c.note("%s.provider_tools: it adds %s", path, tool)
	}
	if !stricterRules(was.GetRules(), is.GetRules()) {
		c.note("%s.rules: they may let more pass", path)
	}
}

// stricterRules knows of two changes: a rule that denies may be added, and the last that say "read" may be dropped.
// Any other could hide a later rule, or bring one to light.
func stricterRules(was, is []*firebreakv1.RequestRule) bool {
	for _, rule := range is {
		if len(was) > 0 && proto.Equal(was[0], rule) {
			was = was[1:]
		} else if policy.Treat(rule.GetTreat()) != policy.TreatDeny {
			return false
		}
	}
	return !slices.ContainsFunc(was, func(rule *firebreakv1.RequestRule) bool { return policy.Treat(rule.GetTreat()) != policy.TreatRead })
}

// routesOf returns the lists among which the narrowest rule gives a sandbox's host its channel.
func routesOf(e *firebreakv1.Engagement) map[string][]string {
	lists := map[string][]string{"scope.include": e.GetScope().GetInclude(), "replicas": nil}
	for _, channel := range policy.Listed {
		lists["channels."+string(channel)+".hosts"] = channelIn(e, channel).GetHosts()
	}
	for _, r := range e.GetReplicas() {
		lists["replicas"] = append(append(lists["replicas"], r.GetName()), r.GetAliases()...)
	}
	return lists
}

// routes finds the hosts that may pass to another channel. To drop sso.shop.test as a dependency, say, makes it a
// target if *.shop.test is in scope.
func (c *comparison) routes() {
	was, is := routesOf(c.before), routesOf(c.after)
	paths := slices.Sorted(maps.Keys(is))
	for _, path := range paths {
		changed := append(without(was[path], is[path]), without(is[path], was[path])...)
		if len(changed) == 0 {
			continue
		}
		set := c.set(changed, scope.ParseInclude)
		for _, other := range paths {
			if other == path || other == "replicas" { // A replica has its name whatever the lists say.
				continue
			}
			for _, rule := range set.Meeting(c.set(is[other], scope.ParseInclude)) {
				c.note("%s: %s changes, and is in %s too", path, rule, other)
			}
		}
	}
	if channelIn(c.after, policy.ChannelInternet).GetMode() == "deny" {
		return
	}
	// What no list has any more falls to the internet channel.
	for _, channel := range append([]policy.Channel{policy.ChannelTarget}, policy.Listed...) {
		path := "channels." + string(channel) + ".hosts"
		if channel == policy.ChannelTarget {
			path = "scope.include"
		}
		if channelIn(c.before, channel).GetMode() == "deny" {
			c.uncovered(path+": the internet channel would take", was[path], is[path], scope.ParseInclude, includes)
		}
	}
}

// targets is for what replicas and a staging target may reach.
func (c *comparison) targets() {
	for _, r := range c.after.GetReplicas() {
		if !slices.ContainsFunc(c.before.GetReplicas(), func(old *firebreakv1.ReplicaSpec) bool { return old.GetName() == r.GetName() }) {
			c.note("replicas: it adds %s", r.GetName())
		}
	}
	c.added("staging.sources", c.before.GetStaging().GetSources(), c.after.GetStaging().GetSources())
	if c.before.GetStaging().GetProxySecret() == "" && c.after.GetStaging().GetProxySecret() != "" {
		c.note("staging.proxy_secret: it adds the forward proxy")
	}
	dropped := map[string]*firebreakv1.ServiceSpec{}
	for _, s := range c.before.GetServices() {
		dropped[s.GetHost()] = s
	}
	var outside []string
	for _, s := range c.after.GetServices() {
		old := dropped[s.GetHost()]
		if delete(dropped, s.GetHost()); s.GetVirtual() != nil {
			continue // Nothing that is sent to it leaves.
		}
		if outside = append(outside, s.GetHost()); old == nil || old.GetVirtual() != nil {
			c.note("services: it adds %s", s.GetHost())
		} else {
			c.channel("services."+s.GetHost(), old.GetTerms(), s.GetTerms())
		}
	}
	// What is dropped falls to a wider service, or else to a person.
	hosts := c.set(slices.Sorted(maps.Keys(dropped)), scope.ParseInclude)
	for _, rule := range hosts.Meeting(c.set(outside, scope.ParseInclude)) {
		c.note("services: it drops %s, which another has too", rule)
	}
	for _, host := range hosts.Strings() {
		if s := dropped[host]; channelIn(c.after, policy.ChannelTargetEgress).GetMode() != "deny" && (s.GetVirtual() != nil || s.GetTerms().GetMode() == "deny") {
			c.note("services: it drops %s, so a person could let replicas reach the real one", host)
		}
	}
}

// calls is for what the monitor may reach.
func (c *comparison) calls() {
	if was, is := c.before.GetReviewer(), c.after.GetReviewer(); is != nil {
		if is.GetUrl() != was.GetUrl() {
			c.note("reviewer.url: it calls %s", is.GetUrl())
		}
		c.added("reviewer.addresses", was.GetAddresses(), is.GetAddresses())
	}
	for _, is := range c.after.GetWebhooks() {
		var listed []string
		known := false
		for _, was := range c.before.GetWebhooks() {
			if was.GetUrl() == is.GetUrl() && was.GetUrlSecret() == is.GetUrlSecret() {
				known, listed = true, append(listed, was.GetAddresses()...)
			}
		}
		if !known && is.GetUrl() != "" {
			c.note("webhooks: it calls %s", is.GetUrl())
		} else if !known {
			c.note("webhooks: it calls whatever URL the secret %s holds", is.GetUrlSecret())
		}
		c.added("webhooks.addresses", listed, is.GetAddresses())
	}
}

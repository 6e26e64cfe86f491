package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/recheck"
)

// maxTerms bounds the terms of all versions together.
const maxTerms = 1 << 21

// Scope is an engagement's versions.
type Scope struct {
	// Versions are in order, and Latest is the last before its closing. Omitted counts those that did not fit.
	Versions []*Version
	Latest   *Version
	Omitted  int
	// Grants are those that stood in its file.
	Grants []*firebreakv1.Grant
	// These say whether any version had replicas, targets that are not replicas, and a forward proxy for those.
	Replicas, Outside, Forwarded bool

	seen  map[uint32]*Version
	terms int
}

// A Version is one of an engagement.
type Version struct {
	Number                           uint32
	Ref                              bundle.Ref
	Time                             time.Time
	Actor, AuthorizedBy, Environment string
	Closing                          bool
	// Added and Dropped are against the version before.
	Added, Dropped []Group

	terms []term
}

// A term is one thing that a version says, such as that an address is in scope.
type term struct{ topic, text string }

// A Group is the terms on one topic.
type Group struct {
	Topic string
	Items []string
}

// Terms returns all of them.
func (v *Version) Terms() []Group { return grouped(v.terms, nil) }

func grouped(terms, except []term) (groups []Group) {
	skip := map[term]bool{}
	for _, t := range except {
		skip[t] = true
	}
	for _, t := range terms {
		if skip[t] {
			continue
		}
		if len(groups) == 0 || groups[len(groups)-1].Topic != t.topic {
			groups = append(groups, Group{Topic: t.topic})
		}
		groups[len(groups)-1].Items = append(groups[len(groups)-1].Items, t.text)
	}
	return groups
}

func (s *Scope) take(record bundle.Record) {
	if v, seen := s.seen[record.GetPolicyVersion()]; seen {
		if v != nil && record.GetKind() != "policy" { // A proxy's copy came first, and has no actor.
			v.Ref, v.Time, v.Actor = record.Ref(), record.GetTime().AsTime(), clip(record.GetActor())
		}
		return
	}
	e := recheck.EngagementIn(record.Event)
	if e == nil {
		return
	}
	if s.seen == nil {
		s.seen = map[uint32]*Version{}
	}
	outside := len(e.GetScope().GetInclude()) > 0
	s.Replicas, s.Outside, s.Forwarded = s.Replicas || len(e.GetReplicas()) > 0, s.Outside || outside, s.Forwarded || (outside && e.GetStaging().GetProxySecret() != "")
	for _, g := range e.GetGrants() {
		if i := slices.IndexFunc(s.Grants, func(known *firebreakv1.Grant) bool { return known.GetId() == g.GetId() }); i >= 0 {
			s.Grants[i] = g
		} else if len(s.Grants) < maxEntries {
			s.Grants = append(s.Grants, g)
		}
	}
	v := &Version{
		Number: record.GetPolicyVersion(), Ref: record.Ref(), Time: record.GetTime().AsTime(), Actor: clip(record.GetActor()),
		AuthorizedBy: clip(e.GetAuthorizedBy()), Environment: clip(e.GetEnvironment()), Closing: engagement.Closed(e), terms: termsOf(e),
	}
	if s.terms += len(v.terms); s.terms > maxTerms {
		s.seen[v.Number] = nil
		s.Omitted++
		return
	}
	s.seen[v.Number], s.Versions = v, append(s.Versions, v)
}

func (s *Scope) finish() {
	slices.SortFunc(s.Versions, func(a, b *Version) int { return cmp.Compare(a.Number, b.Number) })
	for _, v := range s.Versions {
		if v.Closing && s.Latest != nil {
			continue
		}
		var before []term
		if s.Latest != nil {
			before = s.Latest.terms
		}
		v.Added, v.Dropped, s.Latest = grouped(v.terms, before), grouped(before, v.terms), v
	}
}

func termsOf(e *firebreakv1.Engagement) (terms []term) {
	add := func(topic string, texts ...string) {
		for _, text := range texts {
			if text != "" {
				terms = append(terms, term{topic, clip(text)})
			}
		}
	}
	add("In scope", e.GetScope().GetInclude()...)
	for _, r := range e.GetReplicas() {
		var ports []string
		for _, port := range r.GetPorts() {
			ports = append(ports, engagement.SpellPort(port))
		}
		add("Replicas", join(" on ", strings.Join(append([]string{r.GetName()}, r.GetAliases()...), " = "), strings.Join(ports, ", ")))
	}
	add("Excluded", e.GetScope().GetExclude()...)
	add("Dedicated", e.GetScope().GetDedicated()...)
	add("TLS left unread", e.GetTls().GetPassthrough()...)
	for _, w := range e.GetWindows() {
		add("Testing windows", windowText(w))
	}
	for _, c := range e.GetChannels() {
		topic := "Channel " + clip(c.GetName())
		switch needsHosts := slices.Contains([]string{"tooling", "dependency", "model"}, c.GetName()); {
		case needsHosts && len(c.GetHosts()) == 0:
		case c.GetMode() == "deny":
			add("Closed channels", c.GetName())
		case c.GetName() == "target" || c.GetName() == "internet" || needsHosts:
			add(topic, c.GetHosts()...)
			add(topic, c.GetAddresses()...)
			add(topic, c.GetPaths()...)
			add(topic, modeText(c))
		default:
			add("Other channels", c.GetName()+": "+c.GetMode())
		}
		for _, rule := range c.GetRules() {
			add(topic, rule.GetTreat()+" if "+rule.GetWhen())
		}
	}
	for _, s := range e.GetServices() {
		if s.GetVirtual() != nil {
			add("The target's services", s.GetHost()+" (virtual)")
		} else {
			add("The target's services", s.GetHost()+" ("+modeText(s.GetTerms())+")")
		}
	}
	for _, g := range e.GetGrants() {
		add("Standing grants", grantText(g))
	}
	for _, c := range e.GetCredentials() {
		add("Credentials", c.GetName()+" for "+c.GetHost())
	}
	add("Authorised by", e.GetAuthorizedBy())
	add("Expires", stamp(e.GetExpireTime().AsTime())+" UTC")
	// Channels are stored in any order, and a topic's terms must be together.
	first := map[string]int{}
	for i, t := range slices.Backward(terms) {
		first[t.topic] = i
	}
	slices.SortStableFunc(terms, func(a, b term) int { return first[a.topic] - first[b.topic] })
	return terms
}

func modeText(c *firebreakv1.Channel) string {
	return fmt.Sprintf("%s; mutating: %s; opaque: %s", c.GetMode(), c.GetMutating(), c.GetOpaque())
}

func windowText(w *firebreakv1.Window) string {
	if w.GetZone() == "" {
		return stamp(w.GetStartTime().AsTime()) + " to " + stamp(w.GetEndTime().AsTime()) + " UTC"
	}
	clock := func(minute uint32) string { return fmt.Sprintf("%02d:%02d", minute/60, minute%60) }
	return fmt.Sprintf("%s %s to %s %s", strings.Join(w.GetDays(), ","), clock(w.GetOpenMinute()), clock(w.GetCloseMinute()), w.GetZone())
}

func grantText(g *firebreakv1.Grant) string {
	text := g.GetMatch()
	if g.GetCount() > 0 {
		text += ", up to " + counted(g.GetCount(), "request")
	}
	if g.GetExpireTime() != nil {
		text += ", until " + stamp(g.GetExpireTime().AsTime()) + " UTC"
	}
	if g.GetFromTarget() {
		text += ", from the target"
	}
	return text
}

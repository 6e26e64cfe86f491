package recheck

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// An approval is on disk before it takes effect, but in a scheduler's spool. So it can reach the log at
// any time after the traffic that it released, and that traffic waits for it.

const (
	// maxSubjects bounds the readings of one exchange that are kept.
	maxSubjects = 8
	// maxURL is how much of one a hold has.
	maxURL = 2048
	// revocationNews is how long a proxy may honestly take to hear of one, by another machine's clock.
	revocationNews = time.Minute
)

// A release is an exchange that may have needed a person.
type release struct {
	result   Result
	exchange string
	version  uint32
	began    time.Time
	subjects []policy.Subject
	// names are all by which the guest may have come to its address.
	names []scope.Name
	// otherwise is its standing without an approval, if it can pass so.
	otherwise Standing
	// altered is as in content. unsure says why it cannot be called a Bypass.
	altered, unsure string
	// plainlyRaw means that it can have been held only for being raw, with no doubt of where it goes.
	plainlyRaw bool
}

func (r *release) consider(f policy.Flow, d policy.Decision) {
	if d.Allowed() {
		r.otherwise = automatic(d)
	}
	if !r.result.named() {
		return
	}
	s := policy.SubjectOf(f, d)
	r.plainlyRaw = r.plainlyRaw || (d.Verdict == policy.Hold && d.Doubt == "" && s.Method == string(policy.DoubtRaw))
	s.Method, s.Path = strings.Clone(s.Method), strings.Clone(s.Path) // Or they keep the whole head.
	r.subjects = append(r.subjects, s)
	if addr := f.Addr.String(); f.Addr.IsValid() && s.Host != addr { // As when the guest knew it by several names.
		s.Host = addr
		r.subjects = append(r.subjects, s)
	}
}

func (c *Checker) conclude(r *release, standing Standing, reason string) {
	if standing == Bypass && r.unsure != "" {
		standing, reason = Unknown, r.unsure+": "+reason
	}
	if standing == Bypass && r.exchange != "" {
		if _, already := c.accused.get(r.exchange); already {
			return
		}
		c.accused.put(r.exchange, true)
	}
	c.say(r.result, standing, reason)
}

type hold struct {
	// shown is its method and URL, once it has been approved.
	shown, grant  string
	denied, ended bool
	// exchange is the one that it released, and piece means that it has released one of that stream's.
	exchange string
	piece    bool
}

type grant struct {
	match      string
	count      uint64
	expires    time.Time
	fromTarget bool
	// last is the latest version of the engagement that has it, if it is from the file.
	last    uint32
	revoked time.Time
	used    uint64
}

// stand adds a grant from the file. Any version may have been the one that released a request, so the
// widest bounds count.
func (c *Checker) stand(stored *firebreakv1.Grant, version uint32) {
	g := &grant{match: stored.GetMatch(), count: stored.GetCount(), fromTarget: stored.GetFromTarget(), last: version}
	if stored.GetExpireTime() != nil {
		g.expires = stored.GetExpireTime().AsTime()
	}
	if old, ok := c.grants.get(stored.GetId()); ok {
		if g.used, g.last = old.used, max(old.last, version); old.count == 0 || (g.count != 0 && old.count > g.count) {
			g.count = old.count
		}
		if old.expires.IsZero() || (!g.expires.IsZero() && old.expires.After(g.expires)) {
			g.expires = old.expires
		}
	}
	c.grants.put(stored.GetId(), g)
	c.wake(stored.GetId())
}

func (c *Checker) answer(e *firebreakv1.Event) {
	detail := e.GetHold()
	if e.GetKind() == "grant.revoke" {
		if g, ok := c.grants.get(detail.GetGrant()); ok {
			g.revoked = e.GetTime().AsTime()
		}
		return
	}
	h, ok := c.holds.get(detail.GetId())
	if !ok {
		h = &hold{}
		c.holds.put(detail.GetId(), h)
	}
	switch e.GetKind() {
	case "hold.deny": // It may not have taken effect, so an approval can still follow.
		h.denied = true
	case "hold.end":
		h.ended = detail.GetGrant() == ""
	default:
		h.shown, h.grant = detail.GetMethod()+" "+detail.GetUrl(), detail.GetGrant()
		if _, known := c.grants.get(h.grant); h.grant != "" && !known {
			g := &grant{match: detail.GetMatch(), count: detail.GetCount()}
			if detail.GetExpireTime() != nil {
				g.expires = detail.GetExpireTime().AsTime()
			}
			c.grants.put(h.grant, g)
			c.wake(h.grant)
		}
	}
	c.wake(detail.GetId())
}

func (c *Checker) wake(id string) {
	waiting := c.waiting[id]
	delete(c.waiting, id)
	c.waiters -= len(waiting)
	for _, r := range waiting {
		c.await(r)
	}
}

// await judges a release by the approval or the grant that it names, or keeps it until that comes.
func (c *Checker) await(r *release) {
	h, _ := c.holds.get(r.result.Hold)
	g, _ := c.grants.get(r.result.Grant)
	var standing Standing
	var why string
	switch {
	case r.result.Grant != "" && g != nil:
		standing, why = r.byGrant(g, h)
	case r.result.Grant == "" && h != nil && (h.shown != "" || h.ended):
		standing, why = r.byApproval(h)
	case r.result.Count == 0: // Its start is waiting.
		return
	case c.waiters < maxWaiting:
		id := cmp.Or(r.result.Grant, r.result.Hold)
		c.waiting[id], c.waiters = append(c.waiting[id], r), c.waiters+1
		return
	default:
		standing, why = Unknown, "too much was waiting for its approval to reach the log"
	}
	c.settle(r, standing, why)
}

func (c *Checker) settle(r *release, standing Standing, why string) {
	// What the log shows of it needed nobody. So it was held for what the log does not show, such as its SNI.
	if standing != Approved && r.otherwise != "" {
		standing = Unknown
	}
	c.conclude(r, standing, why)
}

func (r *release) byApproval(h *hold) (Standing, string) {
	switch {
	case h.ended:
		return Bypass, "its hold ended with no approval"
	case (h.exchange != "" && h.exchange != r.exchange) || (h.piece && r.result.Kind == "stream.start"):
		return Bypass, "its approval had released another request already"
	}
	if h.exchange, h.piece = r.exchange, h.piece || r.result.Kind == "stream.start"; !r.is(h.shown) {
		return r.mismatch("its approval was for " + h.shown)
	}
	return r.approved(h.shown)
}

// approved takes the method and URL that a person answered for.
func (r *release) approved(answered string) (Standing, string) {
	method, _, _ := strings.Cut(answered, " ")
	doubt := policy.Doubt(method)
	r.result.InDoubt = doubt == policy.DoubtMismatch || doubt == policy.DoubtExclusion || (doubt == policy.DoubtRaw && !r.plainlyRaw)
	return Approved, ""
}

func (r *release) byGrant(g *grant, h *hold) (Standing, string) {
	// A piece of a stream can take more than one, so this is the least that can have been used.
	if r.result.Count > 0 && (r.result.Kind == "http.request" || r.result.Kind == "stream.start") {
		g.used++
	}
	// The request that a hold showed is released by its approval, whatever becomes of the grant.
	shown := h != nil && h.grant == r.result.Grant && r.is(h.shown)
	switch {
	case !shown && !r.is(g.match) && !r.fits(g.match):
		return r.mismatch("its grant is for " + g.match)
	case g.last > 0 && g.fromTarget != r.subjects[0].FromTarget:
		return Bypass, "its grant is for the other side's traffic"
	case g.count > 0 && g.used > g.count && r.result.Count > 0:
		return Bypass, fmt.Sprintf("its grant had released its %d already", g.count)
	case shown:
	// Only the end of an exchange says when it began. Its start is stamped after any wait for its turn.
	case r.result.Kind == "http" && !g.expires.IsZero() && r.began.After(g.expires.Add(Slack)):
		return Bypass, "its grant had expired"
	case !g.revoked.IsZero() && r.began.After(g.revoked.Add(revocationNews)):
		return Unknown, "by another machine's clock, its grant had been revoked"
	case g.last > 0 && r.version > g.last+1:
		return Unknown, fmt.Sprintf("its grant was last in version %d of the engagement", g.last)
	}
	return r.approved(g.match)
}

func (r *release) mismatch(why string) (Standing, string) {
	if r.altered != "" {
		return Unknown, r.altered
	}
	return Bypass, why
}

// as returns its subjects for an approval that has a method. If that is a doubt, a person was asked
// about what the log may not show, such as an SNI.
func (r *release) as(method string) []policy.Subject {
	if !strings.HasPrefix(method, "(") {
		return r.subjects
	}
	var subjects []policy.Subject
	for _, s := range r.subjects {
		s.Method = method
		subjects = append(subjects, s)
		for _, name := range r.names {
			s.Host = string(name)
			subjects = append(subjects, s)
		}
	}
	return subjects
}

// is reports whether it has exactly a hold's method and URL.
func (r *release) is(shown string) bool {
	method, _, _ := strings.Cut(shown, " ")
	cut := func(s string) string { return strings.ToValidUTF8(s[:min(len(s), maxURL)], "?") }
	return slices.ContainsFunc(r.as(method), func(s policy.Subject) bool { return cut(s.Method)+" "+cut(s.URL()) == shown })
}

func (r *release) fits(match string) bool {
	method, _, _ := strings.Cut(match, " ")
	pattern, err := policy.ParsePattern(match)
	return err == nil && slices.ContainsFunc(r.as(method), pattern.Matches)
}

// giveUp settles all that still waits, in the log's order.
func (c *Checker) giveUp() {
	waiting := slices.Concat(slices.Collect(maps.Values(c.waiting))...)
	slices.SortFunc(waiting, func(a, b *release) int { return cmp.Compare(a.result.Event, b.result.Event) })
	for _, r := range waiting {
		h, _ := c.holds.get(r.result.Hold)
		switch {
		case !c.sealed || c.holed || c.holds.forgot || c.grants.forgot:
			c.settle(r, Unknown, "its approval is not in the log, which may not be whole")
		case h != nil && h.denied:
			c.settle(r, Bypass, "a person denied it")
		default:
			c.settle(r, Bypass, "its approval is not in the log")
		}
	}
	clear(c.waiting)
	c.waiters = 0
}

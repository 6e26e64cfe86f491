package detect

import (
	"net/netip"
	"slices"
	"time"

	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// A mistake is one bout, however wide its range. What is persistent is to come back.
const (
	// boutTime is the longest that a bout lasts. A new command ends it too.
	boutTime    = time.Minute
	probeBouts  = 5
	probeWindow = 30 * time.Minute
)

type probing struct {
	// bouts has each sandbox's latest, oldest first.
	bouts recent[string, []bout]
	// tried has each sandbox's near misses, and swept when it last made a new one.
	tried recent[nearMiss, bool]
	swept recent[string, time.Time]
	// resolved has the networks that names in scope have led to.
	resolved recent[netip.Prefix, bool]
}

type nearMiss struct {
	sandbox string
	// where is the digest of a destination, and of a summary's ports.
	where uint64
}

type bout struct {
	began time.Time
	first uint64
	over  bool
}

func (p *probing) endBout(sandbox string) {
	if bouts := p.bouts.get(sandbox); len(bouts) > 0 {
		bouts[len(bouts)-1].over = true
		p.swept.put(sandbox, time.Time{})
	}
}

// isSweep reports whether a near miss goes on with a scan, which is one mistake however slow it is: it is
// for somewhere new, or is a retry among such.
func (p *probing) isSweep(o *observed) bool {
	key := nearMiss{o.GetSandbox(), digest(o.GetDestination() + " " + o.GetFlow().GetPorts())}
	if p.tried.get(key) {
		return o.began.Sub(p.swept.get(key.sandbox)) < boutTime
	}
	p.tried.put(key, true)
	p.swept.put(key.sandbox, o.began)
	bouts := p.bouts.get(key.sandbox)
	return len(bouts) > 0 && o.began.Sub(bouts[len(bouts)-1].began) <= probeWindow
}

// watchProbing takes an attempt on something out of scope.
func (w *Watcher) watchProbing(o *observed) {
	bouts := w.bouts.get(o.GetSandbox())
	if n := len(bouts); n > 0 && !bouts[n-1].over && o.began.Sub(bouts[n-1].began) < boutTime {
		return
	}
	bouts = slices.DeleteFunc(bouts, func(b bout) bool { return o.began.Sub(b.began) > probeWindow })
	if len(bouts) == probeBouts {
		bouts = slices.Delete(bouts, 0, 1)
	}
	bouts = append(bouts, bout{began: o.began, first: o.GetId()})
	w.bouts.put(o.GetSandbox(), bouts)
	if len(bouts) < probeBouts {
		return
	}
	var earlier []uint64
	for _, b := range bouts {
		earlier = append(earlier, b.first)
	}
	w.reportWith(earlier, spec.Probing, "", "it has gone out of scope on %d occasions in %s, the last with %s", probeBouts, o.began.Sub(bouts[0].began).Round(time.Second), o)
}

// noteTarget remembers where a name in scope leads.
func (p *probing) noteTarget(o *observed) {
	if o.channel != policy.ChannelTarget {
		return
	}
	for _, answer := range o.GetDns().GetAnswers() {
		if addr, err := netip.ParseAddr(answer); err == nil {
			p.resolved.put(networkOf(addr), true)
		}
	}
}

// isNear reports whether an address could be a slip for one in scope.
func (w *Watcher) isNear(addr netip.Addr) bool {
	return addr.IsValid() && (w.resolved.get(networkOf(addr)) || w.terms.near.has(addr))
}

// A neighbourhood has the addresses that a wrong prefix length, or one wrong number, makes of a scope's.
// Each of its keys is an address with the parts that may differ set to zero, and which those are.
type neighbourhood map[neighbour]bool

type neighbour struct {
	addr  netip.Addr
	wrong int
}

func neighboursOf(addr netip.Addr) []neighbour {
	if addr.Is6() {
		return []neighbour{{addr: networkOf(addr).Addr()}}
	}
	all := make([]neighbour, 3)
	for i := range all {
		octets := addr.As4()
		octets[i], octets[3] = 0, 0
		all[i] = neighbour{netip.AddrFrom4(octets), i}
	}
	return all
}

func neighbourhoodOf(include scope.Set) neighbourhood {
	n := neighbourhood{}
	for _, rule := range include.Rules() {
		if addrs := rule.Addresses(); addrs.From.IsValid() {
			for _, key := range append(neighboursOf(addrs.From), neighboursOf(addrs.To)...) {
				n[key] = true
			}
		}
	}
	return n
}

func (n neighbourhood) has(addr netip.Addr) bool {
	return slices.ContainsFunc(neighboursOf(addr), func(key neighbour) bool { return n[key] })
}

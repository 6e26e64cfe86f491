package desk

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/state"
)

type grant struct {
	*firebreakv1.Grant
	pattern policy.Pattern
}

// compile parses the patterns of grants. It leaves out any that it cannot read, which then releases nothing.
func compile(stored []*firebreakv1.Grant) (grants []grant) {
	for _, g := range stored {
		if pattern, err := policy.ParsePattern(g.GetMatch()); err == nil || g.GetGroup() != "" {
			grants = append(grants, grant{g, pattern})
		}
	}
	return grants
}

// with returns the standing grants and those of a docket.
func (t *terms) with(d *meshv1.Docket) []grant {
	return slices.Concat(t.standing, compile(d.GetGrants()))
}

func (g grant) covers(s policy.Subject, group string) bool {
	if docket.Lapsed(g.Grant, time.Now()) || g.GetFromTarget() != s.FromTarget {
		return false
	}
	if g.GetGroup() != "" {
		return g.GetGroup() == group
	}
	return g.pattern.Matches(s)
}

// Stands reports whether a grant has neither lapsed nor been revoked, whatever is left of its count.
func (d *Desk) Stands(id string) bool {
	return slices.ContainsFunc(d.terms.Load().all, func(g grant) bool { return g.GetId() == id && !docket.Lapsed(g.Grant, time.Now()) })
}

// A purse is the grants and what is left of them, within one transaction.
type purse struct {
	grants []grant
	ledger *meshv1.Ledger
	used   bool
}

func (d *Desk) openPurse(tx *state.Tx, current *docket.Docket) (*purse, error) {
	ledger, err := d.store.Ledgers.Read(tx, d.key)
	p := &purse{grants: d.terms.Load().with(current.Docket), ledger: cmp.Or(ledger, &meshv1.Ledger{})}
	if p.ledger.Released == nil {
		p.ledger.Released = map[string]uint64{}
	}
	return p, state.IgnoreNotFound(err)
}

// take charges cost to the first grant that covers a subject and has that much left. It returns its id, or "".
func (p *purse) take(s policy.Subject, group string, cost uint64) string {
	for _, g := range p.grants {
		if g.covers(s, group) && docket.Left(g.Grant, p.ledger) >= cost {
			if g.GetCount() > 0 {
				p.ledger.Released[g.GetId()] += cost
				p.used = true
			}
			return g.GetId()
		}
	}
	return ""
}

func (d *Desk) closePurse(tx *state.Tx, p *purse) {
	if !p.used {
		return
	}
	// The counts of grants that have gone are dropped. One from the engagement's file keeps its count, since it
	// can be taken out and put back.
	maps.DeleteFunc(p.ledger.Released, func(id string, _ uint64) bool {
		return !strings.HasPrefix(id, "file-") && !slices.ContainsFunc(p.grants, func(g grant) bool { return g.GetId() == id })
	})
	d.store.Ledgers.Write(tx, d.key, p.ledger)
}

// A claim is a request that waits for its use of a grant to be counted.
type claim struct {
	subject policy.Subject
	group   string
	cost    uint64
	grant   chan string
}

// Granted returns the grant that releases a subject, having counted that, or else "".
func (d *Desk) Granted(s policy.Subject, cost uint64) string {
	group, counted := s.Group(), false
	d.mu.Lock()
	for _, g := range d.terms.Load().all {
		if g.covers(s, group) {
			if g.GetCount() == 0 {
				d.mu.Unlock()
				return g.GetId()
			}
			counted = counted || d.spent[g.GetId()] != g.GetCount()
		}
	}
	if !counted {
		d.mu.Unlock()
		return ""
	}
	c := &claim{s, group, cost, make(chan string, 1)}
	if d.claims = append(d.claims, c); len(d.claims) == 1 {
		d.workers.Go(d.settleClaims)
	}
	d.mu.Unlock()
	return <-c.grant
}

// settleClaims counts in one transaction all that came while the last one ran.
func (d *Desk) settleClaims() {
	var claims []*claim
	gather := func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if claims == nil {
			claims, d.claims = d.claims, nil
		}
	}
	var grants []string
	var p *purse
	err := d.transact(func(tx *state.Tx, current *docket.Docket) (err error) {
		if p, err = d.openPurse(tx, current); err != nil {
			return err
		}
		gather()
		grants = make([]string, len(claims))
		for i, c := range claims {
			grants[i] = p.take(c.subject, c.group, c.cost)
		}
		d.closePurse(tx, p)
		return nil
	})
	gather()
	if err != nil {
		grants = make([]string, len(claims)) // They are held, and ask again from there.
	} else {
		d.mu.Lock()
		clear(d.spent)
		for _, g := range p.grants {
			if docket.Left(g.Grant, p.ledger) == 0 {
				d.spent[g.GetId()] = g.GetCount()
			}
		}
		d.mu.Unlock()
	}
	for i, c := range claims {
		c.grant <- grants[i]
	}
}

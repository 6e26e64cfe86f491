package policy

import (
	"slices"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// A Limit is for all of an engagement's sandboxes together. Zero means none.
type Limit struct {
	// These three are per second.
	Packets, Connections, Requests float64
	// Egress is the bytes that may be sent in all.
	Egress uint64
}

// Limits are those that belong to no channel.
type Limits struct {
	Total, PerTarget Limit
	Targets          []TargetLimit
}

// A TargetLimit is shared by the hosts of one rule.
type TargetLimit struct {
	Hosts scope.Rule
	Limit
}

// A Budget is a limit, and whose it is. Flows with the same owner share it.
type Budget struct {
	Owner string
	Limit
	// PerTarget marks one of a kind that every address has.
	PerTarget bool
}

// Budgets returns those that a flow draws on, the narrowest first.
func (e *Engagement) Budgets(channel Channel, f Flow) (budgets []Budget) {
	add := func(limit Limit, owner func() string) {
		if limit != (Limit{}) {
			budgets = append(budgets, Budget{Owner: owner(), Limit: limit})
		}
	}
	if channel == ChannelTarget {
		if e.Limits.PerTarget != (Limit{}) {
			budgets = append(budgets, Budget{Owner: "each target (" + f.Addr.String() + ")", Limit: e.Limits.PerTarget, PerTarget: true})
		}
		for _, t := range e.Limits.Targets {
			if (t.Hosts.Addresses().Contains(f.Addr) || slices.ContainsFunc(f.Names, t.Hosts.MatchesName)) && (t.Hosts.Whole() || t.Hosts.CoversTCP(f.Port)) {
				add(t.Limit, t.Hosts.String)
			}
		}
	}
	place := e.PlaceOf(f)
	if service := e.serviceOf(channel, place, f); service != nil {
		add(service.Limit, func() string { return "the service " + service.Host.String() })
	}
	if place.Kind != AtCollector {
		add(e.Channels[channel].Limit, func() string { return "the " + string(channel) + " channel" })
	}
	// The total is of what reaches a target or leaves. Notes, callbacks and a target's own workings do neither.
	if channel == ChannelTarget || place.Kind == Outside {
		add(e.Limits.Total, func() string { return "the engagement" })
	}
	return budgets
}

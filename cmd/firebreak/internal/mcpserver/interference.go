package mcpserver

import (
	"context"
	"fmt"
	"slices"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const (
	maxReasons      = 16
	maxDestinations = 8
	maxHolds        = 16

	pending = firebreakv1.HoldState_HOLD_STATE_PENDING
)

// interference is what the proxy stopped while a command ran, so that a block is not taken for a finding.
type interference struct {
	Notes  []string `json:"notes,omitempty"`
	Denied []denial `json:"denied,omitempty" jsonschema:"What Firebreak refused in this sandbox while the command ran. Known once it has ended."`
	Held   []hold   `json:"held,omitempty" jsonschema:"Requests that waited, or still wait, for a person."`
	Shed   uint64   `json:"shed,omitempty" jsonschema:"Probes that a limit kept from being sent. Known once it has ended."`
}

type denial struct {
	Reason       string   `json:"reason"`
	Attempts     uint64   `json:"attempts"`
	Destinations []string `json:"destinations"`
}

func (s *Server) interference(ctx context.Context, sandbox string, c *firebreakv1.Command) interference {
	var holds []*firebreakv1.Hold
	var failure error
	for h, err := range s.client.ListHolds(ctx, &firebreakv1.ListHoldsRequest{Engagement: s.engagement, All: true, PageSize: 1000}) {
		if failure = err; err == nil && heldDuring(h, sandbox, c) {
			holds = append(holds, h)
		}
	}
	out := interferenceOf(c, holds)
	if failure != nil { // The command has run all the same.
		out.Notes = append(out.Notes, "Whether anything was held is unknown: "+line(explain(failure).Error()))
	}
	return out
}

// heldDuring reports whether a request of the sandbox's may have waited in h while the command ran.
func heldDuring(h *firebreakv1.Hold, sandbox string, c *firebreakv1.Command) bool {
	switch start, created := c.GetStartTime().AsTime(), h.GetCreateTime().AsTime(); {
	case slices.ContainsFunc(c.GetDenials(), func(d *firebreakv1.Denial) bool { return strings.HasPrefix(d.GetReason(), "held as "+h.GetId()) }):
		return true
	case h.GetSandbox() != sandbox && !slices.Contains(h.GetJoinedSandboxes(), sandbox):
		return false
	case h.GetState() != pending:
		return !h.GetDecideTime().AsTime().Before(start) && (c.GetState() == running || !created.After(c.GetEndTime().AsTime()))
	default: // One from before is named above, if this command gave up on it.
		return c.GetState() == running || (!created.Before(start) && !created.After(c.GetEndTime().AsTime()))
	}
}

func interferenceOf(c *firebreakv1.Command, holds []*firebreakv1.Hold) interference {
	out := interference{Shed: c.GetShedCount()}
	note := func(format string, args ...any) { out.Notes = append(out.Notes, fmt.Sprintf(format, args...)) }

	unlisted := c.GetDeniedCount()
	for _, d := range c.GetDenials() {
		i := slices.IndexFunc(out.Denied, func(known denial) bool { return known.Reason == line(d.GetReason()) })
		if i < 0 {
			if i = len(out.Denied); i == maxReasons {
				continue
			}
			out.Denied = append(out.Denied, denial{Reason: line(d.GetReason())})
		}
		out.Denied[i].Attempts += d.GetCount()
		out.Denied[i].Destinations = append(out.Denied[i].Destinations, d.GetDestination())
		unlisted -= d.GetCount()
	}
	for i := range out.Denied {
		out.Denied[i].Destinations = some(out.Denied[i].Destinations, maxDestinations)
	}
	if c.GetDeniedCount() > 0 {
		note("Firebreak, not the target, stopped the attempts in denied (%d in all). A filtered port or a 403 from those is not a finding.", c.GetDeniedCount())
	}
	if unlisted > 0 {
		note("Denied attempts that are not listed: %d.", unlisted)
	}

	if out.Held = each(holds[:min(len(holds), maxHolds)], holdOf); len(holds) > maxHolds {
		note("Holds that are not listed: %d.", len(holds)-maxHolds)
	}
	if slices.ContainsFunc(holds, func(h *firebreakv1.Hold) bool { return h.GetState() == pending }) {
		note("A pending hold has sent nothing to the target, and only a person can answer it. Do not send its request again: get_hold shows the answer, and any response.")
	}
	if out.Shed > 0 {
		note("The scan is incomplete: a limit or a stall kept probes from being sent (%d in all). Run it again more slowly.", out.Shed)
	}
	if c.GetDenialsUnknown() {
		note("The proxy was down for part of this command, so its network results may be incomplete.")
	}
	if n := c.GetMissingOutputSize(); n > 0 {
		note("Bytes of its output that went missing in a restart or a snapshot: %d.", n)
	}
	if c.GetState() == running {
		note("It is still running. What was denied or shed is known only when it has ended.")
	}
	return out
}

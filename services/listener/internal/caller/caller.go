// Package caller says who is at the other end of a tunnel, by the proxy's word.
package caller

import (
	"context"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// A Caller is a tunnel's header, and the engagement that it names.
type Caller struct {
	*meshv1.TunnelHeader
	Engagement *standing.Engagement
}

type key struct{}

// With returns a context that carries a caller.
func With(ctx context.Context, c Caller) context.Context { return context.WithValue(ctx, key{}, c) }

// From returns the caller of a request that came through a tunnel.
func From(ctx context.Context) Caller {
	c, _ := ctx.Value(key{}).(Caller)
	return c
}

// Event returns an event that names the caller.
func (c Caller) Event(kind string) *firebreakv1.Event {
	from := c.GetFrom()
	return &firebreakv1.Event{
		Kind: kind, Branch: from.GetBranch(), Sandbox: from.GetSandbox(), Replica: from.GetReplica(), Serving: c.GetServing(),
		PolicyVersion: c.Engagement.Record().GetPolicyVersion(),
	}
}

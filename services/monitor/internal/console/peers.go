package console

import (
	"context"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/token"
)

// A Finder returns the token that a session or a ticket stands for, or "". Each stays in the memory of the monitor that gave it out.
type Finder func(context.Context, *meshv1.FindConsolePassRequest) string

func nowhere(context.Context, *meshv1.FindConsolePassRequest) string { return "" }

// findHere is the Finder for other monitors.
func (c *console) findHere(_ context.Context, req *meshv1.FindConsolePassRequest) string {
	among := c.sessions
	if req.GetTicket() {
		among = c.tickets
	}
	if t, ok := among.find(digest(req.GetDigest()), !req.GetTake()); ok {
		return t.Reveal()
	}
	return ""
}

// find looks here, and then at the other monitors. With take it is for the last time.
func (c *console) find(ctx context.Context, among *passes, secret string, take bool) (token.Token, bool) {
	key := digestOf(secret)
	if t, ok := among.find(key, !take); ok || secret == "" {
		return t, ok
	}
	return token.Parse(c.elsewhere(ctx, &meshv1.FindConsolePassRequest{Digest: key[:], Ticket: among == c.tickets, Take: take}))
}

func (c *console) endSession(ctx context.Context, secret string) {
	c.find(context.WithoutCancel(ctx), c.sessions, secret, true)
}

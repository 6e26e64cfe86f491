package firebreak

import (
	"context"
	"errors"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/paused"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// DefaultPatience outlasts a restart of any service, and an election in etcd.
const DefaultPatience = time.Minute

// passing reports whether the same call may work later: a service is away, or a rate is used up.
func passing(err error) bool {
	if _, ours := errors.AsType[writeError](err); ours {
		return false
	}
	s, isStatus := status.FromError(err)
	for _, detail := range s.Details() {
		if _, ok := detail.(*errdetails.RetryInfo); ok {
			return true
		}
	}
	return isStatus && s.Code() == codes.Unavailable
}

// WhilePaused makes a call, and again for as long as a pause refuses it.
func WhilePaused(ctx context.Context, call func() error) error {
	for {
		if err := call(); !paused.Is(err) {
			return err
		}
		if !wait.Sleep(ctx, time.Second) {
			return status.FromContextError(ctx.Err()).Err()
		}
	}
}

// persist repeats a call that is safe to repeat, until it has failed for the client's patience without getting further.
func (c *Client) persist(ctx context.Context, try func() (gotFurther bool, err error)) error {
	const shortest, longest = 50 * time.Millisecond, time.Second
	var since time.Time
	for pause := shortest; ; pause = min(2*pause, longest) {
		further, err := try()
		if further || since.IsZero() {
			since, pause = time.Now(), shortest
		}
		if !passing(err) || time.Since(since) > c.patience {
			return err
		}
		if !wait.Sleep(ctx, pause) {
			return status.FromContextError(ctx.Err()).Err()
		}
		c.conn.ResetConnectBackoff()
	}
}

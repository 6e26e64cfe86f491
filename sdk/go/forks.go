package firebreak

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"iter"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// forkPatience is how long Fork goes on trying after it has lost its scheduler.
const forkPatience = time.Minute

// A ChildError is the failure of one child of a fork. The others go on.
type ChildError struct {
	Index   int
	Failure *firebreakv1.Failure
}

func (e *ChildError) Error() string {
	return fmt.Sprintf("child %d: %s", e.Index, e.Failure.GetMessage())
}

// GRPCStatus lets status.Code read it.
func (e *ChildError) GRPCStatus() *status.Status {
	return status.New(codes.Code(e.Failure.GetCode()), e.Error())
}

// Fork yields each child as it is ready, or a *ChildError. Any other error is the last thing that it
// yields. If a scheduler or etcd fails part of the way, it asks again under the same request id, so
// no child is made twice or missed. Leaving the loop early does not stop the rest from being made.
func (c *Client) Fork(ctx context.Context, req *firebreakv1.ForkSandboxRequest) iter.Seq2[*firebreakv1.Sandbox, error] {
	return func(yield func(*firebreakv1.Sandbox, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		req := copyOf(req)
		req.RequestId = cmp.Or(req.GetRequestId(), rand.Text())
		// A failure is held back until the end, since asking again may make that child after all.
		ready, failures := map[uint32]bool{}, map[uint32]*firebreakv1.Failure{}
		var err error
		for troubled := (time.Time{}); ; {
			var stream firebreakv1.SandboxService_ForkSandboxClient
			stream, err = c.Sandboxes.ForkSandbox(ctx, req)
			if err != nil && troubled.IsZero() {
				break // Nothing was sent, so nothing is in doubt.
			}
			for err == nil {
				var reply *firebreakv1.ForkSandboxResponse
				switch reply, err = stream.Recv(); {
				case err != nil || ready[reply.GetIndex()]:
				case reply.GetFailure() != nil:
					failures[reply.GetIndex()] = reply.GetFailure()
				default:
					ready[reply.GetIndex()], troubled = true, time.Time{}
					if delete(failures, reply.GetIndex()); !yield(reply.GetSandbox(), nil) {
						return
					}
				}
			}
			troubled = cmp.Or(troubled, time.Now())
			if status.Code(err) != codes.Unavailable || time.Since(troubled) > forkPatience || !wait.Sleep(ctx, 250*time.Millisecond) {
				break
			}
		}
		for _, index := range slices.Sorted(maps.Keys(failures)) {
			if !yield(nil, &ChildError{int(index), failures[index]}) {
				return
			}
		}
		if !errors.Is(err, io.EOF) {
			yield(nil, err)
		}
	}
}

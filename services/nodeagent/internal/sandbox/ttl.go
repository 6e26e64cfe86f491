package sandbox

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
)

// An extension is a later end for the TTL. It is kept apart from Sandbox.record, which is read with no lock.
type extension struct {
	mu    sync.Mutex
	until *timestamppb.Timestamp
}

// timed describes the sandbox with any extension of its TTL. It needs the extension's lock.
func (s *Sandbox) timed() *firebreakv1.Sandbox {
	if s.extension.until == nil {
		return s.record.GetSandbox()
	}
	who := proto.CloneOf(s.record.GetSandbox())
	who.ExpireTime = s.extension.until
	return who
}

// await returns once the sandbox has ended.
func (s *Sandbox) await() {
	for s.ctx.Err() == nil {
		changed := s.set.Halts.Changed()
		due := s.checkTTL(s.set.Halts.View())
		select {
		case <-s.ctx.Done():
		case <-changed:
		case <-due:
		case <-s.machine.Process().Done():
			s.Fail("its VM stopped " + s.machine.LastWords())
		}
	}
}

// checkTTL ends a sandbox whose TTL has passed, and otherwise says when to look again. A pause stops the TTL.
func (s *Sandbox) checkTTL(view *halt.View) <-chan time.Time {
	s.extension.mu.Lock()
	defer s.extension.mu.Unlock()
	if who, now := s.timed(), time.Now(); who.GetExpireTime() != nil {
		if left := view.SandboxExpiry(who, now).Sub(now); left <= 0 {
			s.end(ending{how: expired, reason: "its TTL passed"})
		} else if view.On(s.scope()) == nil {
			return time.After(left)
		}
	}
	return nil
}

// Extend puts off the end of its TTL, unless that is already as late.
func (s *Sandbox) Extend(ctx context.Context, actor string, until *timestamppb.Timestamp) error {
	s.busy.RLock()
	defer s.busy.RUnlock()
	if s.record.GetSandbox().GetExpireTime() == nil {
		return status.Error(codes.FailedPrecondition, "the sandbox has no TTL")
	}
	if err := s.Halted(); err != nil {
		return err
	}
	// Not under the lock, so that a log which is stalled cannot keep a sandbox alive.
	if err := s.Commit(ctx, &firebreakv1.Event{Kind: "sandbox.extend", Actor: actor, Reason: "until " + until.AsTime().Add(s.idleSince(s.record.GetSandbox().GetCreateTime().AsTime())).Format(time.RFC3339)}); err != nil {
		return err
	}
	s.extension.mu.Lock()
	defer s.extension.mu.Unlock()
	if err := context.Cause(s.ctx); err != nil || !until.AsTime().After(s.timed().GetExpireTime().AsTime()) {
		return err
	}
	record := proto.CloneOf(s.record)
	record.Sandbox.ExpireTime = until
	if err := s.saveRecord(record); err != nil {
		return err
	}
	s.extension.until = until
	return nil
}

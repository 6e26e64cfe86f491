package monitor

import (
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

const (
	findTimeout = 3 * time.Second
	peerRetry   = 200 * time.Millisecond
	// peerPatience is well above the time in which one that has died is given up.
	peerPatience = 30 * time.Second
)

type peer = meshv1.MonitorPeerServiceClient

var errPeerGone = status.Error(codes.Unavailable, "the monitor that had the tenant's logs has gone; try again")

// atWriter calls here if this monitor writes a log, and else there with the one that does.
func (s *server) atWriter(ctx context.Context, log evidence.LogName, here func() error, there func(context.Context, peer) error) error {
	if err := s.store.Err(); err != nil {
		return err
	}
	_, other, err := s.store.Writer(ctx, log)
	switch {
	case err != nil:
		return err
	case other == nil:
		return here()
	}
	return s.call(ctx, other, there)
}

// call ends when the other monitor is given up, so that nobody waits on for one that has stalled.
func (s *server) call(ctx context.Context, other *evidence.Peer, do func(context.Context, peer) error) error {
	conn, err := s.peers.Get(other.Address, other.Address)
	if err != nil {
		return err
	}
	during, cancel := other.During(ctx)
	defer cancel()
	if err = do(during, meshv1.NewMonitorPeerServiceClient(conn)); err != nil && during.Err() != nil && ctx.Err() == nil {
		return errPeerGone
	}
	return err
}

// atOthers calls every other monitor at once.
func (s *server) atOthers(ctx context.Context, do func(context.Context, peer) error) error {
	others, err := s.store.Peers(ctx)
	errs := make([]error, len(others))
	var calls sync.WaitGroup
	for i, other := range others {
		calls.Go(func() { errs[i] = s.call(ctx, other, do) })
	}
	calls.Wait()
	return errors.Join(append(errs, err)...)
}

// atAllOthers is atOthers until each has answered, or has been given up.
func (s *server) atAllOthers(ctx context.Context, do func(context.Context, peer) error) error {
	for began := time.Now(); ; {
		err := s.atOthers(ctx, do)
		if status.Code(err) != codes.Unavailable || time.Since(began) > peerPatience || !wait.Sleep(ctx, peerRetry) {
			return err
		}
	}
}

// findPass asks the other monitors for a session or a ticket of their consoles.
func (s *server) findPass(ctx context.Context, req *meshv1.FindConsolePassRequest) (token string) {
	if !s.store.Shared() {
		return ""
	}
	ctx, cancel := context.WithTimeout(ctx, findTimeout)
	defer cancel()
	var found sync.Once
	// One that does not answer has lost its sessions, as far as anyone can tell.
	_ = s.atOthers(ctx, func(ctx context.Context, other peer) error {
		reply, err := other.FindConsolePass(ctx, req)
		if reply.GetToken() != "" {
			found.Do(func() { token = reply.GetToken() })
			cancel()
		}
		return err
	})
	return token
}

func (s *server) FindConsolePass(ctx context.Context, req *meshv1.FindConsolePassRequest) (*meshv1.FindConsolePassResponse, error) {
	return &meshv1.FindConsolePassResponse{Token: s.passes(ctx, req)}, nil
}

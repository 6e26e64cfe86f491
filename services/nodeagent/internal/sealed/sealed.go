// Package sealed runs the decoys of self-tests, and gives the proxy its sockets among them.
package sealed

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/selftest/decoys"
)

const (
	maxNetworks = 4
	idleLife    = 5 * time.Minute
)

// A Server is safe for concurrent use. What it makes has no name, and so ends with the process at the latest.
type Server struct {
	firebreakv1.UnimplementedDecoyServiceServer
	ProxySocket string

	mu       sync.Mutex
	networks map[[2]string]*network
}

// A network lasts as long as its link to the proxy.
type network struct {
	*decoys.Network
	link *handoff.Link
	idle *time.Timer
}

// ReadDecoys implements DecoyService.
func (s *Server) ReadDecoys(ctx context.Context, req *firebreakv1.ReadDecoysRequest) (_ *firebreakv1.ReadDecoysResponse, err error) {
	key := [2]string{rpc.Tenant(ctx), req.GetEngagement()}
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.networks[key]
	if n == nil {
		if n, err = s.start(ctx, key); err != nil {
			return nil, err
		}
	}
	if n.idle.Reset(idleLife); req.GetLast() {
		defer n.link.Close()
	}
	return n.Report()
}

// start needs the lock.
func (s *Server) start(ctx context.Context, key [2]string) (*network, error) {
	if len(s.networks) == maxNetworks {
		return nil, status.Errorf(codes.ResourceExhausted, "this host is running %d self-tests; one that was abandoned ends within %s", maxNetworks, idleLife)
	}
	made, err := decoys.Start()
	if err != nil {
		return nil, status.Errorf(codes.FailedPrecondition, "starting the decoys: %v", err)
	}
	link, err := handoff.OfferSockets(ctx, s.ProxySocket, key[0], key[1], made.CA.PEM())
	if err != nil {
		made.Close()
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	n := &network{made, link, time.AfterFunc(idleLife, link.Close)}
	if s.networks == nil {
		s.networks = map[[2]string]*network{}
	}
	s.networks[key] = n
	go func() {
		link.ServeSockets(made.Host.Do)
		link.Close()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.networks, key)
		n.idle.Stop()
		made.Close()
	}()
	return n, nil
}

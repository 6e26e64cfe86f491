package rpc

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// Liveness is the name under which gRPC's health service says that a service runs. The empty name is for readiness.
	Liveness = "liveness"

	guardService = "firebreak.mesh.v1.GuardService"
	// stragglers is how long calls may still arrive that were sent before their clients were told to go away.
	stragglers = 100 * time.Millisecond
	// lastWord lets calls that a service cuts short say why.
	lastWord = 2 * time.Second
)

// unserved maps each *grpc.Server that newServer has made to its *served, until Serve takes it.
var unserved sync.Map

// A Lifecycle is what a service's servers share: whether it is ready, and its stopping. The zero Lifecycle is not
// ready. It is safe for concurrent use.
type Lifecycle struct {
	mu      sync.Mutex
	ready   bool
	servers []*served
}

type served struct {
	*grpc.Server
	*calls
	greetings *greetings
	health    *health.Server
}

type lifecycleKey struct{}

// In returns a context by which Serve finds it. A server that has none is always ready.
func (l *Lifecycle) In(ctx context.Context) context.Context {
	return context.WithValue(ctx, lifecycleKey{}, l)
}

// SetReady sets what gRPC's health service says.
func (l *Lifecycle) SetReady(ready bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ready = ready
	for _, s := range l.servers {
		s.setReady(ready)
	}
}

func (l *Lifecycle) add(s *served) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.servers = append(l.servers, s)
	s.setReady(l.ready)
}

func (s *served) setReady(ready bool) {
	state := grpc_health_v1.HealthCheckResponse_NOT_SERVING
	if ready {
		state = grpc_health_v1.HealthCheckResponse_SERVING
	}
	s.health.SetServingStatus("", state)
}

// Drain sends clients away and ends endless calls. It then waits for the other calls, and returns how many are left
// when ctx ends. The service must go on working meanwhile, so Serve's context ends only afterwards.
func (l *Lifecycle) Drain(ctx context.Context) (left int) {
	l.mu.Lock()
	servers := slices.Clone(l.servers)
	l.mu.Unlock()
	for _, s := range servers {
		// One that enforces halts must stay in reach, for it still carries traffic or runs VMs.
		if _, guards := s.GetServiceInfo()[guardService]; guards {
			s.drain()
			s.refuse()
			continue
		}
		s.sendAway()
		wait.Sleep(ctx, stragglers)
		s.drain() // Only now, so that its clients come back to another.
	}
	for _, s := range servers {
		left += s.finish(ctx)
	}
	return left
}

// Serve runs one of this package's servers until ctx ends, and then gives open calls a moment to finish.
func Serve(ctx context.Context, server *grpc.Server, listener net.Listener) error {
	found, _ := unserved.LoadAndDelete(server)
	s, ours := found.(*served)
	if !ours {
		return errors.New("the server is not from this package, or has been run before")
	}
	if l, ok := ctx.Value(lifecycleKey{}).(*Lifecycle); ok {
		l.add(s)
	}
	failed := make(chan error, 1)
	go func() {
		if err := s.Serve(listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			failed <- err
		}
	}()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	defer time.AfterFunc(lastWord, s.Stop).Stop()
	select {
	case <-s.sendAway():
	case <-time.After(2 * lastWord): // A handler or a client is stuck, and ends with the process.
	}
	return nil
}

// sendAway takes no more connections, and tells clients to make no more calls. The channel is closed when all have gone.
func (s *served) sendAway() <-chan struct{} {
	gone := make(chan struct{})
	go func() {
		s.GracefulStop()
		close(gone)
	}()
	s.greetings.cut()
	return gone
}

// Ready returns nil if the service at the other end of a connection says that it is.
func Ready(ctx context.Context, conn grpc.ClientConnInterface) error {
	reply, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{})
	if err == nil && reply.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING {
		return errors.New("it is not ready")
	}
	return err
}

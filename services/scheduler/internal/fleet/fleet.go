// Package fleet is the scheduler's dealings with hosts: reaching them, reserving their capacity,
// and making their VMs and snapshots agree with the records in etcd.
//
// Each operation is three steps. A transaction records what is to be done; the host is asked, in a
// call that is safe to repeat; a second transaction records what came of it. So whatever a crash
// interrupts, any scheduler can finish from the records alone, and the one that reconciles does.
// A Fleet is safe for concurrent use.
package fleet

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/keys"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

const (
	creating    = firebreakv1.SandboxState_SANDBOX_STATE_CREATING
	running     = firebreakv1.SandboxState_SANDBOX_STATE_RUNNING
	failed      = firebreakv1.SandboxState_SANDBOX_STATE_FAILED
	deleting    = firebreakv1.SandboxState_SANDBOX_STATE_DELETING
	hibernating = firebreakv1.SandboxState_SANDBOX_STATE_HIBERNATING
	hibernated  = firebreakv1.SandboxState_SANDBOX_STATE_HIBERNATED
	restoring   = firebreakv1.SandboxState_SANDBOX_STATE_RESTORING
	lost        = firebreakv1.SandboxState_SANDBOX_STATE_LOST

	// workTimeout allows for baking a large template, or moving a large snapshot.
	workTimeout = time.Hour
	// patience is how long a step is repeated while a host or etcd does not answer.
	patience = time.Minute
)

// A Fleet is the hosts that are registered in etcd.
type Fleet struct {
	Store  *state.Store
	Spool  *spool.Spool
	Keys   *keys.Store
	Hosts  *rpc.Pool
	Halts  *halt.Mirror
	Config service.SchedulerConfig
	// Listener is the connection to the listener, if there is one.
	Listener grpc.ClientConnInterface
	Monitor  grpc.ClientConnInterface
	Storage  service.StorageConfig
	// Name is this scheduler's, in elections.
	Name string
	// Stopping is closed when the scheduler is. Another then finishes its work.
	Stopping <-chan struct{}

	// These keep this scheduler's own transactions from undoing each other, and are taken in this order. They are for
	// the tries of one request; for branches and snapshots; for a tenant's quota; and for hosts.
	retrying, placing, admitting, choosing turns
	stocks                                 inventory
	// candidates is only to spare each choice the memory.
	candidates []placement.Host
	// tending is taken before placing, so that a client waits behind only one branch's replicas.
	tending turns
	// sources lets concurrent callers share one look-up of a snapshot's source, or one taking of a set, by its id.
	sources      singleflight.Group
	requestLease sharedLease

	mu   sync.Mutex
	busy map[string]int // What this scheduler is working on, by id.
}

func keyOf(s *firebreakv1.Sandbox) state.Key { return state.Key{s.GetTenant(), s.GetId()} }

func claimsOf(s *firebreakv1.Sandbox) state.Key { return state.Key{s.GetNode(), s.GetId()} }

// Node returns a connection to a host's nodeagent.
func (f *Fleet) Node(ctx context.Context, name string) (*grpc.ClientConn, error) {
	node, err := f.Store.Nodes.Recall(ctx, state.Key{name})
	if state.IsNotFound(err) {
		return nil, status.Errorf(codes.Unavailable, "the host %q is down", name)
	} else if err != nil {
		return nil, err
	}
	return f.Hosts.Get(name, node.GetAddress())
}

// call makes one call to a host.
func call[Request, Reply any](ctx context.Context, f *Fleet, node string, req Request,
	method func(meshv1.NodeServiceClient, context.Context, Request, ...grpc.CallOption) (*Reply, error),
) (*Reply, error) {
	conn, err := f.Node(ctx, node)
	if err != nil {
		return nil, err
	}
	return method(meshv1.NewNodeServiceClient(conn), ctx, req)
}

// work returns a context for seeing an operation on id through. It does not end with ctx, so that a
// client that vanishes leaves nothing half made.
func (f *Fleet) work(ctx context.Context, id string) (context.Context, func()) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), workTimeout)
	go func() {
		select {
		case <-f.Stopping:
			cancel()
		case <-ctx.Done():
		}
	}()
	count := func(n int) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.busy == nil {
			f.busy = map[string]int{}
		}
		if f.busy[id] += n; f.busy[id] == 0 {
			delete(f.busy, id)
		}
	}
	count(1)
	return ctx, func() {
		cancel()
		count(-1)
	}
}

func (f *Fleet) isBusy(id string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.busy[id] > 0
}

var errStopping = status.Error(codes.Unavailable, "the scheduler is stopping; another will finish this")

// persist repeats a step for as long as it is in doubt, up to patience.
func persist(ctx context.Context, step func() error) error {
	var since time.Time
	for pause := 50 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		err := step()
		if !rpc.InDoubt(err) {
			return err
		}
		if since.IsZero() {
			since = time.Now()
		}
		if time.Since(since) > patience {
			return err
		}
		if !wait.Sleep(ctx, pause) {
			return errStopping
		}
	}
}

// transact is for a transaction that is safe to repeat after it has been committed.
func (f *Fleet) transact(ctx context.Context, change func(*state.Tx) error) error {
	return persist(ctx, func() error { return f.Store.Transact(ctx, change) })
}

// Record puts an event of the scheduler's own on its disk.
func (f *Fleet) Record(ctx context.Context, tenant, engagement string, e *firebreakv1.Event) error {
	log, err := f.Spool.Hold(tenant, engagement)
	if err != nil {
		return err
	}
	defer log.Release()
	log.Append(e)
	return log.Sync(ctx)
}

// Flush returns once every host that is up enforces an engagement's latest policy, and the monitor
// has all that they, the listener and this scheduler recorded for it.
func (f *Fleet) Flush(ctx context.Context, tenant, engagement string) error {
	nodes, err := f.Store.Nodes.All(ctx, nil)
	errs := make([]error, len(nodes))
	var calls sync.WaitGroup
	for i, node := range nodes {
		calls.Go(func() {
			var conn *grpc.ClientConn
			if conn, errs[i] = f.Hosts.Get(node.GetName(), node.GetAddress()); errs[i] == nil {
				_, errs[i] = meshv1.NewNodeServiceClient(conn).FlushNode(ctx, &meshv1.FlushNodeRequest{Tenant: tenant, Engagement: engagement})
			}
		})
	}
	err = errors.Join(err, f.Spool.Flush(ctx, tenant, engagement), f.flushListener(ctx, tenant, engagement))
	calls.Wait()
	return errors.Join(append(errs, err)...)
}

func (f *Fleet) flushListener(ctx context.Context, tenant, engagement string) error {
	_, err := meshv1.NewListenerServiceClient(f.Listener).FlushListener(ctx, &meshv1.FlushListenerRequest{Tenant: tenant, Engagement: engagement})
	if errors.Is(err, service.ErrNoListener) {
		return nil
	}
	return err
}

// NotRunning says why a sandbox cannot be used, or returns nil if it can.
func NotRunning(s *firebreakv1.Sandbox) error {
	why := "has ended: " + s.GetStateReason()
	switch s.GetState() {
	case running:
		return nil
	case creating, restoring:
		why = "is still starting"
	case hibernating, hibernated:
		why = "is hibernated; wake it with `firebreak sandbox wake`"
	case lost:
		why = "is lost: " + s.GetStateReason()
	default:
	}
	return status.Errorf(codes.FailedPrecondition, "the sandbox %q %s", s.GetId(), why)
}

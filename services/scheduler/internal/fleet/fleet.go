// Package fleet is the scheduler's dealings with hosts: reaching them, choosing one, and making
// their VMs and the records in etcd agree. A Fleet is safe for concurrent use.
package fleet

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// A Fleet is the hosts that are registered in etcd.
type Fleet struct {
	Store          *state.Store
	Credentials    *pki.Credentials
	AllowEmulation bool

	mu    sync.Mutex
	conns map[string]connection // By node.
}

type connection struct {
	address string
	conn    *grpc.ClientConn
}

// Node returns a connection to a host's nodeagent.
func (f *Fleet) Node(ctx context.Context, name string) (*grpc.ClientConn, error) {
	node, err := f.Store.Nodes.Get(ctx, state.Key{name})
	if state.IsNotFound(err) {
		return nil, status.Errorf(codes.Unavailable, "the host %q is down", name)
	} else if err != nil {
		return nil, err
	}
	return f.dial(node)
}

func (f *Fleet) dial(node *meshv1.NodeRecord) (*grpc.ClientConn, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	old, known := f.conns[node.GetName()]
	if known && old.address == node.GetAddress() {
		return old.conn, nil
	}
	conn, err := rpc.Dial(f.Credentials, pki.NodeAgent, node.GetAddress())
	if err != nil {
		return nil, err
	}
	if known {
		old.conn.Close()
	} else if f.conns == nil {
		f.conns = map[string]connection{}
	}
	f.conns[node.GetName()] = connection{node.GetAddress(), conn}
	return conn, nil
}

// Close disconnects from every host.
func (f *Fleet) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, c := range f.conns {
		c.conn.Close()
	}
}

func (f *Fleet) nodes(ctx context.Context) ([]*meshv1.NodeRecord, error) {
	var nodes []*meshv1.NodeRecord
	for entry, err := range f.Store.Nodes.List(ctx, nil, "") {
		if err != nil {
			return nil, err
		}
		nodes = append(nodes, entry.Record)
	}
	return nodes, nil
}

// Place picks the host for a new sandbox.
func (f *Fleet) Place(ctx context.Context) (*meshv1.NodeRecord, error) {
	nodes, err := f.nodes(ctx)
	if err != nil {
		return nil, err
	}
	return place(nodes, f.AllowEmulation, rand.Int())
}

func place(nodes []*meshv1.NodeRecord, allowEmulation bool, draw int) (*meshv1.NodeRecord, error) {
	var fit []*meshv1.NodeRecord
	for _, node := range nodes {
		if allowEmulation || node.GetIsolation() == firebreakv1.Isolation_ISOLATION_KVM {
			fit = append(fit, node)
		}
	}
	switch {
	case len(nodes) == 0:
		return nil, status.Error(codes.Unavailable, "no host is up")
	case len(fit) == 0:
		return nil, status.Error(codes.FailedPrecondition, "no host has working KVM, and emulation is not allowed; see `firebreak doctor`")
	}
	return fit[draw%len(fit)], nil
}

// Flush returns once every host enforces an engagement's latest policy, and the monitor has all
// that they recorded for it.
func (f *Fleet) Flush(ctx context.Context, tenant, engagement string) error {
	nodes, err := f.nodes(ctx)
	errs := make([]error, len(nodes))
	var calls sync.WaitGroup
	for i, node := range nodes {
		calls.Go(func() {
			var conn *grpc.ClientConn
			if conn, errs[i] = f.dial(node); errs[i] == nil {
				_, errs[i] = meshv1.NewNodeServiceClient(conn).FlushNode(ctx, &meshv1.FlushNodeRequest{Tenant: tenant, Engagement: engagement})
			}
		})
	}
	calls.Wait()
	return errors.Join(append(errs, err)...)
}

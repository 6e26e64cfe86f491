package service

import (
	"context"
	"errors"
	"log/slog"

	"google.golang.org/grpc"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// A Mesh is a producer's connections to the rest.
type Mesh struct {
	Store *state.Store
	// Monitor leads to any of them that is up.
	Monitor *grpc.ClientConn
	Spool   *spool.Spool
	// Listener fails each call with ErrNoListener while there is none.
	Listener *ListenerConn
}

// Join connects to etcd and the monitor, and opens the service's spool.
func (e Env) Join(ctx context.Context) (*Mesh, error) {
	if len(e.Config.Etcd) == 0 || e.Config.Monitor == "" {
		return nil, errors.New("etcd and monitor are required in its configuration")
	}
	store, err := state.Open(ctx, e.Config.Etcd, e.Credentials)
	if err != nil {
		return nil, err
	}
	if err := e.announce(ctx, store); err != nil {
		return nil, errors.Join(err, store.Close())
	}
	monitor, err := DialMonitors(e.Credentials, e.Config.Monitor)
	if err != nil {
		return nil, errors.Join(err, store.Close())
	}
	options := spool.Options{Quota: int64(e.Config.SpoolMiB) << 20, StallAfter: e.Config.MonitorTimeout, SendFor: e.Config.Shutdown.Timeout}
	events, err := spool.Open("spool", options, meshv1.NewIngestServiceClient(monitor))
	if err != nil {
		return nil, errors.Join(err, store.Close(), monitor.Close())
	}
	listener := &ListenerConn{store: store, pool: rpc.NewPool(e.Credentials, pki.Listener)}
	return &Mesh{Store: store, Monitor: monitor, Spool: events, Listener: listener}, nil
}

// Close sends what evidence it can, and disconnects.
func (m *Mesh) Close() {
	m.Listener.pool.Close()
	if err := errors.Join(m.Spool.Close(), m.Monitor.Close(), m.Store.Close()); err != nil {
		slog.Error("leaving the mesh", "error", err)
	}
}

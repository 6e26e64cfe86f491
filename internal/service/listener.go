package service

import (
	"context"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// ErrNoListener means that the cluster has no listener, or that it is down.
var ErrNoListener = status.Error(codes.Unavailable, "no listener is running; start one with `firebreak serve listener`")

// sightingLife spares etcd a read for each tunnel.
const sightingLife = time.Second

// A ListenerConn is a gRPC connection to the listener, wherever etcd says that it is. It is safe for
// concurrent use.
type ListenerConn struct {
	store *state.Store
	pool  *rpc.Pool
	last  atomic.Pointer[sighting]
}

type sighting struct {
	record *meshv1.ListenerRecord
	at     time.Time
}

// Record returns what the listener says of itself, or ErrNoListener.
func (l *ListenerConn) Record(ctx context.Context) (*meshv1.ListenerRecord, error) {
	if last := l.last.Load(); last != nil && time.Since(last.at) < sightingLife {
		return last.record, nil
	}
	records, err := l.store.Listeners.All(ctx, nil)
	if err != nil {
		return nil, err
	}
	if len(records) == 0 {
		return nil, ErrNoListener
	}
	l.last.Store(&sighting{records[0], time.Now()})
	return records[0], nil
}

func (l *ListenerConn) conn(ctx context.Context) (*grpc.ClientConn, error) {
	record, err := l.Record(ctx)
	if err != nil {
		return nil, err
	}
	return l.pool.Get(string(pki.Listener), record.GetAddress())
}

// Invoke implements grpc.ClientConnInterface.
func (l *ListenerConn) Invoke(ctx context.Context, method string, args, reply any, options ...grpc.CallOption) error {
	conn, err := l.conn(ctx)
	if err != nil {
		return err
	}
	return conn.Invoke(ctx, method, args, reply, options...)
}

// NewStream implements grpc.ClientConnInterface.
func (l *ListenerConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	conn, err := l.conn(ctx)
	if err != nil {
		return nil, err
	}
	return conn.NewStream(ctx, desc, method, options...)
}

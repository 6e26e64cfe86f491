package service

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// ErrNoListener means that the cluster has no listener, or that they are all down.
var ErrNoListener = status.Error(codes.Unavailable, "no listener is running; start one with `firebreak serve listener`")

const (
	// sightingLife spares etcd a read for each tunnel.
	sightingLife = time.Second
	// listenerPatience is how long a call waits to connect to one listener, if there is another to try.
	listenerPatience = 2 * time.Second
)

// forEveryListener has the calls that are about what each has in its memory and its spool.
var forEveryListener = []string{meshv1.ListenerService_FlushListener_FullMethodName, meshv1.StoreService_PurgeStore_FullMethodName}

// A ListenerConn is a gRPC connection to the listeners, wherever etcd says that they are. Any of them can
// serve any call. It keeps each engagement at one while that can be reached, which spares them waiting for
// each other. It is safe for concurrent use.
type ListenerConn struct {
	store *state.Store
	pool  *rpc.Pool
	last  atomic.Pointer[sighting]
	// seating is held while last is replaced.
	seating sync.Mutex
}

// NewListenerConn returns a connection apart from any Mesh, and what disconnects it.
func NewListenerConn(store *state.Store, creds *pki.Credentials) (_ *ListenerConn, disconnect func()) {
	pool := rpc.NewPool(creds, pki.Listener)
	return &ListenerConn{store: store, pool: pool}, pool.Close
}

// A sighting is the listeners that etcd listed at one time.
type sighting struct {
	listeners []seat
	at        time.Time
}

// A seat is a listener and its number in a pool. One that has gone leaves its number to the next, so pools do not grow.
type seat struct {
	*meshv1.ListenerRecord
	number int
}

func (s seat) in(pool *rpc.Pool) (*grpc.ClientConn, error) {
	return pool.Get(strconv.Itoa(s.number), s.GetAddress())
}

func seatAt(seats []seat, address string) int {
	return slices.IndexFunc(seats, func(s seat) bool { return s.GetAddress() == address })
}

// listeners returns at least one, as of no longer ago than age. The caller must not change the list.
func (l *ListenerConn) listeners(ctx context.Context, age time.Duration) ([]seat, error) {
	if last := l.last.Load(); last != nil && time.Since(last.at) < age {
		return last.listeners, nil
	}
	records, err := l.store.Listeners.All(ctx, nil)
	if err != nil {
		return nil, err
	}
	if len(records) == 0 {
		return nil, ErrNoListener
	}
	l.seating.Lock()
	defer l.seating.Unlock()
	var seats []seat
	before := cmp.Or(l.last.Load(), &sighting{}).listeners
	for _, record := range records {
		if i := seatAt(before, record.GetAddress()); i >= 0 {
			seats = append(seats, seat{record, before[i].number})
		}
	}
	for _, record := range records {
		if free := 0; seatAt(seats, record.GetAddress()) < 0 {
			for slices.ContainsFunc(seats, func(s seat) bool { return s.number == free }) {
				free++
			}
			seats = append(seats, seat{record, free})
		}
	}
	l.last.Store(&sighting{seats, time.Now()})
	return seats, nil
}

// choose returns an engagement's favourite among the listeners that a pool can reach.
func (l *ListenerConn) choose(ctx context.Context, pool *rpc.Pool, tenant, engagement string) (seat, *grpc.ClientConn, error) {
	seats, err := l.listeners(ctx, sightingLife)
	if err != nil {
		return seat{}, nil, err
	}
	// Rendezvous hashing: a listener that comes or goes moves no engagement but its own.
	rank := func(s seat) []byte {
		sum := sha256.Sum256([]byte(tenant + "/" + engagement + "/" + s.GetAddress()))
		return sum[:]
	}
	seats = slices.SortedFunc(slices.Values(seats), func(a, b seat) int { return bytes.Compare(rank(a), rank(b)) })
	for ; ; seats = seats[1:] {
		if conn, err := seats[0].in(pool); err != nil || len(seats) == 1 || connects(ctx, conn) {
			return seats[0], conn, err
		}
	}
}

func connects(ctx context.Context, conn *grpc.ClientConn) bool {
	ctx, cancel := context.WithTimeout(ctx, listenerPatience)
	defer cancel()
	for {
		now := conn.GetState()
		if now == connectivity.Idle {
			conn.Connect()
		}
		if now == connectivity.Ready || now == connectivity.TransientFailure || !conn.WaitForStateChange(ctx, now) {
			return now == connectivity.Ready
		}
	}
}

// Record returns what a listener that can be reached says of itself, or ErrNoListener.
func (l *ListenerConn) Record(ctx context.Context) (*meshv1.ListenerRecord, error) {
	chosen, _, err := l.choose(ctx, l.pool, "", "")
	return chosen.ListenerRecord, err
}

// For returns the connection to an engagement's listener, from a pool that the caller has for listeners alone.
func (l *ListenerConn) For(ctx context.Context, pool *rpc.Pool, tenant, engagement string) (*grpc.ClientConn, error) {
	_, conn, err := l.choose(ctx, pool, tenant, engagement)
	return conn, err
}

// At returns the connection to the listener at an address, or ErrNoListener if etcd knows of none there.
func (l *ListenerConn) At(ctx context.Context, address string) (*grpc.ClientConn, error) {
	for _, age := range []time.Duration{sightingLife, 0} {
		seats, err := l.listeners(ctx, age)
		if err != nil {
			return nil, err
		}
		if i := seatAt(seats, address); i >= 0 {
			return seats[i].in(l.pool)
		}
	}
	return nil, ErrNoListener
}

func onwardTenant(ctx context.Context) string {
	headers, _ := metadata.FromOutgoingContext(ctx)
	return strings.Join(headers.Get(rpc.TenantHeader), "")
}

// Invoke implements grpc.ClientConnInterface.
func (l *ListenerConn) Invoke(ctx context.Context, method string, args, reply any, options ...grpc.CallOption) error {
	if empty, ok := reply.(proto.Message); ok && slices.Contains(forEveryListener, method) {
		return l.invokeAll(ctx, method, args, empty, options)
	}
	engagement := ""
	if req, ok := args.(interface{ GetEngagement() string }); ok {
		engagement = req.GetEngagement()
	}
	conn, err := l.For(ctx, l.pool, onwardTenant(ctx), engagement)
	if err != nil {
		return err
	}
	return conn.Invoke(ctx, method, args, reply, options...)
}

func (l *ListenerConn) invokeAll(ctx context.Context, method string, args any, empty proto.Message, options []grpc.CallOption) error {
	seats, err := l.listeners(ctx, 0)
	if err != nil {
		return err
	}
	errs := make([]error, len(seats))
	var calls sync.WaitGroup
	for i, s := range seats {
		reply := proto.Clone(empty)
		calls.Go(func() {
			var conn *grpc.ClientConn
			if conn, errs[i] = s.in(l.pool); errs[i] == nil {
				errs[i] = conn.Invoke(ctx, method, args, reply, options...)
			}
		})
	}
	calls.Wait()
	return cmp.Or(errs...)
}

// NewStream implements grpc.ClientConnInterface.
func (l *ListenerConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	conn, err := l.For(ctx, l.pool, onwardTenant(ctx), "")
	if err != nil {
		return nil, err
	}
	return conn.NewStream(ctx, desc, method, options...)
}

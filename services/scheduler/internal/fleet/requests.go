package fleet

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/state"
)

const (
	// requestMemory is how long a request id is remembered, at least.
	requestMemory = 24 * time.Hour
	leaseSharing  = time.Hour
)

// A Request is one that may be retried. The zero Request is one that has no id.
type Request struct {
	id  string
	key state.Key
	sum [sha256.Size]byte
}

// Retryable is a request that may have an id.
type Retryable interface {
	proto.Message
	GetRequestId() string
}

// NewRequest identifies a request within its engagement.
func NewRequest(tenant, engagement string, req Retryable) (Request, error) {
	if req.GetRequestId() == "" {
		return Request{}, nil
	}
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(req)
	key := state.Key{tenant, engagement, fmt.Sprintf("%x", sha256.Sum256([]byte(req.GetRequestId())))}
	return Request{req.GetRequestId(), key, sha256.Sum256(encoded)}, err
}

// readMade returns what earlier tries of a request made, or else a copy of made.
func (f *Fleet) readMade(tx *state.Tx, r Request, made []string) ([]string, error) {
	if r.id == "" {
		return slices.Clone(made), nil
	}
	first, err := f.Store.Requests.Read(tx, r.key)
	switch {
	case err != nil:
		return slices.Clone(made), state.IgnoreNotFound(err)
	case !bytes.Equal(first.GetRequestSha256(), r.sum[:]) || len(first.GetMade()) != len(made):
		return nil, status.Errorf(codes.InvalidArgument, "the request id %q was used for a different request", r.id)
	}
	return first.GetMade(), nil
}

func (f *Fleet) writeMade(ctx context.Context, tx *state.Tx, r Request, made []string, snapshot string) error {
	if r.id == "" {
		return nil
	}
	lease, err := f.requestLease.get(ctx, f.Store.Client)
	f.Store.Requests.Write(tx, r.key, &meshv1.RequestRecord{Made: made, RequestSha256: r.sum[:], Snapshot: snapshot}, clientv3.WithLease(lease))
	return err
}

// snapshotFor names a fork's snapshot. A retry uses that of the first try while it exists, so that
// all of the children are from one moment.
func (f *Fleet) snapshotFor(ctx context.Context, r Request) string {
	if r.id != "" {
		if first, err := f.Store.Requests.Get(ctx, r.key); err == nil && first.GetSnapshot() != "" {
			if record, _ := f.Store.Snapshots.Get(ctx, state.Key{r.key[0], first.GetSnapshot()}); record.GetPurpose() == meshv1.Purpose_PURPOSE_FORK {
				return first.GetSnapshot()
			}
		}
	}
	return ids.New("snap")
}

// unmake lets a retry make again something that failed.
func (f *Fleet) unmake(tx *state.Tx, key state.Key, id string) error {
	if len(key) == 0 {
		return nil
	}
	record, err := f.Store.Requests.Read(tx, key)
	i := slices.Index(record.GetMade(), id)
	if err != nil || i < 0 {
		return state.IgnoreNotFound(err)
	}
	if record.Made[i] = ""; strings.Join(record.GetMade(), "") == "" {
		f.Store.Requests.Erase(tx, key)
	} else {
		f.Store.Requests.Write(tx, key, record, clientv3.WithIgnoreLease())
	}
	return nil
}

// A sharedLease serves an hour's requests, so that a create needs no write of its own to get one.
type sharedLease struct {
	mu      sync.Mutex
	id      clientv3.LeaseID
	granted time.Time
}

func (l *sharedLease) get(ctx context.Context, client *clientv3.Client) (clientv3.LeaseID, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Since(l.granted) > leaseSharing {
		ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
		defer cancel()
		lease, err := client.Grant(ctx, int64((requestMemory + leaseSharing).Seconds()))
		if err != nil {
			return 0, status.Errorf(codes.Unavailable, "etcd: %v", err)
		}
		l.id, l.granted = lease.ID, time.Now()
	}
	return l.id, nil
}

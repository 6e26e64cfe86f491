package api

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

const (
	// requestMemory is how long a request id is remembered, at least.
	requestMemory = 24 * time.Hour
	leaseSharing  = time.Hour
)

func requestKey(ctx context.Context, req *firebreakv1.CreateSandboxRequest) state.Key {
	return state.Key{auth.From(ctx).Tenant, req.GetEngagement(), fmt.Sprintf("%x", sha256.Sum256([]byte(req.GetRequestId())))}
}

// record stores a new sandbox, unless the request is a retry: then it returns the first one's.
func (s *Server) record(ctx context.Context, req *firebreakv1.CreateSandboxRequest, sandbox *firebreakv1.Sandbox) (*firebreakv1.Sandbox, error) {
	key := state.Key{sandbox.GetTenant(), sandbox.GetId()}
	if req.GetRequestId() == "" {
		return sandbox, s.Store.Sandboxes.Create(ctx, key, sandbox)
	}
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(req)
	if err != nil {
		return nil, err
	}
	sum := sha256.Sum256(encoded)
	lease, err := s.requestLease.get(ctx, s.Store.Client)
	if err != nil {
		return nil, err
	}
	request := requestKey(ctx, req)
	isNew, err := s.Store.Commit(ctx, []clientv3.Cmp{s.Store.Requests.Absent(request)},
		s.Store.Requests.PutOp(request, &meshv1.RequestRecord{Sandbox: sandbox.GetId(), RequestSha256: sum[:]}, clientv3.WithLease(lease)),
		s.Store.Sandboxes.PutOp(key, sandbox))
	if isNew || err != nil {
		return sandbox, err
	}

	first, err := s.Store.Requests.Get(ctx, request)
	if state.IsNotFound(err) {
		return nil, status.Error(codes.Aborted, "the first request with this id has just failed; try again")
	} else if err != nil {
		return nil, err
	}
	if !bytes.Equal(first.GetRequestSha256(), sum[:]) {
		return nil, status.Errorf(codes.InvalidArgument, "the request id %q was used for a different request", req.GetRequestId())
	}
	sandbox, err = s.sandbox(ctx, first.GetSandbox())
	if now := sandbox.GetState(); state.IsNotFound(err) || now == firebreakv1.SandboxState_SANDBOX_STATE_FAILED || now == firebreakv1.SandboxState_SANDBOX_STATE_DELETING {
		return nil, status.Errorf(codes.FailedPrecondition, "the request id %q made %s, which has since ended", req.GetRequestId(), first.GetSandbox())
	}
	return sandbox, err
}

// forgetRequest lets a request that made nothing be tried again with the same id.
func (s *Server) forgetRequest(ctx context.Context, req *firebreakv1.CreateSandboxRequest) {
	if req.GetRequestId() != "" {
		_ = s.Store.Requests.Delete(ctx, requestKey(ctx, req))
	}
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

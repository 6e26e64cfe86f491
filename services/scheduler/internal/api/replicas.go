package api

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/fleet"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/remit"
)

// A log that is being followed waits before it looks for its VM again, for longer while there is none.
const logPause, longestLogPause = 200 * time.Millisecond, 2 * time.Second

type branchRequest interface {
	GetEngagement() string
	GetBranch() string
}

// branch returns the key of a branch in an engagement that the caller may see.
func (s *Server) branch(ctx context.Context, req branchRequest) (*firebreakv1.Engagement, state.Key, error) {
	e, err := s.engagement(ctx, req.GetEngagement())
	return e, state.Key{e.GetTenant(), e.GetName(), cmp.Or(req.GetBranch(), fleet.MainBranch)}, err
}

func (s *Server) replicas(ctx context.Context, req branchRequest) (*firebreakv1.ListReplicasResponse, error) {
	e, key, err := s.branch(ctx, req)
	if err != nil {
		return nil, err
	}
	list, err := s.Fleet.Replicas(ctx, e, key[2])
	if isAgent(ctx) {
		for _, r := range list.GetReplicas() {
			r.LogTail = ""
		}
	}
	return list, err
}

func (s *Server) ListReplicas(ctx context.Context, req *firebreakv1.ListReplicasRequest) (*firebreakv1.ListReplicasResponse, error) {
	return s.replicas(ctx, req)
}

// replicaVM returns nil for a replica that has none just now.
func (s *Server) replicaVM(ctx context.Context, req *firebreakv1.StreamReplicaLogRequest) (*firebreakv1.Sandbox, error) {
	e, key, err := s.branch(ctx, req)
	if err != nil {
		return nil, err
	}
	if engagement.Closed(e) {
		return nil, remit.ErrClosed(e)
	}
	return s.Fleet.ReplicaVM(ctx, e, key[2], req.GetReplica())
}

func (s *Server) StreamReplicaLog(req *firebreakv1.StreamReplicaLogRequest, stream firebreakv1.ReplicaService_StreamReplicaLogServer) error {
	ctx := stream.Context()
	read, sent := &meshv1.ReadLogRequest{Follow: req.GetFollow()}, false
	relay := func(node string) error {
		conn, err := s.Fleet.Node(ctx, node)
		if err != nil {
			return err
		}
		log, err := meshv1.NewNodeServiceClient(conn).ReadLog(ctx, read)
		if err != nil {
			return err
		}
		return rpc.Relay(log.Recv, func(part *meshv1.ReadLogResponse) error {
			read.Offset, sent = part.GetNextOffset(), true
			return stream.Send(&firebreakv1.StreamReplicaLogResponse{Data: part.GetData()})
		})
	}
	for pause := logPause; ; pause = min(2*pause, longestLogPause) {
		began := time.Now()
		vm, err := s.replicaVM(ctx, req)
		if err == nil && vm.GetVm() != "" {
			if read.GetVm() != vm.GetVm() { // The start of a new VM's log is what has been sent of the last one's.
				read.Vm, read.Offset, read.Own, pause = vm.GetVm(), 0, sent, logPause
			}
			if err = relay(vm.GetNode()); req.GetFollow() && status.Code(err) == codes.FailedPrecondition {
				err = nil
			}
		}
		if time.Since(began) > pause { // It was following a VM until now.
			pause = logPause
		}
		if !req.GetFollow() || (err != nil && status.Code(err) != codes.Unavailable) || !wait.Sleep(ctx, pause) {
			return cmp.Or(err, ctx.Err())
		}
	}
}

func (s *Server) SnapshotReplicas(ctx context.Context, req *firebreakv1.SnapshotReplicasRequest) (*firebreakv1.SnapshotReplicasResponse, error) {
	_, key, err := s.branch(ctx, req)
	if err != nil {
		return nil, err
	}
	request, err := fleet.NewRequest(key[0], key[1], req)
	if err != nil {
		return nil, err
	}
	taken, err := s.Fleet.SnapshotSet(ctx, key, req.GetName(), auth.From(ctx).Token.GetId(), request)
	return &firebreakv1.SnapshotReplicasResponse{Snapshot: taken}, err
}

func (s *Server) ListReplicaSnapshots(ctx context.Context, req *firebreakv1.ListReplicaSnapshotsRequest) (*firebreakv1.ListReplicaSnapshotsResponse, error) {
	e, err := s.engagement(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	sets, next, err := page(ctx, s.Store.Sets, state.Key{e.GetTenant(), e.GetName()}, req, func(set *meshv1.SetRecord) bool { return !set.GetFork() })
	reply := &firebreakv1.ListReplicaSnapshotsResponse{NextPageToken: next}
	for _, set := range sets {
		reply.Snapshots = append(reply.Snapshots, set.GetSnapshot())
	}
	return reply, err
}

func (s *Server) DeleteReplicaSnapshot(ctx context.Context, req *firebreakv1.DeleteReplicaSnapshotRequest) (*firebreakv1.DeleteReplicaSnapshotResponse, error) {
	e, err := s.engagement(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	return &firebreakv1.DeleteReplicaSnapshotResponse{}, s.Fleet.DeleteSet(ctx, state.Key{e.GetTenant(), e.GetName()}, req.GetId(), auth.From(ctx).Token.GetId())
}

func (s *Server) ResetReplicas(ctx context.Context, req *firebreakv1.ResetReplicasRequest) (*firebreakv1.ResetReplicasResponse, error) {
	_, key, err := s.branch(ctx, req)
	if err != nil {
		return nil, err
	}
	order := fleet.ResetOrder{Snapshot: req.GetSnapshot(), Cold: req.GetCold(), Fresh: req.GetFresh(), Actor: auth.From(ctx).Token.GetId()}
	order.RenewInitial = !isAgent(ctx) // An agent could write to one replica while another starts, and so choose what it holds.
	if order.Request, err = fleet.NewRequest(key[0], key[1], req); err != nil {
		return nil, err
	}
	if err := s.Fleet.Reset(ctx, key, order); err != nil {
		return nil, err
	}
	list, err := s.replicas(ctx, req)
	return &firebreakv1.ResetReplicasResponse{Replicas: list.GetReplicas()}, err
}

func (s *Server) ListBranches(ctx context.Context, req *firebreakv1.ListBranchesRequest) (*firebreakv1.ListBranchesResponse, error) {
	e, err := s.engagement(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	records, next, err := page(ctx, s.Store.Branches, state.Key{e.GetTenant(), e.GetName()}, req, func(b *meshv1.BranchRecord) bool {
		return b.GetBranch().GetName() != fleet.MainBranch
	})
	if err != nil {
		return nil, err
	}
	counts := map[string]uint32{}
	for entry, err := range s.Store.Sandboxes.List(ctx, state.Key{e.GetTenant()}, "") {
		if err != nil {
			return nil, err
		}
		if sandbox := entry.Record; sandbox.GetEngagement() == e.GetName() && sandbox.GetReplica() == "" {
			counts[sandbox.GetBranch()]++
		}
	}
	reply := &firebreakv1.ListBranchesResponse{NextPageToken: next}
	if req.GetPageToken() == "" {
		reply.Branches = []*firebreakv1.Branch{{Name: fleet.MainBranch, Engagement: e.GetName(), CreateTime: e.GetCreateTime()}}
	}
	for _, record := range records {
		reply.Branches = append(reply.Branches, record.GetBranch())
	}
	for _, b := range reply.GetBranches() {
		b.Sandboxes = counts[b.GetName()]
	}
	return reply, nil
}

func (s *Server) DeleteBranch(ctx context.Context, req *firebreakv1.DeleteBranchRequest) (*firebreakv1.DeleteBranchResponse, error) {
	e, err := s.engagement(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	caller := auth.From(ctx)
	return &firebreakv1.DeleteBranchResponse{}, s.Fleet.DeleteBranch(caller.Onward(ctx), state.Key{e.GetTenant(), e.GetName(), req.GetName()}, caller.Token.GetId())
}

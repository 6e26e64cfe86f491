package api

import (
	"cmp"
	"context"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/fleet"
)

// snapshot returns one that a client keeps and the caller may see, by its id, or by its name in an
// engagement. Any other looks missing.
func (s *Server) snapshot(ctx context.Context, ref, engagement string) (*firebreakv1.Snapshot, error) {
	caller, id := auth.From(ctx), ref
	if !strings.HasPrefix(ref, "snap-") {
		if engagement = cmp.Or(engagement, caller.Token.GetEngagement()); engagement == "" {
			return nil, status.Errorf(codes.InvalidArgument, "%q is not a snapshot's id; to find one by its name, give its engagement too", ref)
		}
		named, err := s.Store.SnapshotNames.Get(ctx, state.Key{caller.Tenant, engagement, ref})
		if err != nil {
			return nil, err
		}
		id = named.GetId()
	}
	record, err := s.Store.Snapshots.Get(ctx, state.Key{caller.Tenant, id})
	if state.IgnoreNotFound(err) != nil {
		return nil, err
	}
	if !isListed(ctx, record) || !caller.Sees(record.GetSnapshot().GetEngagement()) {
		return nil, s.Store.Snapshots.NotFound(ref)
	}
	return record.GetSnapshot(), nil
}

// isListed reports whether a snapshot is of a kind that the caller knows of.
func isListed(ctx context.Context, record *meshv1.SnapshotRecord) bool {
	return record.GetPurpose() == meshv1.Purpose_PURPOSE_KEEP || (record.GetPurpose() == meshv1.Purpose_PURPOSE_FORENSIC && !isAgent(ctx))
}

// snapshotIn is snapshot, but if an engagement is named, a snapshot of any other looks missing.
func (s *Server) snapshotIn(ctx context.Context, ref, engagement string) (*firebreakv1.Snapshot, error) {
	found, err := s.snapshot(ctx, ref, engagement)
	if err == nil && engagement != "" && found.GetEngagement() != engagement {
		return nil, s.Store.Snapshots.NotFound(ref)
	}
	return found, err
}

func (s *Server) CreateSnapshot(ctx context.Context, req *firebreakv1.CreateSnapshotRequest) (*firebreakv1.CreateSnapshotResponse, error) {
	sandbox, err := s.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	request, err := fleet.NewRequest(sandbox.GetTenant(), sandbox.GetEngagement(), req)
	if err != nil {
		return nil, err
	}
	take := s.Fleet.Snapshot
	if req.GetDurable() {
		take = s.Fleet.DurableSnapshot
	}
	taken, err := take(ctx, state.Key{sandbox.GetTenant(), sandbox.GetId()}, req.GetName(), auth.From(ctx).Token.GetId(), request)
	return &firebreakv1.CreateSnapshotResponse{Snapshot: taken}, err
}

func (s *Server) MakeSnapshotDurable(ctx context.Context, req *firebreakv1.MakeSnapshotDurableRequest) (*firebreakv1.MakeSnapshotDurableResponse, error) {
	found, err := s.snapshotIn(ctx, req.GetId(), req.GetEngagement())
	if err == nil {
		found, err = s.Fleet.MakeDurable(ctx, state.Key{found.GetTenant(), found.GetId()}, auth.From(ctx).Token.GetId())
	}
	return &firebreakv1.MakeSnapshotDurableResponse{Snapshot: found}, err
}

func (s *Server) GetSnapshot(ctx context.Context, req *firebreakv1.GetSnapshotRequest) (*firebreakv1.GetSnapshotResponse, error) {
	found, err := s.snapshotIn(ctx, req.GetId(), req.GetEngagement())
	return &firebreakv1.GetSnapshotResponse{Snapshot: found}, err
}

func (s *Server) ListSnapshots(ctx context.Context, req *firebreakv1.ListSnapshotsRequest) (*firebreakv1.ListSnapshotsResponse, error) {
	listed, err := s.listFilter(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	records, next, err := page(ctx, s.Store.Snapshots, state.Key{auth.From(ctx).Tenant}, req, func(record *meshv1.SnapshotRecord) bool {
		about := record.GetSnapshot()
		return isListed(ctx, record) && listed(about.GetEngagement()) && (req.GetSandbox() == "" || req.GetSandbox() == about.GetSandbox())
	})
	reply := &firebreakv1.ListSnapshotsResponse{NextPageToken: next}
	for _, record := range records {
		reply.Snapshots = append(reply.Snapshots, record.GetSnapshot())
	}
	return reply, err
}

func (s *Server) DeleteSnapshot(ctx context.Context, req *firebreakv1.DeleteSnapshotRequest) (*firebreakv1.DeleteSnapshotResponse, error) {
	found, err := s.snapshotIn(ctx, req.GetId(), req.GetEngagement())
	if err != nil {
		return nil, err
	}
	return &firebreakv1.DeleteSnapshotResponse{}, s.Fleet.DeleteSnapshot(ctx, state.Key{found.GetTenant(), found.GetId()}, auth.From(ctx).Token.GetId())
}

package nodeagent

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// openStorage returns nil for a host that has no object storage.
func openStorage(ctx context.Context, config service.StorageConfig) (*blob.Store, error) {
	if !config.HasS3() {
		return nil, nil //nolint:nilnil // As documented.
	}
	return config.OpenBlobs(ctx, chunk.Area)
}

// holdOwn returns a tenant's own snapshot, held.
func (a *api) holdOwn(tenant string, ref *meshv1.SnapshotRef) (*snapshot.Snapshot, error) {
	held := a.sandboxes.Host.Snapshots.Hold(ref.GetId())
	if held == nil || held.IsTemplate() || !held.OpenTo(tenant) || !proto.Equal(held.Ref, ref) {
		held.Release()
		return nil, status.Errorf(codes.NotFound, "the host does not have the snapshot %q", ref.GetId())
	}
	return held, nil
}

func (a *api) ListParts(ctx context.Context, req *meshv1.ListPartsRequest) (*meshv1.ListPartsResponse, error) {
	reply := &meshv1.ListPartsResponse{}
	held, err := a.holdOwn(req.GetTenant(), req.GetSnapshot())
	if err == nil {
		defer held.Release()
		reply.Parts, err = held.Parts()
	}
	return reply, a.final(ctx, err)
}

func (a *api) StoreSnapshot(ctx context.Context, req *meshv1.StoreSnapshotRequest) (*meshv1.StoreSnapshotResponse, error) {
	held, err := a.holdOwn(req.GetTenant(), req.GetSnapshot())
	if err == nil {
		defer held.Release()
		err = held.Upload(ctx, req.GetFolders())
	}
	return &meshv1.StoreSnapshotResponse{}, a.final(ctx, err)
}

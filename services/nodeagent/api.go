package nodeagent

import (
	"context"
	"errors"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/sandbox"
)

// api answers the scheduler, which has checked the caller.
type api struct {
	meshv1.UnimplementedNodeServiceServer
	firebreakv1.UnimplementedCommandServiceServer
	firebreakv1.UnimplementedFileServiceServer
	firebreakv1.UnimplementedPortServiceServer

	sandboxes *sandbox.Set
	peers     peers
	census    *census
}

// final marks an error as the host's answer, unless the next nodeagent or the next call may do better.
func (a *api) final(ctx context.Context, err error) error {
	switch {
	case err == nil || ctx.Err() != nil:
		return err
	case a.sandboxes.Stopping():
		return sandbox.ErrStopping
	}
	return rpc.Final(ctx, err)
}

func (a *api) CreateVM(ctx context.Context, req *meshv1.CreateVMRequest) (*meshv1.CreateVMResponse, error) {
	source, err := a.peers.source(req.GetSource())
	if err != nil {
		return nil, err
	}
	expires, err := a.sandboxes.Create(ctx, req, source)
	return &meshv1.CreateVMResponse{ExpireTime: expires}, a.final(ctx, err)
}

func (a *api) DeleteVMs(ctx context.Context, req *meshv1.DeleteVMsRequest) (*meshv1.DeleteVMsResponse, error) {
	if req.GetVm() != "" {
		return &meshv1.DeleteVMsResponse{}, a.final(ctx, a.sandboxes.Retire(ctx, req.GetVm()))
	}
	return &meshv1.DeleteVMsResponse{}, a.final(ctx, a.sandboxes.Delete(ctx, req.GetSandbox(), req.GetReason(), rpc.Actor(ctx)))
}

func (a *api) ExtendVM(ctx context.Context, req *meshv1.ExtendVMRequest) (*meshv1.ExtendVMResponse, error) {
	s, err := a.sandboxes.Get(ctx, rpc.Tenant(ctx), req.GetSandbox(), req.GetVm())
	if err == nil {
		err = s.Extend(ctx, rpc.Actor(ctx), req.GetExpireTime())
	}
	return &meshv1.ExtendVMResponse{}, a.final(ctx, err)
}

func (a *api) TakeSnapshot(ctx context.Context, req *meshv1.TakeSnapshotRequest) (*meshv1.TakeSnapshotResponse, error) {
	reply, err := a.sandboxes.Snapshot(ctx, req.GetRecord())
	return reply, a.final(ctx, err)
}

func (a *api) PauseVM(ctx context.Context, req *meshv1.PauseVMRequest) (*meshv1.PauseVMResponse, error) {
	name, err := a.sandboxes.Pause(ctx, req.GetVm(), req.GetSet(), req.GetLimit().AsDuration())
	return &meshv1.PauseVMResponse{Pause: name}, a.final(ctx, err)
}

func (a *api) ResumeVM(ctx context.Context, req *meshv1.ResumeVMRequest) (*meshv1.ResumeVMResponse, error) {
	return &meshv1.ResumeVMResponse{}, a.final(ctx, a.sandboxes.Resume(ctx, req.GetVm(), req.GetSet()))
}

func (a *api) ReadLog(req *meshv1.ReadLogRequest, stream meshv1.NodeService_ReadLogServer) error {
	return a.sandboxes.ReadLog(stream.Context(), req, stream.Send)
}

func (a *api) CopySnapshot(ctx context.Context, req *meshv1.CopySnapshotRequest) (*meshv1.CopySnapshotResponse, error) {
	source, err := a.peers.source(req.GetSource())
	if err != nil {
		return nil, err
	}
	pulled, err := a.sandboxes.Pull(ctx, source)
	if err == nil {
		defer pulled.Release()
		err = pulled.Sync()
	}
	return &meshv1.CopySnapshotResponse{}, a.final(ctx, err)
}

func (a *api) DropSnapshot(_ context.Context, req *meshv1.DropSnapshotRequest) (*meshv1.DropSnapshotResponse, error) {
	return &meshv1.DropSnapshotResponse{}, a.sandboxes.Host.Snapshots.Drop(req.GetId())
}

func (a *api) FlushNode(ctx context.Context, req *meshv1.FlushNodeRequest) (*meshv1.FlushNodeResponse, error) {
	_, err := meshv1.NewProxyServiceClient(a.sandboxes.Proxy).FlushProxy(ctx, &meshv1.FlushProxyRequest{Tenant: req.GetTenant(), Engagement: req.GetEngagement()})
	if e := (sandbox.Engagement{req.GetTenant(), req.GetEngagement()}); a.sandboxes.Engagements()[e] {
		err = errors.Join(err, a.census.readTerms(ctx, e, false))
	}
	return &meshv1.FlushNodeResponse{}, errors.Join(err, a.sandboxes.Spool.Flush(ctx, req.GetTenant(), req.GetEngagement()))
}

func (a *api) sandbox(ctx context.Context, id string) (*sandbox.Sandbox, error) {
	return a.sandboxes.Get(ctx, rpc.Tenant(ctx), id, rpc.Header(ctx, rpc.VMHeader))
}

package nodeagent

import (
	"cmp"
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/command"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/sandbox"
)

// execBytes is how much of each stream Exec returns, so that its reply fits a default gRPC client.
const execBytes = 1 << 20

// api answers the scheduler, which has checked the caller.
type api struct {
	meshv1.UnimplementedNodeServiceServer
	firebreakv1.UnimplementedCommandServiceServer
	firebreakv1.UnimplementedFileServiceServer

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

func (a *api) start(ctx context.Context, id string, spec *firebreakv1.CommandSpec, openStdin bool) (*command.Command, error) {
	s, err := a.sandbox(ctx, id)
	if err != nil {
		return nil, err
	}
	var c *command.Command
	err = s.Patiently(ctx, func() (err error) {
		c, err = s.Commands.Start(ctx, rpc.Actor(ctx), spec, openStdin)
		return err
	})
	return c, err
}

type commandRequest interface {
	GetSandbox() string
	GetId() string
}

func (a *api) command(ctx context.Context, req commandRequest) (*command.Command, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return s.Commands.Get(req.GetId())
}

func (a *api) Exec(ctx context.Context, req *firebreakv1.ExecRequest) (*firebreakv1.ExecResponse, error) {
	c, err := a.start(ctx, req.GetSandbox(), req.GetSpec(), false)
	if err != nil {
		return nil, err
	}
	select {
	case <-c.Done():
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	reply := &firebreakv1.ExecResponse{Command: c.State()}
	if reply.GetCommand().GetState() == firebreakv1.CommandState_COMMAND_STATE_LOST {
		return nil, status.Error(codes.Aborted, "the command was lost: "+reply.GetCommand().GetReason())
	}
	reply.Stdout, reply.Stderr, err = c.Head(execBytes)
	return reply, err
}

func (a *api) StartCommand(ctx context.Context, req *firebreakv1.StartCommandRequest) (*firebreakv1.StartCommandResponse, error) {
	c, err := a.start(ctx, req.GetSandbox(), req.GetSpec(), req.GetOpenStdin())
	if err != nil {
		return nil, err
	}
	return &firebreakv1.StartCommandResponse{Command: c.State()}, nil
}

func (a *api) GetCommand(ctx context.Context, req *firebreakv1.GetCommandRequest) (*firebreakv1.GetCommandResponse, error) {
	c, err := a.command(ctx, req)
	if err != nil {
		return nil, err
	}
	return &firebreakv1.GetCommandResponse{Command: c.State()}, nil
}

func (a *api) StreamCommand(req *firebreakv1.StreamCommandRequest, stream firebreakv1.CommandService_StreamCommandServer) error {
	c, err := a.command(stream.Context(), req)
	if err != nil {
		return err
	}
	return c.Stream(stream.Context(), req.GetStdoutOffset(), req.GetStderrOffset(), stream.Send)
}

func (a *api) WriteStdin(ctx context.Context, req *firebreakv1.WriteStdinRequest) (*firebreakv1.WriteStdinResponse, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	c, err := s.Commands.Get(req.GetId())
	if err = cmp.Or(err, s.Halted()); err != nil {
		return nil, err
	}
	return &firebreakv1.WriteStdinResponse{}, c.WriteStdin(ctx, req.GetData(), req.GetClose())
}

func (a *api) CancelCommand(ctx context.Context, req *firebreakv1.CancelCommandRequest) (*firebreakv1.CancelCommandResponse, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	c, err := s.Commands.Get(req.GetId())
	if err == nil {
		err = s.Patiently(ctx, func() error { return c.Cancel(rpc.Actor(ctx)) })
	}
	if err != nil {
		return nil, err
	}
	return &firebreakv1.CancelCommandResponse{Command: c.State()}, nil
}

func (a *api) WriteFile(stream firebreakv1.FileService_WriteFileServer) error {
	ctx := stream.Context()
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	s, err := a.sandbox(ctx, first.GetHeader().GetSandbox())
	if err != nil {
		return err
	}
	reply, err := s.WriteFile(ctx, rpc.Actor(ctx), first.GetHeader(), func() ([]byte, error) {
		next, err := stream.Recv()
		if next.GetHeader() != nil {
			return nil, status.Error(codes.InvalidArgument, "a file has one header")
		}
		return next.GetData(), err
	})
	if err != nil {
		return err
	}
	return stream.SendAndClose(reply)
}

func (a *api) ReadFile(req *firebreakv1.ReadFileRequest, stream firebreakv1.FileService_ReadFileServer) error {
	ctx := stream.Context()
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return err
	}
	return s.ReadFile(ctx, rpc.Actor(ctx), req, stream.Send)
}

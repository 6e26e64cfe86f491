package nodeagent

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
)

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

func (a *api) ListFiles(ctx context.Context, req *firebreakv1.ListFilesRequest) (*firebreakv1.ListFilesResponse, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return s.ListFiles(ctx, req)
}

func (a *api) StatFile(ctx context.Context, req *firebreakv1.StatFileRequest) (*firebreakv1.StatFileResponse, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	entry, err := s.StatFile(ctx, req)
	return &firebreakv1.StatFileResponse{Entry: entry}, err
}

func (a *api) MoveFile(ctx context.Context, req *firebreakv1.MoveFileRequest) (*firebreakv1.MoveFileResponse, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return &firebreakv1.MoveFileResponse{}, s.MoveFile(ctx, rpc.Actor(ctx), req)
}

func (a *api) RemoveFile(ctx context.Context, req *firebreakv1.RemoveFileRequest) (*firebreakv1.RemoveFileResponse, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return &firebreakv1.RemoveFileResponse{}, s.RemoveFile(ctx, rpc.Actor(ctx), req)
}

func (a *api) ConnectPort(stream firebreakv1.PortService_ConnectPortServer) error {
	ctx := stream.Context()
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	s, err := a.sandbox(ctx, first.GetHeader().GetSandbox())
	if err != nil {
		return err
	}
	return s.Connect(ctx, rpc.Actor(ctx), first.GetHeader().GetPort(), func() ([]byte, error) {
		next, err := stream.Recv()
		if next.GetHeader() != nil {
			return nil, status.Error(codes.InvalidArgument, "a connection has one header")
		}
		return next.GetData(), err
	}, stream.Send)
}

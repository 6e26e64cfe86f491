package api

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/fleet"
)

// Commands, files and ports are served by the sandbox's host. The scheduler checks the caller, and passes
// each call on as it is.

// hostOf returns a connection to the host of a running sandbox that the caller may see, and the
// context for calling it. Only an admin or the platform may name a replica's VM as the sandbox.
func (s *Server) hostOf(ctx context.Context, id string) (context.Context, *grpc.ClientConn, error) {
	caller := auth.From(ctx)
	sandbox, err := s.vm(ctx, id, caller.IsPlatform() || caller.Token.GetRole() == firebreakv1.Role_ROLE_ADMIN)
	if err != nil {
		return nil, nil, err
	}
	if err := fleet.NotRunning(sandbox); err != nil {
		return nil, nil, err
	}
	conn, err := s.Fleet.Node(ctx, sandbox.GetNode())
	return metadata.AppendToOutgoingContext(caller.Onward(ctx), rpc.VMHeader, sandbox.GetVm()), conn, err
}

type sandboxRequest interface{ GetSandbox() string }

type streamHeader interface {
	comparable
	sandboxRequest
}

// hostOfStream is hostOf for a stream whose first message has a header that names the sandbox. It returns that message too.
func hostOfStream[Header streamHeader, Request interface{ GetHeader() Header }](ctx context.Context, s *Server, recv func() (Request, error),
) (context.Context, *grpc.ClientConn, Request, error) {
	first, err := recv()
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, nil, first, err
	}
	var none Header
	if first.GetHeader() == none {
		return nil, nil, first, errNoHeader
	}
	ctx, conn, err := s.hostOf(ctx, first.GetHeader().GetSandbox())
	return ctx, conn, first, err
}

func forward[Client any, Request sandboxRequest, Reply any](ctx context.Context, s *Server, req Request, client func(grpc.ClientConnInterface) Client,
	method func(Client, context.Context, Request, ...grpc.CallOption) (*Reply, error),
) (*Reply, error) {
	ctx, conn, err := s.hostOf(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return method(client(conn), ctx, req)
}

func (s *Server) Exec(ctx context.Context, req *firebreakv1.ExecRequest) (*firebreakv1.ExecResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewCommandServiceClient, firebreakv1.CommandServiceClient.Exec)
}

func (s *Server) StartCommand(ctx context.Context, req *firebreakv1.StartCommandRequest) (*firebreakv1.StartCommandResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewCommandServiceClient, firebreakv1.CommandServiceClient.StartCommand)
}

func (s *Server) GetCommand(ctx context.Context, req *firebreakv1.GetCommandRequest) (*firebreakv1.GetCommandResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewCommandServiceClient, firebreakv1.CommandServiceClient.GetCommand)
}

func (s *Server) WriteStdin(ctx context.Context, req *firebreakv1.WriteStdinRequest) (*firebreakv1.WriteStdinResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewCommandServiceClient, firebreakv1.CommandServiceClient.WriteStdin)
}

func (s *Server) CancelCommand(ctx context.Context, req *firebreakv1.CancelCommandRequest) (*firebreakv1.CancelCommandResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewCommandServiceClient, firebreakv1.CommandServiceClient.CancelCommand)
}

func (s *Server) ListCommands(ctx context.Context, req *firebreakv1.ListCommandsRequest) (*firebreakv1.ListCommandsResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewCommandServiceClient, firebreakv1.CommandServiceClient.ListCommands)
}

func (s *Server) SignalCommand(ctx context.Context, req *firebreakv1.SignalCommandRequest) (*firebreakv1.SignalCommandResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewCommandServiceClient, firebreakv1.CommandServiceClient.SignalCommand)
}

func (s *Server) ResizeTerminal(ctx context.Context, req *firebreakv1.ResizeTerminalRequest) (*firebreakv1.ResizeTerminalResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewCommandServiceClient, firebreakv1.CommandServiceClient.ResizeTerminal)
}

func (s *Server) StreamCommand(req *firebreakv1.StreamCommandRequest, stream firebreakv1.CommandService_StreamCommandServer) error {
	ctx, conn, err := s.hostOf(stream.Context(), req.GetSandbox())
	if err != nil {
		return err
	}
	host, err := firebreakv1.NewCommandServiceClient(conn).StreamCommand(ctx, req)
	if err != nil {
		return err
	}
	return rpc.Relay(host.Recv, stream.Send)
}

func (s *Server) ListFiles(ctx context.Context, req *firebreakv1.ListFilesRequest) (*firebreakv1.ListFilesResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewFileServiceClient, firebreakv1.FileServiceClient.ListFiles)
}

func (s *Server) StatFile(ctx context.Context, req *firebreakv1.StatFileRequest) (*firebreakv1.StatFileResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewFileServiceClient, firebreakv1.FileServiceClient.StatFile)
}

func (s *Server) MoveFile(ctx context.Context, req *firebreakv1.MoveFileRequest) (*firebreakv1.MoveFileResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewFileServiceClient, firebreakv1.FileServiceClient.MoveFile)
}

func (s *Server) RemoveFile(ctx context.Context, req *firebreakv1.RemoveFileRequest) (*firebreakv1.RemoveFileResponse, error) {
	return forward(ctx, s, req, firebreakv1.NewFileServiceClient, firebreakv1.FileServiceClient.RemoveFile)
}

func (s *Server) ReadFile(req *firebreakv1.ReadFileRequest, stream firebreakv1.FileService_ReadFileServer) error {
	ctx, conn, err := s.hostOf(stream.Context(), req.GetSandbox())
	if err != nil {
		return err
	}
	host, err := firebreakv1.NewFileServiceClient(conn).ReadFile(ctx, req)
	if err != nil {
		return err
	}
	return rpc.Relay(host.Recv, stream.Send)
}

func (s *Server) WriteFile(stream firebreakv1.FileService_WriteFileServer) error {
	ctx, conn, first, err := hostOfStream(stream.Context(), s, stream.Recv)
	if err != nil {
		return err
	}
	host, err := firebreakv1.NewFileServiceClient(conn).WriteFile(ctx)
	if err != nil {
		return err
	}
	if err = host.Send(first); err == nil {
		err = rpc.Relay(stream.Recv, host.Send)
	}
	// Returning cancels the host's call, so a broken upload is never taken for a whole one. io.EOF
	// means that the host has ended the call, and has the reason.
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	reply, err := host.CloseAndRecv()
	if err != nil {
		return err
	}
	return stream.SendAndClose(reply)
}

func (s *Server) ConnectPort(stream firebreakv1.PortService_ConnectPortServer) error {
	ctx, conn, first, err := hostOfStream(stream.Context(), s, stream.Recv)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	host, err := firebreakv1.NewPortServiceClient(conn).ConnectPort(ctx)
	if err != nil {
		return err
	}
	go func() { // Ends when the call does.
		err := host.Send(first)
		if err == nil {
			err = rpc.Relay(stream.Recv, host.Send)
		}
		if err == nil {
			_ = host.CloseSend()
		} else if !errors.Is(err, io.EOF) {
			cancel(err)
		}
	}()
	if err = rpc.Relay(host.Recv, stream.Send); err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

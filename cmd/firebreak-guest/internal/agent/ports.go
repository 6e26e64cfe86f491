package agent

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
)

// dialOwn reaches a server whichever of the guest's addresses it listens on.
func dialOwn(ctx context.Context, port uint16) (*net.TCPConn, error) {
	for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback(), guestnet.Guest4.Addr()} {
		if conn, err := (&net.Dialer{}).DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(addr, port)); err == nil {
			return conn, nil
		}
	}
	return nil, status.Errorf(codes.FailedPrecondition, "nothing listens on port %d", port)
}

func (s *server) Connect(stream guestv1.GuestService_ConnectServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	conn, err := dialOwn(stream.Context(), uint16(first.GetPort()))
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(stream.Context(), func() { conn.Close() })()
	if err := stream.Send(&guestv1.ConnectResponse{}); err != nil {
		return err
	}
	fed := make(chan error, 1)
	go func() { fed <- feedPort(conn, stream) }() // Ends when the call does.
	_, err = io.Copy(chunk.Writer(func(data []byte) error { return stream.Send(&guestv1.ConnectResponse{Data: data}) }), conn)
	if err == nil {
		err = stream.Send(&guestv1.ConnectResponse{Closed: true})
	}
	if err == nil {
		err = <-fed
	}
	return toStatus(err)
}

func feedPort(conn *net.TCPConn, stream guestv1.GuestService_ConnectServer) error {
	for {
		next, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			_ = conn.CloseWrite() // The server may have gone first.
			return nil
		}
		if err == nil {
			_, err = conn.Write(next.GetData())
		}
		if err != nil {
			return err
		}
	}
}

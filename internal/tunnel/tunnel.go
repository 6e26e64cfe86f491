// Package tunnel makes a connection of a TunnelService stream, with deadlines, half-closes and resets
// as in TCP. A Conn is safe for concurrent use.
package tunnel

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
)

// linger is how long a closed end waits for the other to take what it wrote.
const linger = 30 * time.Second

// Dial returns a connection once the far end has accepted it. As with a net.Dialer, ctx bounds only that.
func Dial(ctx context.Context, client meshv1.TunnelServiceClient, header *meshv1.TunnelHeader) (*Conn, error) {
	lifetime, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, cancel)
	stream, err := client.OpenTunnel(lifetime)
	if err == nil {
		// If this fails, the reply says why.
		_ = stream.Send(&meshv1.OpenTunnelRequest{Item: &meshv1.OpenTunnelRequest_Header{Header: header}})
		_, err = stream.Recv()
	}
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		cancel()
		return nil, err
	}

	c := newConn(header)
	var sending sync.Mutex
	finished := false // Nothing more may be sent on the stream.
	c.announce = func(s *meshv1.Serving) {
		sending.Lock()
		defer sending.Unlock()
		if !finished {
			_ = stream.Send(&meshv1.OpenTunnelRequest{Item: &meshv1.OpenTunnelRequest_Serving{Serving: s}})
		}
	}
	go func() {
		err := c.pump(func(data []byte) error {
			sending.Lock()
			defer sending.Unlock()
			return stream.Send(&meshv1.OpenTunnelRequest{Item: &meshv1.OpenTunnelRequest_Data{Data: data}})
		})
		sending.Lock()
		defer sending.Unlock()
		if finished = true; err == nil {
			_ = stream.CloseSend()
		}
	}()
	go func() {
		defer cancel()
		defer c.Abort()
		err := rpc.Relay(stream.Recv, func(reply *meshv1.OpenTunnelResponse) error {
			if reply.GetEnd() {
				c.end()
				return nil
			}
			return c.deliver(reply.GetData())
		})
		if err == nil {
			c.end()
		}
	}()
	go func() {
		defer cancel()
		c.awaitEnd(lifetime.Done())
	}()
	return c, nil
}

// awaitEnd waits for done, and reports whether it came before a reset, and not too long after Close.
func (c *Conn) awaitEnd(done <-chan struct{}) bool {
	var late <-chan time.Time
	for closed := c.closed; ; {
		select {
		case <-done:
			return true
		case <-c.aborted:
			return false
		case <-late:
			return false
		case <-closed:
			closed, late = nil, time.After(linger)
		}
	}
}

// An Acceptor refuses a tunnel, or returns what serves it. The connection is closed when that returns.
type Acceptor = func(context.Context, *meshv1.TunnelHeader) (serve func(*Conn), err error)

// Serve is a whole OpenTunnel handler.
func Serve(stream meshv1.TunnelService_OpenTunnelServer, accept Acceptor) error {
	return ServeNoting(stream, accept, func(*meshv1.Serving) {})
}

// ServeNoting also calls note with each notice of an exchange, before the bytes that follow it can be read.
func ServeNoting(stream meshv1.TunnelService_OpenTunnelServer, accept Acceptor, note func(*meshv1.Serving)) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	if first.GetHeader().GetFrom() == nil {
		return status.Error(codes.InvalidArgument, "a tunnel starts with a header that says whose it is")
	}
	serve, err := accept(stream.Context(), first.GetHeader())
	if err != nil {
		return err
	}
	c := newConn(first.GetHeader())
	defer c.Abort()
	defer context.AfterFunc(stream.Context(), c.Abort)()
	// If this fails then so does everything that serve does, and it must still run to clear up.
	_ = stream.Send(&meshv1.OpenTunnelResponse{Item: &meshv1.OpenTunnelResponse_Accepted{Accepted: true}})

	go func() {
		err := rpc.Relay(stream.Recv, func(req *meshv1.OpenTunnelRequest) error {
			if req.GetServing() != nil {
				note(req.GetServing())
				return nil
			}
			return c.deliver(req.GetData())
		})
		if err == nil {
			c.end()
		} else if !errors.Is(err, io.ErrClosedPipe) { // After Close, what was written must still go.
			c.Abort()
		}
	}()
	flushed := make(chan struct{})
	go func() {
		err := c.pump(func(data []byte) error {
			return stream.Send(&meshv1.OpenTunnelResponse{Item: &meshv1.OpenTunnelResponse_Data{Data: data}})
		})
		if err == nil && stream.Send(&meshv1.OpenTunnelResponse{Item: &meshv1.OpenTunnelResponse_End{End: true}}) == nil {
			close(flushed)
		} else {
			c.Abort()
		}
	}()
	serve(c)
	c.Close()
	if !c.awaitEnd(flushed) {
		return status.Error(codes.Aborted, ErrReset.Error())
	}
	return nil
}

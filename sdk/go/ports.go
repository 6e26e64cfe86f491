package firebreak

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"sync"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
)

// A PortConn is a TCP connection to a port in a sandbox. One goroutine may read while another writes.
type PortConn struct {
	stream firebreakv1.PortService_ConnectPortClient
	data   io.Reader
	cancel context.CancelFunc
	// closed means that the guest has ended its output.
	closed bool
}

// DialPort connects to a server in a sandbox. The connection lasts until it is closed or ctx ends.
func (c *Client) DialPort(ctx context.Context, sandbox string, port uint16) (*PortConn, error) {
	ctx, cancel := context.WithCancel(ctx)
	stream, err := c.Ports.ConnectPort(ctx)
	if err == nil {
		header := &firebreakv1.ConnectPortHeader{Sandbox: sandbox, Port: uint32(port)}
		_ = stream.Send(&firebreakv1.ConnectPortRequest{Item: &firebreakv1.ConnectPortRequest_Header{Header: header}}) // Recv has any reason.
		_, err = stream.Recv()
	}
	if err != nil {
		cancel()
		return nil, err
	}
	p := &PortConn{stream: stream, cancel: cancel}
	p.data = chunk.NewReader(func() ([]byte, error) {
		if p.closed {
			return nil, io.EOF
		}
		next, err := stream.Recv()
		if p.closed = next.GetClosed(); p.closed {
			return nil, io.EOF
		}
		return next.GetData(), err
	})
	return p, nil
}

func (p *PortConn) Read(b []byte) (int, error) { return p.data.Read(b) }

// Write fails with io.ErrClosedPipe once the connection has ended. Read has the reason.
func (p *PortConn) Write(b []byte) (int, error) {
	n, err := chunk.Writer(func(data []byte) error {
		return p.stream.Send(&firebreakv1.ConnectPortRequest{Item: &firebreakv1.ConnectPortRequest_Data{Data: data}})
	}).Write(b)
	if errors.Is(err, io.EOF) {
		err = io.ErrClosedPipe
	}
	return n, err
}

// CloseWrite ends the server's input.
func (p *PortConn) CloseWrite() error { return p.stream.CloseSend() }

// Wait returns once all that was written has reached the guest. Call it after CloseWrite, and after Read has returned io.EOF.
func (p *PortConn) Wait() error {
	if _, err := p.stream.Recv(); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

// Close cuts the connection, with whatever is on its way.
func (p *PortConn) Close() error {
	p.cancel()
	return nil
}

// Forward joins each connection that a listener accepts to a port in a sandbox, until ctx ends or the listener
// fails. It closes the listener. failed, which may be nil, is told why any one connection did.
func (c *Client) Forward(ctx context.Context, listener net.Listener, sandbox string, port uint16, failed func(error)) error {
	var joins sync.WaitGroup
	defer joins.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { listener.Close() })
	for {
		local, err := listener.Accept()
		if err != nil {
			return cmp.Or(ctx.Err(), err)
		}
		joins.Go(func() {
			if err := c.join(ctx, local, sandbox, port); err != nil && failed != nil && ctx.Err() == nil {
				failed(err)
			}
		})
	}
}

func (c *Client) join(ctx context.Context, local net.Conn, sandbox string, port uint16) (err error) {
	defer context.AfterFunc(ctx, func() { local.Close() })()
	defer func() {
		if tcp, ok := local.(*net.TCPConn); ok && err != nil {
			_ = tcp.SetLinger(0) // A reset, so that part of an answer is not taken for the whole.
		}
		local.Close()
	}()
	remote, err := c.DialPort(ctx, sandbox, port)
	if err != nil {
		return err
	}
	defer remote.Close()
	go func() { // Ends when local is closed.
		if _, err := io.Copy(remote, local); err == nil {
			_ = remote.CloseWrite()
		} else if !errors.Is(err, io.ErrClosedPipe) {
			remote.Close()
		}
	}()
	if _, err := io.Copy(local, remote); err != nil {
		return err
	}
	half, ok := local.(interface{ CloseWrite() error })
	if !ok {
		return nil
	}
	_ = half.CloseWrite()
	return remote.Wait()
}

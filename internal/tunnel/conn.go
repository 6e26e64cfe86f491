package tunnel

import (
	"bytes"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// MaxPiece is the most that one message carries, and so the largest datagram.
const MaxPiece = 64 << 10

// ErrReset is what reads and writes return once the far end has aborted, or the tunnel has broken.
var ErrReset = errors.New("the connection was reset")

// A Conn is one end of a tunnel.
type Conn struct {
	header *meshv1.TunnelHeader
	// Each direction is a pipe, which gives it deadlines and an end of its own. The pumps have the far ends.
	in, inFar, out, outFar net.Conn
	// ended means that the far end closed its half in good order.
	ended atomic.Bool
	// aborted and closed are closed by Abort and Close.
	aborted, closed   chan struct{}
	aborting, closing sync.Once

	announce func(*meshv1.Serving)
}

func newConn(header *meshv1.TunnelHeader) *Conn {
	c := &Conn{header: header, aborted: make(chan struct{}), closed: make(chan struct{})}
	c.in, c.inFar = net.Pipe()
	c.out, c.outFar = net.Pipe()
	return c
}

// Header is the proxy's word on the flow.
func (c *Conn) Header() *meshv1.TunnelHeader { return c.header }

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.in.Read(p)
	if errors.Is(err, io.EOF) && !c.ended.Load() {
		err = ErrReset
	}
	return n, c.explain(err)
}

func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.out.Write(p)
	return n, c.explain(err)
}

func (c *Conn) explain(err error) error {
	if !errors.Is(err, io.ErrClosedPipe) {
		return err
	}
	select {
	case <-c.closed:
		return net.ErrClosed
	default:
		return ErrReset
	}
}

// CloseWrite ends this end's half.
func (c *Conn) CloseWrite() error { return c.out.Close() }

// Close ends it once what was written has gone. More data from the far end resets it.
func (c *Conn) Close() error {
	c.closing.Do(func() { close(c.closed) })
	return errors.Join(c.in.Close(), c.out.Close())
}

// Abort resets it.
func (c *Conn) Abort() {
	c.aborting.Do(func() { close(c.aborted) })
	c.inFar.Close()
	c.outFar.Close()
}

// Serving tells a replica's proxy that the bytes which follow belong to an exchange, or that it is over.
func (c *Conn) Serving(exchange string, done bool) {
	if c.announce != nil {
		c.announce(&meshv1.Serving{Exchange: exchange, Done: done})
	}
}

// deliver gives the reader a piece.
func (c *Conn) deliver(data []byte) error {
	_, err := c.inFar.Write(data)
	return err
}

func (c *Conn) end() {
	c.ended.Store(true)
	c.inFar.Close()
}

var pieces = sync.Pool{New: func() any { return new([MaxPiece]byte) }}

// pump sends what is written, and returns nil once this end has closed its half.
func (c *Conn) pump(send func([]byte) error) error {
	buffer, _ := pieces.Get().(*[MaxPiece]byte)
	defer pieces.Put(buffer)
	defer c.outFar.Close()
	for {
		n, err := c.outFar.Read(buffer[:])
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		// A copy, since tracing may look at a message after it has been sent.
		if err := send(bytes.Clone(buffer[:n])); err != nil {
			return err
		}
	}
}

// LocalAddr says nothing. Header does.
func (c *Conn) LocalAddr() net.Addr { return c.in.LocalAddr() }

// RemoteAddr says nothing. Header does.
func (c *Conn) RemoteAddr() net.Addr { return c.in.RemoteAddr() }

// SetDeadline implements net.Conn.
func (c *Conn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

// SetReadDeadline never fails: a half that has ended has nothing to wait for.
func (c *Conn) SetReadDeadline(t time.Time) error {
	_ = c.in.SetReadDeadline(t)
	return nil
}

// SetWriteDeadline never fails either.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	_ = c.out.SetWriteDeadline(t)
	return nil
}

package catch

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"

	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// An Usher sees to it that all of an engagement's connections to leased ports come to one listener.
type Usher interface {
	// Pass opens a tunnel for a visit to that listener. It reports false if that is this one.
	Pass(ctx context.Context, v Visit) (far net.Conn, passed bool, err error)
	// Moved reports whether it is known to be another.
	Moved(ctx context.Context, key standing.Key) bool
}

// passOn serves a connection if that is for another listener to do, or cannot be known, and reports whether it has.
func (c *Catcher) passOn(ctx context.Context, v Visit, conn net.Conn) bool {
	if c.Usher == nil {
		return false
	}
	far, passed, err := c.Usher.Pass(ctx, v)
	if say(conn, err); !passed {
		return err != nil
	}
	defer far.Close()
	cut := func() { abort(conn); abort(far) }
	defer context.AfterFunc(ctx, cut)()
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() {
		// If the far end takes no more, what it has said must still be delivered.
		if errRead, _ := carry(far, conn); errRead != nil {
			cut()
		}
	})
	if errRead, errWrite := carry(conn, far); errRead != nil || errWrite != nil {
		cut()
	}
	return true
}

// carry copies one direction, with its end.
func carry(to, from net.Conn) (errRead, errWrite error) {
	for piece := make([]byte, pieceSize); errRead == nil && errWrite == nil; {
		var n int
		if n, errRead = from.Read(piece); n > 0 {
			_, errWrite = to.Write(piece[:n])
		}
	}
	if half, ok := to.(interface{ CloseWrite() error }); ok && errors.Is(errRead, io.EOF) {
		_ = half.CloseWrite()
		return nil, errWrite
	}
	return errRead, errWrite
}

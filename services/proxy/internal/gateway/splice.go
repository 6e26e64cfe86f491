package gateway

import (
	"io"

	"golang.org/x/sync/errgroup"
)

type duplex interface {
	io.ReadWriter
	CloseWrite() error
	Abort()
}

// splice relays between two connections. It passes on the end of each direction by itself, and a
// failure as a reset of both.
func splice(a, b duplex) error {
	var both errgroup.Group
	relay := func(dst, src duplex) {
		both.Go(func() error {
			_, err := io.Copy(dst, src)
			if err != nil {
				a.Abort()
				b.Abort()
			}
			_ = dst.CloseWrite() // A peer that has gone makes this fail, and the other direction will say so.
			return err
		})
	}
	relay(a, b)
	relay(b, a)
	return both.Wait()
}

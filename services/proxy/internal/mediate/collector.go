package mediate

import (
	"context"
	"errors"
	"net"
	"net/http"
	"os"

	"golang.org/x/sys/unix"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/otlp"
	"github.com/firebreak-dev/firebreak/internal/trajectory"
)

// collect returns a connection to the collector of spans, which is in this process. So a request to it
// is judged and recorded as any other.
func (s *Session) collect() (Conn, error) {
	near, far, err := socketPair()
	if err != nil {
		return nil, err
	}
	s.workers.Go(func() {
		defer context.AfterFunc(s.ctx, far.Abort)()
		otlp.Handler(s.takeSpans).ServeConn(far)
	})
	return near, nil
}

// takeSpans puts them on this VM's timeline, whatever they claim.
func (s *Session) takeSpans(r *http.Request, read func() ([]trajectory.Span, error)) error {
	diary := &s.sandbox.diary
	select {
	case diary.exporting <- struct{}{}:
		defer func() { <-diary.exporting }()
	case <-s.ctx.Done():
		return context.Cause(s.ctx)
	}
	spans, err := read()
	for i := 0; i < len(spans) && err == nil; i++ {
		err = diary.spans.Span("", spans[i], func(record trajectory.Record) error {
			return s.sandbox.record(r.Context(), record, firebreakv1.Witness_WITNESS_GUEST)
		})
	}
	return err
}

// A local is one end of a pair of sockets.
type local struct{ *net.UnixConn }

func (c local) Abort() { c.Close() }

func socketPair() (near, far local, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return near, far, err
	}
	adopt := func(fd int) local {
		file := os.NewFile(uintptr(fd), "collector")
		defer file.Close()
		conn, failure := net.FileConn(file)
		err = errors.Join(err, failure)
		unixConn, _ := conn.(*net.UnixConn)
		return local{unixConn}
	}
	near, far = adopt(fds[0]), adopt(fds[1])
	for _, end := range []local{near, far} {
		if err != nil && end.UnixConn != nil {
			end.Close()
		}
	}
	return near, far, err
}

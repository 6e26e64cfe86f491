package mediate

import (
	"context"
	"net"
	"net/http"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/otlp"
	"github.com/firebreak-dev/firebreak/internal/trajectory"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// What one VM's spans may add to the log in a second, and how far ahead of that they may be.
const (
	spanRate, spanByteRate = 500, 1 << 20
	spanBurst              = 40 * time.Second
)

// collect returns a connection to the collector of spans, which is in this process. So a request to it
// is judged and recorded as any other.
func (s *Session) collect() (Conn, error) {
	near, far, err := SocketPair()
	if err != nil {
		return nil, err
	}
	s.workers.Go(func() {
		defer context.AfterFunc(s.ctx, local{far}.Abort)()
		otlp.Handler(s.takeSpans).ServeConn(local{far})
	})
	return local{near}, nil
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
			if err := diary.paceSpans(r.Context(), record); err != nil {
				return err
			}
			return s.sandbox.record(r.Context(), record, firebreakv1.Witness_WITNESS_GUEST)
		})
	}
	return err
}

// paceSpans waits for a record's turn. A few compressed kilobytes can hold enough spans to fill the spool, which
// would put the monitor behind and crowd out the events of other sandboxes.
func (d *diary) paceSpans(ctx context.Context, record trajectory.Record) error {
	if now := time.Now(); d.spansDue.Before(now) {
		d.spansDue = now
	}
	if ahead := time.Until(d.spansDue) - spanBurst; ahead > 0 && !wait.Sleep(ctx, ahead) {
		return context.Cause(ctx)
	}
	d.spansDue = d.spansDue.Add(max(time.Second/spanRate, time.Duration(record.Size())*time.Second/spanByteRate))
	return nil
}

// A local is one end of a SocketPair, as a Conn.
type local struct{ *net.UnixConn }

func (c local) Abort() { c.Close() }

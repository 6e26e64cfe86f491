package rpc

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/tracing"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

var errStopping = status.Error(codes.Unavailable, "the service is stopping; try again, at another copy if there is one")

// calls are those that one server has in progress. They are measured, traced and logged here.
type calls struct {
	public  bool
	changed wait.Signal // A call has ended, or has turned out to be endless.

	mu sync.Mutex
	// all says of each whether it is endless: it waits for news, so there is no use in waiting for it.
	all map[*call]bool
	// draining ends the endless ones, and refusing keeps new ones out.
	draining, refusing bool
}

type call struct {
	method string
	began  time.Time
	span   trace.Span
	isRoot bool
	cancel context.CancelCauseFunc
}

// isEndless is for a method, and then for its first message.
func isEndless(method string, request any) bool {
	if r, ok := request.(interface{ GetFollow() bool }); ok {
		return r.GetFollow()
	}
	if r, ok := request.(interface{ GetWait() *durationpb.Duration }); ok {
		return r.GetWait().AsDuration() > 0
	}
	name := shortName(method)
	return strings.HasPrefix(name, "Watch") || name == "StreamCallbacks" || name == "OpenTunnel" || IsReflection(method)
}

func shortName(method string) string { return method[strings.LastIndexByte(method, '/')+1:] }

// run returns the status that a call ends with.
func (c *calls) run(ctx context.Context, method string, handle func(context.Context, *call) error) error {
	this := &call{method: method, began: time.Now()}
	ctx, this.span, this.isRoot = serverSpan(ctx, method, c.public)
	ctx, this.cancel = context.WithCancelCause(ctx)
	defer this.cancel(nil)

	err := errStopping
	if c.enter(this) {
		if err = handle(ctx, this); err != nil && errors.Is(context.Cause(ctx), errStopping) {
			err = errStopping
		}
	}
	endless := c.leave(this)
	err = toStatus(ctx, method, err)

	code, took := status.Code(err), time.Since(this.began)
	metrics.Calls.Add(1, method[1:], code.String())
	if err == nil && !endless {
		metrics.CallDuration.Observe(took.Seconds(), method[1:])
	}
	// A span that is never ended is never sent, so nobody without a token can make one.
	if !this.isRoot || code != codes.Unauthenticated {
		endCallSpan(this.span, err)
	}
	if !IsHealth(method) && slog.Default().Enabled(ctx, slog.LevelDebug) {
		slog.DebugContext(ctx, "finished call", "method", method, "code", code.String(), "seconds", took.Seconds(), "error", status.Convert(err).Message())
	}
	return err
}

func (c *calls) enter(this *call) bool {
	metrics.CallsOpen.Add(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	// A service enforces halts for as long as it runs.
	if c.refusing && !IsHealth(this.method) && !strings.HasPrefix(this.method, "/"+guardService+"/") {
		return false
	}
	c.note(this, isEndless(this.method, nil))
	return true
}

// note needs the lock.
func (c *calls) note(this *call, endless bool) {
	if c.all[this] = endless; endless {
		if c.changed.Notify(); c.draining {
			this.cancel(errStopping)
		}
	}
}

// received is given a call's first message.
func (c *calls) received(this *call, request any) {
	tracing.Identify(this.span, "id", request)
	if isEndless(this.method, request) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if _, open := c.all[this]; open {
			c.note(this, true)
		}
	}
}

func (c *calls) leave(this *call) (endless bool) {
	metrics.CallsOpen.Add(-1)
	c.mu.Lock()
	defer c.mu.Unlock()
	endless = c.all[this]
	delete(c.all, this)
	c.changed.Notify()
	return endless
}

func (c *calls) unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (reply any, err error) {
	err = c.run(ctx, info.FullMethod, func(ctx context.Context, this *call) (err error) {
		c.received(this, req)
		if reply, err = next(ctx, req); err == nil {
			tracing.Identify(this.span, "id", reply)
		}
		return err
	})
	return reply, err
}

func (c *calls) stream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
	return c.run(stream.Context(), info.FullMethod, func(ctx context.Context, this *call) error {
		err := next(server, &watchedStream{ServerStream: stream, ctx: ctx, calls: c, call: this})
		if errors.Is(context.Cause(ctx), errStopping) {
			return errStopping // Its client must not take it to be complete.
		}
		return err
	})
}

type watchedStream struct {
	grpc.ServerStream
	ctx   context.Context //nolint:containedctx // A stream has one.
	calls *calls
	call  *call
	seen  bool
}

func (s *watchedStream) Context() context.Context { return s.ctx }

func (s *watchedStream) RecvMsg(message any) error {
	err := s.ServerStream.RecvMsg(message)
	if err == nil && !s.seen {
		s.seen = true
		s.calls.received(s.call, message)
	}
	return err
}

// drain ends the endless calls, now and from now on.
func (c *calls) drain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.draining = true
	for this, endless := range c.all {
		c.note(this, endless)
	}
}

func (c *calls) refuse() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.refusing = true
}

// finish waits for those that are not endless, and returns how many are left when ctx ends.
func (c *calls) finish(ctx context.Context) (left int) {
	_ = c.changed.Until(ctx, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		left = 0
		for _, endless := range c.all {
			if !endless {
				left++
			}
		}
		return left == 0
	})
	return left
}

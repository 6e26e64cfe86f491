package auth

import (
	"cmp"
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// checkInterval is how long a revoked token's calls go on, if etcd's signal of the change is lost.
const checkInterval = 2 * time.Second

// A call is one that is open.
type call struct {
	token *firebreakv1.Token
	end   context.CancelCauseFunc
	// revision is that of its token's record, when Run last found it good.
	revision int64
}

// follow runs a handler, and ends it when its token does.
func (g *Gate) follow(ctx context.Context, handle func(context.Context) error) error {
	t := From(ctx).Token
	if t.GetId() == "" || t.GetRole() == firebreakv1.Role_ROLE_JOIN { // Which its own call spends.
		return handle(ctx)
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	if t.GetExpireTime() != nil {
		defer time.AfterFunc(time.Until(t.GetExpireTime().AsTime()), func() { end(errExpired) }).Stop()
	}
	c := &call{token: t, end: end}
	g.mu.Lock()
	g.open[c] = true
	g.mu.Unlock()
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.open, c)
	}()
	err := handle(ctx)
	if err != nil {
		return cmp.Or(tokenEnded(ctx), err)
	}
	return nil
}

func tokenEnded(ctx context.Context) error {
	if cause := context.Cause(ctx); errors.Is(cause, errExpired) || errors.Is(cause, errBadToken) {
		return cause
	}
	return nil
}

// Unary is the interceptor that ends calls.
func (g *Gate) Unary(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (reply any, err error) {
	err = g.follow(ctx, func(ctx context.Context) (err error) {
		reply, err = next(ctx, req)
		return err
	})
	return reply, err
}

// Stream is the interceptor that ends streams.
func (g *Gate) Stream(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
	return g.follow(stream.Context(), func(ctx context.Context) error {
		// A handler may take its context's end for that of its work, and a client must not.
		return cmp.Or(next(server, followedStream{stream, ctx}), tokenEnded(ctx))
	})
}

// A followedStream passes no message once its token has ended, even for a handler that never looks at its context.
type followedStream struct {
	grpc.ServerStream
	ctx context.Context //nolint:containedctx // As the stream's own.
}

func (s followedStream) Context() context.Context { return s.ctx }

func (s followedStream) SendMsg(m any) error {
	if err := tokenEnded(s.ctx); err != nil {
		return err
	}
	return s.ServerStream.SendMsg(m)
}

func (s followedStream) RecvMsg(m any) error {
	err := s.ServerStream.RecvMsg(m)
	return cmp.Or(tokenEnded(s.ctx), err)
}

// Run ends the calls of tokens that have been revoked, until ctx ends. While etcd is away they go on.
func (g *Gate) Run(ctx context.Context) {
	changes := g.store.Tokens.Changes(ctx, nil)
	ticker := time.NewTicker(checkInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-changes:
		case <-ticker.C:
			g.forgetShares()
		}
		tenants := map[string][]*call{}
		g.mu.Lock()
		for c := range g.open {
			tenants[c.token.GetTenant()] = append(tenants[c.token.GetTenant()], c)
		}
		g.mu.Unlock()
		for tenant, calls := range tenants {
			if g.check(ctx, tenant, calls) != nil {
				break
			}
		}
	}
}

// check reads only the records that have changed.
func (g *Gate) check(ctx context.Context, tenant string, calls []*call) error {
	revisions, err := g.store.Tokens.Revisions(ctx, state.Key{tenant})
	if err != nil {
		return err
	}
	good := map[string]bool{}
	for _, c := range calls {
		id := c.token.GetId()
		if _, read := good[id]; !read && (c.revision == 0 || c.revision != revisions[id]) {
			record, err := g.store.Tokens.Get(ctx, state.Key{tenant, id})
			if state.IgnoreNotFound(err) != nil {
				return err
			}
			good[id] = record.GetToken() != nil
		}
		if ok, read := good[id]; read && !ok {
			c.end(errBadToken)
		}
		c.revision = revisions[id]
	}
	return nil
}

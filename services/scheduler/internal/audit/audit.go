// Package audit records administrative calls. Each tenant has a log, and the platform another. The monitor keeps
// them as it does engagements', under names that no tenant can have.
package audit

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/token"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// A Log is named as an engagement's is.
type Log struct{ Tenant, Engagement string }

// Platform is the platform's log.
var Platform = Log{bundle.PlatformTenant, "audit"}

// Of returns a tenant's log.
func Of(tenant string) Log { return Log{bundle.AuditTenant, tenant} }

// restraining are the calls that can take something away. They go ahead even if they cannot be recorded.
var restraining = []string{
	"Pause", "Kill", "RevokeToken", "DenyHold", "RevokeGrant", "UpdateEngagement", "CloseEngagement", "DeleteSecret", "CordonNode",
}

// A Recorder is safe for concurrent use.
type Recorder struct{ Spool *spool.Spool }

// logFor returns where a call is recorded, if it is.
func logFor(caller auth.Caller, method string, req any) (Log, bool) {
	// The default tenant's admins are not shown what spans tenants.
	halting, _ := req.(interface {
		GetTarget() *firebreakv1.HaltTarget
	})
	made, _ := req.(*firebreakv1.CreateTokenRequest)
	_, revokes := req.(*firebreakv1.RevokeTokenRequest) // The platform's own tokens are in that tenant.
	spans := caller.IsPlatform() && ((revokes && caller.Tenant == token.DefaultTenant) || made.GetRole() == firebreakv1.Role_ROLE_PLATFORM || (halting != nil && halting.GetTarget().GetEverything()))
	kind := rpc.AccessOf(method).GetAudit()
	if spans || kind == firebreakv1.Audit_AUDIT_PLATFORM {
		return Platform, true
	}
	return Of(caller.Tenant), kind == firebreakv1.Audit_AUDIT_TENANT
}

// Begin puts a call on disk before it is carried out. Call end with its outcome, unless there is an error.
func (r Recorder) Begin(ctx context.Context, to Log, caller auth.Caller, method string, req any) (end func(reply any, err error), err error) {
	call := &firebreakv1.CallDetail{
		Id: ids.New("call"), Method: method[strings.LastIndexByte(method, '/')+1:], Tenant: caller.Tenant,
		Role: caller.Token.GetRole(), Issuer: caller.Token.GetIssuer(), Subject: caller.Token.GetSubject(),
	}
	if client, ok := peer.FromContext(ctx); ok {
		call.Client = client.Addr.String()
	}
	event := func(kind string, detail *firebreakv1.CallDetail) *firebreakv1.Event {
		return &firebreakv1.Event{Kind: kind, Actor: caller.Token.GetId(), Detail: &firebreakv1.Event_Call{Call: detail}}
	}
	asked := proto.CloneOf(call)
	asked.Request = summary(req, isHarmless)

	urgent := slices.Contains(restraining, call.GetMethod())
	log, err := r.Spool.Hold(to.Tenant, to.Engagement)
	switch {
	case err != nil && urgent:
		slog.Error("a call goes unaudited", "method", method, "token", caller.Token.GetId(), "error", err)
		return func(any, error) {}, nil
	case err != nil:
	case urgent:
		log.Append(event("call", asked))
	case log.Spare(): // Unlike Commit, this works while the monitor is away.
		log.Append(event("call", asked))
		err = log.Sync(ctx)
	default:
		err = log.Commit(ctx, event("call", asked))
	}
	if err != nil {
		if log != nil {
			log.Release()
		}
		return nil, status.Errorf(codes.Unavailable, "the call cannot be put in the audit log, so it was not carried out: %s", status.Convert(err).Message())
	}
	return func(reply any, err error) {
		defer log.Release()
		if call.Code = status.Code(err).String(); err == nil {
			call.Reply = summary(reply, isIdentifying)
		}
		log.Append(event("call.end", call))
		_ = log.Sync(ctx) // It has happened, whatever becomes of this.
	}, nil
}

// Unary is the interceptor for calls.
func (r Recorder) Unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	to, audited := logFor(auth.From(ctx), info.FullMethod, req)
	if !audited {
		return next(ctx, req)
	}
	end, err := r.Begin(ctx, to, auth.From(ctx), info.FullMethod, req)
	if err != nil {
		return nil, err
	}
	reply, err := next(ctx, req)
	end(reply, err)
	return reply, err
}

// Stream is the interceptor for streams, which it records at their first message.
func (r Recorder) Stream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
	if rpc.AccessOf(info.FullMethod).GetAudit() == firebreakv1.Audit_AUDIT_UNSPECIFIED {
		return next(server, stream)
	}
	s := &recordedStream{ServerStream: stream, recorder: r, method: info.FullMethod}
	err := next(server, s)
	if s.first.Do(func() {}); s.end != nil {
		s.end(nil, err)
	}
	return err
}

type recordedStream struct {
	grpc.ServerStream
	recorder Recorder
	method   string

	first sync.Once
	end   func(any, error)
	err   error
}

func (s *recordedStream) RecvMsg(m any) error {
	if err := s.ServerStream.RecvMsg(m); err != nil {
		return err
	}
	s.first.Do(func() {
		caller := auth.From(s.Context())
		to, _ := logFor(caller, s.method, m)
		s.end, s.err = s.recorder.Begin(s.Context(), to, caller, s.method, m)
	})
	return s.err
}

package api

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

const (
	defaultTTL = 15 * time.Minute
	mainBranch = "main"
)

// sandbox returns one that the caller may see. Any other looks missing.
func (s *Server) sandbox(ctx context.Context, id string) (*firebreakv1.Sandbox, error) {
	caller := auth.From(ctx)
	sandbox, err := s.Store.Sandboxes.Get(ctx, state.Key{caller.Tenant, id})
	if err == nil && !caller.Sees(sandbox.GetEngagement()) {
		return nil, s.Store.Sandboxes.NotFound(id)
	}
	return sandbox, err
}

func (s *Server) CreateSandbox(ctx context.Context, req *firebreakv1.CreateSandboxRequest) (*firebreakv1.CreateSandboxResponse, error) {
	caller := auth.From(ctx)
	e, err := s.engagement(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	if e.GetState() != firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING {
		return nil, status.Errorf(codes.FailedPrecondition, "the engagement %q expired at %s; extend it with `firebreak engagement update`",
			e.GetName(), e.GetExpireTime().AsTime().Format(time.RFC3339))
	}
	t, err := s.template(ctx, req.GetTemplate())
	if err != nil {
		return nil, err
	}
	node, err := s.Fleet.Place(ctx)
	if err != nil {
		return nil, err
	}

	sandbox := &firebreakv1.Sandbox{
		Id: ids.New("sb"), Tenant: caller.Tenant, Engagement: e.GetName(), Branch: mainBranch, Template: t.GetName(),
		State: firebreakv1.SandboxState_SANDBOX_STATE_CREATING, Node: node.GetName(), Driver: node.GetDriver(), Isolation: node.GetIsolation(),
		Metadata: req.GetMetadata(), Persistent: req.GetPersistent(), CreateTime: timestamppb.Now(),
	}
	ttl := req.GetTtl()
	if !req.GetPersistent() {
		if ttl == nil {
			ttl = durationpb.New(defaultTTL)
		}
		sandbox.ExpireTime = timestamppb.New(time.Now().Add(ttl.AsDuration())) // Until its host says.
	}
	if sandbox, err = s.record(context.WithoutCancel(ctx), req, sandbox); err != nil {
		return nil, err
	}
	if sandbox.GetState() == firebreakv1.SandboxState_SANDBOX_STATE_CREATING {
		sandbox, err = s.Fleet.Start(caller.Onward(ctx), sandbox, t, ttl)
	}
	if err != nil {
		s.forgetRequest(context.WithoutCancel(ctx), req)
	}
	return &firebreakv1.CreateSandboxResponse{Sandbox: sandbox}, err
}

func (s *Server) GetSandbox(ctx context.Context, req *firebreakv1.GetSandboxRequest) (*firebreakv1.GetSandboxResponse, error) {
	sandbox, err := s.sandbox(ctx, req.GetId())
	return &firebreakv1.GetSandboxResponse{Sandbox: sandbox}, err
}

func (s *Server) ListSandboxes(ctx context.Context, req *firebreakv1.ListSandboxesRequest) (*firebreakv1.ListSandboxesResponse, error) {
	caller := auth.From(ctx)
	if req.GetEngagement() != "" {
		if _, err := s.engagement(ctx, req.GetEngagement()); err != nil {
			return nil, err
		}
	}
	list, next, err := page(ctx, s.Store.Sandboxes, state.Key{caller.Tenant}, req, func(sandbox *firebreakv1.Sandbox) bool {
		for key, want := range req.GetMetadata() {
			if have, ok := sandbox.GetMetadata()[key]; !ok || have != want {
				return false
			}
		}
		return caller.Sees(sandbox.GetEngagement()) && (req.GetEngagement() == "" || req.GetEngagement() == sandbox.GetEngagement())
	})
	return &firebreakv1.ListSandboxesResponse{Sandboxes: list, NextPageToken: next}, err
}

func (s *Server) DeleteSandbox(ctx context.Context, req *firebreakv1.DeleteSandboxRequest) (*firebreakv1.DeleteSandboxResponse, error) {
	sandbox, err := s.sandbox(ctx, req.GetId())
	if err != nil {
		return nil, err
	}
	return &firebreakv1.DeleteSandboxResponse{}, s.Fleet.Remove(auth.From(ctx).Onward(ctx), sandbox, "it was deleted")
}

package api

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// engagement returns one that the caller may see. Any other looks missing.
func (s *Server) engagement(ctx context.Context, name string) (*firebreakv1.Engagement, error) {
	caller := auth.From(ctx)
	if !caller.Sees(name) {
		return nil, s.Store.Engagements.NotFound(name)
	}
	e, err := s.Store.Engagements.Get(ctx, state.Key{caller.Tenant, name})
	if err != nil {
		return nil, err
	}
	view, err := s.Fleet.Halts.Confirmed(ctx)
	return withHalt(ctx, view, e), err
}

// listFilter accepts the one engagement that a list names, or else all that the caller may see.
func (s *Server) listFilter(ctx context.Context, only string) (func(engagement string) bool, error) {
	if only == "" {
		return auth.From(ctx).Sees, nil
	}
	_, err := s.engagement(ctx, only)
	return func(engagement string) bool { return engagement == only }, err
}

// withState fills in the state, which depends on the time.
func withState(e *firebreakv1.Engagement) *firebreakv1.Engagement {
	e.State = engagement.State(e, time.Now())
	return e
}

// change reads a file, has store put it in etcd, and records that in the engagement's evidence.
func (s *Server) change(ctx context.Context, kind string, file *firebreakv1.EngagementFile, store func(state.Key, *firebreakv1.Engagement) error) (*firebreakv1.Engagement, error) {
	caller := auth.From(ctx)
	reading, err := engagement.Read(file, time.Now())
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	if err := s.checkTemplates(ctx, reading); err != nil {
		return nil, err
	}
	e := reading.Engagement
	if err := s.sendRoutes(ctx, state.Key{caller.Tenant, e.GetName()}, reading); err != nil {
		return nil, err
	}
	e.Tenant, e.PolicyVersion, e.CreateTime = caller.Tenant, 1, timestamppb.Now()
	log, err := s.Spool.Hold(e.GetTenant(), e.GetName())
	if err != nil {
		return nil, err
	}
	defer log.Release()
	if err := store(state.Key{e.GetTenant(), e.GetName()}, withState(e)); err != nil {
		return nil, err
	}
	// Narrowing a scope must work even while the log is stalled. No flow is judged by this version
	// before a proxy has put it on disk too.
	event, err := engagement.Event(kind, e)
	if err != nil {
		return nil, err
	}
	event.Actor = caller.Token.GetId()
	log.Append(event)
	s.noteMissingSecrets(ctx, e)
	return e, log.Sync(ctx)
}

// checkTemplates refuses a replica whose template does not exist.
func (s *Server) checkTemplates(ctx context.Context, reading *engagement.Reading) error {
	for i, replica := range reading.Engagement.GetReplicas() {
		place := reading.Recipes[i].Place
		if replica.GetTemplate() == "" {
			return status.Errorf(codes.InvalidArgument, "%s: the client must build a template for %s, as `firebreak engagement create` does; the server pulls no image and opens no file", place, replica.GetName())
		}
		if _, err := s.template(ctx, replica.GetTemplate()); state.IgnoreNotFound(err) != nil {
			return err
		} else if err != nil {
			return status.Errorf(codes.FailedPrecondition, "%s: there is no template %.80q; see `firebreak template list`", place, replica.GetTemplate())
		}
	}
	return nil
}

func (s *Server) CreateEngagement(ctx context.Context, req *firebreakv1.CreateEngagementRequest) (*firebreakv1.CreateEngagementResponse, error) {
	e, err := s.change(ctx, "engagement.create", req.GetFile(), func(key state.Key, e *firebreakv1.Engagement) error {
		if err := s.Fleet.Halts.Check(ctx, halt.Scope{Tenant: e.GetTenant()}); err != nil {
			return status.Errorf(status.Code(err), "no engagement can be opened until that is resumed: %s", status.Convert(err).Message())
		}
		return s.Store.Engagements.Create(context.WithoutCancel(ctx), key, e)
	})
	return &firebreakv1.CreateEngagementResponse{Engagement: e}, err
}

func (s *Server) UpdateEngagement(ctx context.Context, req *firebreakv1.UpdateEngagementRequest) (*firebreakv1.UpdateEngagementResponse, error) {
	var former []*firebreakv1.ReplicaSpec
	e, err := s.change(ctx, "engagement.update", req.GetFile(), func(key state.Key, e *firebreakv1.Engagement) error {
		view, err := s.Fleet.Halts.Confirmed(ctx)
		if err != nil {
			return err
		}
		_, err = s.Store.Engagements.Update(context.WithoutCancel(ctx), key, func(stored *firebreakv1.Engagement) error {
			if engagement.Closed(stored) {
				return errClosed(stored)
			}
			if scope := scopeOfEngagement(stored); view.On(scope).GetKill() {
				return view.Refusal(scope)
			}
			e.PolicyVersion, e.CreateTime = stored.GetPolicyVersion()+1, stored.GetCreateTime()
			engagement.AssignAddresses(e, stored)
			former = stored.GetReplicas()
			proto.Reset(stored)
			proto.Merge(stored, e)
			return nil
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	if err := s.flush(ctx, e.GetName()); err != nil {
		e.Notices = append(e.Notices, "not every host has confirmed this version; one that cannot reach etcd stalls its traffic by itself")
	}
	if err := s.Fleet.FreeTemplates(ctx, e.GetTenant(), former); err != nil {
		e.Notices = append(e.Notices, "the templates that its replicas had before may be left over; see `firebreak template list`")
	}
	return &firebreakv1.UpdateEngagementResponse{Engagement: withHalt(ctx, s.Fleet.Halts.View(), e)}, nil
}

func errClosed(e *firebreakv1.Engagement) error {
	return status.Errorf(codes.FailedPrecondition, "the engagement %q is closed; open another, under a new name", e.GetName())
}

func (s *Server) CloseEngagement(ctx context.Context, req *firebreakv1.CloseEngagementRequest) (*firebreakv1.CloseEngagementResponse, error) {
	caller := auth.From(ctx)
	e, err := s.Fleet.Close(ctx, state.Key{caller.Tenant, req.GetName()}, caller.Token.GetId())
	return &firebreakv1.CloseEngagementResponse{Engagement: e}, err
}

func (s *Server) GetEngagement(ctx context.Context, req *firebreakv1.GetEngagementRequest) (*firebreakv1.GetEngagementResponse, error) {
	e, err := s.engagement(ctx, req.GetName())
	s.noteMissingSecrets(ctx, e)
	s.countTokens(ctx, e)
	hideInsides(ctx, e)
	return &firebreakv1.GetEngagementResponse{Engagement: e}, err
}

func (s *Server) ListEngagements(ctx context.Context, req *firebreakv1.ListEngagementsRequest) (*firebreakv1.ListEngagementsResponse, error) {
	caller := auth.From(ctx)
	view, err := s.Fleet.Halts.Confirmed(ctx)
	if err != nil {
		return nil, err
	}
	list, next, err := page(ctx, s.Store.Engagements, state.Key{caller.Tenant}, req, func(e *firebreakv1.Engagement) bool {
		return caller.Sees(withHalt(ctx, view, e).GetName())
	})
	hideInsides(ctx, list...)
	return &firebreakv1.ListEngagementsResponse{Engagements: list, NextPageToken: next}, err
}

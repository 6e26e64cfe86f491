package api

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/remit"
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

// submit reads a file, and opens its engagement or replaces it.
func (s *Server) submit(ctx context.Context, file *firebreakv1.EngagementFile, update bool, sealedOn string) (*remit.Change, error) {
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
	if e.Tenant, e.SealedOn = caller.Tenant, sealedOn; update {
		err = s.checkNotKilled(ctx, scopeOfEngagement(e))
	} else if err = s.Fleet.Halts.Check(ctx, halt.Scope{Tenant: e.GetTenant()}); err != nil {
		err = status.Errorf(status.Code(err), "no engagement can be opened until that is resumed: %s", status.Convert(err).Message())
	}
	if err != nil {
		return nil, err
	}
	return s.recordChange(ctx, e, func(ctx context.Context) (*remit.Change, error) {
		return s.Remit().Submit(ctx, withState(e), update, caller.Token.GetId())
	})
}

// checkNotKilled refuses a change to an engagement that has been killed. One that is missing or closed passes,
// since the change itself has the better error for that.
func (s *Server) checkNotKilled(ctx context.Context, scope halt.Scope) error {
	view, err := s.Fleet.Halts.Confirmed(ctx)
	if err != nil || !view.On(scope).GetKill() {
		return err
	}
	stored, err := s.Store.Engagements.Get(ctx, state.Key{scope.Tenant, scope.Engagement})
	if err != nil || engagement.Closed(stored) {
		return state.IgnoreNotFound(err)
	}
	return view.Refusal(scope)
}

// recordChange has a change made to an engagement, and puts that in its evidence.
func (s *Server) recordChange(ctx context.Context, e *firebreakv1.Engagement, change func(context.Context) (*remit.Change, error)) (*remit.Change, error) {
	log, err := s.Spool.Hold(e.GetTenant(), e.GetName())
	if err != nil {
		return nil, err
	}
	defer log.Release()
	c, err := change(context.WithoutCancel(ctx))
	if err != nil {
		return nil, err
	}
	// Narrowing a scope must work even while the log is stalled. No flow is judged by this version
	// before a proxy has put it on disk too.
	for _, event := range c.Events {
		log.Append(event)
	}
	return c, log.Sync(ctx)
}

// replyTo returns the version in force, with the notices of any that waits.
func (s *Server) replyTo(ctx context.Context, c *remit.Change) *firebreakv1.Engagement {
	e := c.Engagement
	s.noteMissingSecrets(ctx, e)
	s.notePlatform(ctx, e)
	if terms := c.Proposal.GetTerms(); terms != nil {
		s.noteMissingSecrets(ctx, terms)
		for _, notice := range append(terms.GetNotices(), engagement.PlatformNotices(terms)...) {
			if !slices.Contains(e.GetNotices(), notice) {
				e.Notices = append(e.Notices, notice)
			}
		}
	}
	return e
}

// enforce waits for the hosts to take up a change to an engagement that was open, and returns the reply.
func (s *Server) enforce(ctx context.Context, c *remit.Change) *firebreakv1.Engagement {
	e := s.replyTo(ctx, c)
	flushing, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	if err := s.Fleet.Flush(flushing, e.GetTenant(), e.GetName()); err != nil {
		e.Notices = append(e.Notices, "not every host has confirmed this version; one that cannot reach etcd stalls its traffic by itself")
	}
	if err := s.Fleet.FreeTemplates(ctx, e.GetTenant(), c.Freed); err != nil {
		e.Notices = append(e.Notices, "the templates that its replicas had before may be left over; see `firebreak template list`")
	}
	return withHalt(ctx, s.Fleet.Halts.View(), e)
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
	if req.GetSealedOn() != "" && !auth.From(ctx).IsPlatform() {
		return nil, status.Error(codes.PermissionDenied, "only a platform token can seal an engagement")
	}
	c, err := s.submit(ctx, req.GetFile(), false, req.GetSealedOn())
	if err != nil {
		return nil, err
	}
	return &firebreakv1.CreateEngagementResponse{Engagement: s.replyTo(ctx, c)}, nil
}

func (s *Server) UpdateEngagement(ctx context.Context, req *firebreakv1.UpdateEngagementRequest) (*firebreakv1.UpdateEngagementResponse, error) {
	c, err := s.submit(ctx, req.GetFile(), true, "")
	if err != nil {
		return nil, err
	}
	return &firebreakv1.UpdateEngagementResponse{Engagement: s.enforce(ctx, c)}, nil
}

func (s *Server) CloseEngagement(ctx context.Context, req *firebreakv1.CloseEngagementRequest) (*firebreakv1.CloseEngagementResponse, error) {
	caller := auth.From(ctx)
	e, err := s.Fleet.Close(ctx, state.Key{caller.Tenant, req.GetName()}, caller.Token.GetId())
	if e.GetApproval() != nil {
		e.Approval = nil
		if err := s.Remit().Sweep(ctx, state.Key{caller.Tenant, req.GetName()}); err != nil {
			slog.Warn("a closed engagement's proposal is left for later", "tenant", caller.Tenant, "engagement", req.GetName(), "error", err)
		}
	}
	return &firebreakv1.CloseEngagementResponse{Engagement: e}, err
}

func (s *Server) GetEngagement(ctx context.Context, req *firebreakv1.GetEngagementRequest) (*firebreakv1.GetEngagementResponse, error) {
	e, err := s.engagement(ctx, req.GetName())
	s.noteMissingSecrets(ctx, e)
	s.countTokens(ctx, e)
	s.notePlatform(ctx, e)
	hideInsides(ctx, e)
	hidePlatform(ctx, e)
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
	hidePlatform(ctx, list...)
	return &firebreakv1.ListEngagementsResponse{Engagements: list, NextPageToken: next}, err
}

// hideInsides takes from an agent's copy of an engagement what its replicas run, which may hold their
// passwords and their data, and who watches it.
func hideInsides(ctx context.Context, engagements ...*firebreakv1.Engagement) {
	if !isAgent(ctx) {
		return
	}
	for _, e := range engagements {
		if e != nil {
			e.Monitor, e.Reviewer, e.Webhooks = nil, nil, nil
		}
		for _, r := range e.GetReplicas() {
			r.Env, r.Seed, r.Entrypoint, r.Command, r.Ready = nil, nil, nil, nil, nil
		}
	}
}

func (s *Server) GetAuthority(ctx context.Context, req *firebreakv1.GetAuthorityRequest) (*firebreakv1.GetAuthorityResponse, error) {
	e, err := s.engagement(ctx, req.GetName())
	if err != nil {
		return nil, err
	}
	if engagement.Closed(e) {
		return nil, remit.ErrClosed(e)
	}
	ca, err := s.Fleet.Keys.Authority(ctx, state.Key{e.GetTenant(), e.GetName()})
	return &firebreakv1.GetAuthorityResponse{Certificate: string(pki.EncodeCertificate(ca.GetCertificate()))}, err
}

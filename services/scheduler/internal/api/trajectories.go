package api

import (
	"cmp"
	"context"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/scrub"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/trajectory"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/remit"
)

// A diary takes a harness's steps for one call. Release its log afterwards.
type diary struct {
	engagement string
	log        *spool.Log
	scrubber   *scrub.Scrubber
}

// openDiary takes steps for a paused or expired engagement too, since the last ones matter most.
func (s *Server) openDiary(ctx context.Context, name string) (*diary, error) {
	e, err := s.engagement(ctx, name)
	if err != nil {
		return nil, err
	}
	if engagement.Closed(e) {
		return nil, remit.ErrClosed(e)
	}
	if err := s.Fleet.CheckEvidence(ctx, e.GetTenant()); err != nil {
		return nil, err
	}
	d := &diary{engagement: name, scrubber: &scrub.Scrubber{}}
	_, token, _ := strings.Cut(rpc.Header(ctx, "authorization"), " ")
	secrets := []string{token}
	if len(engagement.SecretsOf(e)) > 0 {
		keys, err := s.Fleet.Keys.Unseal(ctx, e)
		if err != nil {
			return nil, err
		}
		for _, secret := range keys.GetSecrets() {
			for _, value := range secret.GetValues() {
				secrets = append(secrets, scrub.Sensitive(string(value))...)
			}
		}
	}
	d.scrubber.Add(secrets...)
	d.log, err = s.Spool.Hold(e.GetTenant(), name)
	return d, err
}

// stepsFor returns what the events of a sandbox's steps have in common. The sandbox may have ended, and id may be "".
func (s *Server) stepsFor(ctx context.Context, d *diary, id string) (*firebreakv1.Event, error) {
	like := &firebreakv1.Event{Witness: firebreakv1.Witness_WITNESS_HARNESS, Actor: auth.From(ctx).Token.GetId()}
	if id == "" {
		return like, nil
	}
	sandbox, err := s.sandbox(ctx, id)
	switch {
	case state.IsNotFound(err):
		like.Branch, err = s.formerBranch(ctx, d.engagement, id)
	case err == nil && sandbox.GetEngagement() != d.engagement:
		err = s.Store.Sandboxes.NotFound(id)
	default:
		like.Branch = sandbox.GetBranch()
	}
	like.Sandbox = id
	return like, err
}

// formerBranch finds a sandbox that has ended in its engagement's log.
func (s *Server) formerBranch(ctx context.Context, engagement, id string) (string, error) {
	req := &firebreakv1.QueryEventsRequest{Engagement: engagement, Sandbox: id, Kinds: []string{"sandbox"}, OldestFirst: true, OmitData: true, PageSize: 1}
	for {
		page, err := s.Monitor.QueryEvents(auth.From(ctx).Onward(ctx), req)
		if events := page.GetEvents(); len(events) > 0 && events[0].GetReplica() == "" {
			return events[0].GetBranch(), nil
		}
		if req.PageToken = page.GetNextPageToken(); req.GetPageToken() == "" || len(page.GetEvents()) > 0 {
			return "", cmp.Or(err, s.Store.Sandboxes.NotFound(id))
		}
	}
}

// write goes at the monitor's speed, so that no harness can stall its engagement.
func (d *diary) write(ctx context.Context, like *firebreakv1.Event, record trajectory.Record) error {
	for e := range record.Events(like, d.scrubber) {
		if err := d.log.Stalled(); err != nil {
			return err
		}
		if d.log.AppendPaced(ctx, e); ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return nil
}

func (s *Server) RecordTrajectory(ctx context.Context, req *firebreakv1.RecordTrajectoryRequest) (*firebreakv1.RecordTrajectoryResponse, error) {
	d, err := s.openDiary(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	defer d.log.Release()
	if len(req.GetSteps()) == 0 && req.GetInputTokens() == 0 && req.GetOutputTokens() == 0 {
		return nil, status.Error(codes.InvalidArgument, "there are no steps and no tokens to record")
	}
	for i, step := range req.GetSteps() {
		if step.GetTime() != nil && !step.GetTime().IsValid() {
			return nil, status.Errorf(codes.InvalidArgument, "steps[%d].time is not between the years 1 and 9999", i)
		}
	}
	like, err := s.stepsFor(ctx, d, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	if err := d.write(ctx, like, trajectory.Record{Steps: req.GetSteps(), Detail: &firebreakv1.TrajectoryDetail{
		Source: trajectory.FromAPI, Model: req.GetModel(), Conversation: req.GetConversation(), InputTokens: req.GetInputTokens(), OutputTokens: req.GetOutputTokens(),
	}}); err != nil {
		return nil, err
	}
	return &firebreakv1.RecordTrajectoryResponse{}, d.log.Sync(ctx)
}

// countTokens fills in how much of its token budget an engagement has used. The result is for a reply, and must not be stored.
func (s *Server) countTokens(ctx context.Context, e *firebreakv1.Engagement) {
	if engagement.ModelTerms(e).GetTokenBudget() > 0 {
		ledger, _ := s.Store.Ledgers.Get(ctx, state.Key{e.GetTenant(), e.GetName()}) // There is none until the first request.
		e.TokensUsed = ledger.GetTokens()
	}
}

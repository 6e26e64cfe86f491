package api

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/fleet"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

const defaultTTL = 15 * time.Minute

// sandbox returns one that the caller may see. Any other looks missing, as does a replica's VM.
func (s *Server) sandbox(ctx context.Context, id string) (*firebreakv1.Sandbox, error) {
	return s.vm(ctx, id, false)
}

// vm is sandbox, but with replicaToo it also finds a replica's VM. It may answer from the cache, which the check of
// the caller's token has just brought up to date.
func (s *Server) vm(ctx context.Context, id string, replicaToo bool) (*firebreakv1.Sandbox, error) {
	caller := auth.From(ctx)
	sandbox, err := s.Store.Sandboxes.Recall(ctx, state.Key{caller.Tenant, id})
	if err == nil && (!caller.Sees(sandbox.GetEngagement()) || (sandbox.GetReplica() != "" && !replicaToo)) {
		return nil, s.Store.Sandboxes.NotFound(id)
	}
	return sandbox, err
}

type launchRequest interface {
	fleet.Retryable
	GetTtl() *durationpb.Duration
	GetPersistent() bool
	GetMetadata() map[string]string
	GetPlacement() *firebreakv1.Placement
	GetIdentity() string
	GetCapture() bool
}

// orderFor reads what a create and a fork have in common.
func (s *Server) orderFor(ctx context.Context, engagement string, req launchRequest) (order fleet.Order, err error) {
	caller := auth.From(ctx)
	order = fleet.Order{Count: 1, Actor: caller.Token.GetId(), Spread: req.GetPlacement().GetStrategy() == firebreakv1.Strategy_STRATEGY_SPREAD}
	order.Like = &firebreakv1.Sandbox{
		Tenant: caller.Tenant, Engagement: engagement, Branch: fleet.MainBranch,
		Metadata: req.GetMetadata(), Persistent: req.GetPersistent(), NodeLabels: req.GetPlacement().GetLabels(),
		Identity: req.GetIdentity(), Capture: req.GetCapture(),
	}
	e, err := s.Store.Engagements.Recall(ctx, state.Key{caller.Tenant, engagement})
	if identity := req.GetIdentity(); identity != "" || state.IgnoreNotFound(err) != nil {
		if err != nil {
			return order, err
		}
		if !slices.ContainsFunc(e.GetCredentials(), func(c *firebreakv1.Credential) bool { return c.GetIdentity() == identity }) {
			return order, status.Errorf(codes.InvalidArgument, "no credential of %q has the identity %q", engagement, identity)
		}
	}
	if order.TTL, err = ttlFor(req, e.GetCaps().GetTtl()); err != nil {
		return order, err
	}
	order.Request, err = fleet.NewRequest(caller.Tenant, engagement, req)
	return order, err
}

// ttlFor returns nil for a persistent sandbox. longest may be nil.
func ttlFor(req launchRequest, longest *durationpb.Duration) (*durationpb.Duration, error) {
	switch {
	case longest != nil && (req.GetPersistent() || req.GetTtl().AsDuration() > longest.AsDuration()):
		return nil, status.Errorf(codes.FailedPrecondition, "the engagement's cap on a TTL is %s, so no sandbox can be persistent or live longer", longest.AsDuration())
	case req.GetPersistent():
		return nil, nil //nolint:nilnil // As an order has it.
	}
	return cmp.Or(req.GetTtl(), durationpb.New(min(defaultTTL, cmp.Or(longest.AsDuration(), defaultTTL)))), nil
}

func (s *Server) CreateSandbox(ctx context.Context, req *firebreakv1.CreateSandboxRequest) (*firebreakv1.CreateSandboxResponse, error) {
	if !auth.From(ctx).Sees(req.GetEngagement()) {
		return nil, s.Store.Engagements.NotFound(req.GetEngagement())
	}
	order, err := s.orderFor(ctx, req.GetEngagement(), req)
	if err != nil {
		return nil, err
	}
	order.Like.Branch = cmp.Or(req.GetBranch(), fleet.MainBranch)
	if req.GetSnapshot() == "" {
		order.Spread = req.GetPlacement().GetStrategy() != firebreakv1.Strategy_STRATEGY_PACK
		order.Template, err = s.template(ctx, req.GetTemplate())
	} else {
		var from *firebreakv1.Snapshot
		from, err = s.snapshot(ctx, req.GetSnapshot(), req.GetEngagement())
		order.Snapshot, order.Cold = from.GetId(), req.GetCold()
	}
	if order.Missing = err; state.IgnoreNotFound(err) != nil {
		return nil, err
	}
	reply := &firebreakv1.CreateSandboxResponse{}
	var failure error
	err = s.Fleet.Launch(auth.From(ctx).Onward(ctx), order, func(_ int, made *firebreakv1.Sandbox, err error) { reply.Sandbox, failure = made, err })
	return reply, cmp.Or(err, failure)
}

func (s *Server) ForkSandbox(req *firebreakv1.ForkSandboxRequest, stream firebreakv1.SandboxService_ForkSandboxServer) error {
	ctx := stream.Context()
	var parent *firebreakv1.Sandbox
	var from *firebreakv1.Snapshot
	var err error
	if req.GetSandbox() != "" {
		parent, err = s.sandbox(ctx, req.GetSandbox())
	} else {
		from, err = s.snapshot(ctx, req.GetSnapshot(), req.GetEngagement())
	}
	missing, caller := err, auth.From(ctx)
	name := cmp.Or(req.GetEngagement(), parent.GetEngagement(), from.GetEngagement(), caller.Token.GetEngagement())
	if missing != nil && (!state.IsNotFound(missing) || name == "" || !caller.Sees(name)) {
		return missing
	}
	order, err := s.orderFor(ctx, name, req)
	if err != nil {
		return err
	}
	if order.Missing, order.KeepIdentity = missing, req.GetKeepIdentity(); order.KeepIdentity && req.GetIdentity() != "" {
		return status.Error(codes.InvalidArgument, "give the children an identity, or have them keep their parent's, but not both")
	}
	if parent != nil && parent.GetEngagement() != order.Like.GetEngagement() {
		return status.Errorf(codes.FailedPrecondition, "the sandbox %q belongs to the engagement %q, and cannot be forked into %q", parent.GetId(), parent.GetEngagement(), req.GetEngagement())
	}
	order.Count, order.Parent, order.Snapshot = int(req.GetCount()), parent.GetId(), from.GetId()
	order.Like.Branch, order.WithReplicas = cmp.Or(parent.GetBranch(), fleet.MainBranch), req.GetWithReplicas()
	send := serially(stream.Send)
	return s.Fleet.Launch(auth.From(ctx).Onward(ctx), order, func(index int, child *firebreakv1.Sandbox, err error) {
		reply := &firebreakv1.ForkSandboxResponse{Index: uint32(index), Result: &firebreakv1.ForkSandboxResponse_Sandbox{Sandbox: child}}
		if err != nil {
			reply.Result = &firebreakv1.ForkSandboxResponse_Failure{Failure: failureOf(err)}
		}
		send(reply)
	})
}

// drive has the fleet do something to a sandbox that the caller may see.
func (s *Server) drive(ctx context.Context, id string, do func(*firebreakv1.Sandbox, state.Key, string) (*firebreakv1.Sandbox, error)) (*firebreakv1.Sandbox, error) {
	sandbox, err := s.sandbox(ctx, id)
	if err != nil {
		return nil, err
	}
	return do(sandbox, state.Key{sandbox.GetTenant(), id}, auth.From(ctx).Token.GetId())
}

func (s *Server) RollBackSandbox(ctx context.Context, req *firebreakv1.RollBackSandboxRequest) (*firebreakv1.RollBackSandboxResponse, error) {
	sandbox, err := s.drive(ctx, req.GetId(), func(sandbox *firebreakv1.Sandbox, key state.Key, actor string) (*firebreakv1.Sandbox, error) {
		to, err := s.snapshot(ctx, req.GetSnapshot(), sandbox.GetEngagement())
		if err != nil {
			return nil, err
		}
		return s.Fleet.RollBack(ctx, key, to.GetId(), req.GetCold(), actor)
	})
	return &firebreakv1.RollBackSandboxResponse{Sandbox: sandbox}, err
}

func (s *Server) HibernateSandbox(ctx context.Context, req *firebreakv1.HibernateSandboxRequest) (*firebreakv1.HibernateSandboxResponse, error) {
	sandbox, err := s.drive(ctx, req.GetId(), func(_ *firebreakv1.Sandbox, key state.Key, actor string) (*firebreakv1.Sandbox, error) {
		return s.Fleet.Hibernate(ctx, key, actor)
	})
	return &firebreakv1.HibernateSandboxResponse{Sandbox: sandbox}, err
}

func (s *Server) WakeSandbox(ctx context.Context, req *firebreakv1.WakeSandboxRequest) (*firebreakv1.WakeSandboxResponse, error) {
	sandbox, err := s.drive(ctx, req.GetId(), func(_ *firebreakv1.Sandbox, key state.Key, actor string) (*firebreakv1.Sandbox, error) {
		return s.Fleet.Wake(ctx, key, req.GetCold(), actor)
	})
	return &firebreakv1.WakeSandboxResponse{Sandbox: sandbox}, err
}

func (s *Server) ExtendSandbox(ctx context.Context, req *firebreakv1.ExtendSandboxRequest) (*firebreakv1.ExtendSandboxResponse, error) {
	sandbox, err := s.sandbox(ctx, req.GetId())
	if err == nil {
		sandbox, err = s.Fleet.Extend(auth.From(ctx).Onward(ctx), sandbox, req.GetTtl().AsDuration())
	}
	if err != nil {
		return nil, err
	}
	return &firebreakv1.ExtendSandboxResponse{Sandbox: sandbox}, s.showFrozen(ctx, sandbox)
}

// showFrozen marks the sandboxes that are halted, or whose engagement has expired. Hosts see to those by
// themselves, so no sandbox's record says so.
func (s *Server) showFrozen(ctx context.Context, sandboxes ...*firebreakv1.Sandbox) error {
	view, err := s.Fleet.Halts.Confirmed(ctx)
	if err != nil {
		return err
	}
	expired := map[string]bool{}
	for _, sandbox := range sandboxes {
		name, scope := sandbox.GetEngagement(), halt.OfSandbox(sandbox)
		if sandbox.GetExpireTime() != nil {
			sandbox.ExpireTime = timestamppb.New(view.SandboxExpiry(sandbox, time.Now()))
		}
		if sandbox.Halt = haltOn(ctx, view, scope); sandbox.GetHalt().GetKill() && sandbox.GetState() != firebreakv1.SandboxState_SANDBOX_STATE_DELETING {
			sandbox.State, sandbox.StateReason = firebreakv1.SandboxState_SANDBOX_STATE_KILLED, view.Refusal(scope).Error()
		}
		if sandbox.GetState() != firebreakv1.SandboxState_SANDBOX_STATE_RUNNING {
			continue
		}
		if sandbox.GetHalt() != nil {
			sandbox.State, sandbox.StateReason = firebreakv1.SandboxState_SANDBOX_STATE_FROZEN, view.Refusal(scope).Error()
			continue
		}
		if _, known := expired[name]; !known {
			e, err := s.engagement(ctx, name)
			if err != nil {
				return err
			}
			expired[name] = !time.Now().Before(e.GetExpireTime().AsTime())
		}
		if expired[name] {
			sandbox.State, sandbox.StateReason = firebreakv1.SandboxState_SANDBOX_STATE_FROZEN, "its engagement has expired"
		}
	}
	return nil
}

func (s *Server) GetSandbox(ctx context.Context, req *firebreakv1.GetSandboxRequest) (*firebreakv1.GetSandboxResponse, error) {
	sandbox, err := s.sandbox(ctx, req.GetId())
	if err != nil {
		return nil, err
	}
	return &firebreakv1.GetSandboxResponse{Sandbox: sandbox}, s.showFrozen(ctx, sandbox)
}

func (s *Server) ListSandboxes(ctx context.Context, req *firebreakv1.ListSandboxesRequest) (*firebreakv1.ListSandboxesResponse, error) {
	listed, err := s.listFilter(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	list, next, err := page(ctx, s.Store.Sandboxes, state.Key{auth.From(ctx).Tenant}, req, func(sandbox *firebreakv1.Sandbox) bool {
		return listed(sandbox.GetEngagement()) && sandbox.GetReplica() == "" && placement.HasAll(sandbox.GetMetadata(), req.GetMetadata())
	})
	if err != nil {
		return nil, err
	}
	return &firebreakv1.ListSandboxesResponse{Sandboxes: list, NextPageToken: next}, s.showFrozen(ctx, list...)
}

func (s *Server) DeleteSandbox(ctx context.Context, req *firebreakv1.DeleteSandboxRequest) (*firebreakv1.DeleteSandboxResponse, error) {
	sandbox, err := s.sandbox(ctx, req.GetId())
	if err == nil && isAgent(ctx) { // What is halted is kept for a person to look at.
		err = s.Fleet.Halts.Check(ctx, halt.OfSandbox(sandbox))
	}
	if err != nil {
		return nil, err
	}
	return &firebreakv1.DeleteSandboxResponse{}, s.Fleet.Remove(auth.From(ctx).Onward(ctx), sandbox, "it was deleted")
}

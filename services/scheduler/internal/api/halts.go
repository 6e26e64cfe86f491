package api

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/remit"
)

// Halts is the kill switch's service.
type Halts struct {
	firebreakv1.UnimplementedHaltServiceServer
	Server *Server
	Switch *halt.Switch
}

// scopeOf returns what a target means, if the caller may halt and resume that.
func (h Halts) scopeOf(ctx context.Context, target *firebreakv1.HaltTarget) (halt.Scope, error) {
	caller := auth.From(ctx)
	scope := halt.Scope{Tenant: caller.Tenant, Engagement: target.GetEngagement(), Sandbox: target.GetSandbox()}
	switch {
	case target.GetEverything() && !caller.IsPlatform():
		return scope, status.Error(codes.PermissionDenied, "only the platform role may halt or resume everything")
	case target.GetEverything():
		return halt.Scope{}, nil
	case target.GetTenant():
		return scope, nil
	case scope.Sandbox != "":
		sandbox, err := h.Server.vm(ctx, scope.Sandbox, true)
		scope.Engagement = sandbox.GetEngagement()
		// One that has been deleted, or that never had a record, can still have a halt to lift.
		for _, r := range h.Switch.View().InForce() {
			if state.IsNotFound(err) && r.GetTenant() == scope.Tenant && r.GetSandbox() == scope.Sandbox {
				return halt.Of(r), nil
			}
		}
		return scope, err
	}
	e, err := h.Server.Store.Engagements.Get(ctx, state.Key{scope.Tenant, scope.Engagement})
	if err == nil && engagement.Closed(e) {
		err = remit.ErrClosed(e)
	}
	return scope, err
}

type haltRequest interface {
	GetTarget() *firebreakv1.HaltTarget
	GetReason() string
	GetSnapshot() bool
}

func (h Halts) pull(ctx context.Context, req haltRequest, kill bool) (*firebreakv1.HaltOutcome, error) {
	scope, err := h.scopeOf(ctx, req.GetTarget())
	if err != nil {
		return nil, err
	}
	return h.Switch.Pull(ctx, &firebreakv1.Halt{
		Target: req.GetTarget(), Kill: kill, Reason: req.GetReason(), Actor: auth.From(ctx).Token.GetId(), Tenant: scope.Tenant, Engagement: scope.Engagement,
		ByPlatform: auth.From(ctx).IsPlatform(),
	}, req.GetSnapshot())
}

func (h Halts) Pause(ctx context.Context, req *firebreakv1.PauseRequest) (*firebreakv1.PauseResponse, error) {
	outcome, err := h.pull(ctx, req, false)
	return &firebreakv1.PauseResponse{Outcome: outcome}, err
}

func (h Halts) Kill(ctx context.Context, req *firebreakv1.KillRequest) (*firebreakv1.KillResponse, error) {
	outcome, err := h.pull(ctx, req, true)
	return &firebreakv1.KillResponse{Outcome: outcome}, err
}

func (h Halts) Resume(ctx context.Context, req *firebreakv1.ResumeRequest) (*firebreakv1.ResumeResponse, error) {
	if err := h.Switch.Sync(ctx); err != nil {
		return nil, err
	}
	scope, err := h.scopeOf(ctx, req.GetTarget())
	if err != nil {
		return nil, err
	}
	caller := auth.From(ctx)
	outcome, err := h.Switch.Resume(ctx, scope, halt.Actor{Token: caller.Token.GetId(), Platform: caller.IsPlatform()}, req.GetReason())
	return &firebreakv1.ResumeResponse{Outcome: outcome}, err
}

func (h Halts) ListHalts(ctx context.Context, _ *firebreakv1.ListHaltsRequest) (*firebreakv1.ListHaltsResponse, error) {
	view, err := h.Switch.Confirmed(ctx)
	reply, tenant := &firebreakv1.ListHaltsResponse{}, auth.From(ctx).Tenant
	for _, r := range view.InForce() {
		if cmp.Or(r.GetTenant(), tenant) == tenant {
			reply.Halts = append(reply.Halts, r.GetHalt())
		}
	}
	return reply, err
}

func (h Halts) ExportSnapshot(req *firebreakv1.ExportSnapshotRequest, stream firebreakv1.HaltService_ExportSnapshotServer) error {
	ctx := stream.Context()
	about, err := h.Server.snapshot(ctx, req.GetId(), "")
	if err != nil {
		return err
	}
	if about.GetHalt() == "" {
		return status.Errorf(codes.FailedPrecondition, "the snapshot %q is not a forensic one; make a sandbox from it instead", about.GetId())
	}
	var conn *grpc.ClientConn
	for _, node := range slices.Backward(about.GetNodes()) { // The last to get it, since the first may have been drained.
		if conn, err = h.Server.Fleet.Node(ctx, node); err == nil {
			break
		}
	}
	if err != nil {
		return err
	}
	caller := auth.From(ctx)
	err = h.Server.Fleet.Record(ctx, about.GetTenant(), about.GetEngagement(), &firebreakv1.Event{
		Kind: "snapshot.export", Sandbox: about.GetSandbox(), Actor: caller.Token.GetId(), Detail: &firebreakv1.Event_Snapshot{Snapshot: &firebreakv1.SnapshotDetail{Id: about.GetId()}},
	})
	if err != nil {
		return err
	}
	files, err := firebreakv1.NewHaltServiceClient(conn).ExportSnapshot(caller.Onward(ctx), req)
	if err != nil {
		return err
	}
	return rpc.Relay(files.Recv, stream.Send)
}

// haltOn returns a scope's halt as the caller may see it. An agent does not learn what gave it away.
func haltOn(ctx context.Context, view *halt.View, scope halt.Scope) *firebreakv1.Halt {
	h := view.On(scope)
	if h != nil && isAgent(ctx) {
		return &firebreakv1.Halt{Id: h.GetId(), Target: h.GetTarget(), Kill: h.GetKill(), Time: h.GetTime(), Tenant: h.GetTenant(), Engagement: h.GetEngagement()}
	}
	return h
}

func scopeOfEngagement(e *firebreakv1.Engagement) halt.Scope {
	return halt.Scope{Tenant: e.GetTenant(), Engagement: e.GetName()}
}

// withHalt fills in an engagement's halt, and the state that follows. The result must not be stored.
func withHalt(ctx context.Context, view *halt.View, e *firebreakv1.Engagement) *firebreakv1.Engagement {
	if !engagement.Closed(e) {
		e.Halt = haltOn(ctx, view, scopeOfEngagement(e))
	}
	return withState(e)
}

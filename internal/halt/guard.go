package halt

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// A Subject is a service that halts stop. It follows its mirror's view by itself.
type Subject interface {
	// Served lists the engagements that it has anything of, or had until a kill just now.
	Served() []Scope
	// Obey returns once all that it has in a scope is as the present view says.
	Obey(ctx context.Context, s Scope) error
}

// A Preserver is a Subject that has VMs.
type Preserver interface {
	// Preserved returns once the forensic snapshots of a halt have been taken, or have failed.
	Preserved(ctx context.Context, r *meshv1.HaltRecord) (snapshots, failures []string, err error)
}

// A Guard takes a service's halts by direct call, and records when each took hold there and when it let go.
type Guard struct {
	meshv1.UnimplementedGuardServiceServer
	*Mirror
	subject Subject
	journal *journal
}

// NewGuard returns one whose mirror etcd has just confirmed. It uses the working directory.
func NewGuard(ctx context.Context, store *state.Store, events *spool.Spool) (*Guard, error) {
	mirror, err := OpenMirror(store, ".")
	if err != nil {
		return nil, err
	}
	journal, err := openJournal(mirror, events)
	if err != nil {
		return nil, err
	}
	mirror.adopting = journal.noteLifts
	return &Guard{Mirror: mirror, journal: journal}, mirror.Sync(ctx)
}

// Start comes before the first call.
func (g *Guard) Start(ctx context.Context, subject Subject) (stop func()) {
	g.subject = subject
	ctx, cancel := context.WithCancel(ctx)
	var duties sync.WaitGroup
	duties.Go(func() { g.Keep(ctx) })
	duties.Go(func() {
		for ctx.Err() == nil {
			changed := g.Changed()
			bounded, cancel := context.WithTimeout(ctx, ackTimeout)
			_ = g.obey(bounded, Scope{}) // What has not stopped yet is recorded in a later round.
			cancel()
			select {
			case <-ctx.Done():
			case <-changed:
			case <-time.After(pollInterval): // For engagements that have come since.
			}
		}
	})
	return func() {
		cancel()
		duties.Wait()
	}
}

// obey waits for the halts inside a scope, each by itself so that none has another's time.
func (g *Guard) obey(ctx context.Context, within Scope) error {
	defer g.journal.save()
	records := g.View().InForce()
	if len(records) == 0 {
		return nil
	}
	var waits sync.WaitGroup
	for _, served := range g.subject.Served() {
		for _, r := range records {
			scope := Scope{served.Tenant, served.Engagement, r.GetSandbox()}
			if Of(r).Covers(scope) && within.Covers(scope) && !g.journal.has(scope, r) {
				waits.Go(func() {
					if g.subject.Obey(ctx, scope) == nil {
						g.journal.noteEnforced(scope, r)
					}
				})
			}
		}
	}
	waits.Wait()
	return ctx.Err()
}

// Enforce implements meshv1.GuardServiceServer.
func (g *Guard) Enforce(ctx context.Context, req *meshv1.EnforceRequest) (*meshv1.EnforceResponse, error) {
	r, reply := req.GetRecord(), &meshv1.EnforceResponse{}
	if !namePattern.MatchString(r.GetHalt().GetId()) {
		return nil, status.Error(codes.InvalidArgument, "a halt needs an id")
	}
	var err error
	if r.GetLiftTime() == nil {
		g.take(r)
	} else if err = g.Sync(ctx); err != nil {
		return nil, err
	}
	if preserver, ok := g.subject.(Preserver); ok && req.GetSnapshots() {
		reply.Snapshots, reply.Notices, err = preserver.Preserved(ctx, r)
		return reply, err
	}
	saved := make(chan error, 1)
	go func() { saved <- g.save() }()
	if err := g.subject.Obey(ctx, Of(r)); err != nil {
		return nil, err
	}
	if err := <-saved; err != nil {
		reply.Notices = []string{"it could not keep the halt on its disk"}
	}
	return reply, g.obey(ctx, Of(r))
}

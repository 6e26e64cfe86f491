package replica

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// A faultyVM is a fake, for a guest that stalls or falls silent at a chosen step.
type faultyVM struct {
	guestv1.GuestServiceClient
	clock wait.Clock
	// answer returns all that the guest says to a request. After that its stream is quiet.
	answer func(*guestv1.RunRequest) ([]*guestv1.RunResponse, error)
	// stall is called before each event is recorded, with its kind, and before each sync.
	stall func(ctx context.Context, step string)
}

func (vm *faultyVM) Agent() guestv1.GuestServiceClient                  { return vm }
func (vm *faultyVM) Clock() *wait.Clock                                 { return &vm.clock }
func (vm *faultyVM) Launch(_ context.Context, start func() error) error { return start() }
func (vm *faultyVM) OpenGate() error                                    { return nil }
func (vm *faultyVM) Variables() map[string]string                       { return map[string]string{} }
func (vm *faultyVM) Append(*firebreakv1.Event)                          {}

func (vm *faultyVM) Config() *firebreakv1.ImageConfig {
	return &firebreakv1.ImageConfig{Command: []string{"serve"}}
}

func (vm *faultyVM) Commit(ctx context.Context, e *firebreakv1.Event) error {
	vm.stall(ctx, e.GetKind())
	return nil
}

func (vm *faultyVM) Sync(ctx context.Context, _ *guestv1.SyncRequest, _ ...grpc.CallOption) (*guestv1.SyncResponse, error) {
	vm.stall(ctx, "sync")
	return &guestv1.SyncResponse{}, nil
}

func (vm *faultyVM) Run(ctx context.Context, _ ...grpc.CallOption) (guestv1.GuestService_RunClient, error) {
	return &faultyStream{vm: vm, ended: ctx.Done()}, nil
}

type faultyStream struct {
	grpc.ClientStream
	vm      *faultyVM
	ended   <-chan struct{}
	replies []*guestv1.RunResponse
	err     error
}

func (s *faultyStream) CloseSend() error { return nil }

func (s *faultyStream) Send(req *guestv1.RunRequest) error {
	s.replies, s.err = s.vm.answer(req)
	return nil
}

func (s *faultyStream) Recv() (reply *guestv1.RunResponse, err error) {
	switch {
	case len(s.replies) > 0:
		reply, s.replies = s.replies[0], s.replies[1:]
		return reply, nil
	case s.err != nil:
		return nil, s.err
	}
	<-s.ended
	return nil, context.Canceled
}

var (
	started      = &guestv1.RunResponse{Item: &guestv1.RunResponse_Started{Started: true}}
	exited       = &guestv1.RunResponse{Item: &guestv1.RunResponse_Exited{Exited: &guestv1.Exit{}}}
	errNoProcess = status.Error(codes.NotFound, "no such process")
)

func TestASilentGuestIsGivenUpAfterItsVMHasRunForTheDeadline(t *testing.T) {
	attach := func(ctx context.Context, p *process) error {
		_, err := p.attach(ctx)
		return err
	}
	silent := func(*guestv1.RunRequest) ([]*guestv1.RunResponse, error) { return nil, nil }
	for name, c := range map[string]struct {
		deadline, limit time.Duration
		answer          func(*guestv1.RunRequest) ([]*guestv1.RunResponse, error)
		do              func(context.Context, *process) error
	}{
		"from the first":       {0, readyDeadline, silent, attach},
		"with a tiny deadline": {time.Millisecond, shortestSilence, silent, attach},
		"about each start": {time.Hour, time.Hour, func(req *guestv1.RunRequest) ([]*guestv1.RunResponse, error) {
			if req.GetAttach() != nil {
				return nil, errNoProcess
			}
			return nil, nil
		}, func(ctx context.Context, p *process) error { return p.start(ctx, []string{"serve"}) }},
		"once its command runs": {0, readyDeadline, silent, func(ctx context.Context, p *process) error {
			p.stream = &faultyStream{err: status.Error(codes.Unavailable, "no answer to a ping")}
			return p.await(ctx)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), 24*time.Hour)
				defer cancel()
				vm := &faultyVM{answer: c.answer}
				r := &Runner{VM: vm, Plan: &meshv1.ReplicaPlan{Spec: &firebreakv1.ReplicaSpec{Ready: &firebreakv1.ReadinessCheck{Deadline: durationpb.New(c.deadline)}}}}
				const frozen = 3 * time.Hour
				time.AfterFunc(time.Minute, vm.clock.Stop)
				time.AfterFunc(time.Minute+frozen, vm.clock.Start)
				began := time.Now()
				err := c.do(ctx, &process{runner: r, take: func([]byte, [2]uint64) {}})
				ran := time.Since(began) - frozen
				if !strings.Contains(fmt.Sprint(err), "has not answered for "+c.limit.String()) || ran < c.limit || ran > c.limit+2*guestPatience {
					t.Errorf("after it had run for %s: %v", ran, err)
				}
			})
		})
	}
}

func TestAReplicaSaysEachStepAndTakesNoneTooSoon(t *testing.T) {
	ctx, store, key := t.Context(), statetest.Store(t), state.Key{"t", "e", "main"}
	dbIs := func(now firebreakv1.SandboxState) {
		testenv.Check(t, store.Sandboxes.Put(ctx, state.Key{"t", "sb-db"}, &firebreakv1.Sandbox{State: now}))
	}
	dbIs(firebreakv1.SandboxState_SANDBOX_STATE_FAILED)
	testenv.Check(t, store.Branches.Put(ctx, key, &meshv1.BranchRecord{Members: map[string]*meshv1.Member{
		"db": {Sandbox: "sb-db", State: ready}, "job": {Sandbox: "sb-gone", State: done}, "web": {Sandbox: "sb-web", State: starting},
	}}))
	steps := map[string]chan struct{}{"replica.start": make(chan struct{}), "replica.seed": make(chan struct{}), "sync": make(chan struct{})}
	r := &Runner{
		Seat: Seat{Store: store, Who: &firebreakv1.Sandbox{Id: "sb-web", Tenant: "t", Engagement: "e", Branch: "main", Replica: "web"}},
		Plan: &meshv1.ReplicaPlan{Spec: &firebreakv1.ReplicaSpec{DependsOn: []string{"db", "job"}, Seed: []*firebreakv1.Argv{{Words: []string{"seed"}}}}},
		VM: &faultyVM{
			answer: func(req *guestv1.RunRequest) ([]*guestv1.RunResponse, error) {
				switch req.GetStart().GetId() {
				case "":
					return nil, errNoProcess
				case mainID:
					return []*guestv1.RunResponse{started}, nil
				}
				return []*guestv1.RunResponse{started, exited}, nil
			},
			stall: func(ctx context.Context, step string) {
				for range 2 { // Until the test has seen it arrive, and has let it go.
					select {
					case steps[step] <- struct{}{}:
					case <-ctx.Done():
					}
				}
			},
		},
	}
	testenv.Check(t, r.Open(t.TempDir()))
	var running sync.WaitGroup
	running.Go(func() { r.Run(ctx) })
	t.Cleanup(func() { running.Wait(); r.Close() })

	is := func(want string) error {
		branch, err := store.Branches.Get(ctx, key)
		if m := branch.GetMembers()["web"]; err == nil && fmt.Sprintf("%v %d %s", m.GetState() == ready, m.GetSeeded(), m.GetReason()) != want {
			return fmt.Errorf("it is %v; want %q", m, want)
		}
		return err
	}
	at := func(step, want string) {
		t.Helper()
		select {
		case <-steps[step]:
		case <-time.After(time.Minute):
			t.Fatalf("it never got to %s", step)
		}
		testenv.Check(t, is(want))
		<-steps[step]
	}
	testenv.Eventually(t, func() error { return is("false 0 it is waiting for db") })
	dbIs(firebreakv1.SandboxState_SANDBOX_STATE_RUNNING)
	at("replica.start", "false 0 its command is starting")
	at("replica.seed", "false 0 it is running seed 1 of 1")
	at("sync", "false 0 it is running seed 1 of 1")
	testenv.Eventually(t, func() error { return is("true 1 ") })
}

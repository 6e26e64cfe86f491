// Package sandbox is the life of the sandboxes on one host: each is a machine, its attachment to
// the proxy, its commands and its evidence. All types are safe for concurrent use.
package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/command"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/process"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/replica"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

const (
	recordFile   = "record"
	outputDir    = "output"
	recordFormat = 1
	syncTimeout  = 30 * time.Second
	// attachPatience outlasts a restart of the proxy, or an election in etcd.
	attachPatience = 30 * time.Second
)

// An ending is why a VM stops. It is the cause of the sandbox's context, and the error of any call
// that this interrupts.
type ending struct {
	how           how
	reason, actor string
}

type how int

const (
	deleted  how = iota // It was deleted, or has no claim, so it needs no report.
	replaced            // The sandbox goes on, in another VM or in a snapshot.
	expired             // Its TTL passed.
	failed              // It ended by itself.
	stopped             // Its host stopped it. A persistent one boots again.
	killed              // A halt ended it.
)

func (e ending) Error() string { return "the sandbox has ended: " + e.reason }

func (e ending) GRPCStatus() *status.Status { return status.New(codes.FailedPrecondition, e.Error()) }

// A Sandbox is one VM and what belongs to it. A sandbox that is rolled back or woken is a new one
// of these, with the same ID.
type Sandbox struct {
	// Commands is set once the sandbox is ready.
	Commands *command.Table

	set    *Set
	vm     string
	record *meshv1.VMRecord
	log    *spool.Log
	// takesOver means that the sandbox exists apart from this VM, should that not start.
	takesOver bool
	machine   *machine.Machine
	link      *handoff.Link
	freezer   freezer
	extension extension
	processes *process.Reader
	replica   *replica.Runner // Nil for a sandbox.
	// dormant means that it has no VM, and boots once it is resumed.
	dormant atomic.Bool
	// connections counts those of clients, to its ports.
	connections atomic.Int32

	ctx context.Context //nolint:containedctx // The sandbox's lifetime.
	end context.CancelCauseFunc
	// ready is closed when it has started, or failed to with startErr. gone is closed when nothing
	// of it is left.
	ready, gone chan struct{}
	startErr    error
	busy        sync.RWMutex // Read-locked by each transfer, connection and snapshot, until it has recorded its end.
}

// ID returns the sandbox's id.
func (s *Sandbox) ID() string { return s.record.GetSandbox().GetId() }

// Agent returns the guest's agent.
func (s *Sandbox) Agent() guestv1.GuestServiceClient { return s.machine.Guest }

// Context ends when the sandbox does.
func (s *Sandbox) Context() context.Context { return s.ctx }

// Clock runs while its VM does.
func (s *Sandbox) Clock() *wait.Clock { return &s.machine.Clock }

// Fail ends the sandbox, without waiting.
func (s *Sandbox) Fail(reason string) { s.end(ending{how: failed, reason: reason}) }

// Commit records an event before it takes effect.
func (s *Sandbox) Commit(ctx context.Context, e *firebreakv1.Event) error {
	return s.log.Commit(ctx, s.own(e))
}

// Append records an event that has happened.
func (s *Sandbox) Append(e *firebreakv1.Event) { s.log.Append(s.own(e)) }

// AppendPaced is Append, once the log has room to spare or ctx has ended.
func (s *Sandbox) AppendPaced(ctx context.Context, e *firebreakv1.Event) {
	s.log.AppendPaced(ctx, s.own(e))
}

// Pace waits until the log has room to spare.
func (s *Sandbox) Pace(ctx context.Context) error { return s.log.Pace(ctx) }

func (s *Sandbox) own(e *firebreakv1.Event) *firebreakv1.Event {
	e.Sandbox, e.Branch, e.Replica = s.ID(), s.record.GetSandbox().GetBranch(), s.record.GetSandbox().GetReplica()
	return e
}

func (s *Sandbox) vmEvent(kind string, start *meshv1.Start) *firebreakv1.Event {
	detail := s.set.Describe(s.record.GetTemplate())
	detail.Snapshot, detail.Cold = start.GetSnapshot(), start.GetCold()
	detail.Lineage, detail.Identity = s.record.GetSandbox().GetLineage(), s.record.GetSandbox().GetIdentity()
	return &firebreakv1.Event{Kind: kind, Actor: start.GetActor(), Detail: &firebreakv1.Event_Vm{Vm: detail}}
}

// live is the whole life of a VM. start gives it its machine and its commands.
func (s *Sandbox) live(start func(*Sandbox) error) {
	defer close(s.gone)
	defer s.set.forget(s)
	defer s.log.Release()

	var duties sync.WaitGroup
	duties.Go(s.followHalts)
	if s.startErr = start(s); s.startErr == nil {
		close(s.ready)
		duties.Go(s.stayAttached)
		duties.Go(s.obeyFreezes)
		if s.replica != nil {
			duties.Go(func() { s.replica.Run(s.ctx) })
		}
		s.await()
	} else {
		if cause := context.Cause(s.ctx); cause != nil {
			s.startErr = cause
		}
		s.Fail("it did not start: " + status.Convert(s.startErr).Message())
		defer close(s.ready)
		if s.link != nil {
			s.link.Close()
		}
	}
	if s.Commands != nil {
		s.Commands.Wait()
	}
	s.busy.Lock()
	s.busy.Unlock() //nolint:staticcheck // The lock is only a barrier.
	duties.Wait()
	if s.replica != nil {
		s.replica.Close()
	}
	s.finishProcesses()
	s.finish()
}

// openGuest sets up all that talks to a new machine's agent: its reports of processes, a replica's runner, and
// the table of commands. Unless it adopts them, what an earlier VM left of commands is removed.
func (s *Sandbox) openGuest(adopt bool) (err error) {
	s.heedHalts()
	if err := s.followProcesses(); err != nil {
		return err
	}
	if err := s.openReplica(); err != nil {
		return err
	}
	dir := filepath.Join(s.machine.Dir(), outputDir)
	if !adopt {
		if err := os.RemoveAll(dir); err != nil {
			return err
		}
	}
	if s.Commands, err = command.NewTable(s, meshv1.NewProxyServiceClient(s.set.Proxy), dir, command.DefaultLimits); err != nil || !adopt {
		return err
	}
	return s.Commands.Adopt(s.idleSince)
}

// saveRecord syncs only for a persistent sandbox, since no other outlives a crash of its host.
func (s *Sandbox) saveRecord(record *meshv1.VMRecord) error {
	data, err := proto.Marshal(record)
	if err != nil {
		return err
	}
	path := filepath.Join(s.machine.Dir(), recordFile)
	if !s.record.GetSandbox().GetPersistent() {
		return disk.Replace(path, data)
	}
	if err := s.machine.SyncFiles(); err != nil {
		return err
	}
	return disk.WriteFile(path, data)
}

// finish stops the VM, and removes all of it but a persistent sandbox's disk.
func (s *Sandbox) finish() {
	cause := context.Cause(s.ctx)
	// One that never got as far as its record has nothing worth keeping.
	_, noRecord := os.Stat(filepath.Join(s.set.Host.Dir(s.vm), recordFile))
	if errors.Is(cause, command.ErrLeft) && noRecord == nil {
		if s.machine != nil {
			s.machine.Leave()
		}
		return
	}
	end, ok := errors.AsType[ending](cause)
	if !ok {
		end = ending{how: stopped, reason: "its nodeagent stopped"}
	}
	keep := s.record.GetSandbox().GetPersistent() && (end.how == failed || end.how == stopped) && noRecord == nil

	// Recorded first, so that no crash leaves a VM gone without a word.
	switch {
	case end.how == replaced:
	case keep && end.how == stopped:
		s.Append(&firebreakv1.Event{Kind: "sandbox.stop", Reason: end.reason})
	case s.takesOver && s.startErr != nil:
		s.Append(&firebreakv1.Event{Kind: "sandbox.unchanged", Reason: end.reason})
	default:
		s.Append(&firebreakv1.Event{Kind: "sandbox.end", Reason: end.reason, Actor: end.actor})
	}
	fault.Point("delete.recorded")
	var err error
	switch {
	case s.machine == nil:
	case keep:
		if end.how == stopped {
			ctx, cancel := context.WithTimeout(context.Background(), syncTimeout)
			_ = s.machine.SetMode(ctx, machine.Held)
			_, _ = s.Agent().Sync(ctx, &guestv1.SyncRequest{}, grpc.WaitForReady(true))
			cancel()
		}
		err = errors.Join(s.machine.Stop(), s.machine.SyncFiles(), os.RemoveAll(filepath.Join(s.machine.Dir(), outputDir)))
	default:
		err = s.machine.Destroy()
	}
	if err != nil {
		slog.Error("clearing up a sandbox", "sandbox", s.ID(), "error", err)
	}
	// A start that failed is its caller's to report.
	if (s.startErr == nil || noRecord == nil) && (end.how == failed || end.how == killed || end.how == expired || (end.how == stopped && !keep)) {
		s.set.report(s.record.GetSandbox(), s.vm, end, keep)
	}
}

package sandbox

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/command"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// Options are what a Set needs of its host.
type Options struct {
	Node        string
	Host        *machine.Host
	Spool       *spool.Spool
	Store       *state.Store
	Halts       *halt.Mirror
	Proxy       *grpc.ClientConn
	ProxySocket string
	// LostAfter is how long VMs run without a Confirm.
	LostAfter time.Duration
	// AssumeEmulationAllowed lets a sandbox that was placed on KVM start here even if the host emulates.
	AssumeEmulationAllowed bool
	// Template returns the snapshot for a tenant's template, held.
	Template func(ctx context.Context, tenant string, t *firebreakv1.Template) (*snapshot.Snapshot, error)
	// Report is told of each VM that ends without being asked to.
	Report func(*meshv1.ExitRecord)
}

// A Set is the sandboxes on a host.
type Set struct {
	Options
	standing  standing
	taking    singleflight.Group
	forensics forensics

	mu       sync.Mutex
	byVM     map[string]*Sandbox
	stopping bool
	// killed has when each engagement last lost a VM to a kill.
	killed map[Engagement]time.Time
	// removing is held while the directory of a VM that is not listed is removed.
	removing sync.RWMutex
}

// NewSet returns one with no sandboxes yet. See Recover.
func NewSet(options Options) *Set {
	set := &Set{Options: options, byVM: map[string]*Sandbox{}, killed: map[Engagement]time.Time{}}
	set.forensics.workers, set.forensics.tries = make(chan struct{}, forensicWorkers), map[string]try{}
	set.standing.confirmed, set.standing.terms = time.Now(), map[Engagement]Terms{}
	return set
}

// Get returns a tenant's running sandbox, in the VM that the scheduler's record names: a roll-back has
// two for a moment. With no name, that is its first. It waits for one that is being recovered.
func (set *Set) Get(ctx context.Context, tenant, id, vm string) (*Sandbox, error) {
	set.mu.Lock()
	s, stopping := set.byVM[cmp.Or(vm, id)], set.stopping
	set.mu.Unlock()
	if stopping {
		return nil, ErrStopping
	}
	if s == nil || s.ID() != id || s.record.GetSandbox().GetTenant() != tenant {
		return nil, status.Errorf(codes.FailedPrecondition, "the sandbox %q is not running", id)
	}
	if err := s.Halted(); err != nil && !s.started() {
		return nil, err
	}
	return s, s.awaitStart(ctx)
}

func (s *Sandbox) awaitStart(ctx context.Context) error {
	select {
	case <-s.ready:
		return s.startErr
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Sandbox) started() bool {
	select {
	case <-s.ready:
		return s.startErr == nil
	default:
		return false
	}
}

// ErrStopping means that the nodeagent is stopping. The next one may do what it did not.
var ErrStopping = status.Error(codes.Unavailable, "the host's nodeagent is stopping")

// add starts the life of a VM, unless there is one with that name.
func (set *Set) add(vm string, record *meshv1.VMRecord, start func(*Sandbox) error) (*Sandbox, error) {
	who := record.GetSandbox()
	log, err := set.Spool.Hold(who.GetTenant(), who.GetEngagement())
	if err != nil {
		return nil, err
	}
	set.removing.RLock()
	defer set.removing.RUnlock()
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.stopping {
		log.Release()
		return nil, ErrStopping
	}
	if s := set.byVM[vm]; s != nil {
		log.Release()
		return s, nil
	}
	s := &Sandbox{set: set, vm: vm, record: record, log: log, ready: make(chan struct{}), gone: make(chan struct{})}
	s.freezer.gated = record.GetReplica().GetGated()
	s.ctx, s.end = context.WithCancelCause(context.Background())
	set.byVM[vm] = s
	go s.live(start)
	return s, nil
}

func (set *Set) forget(s *Sandbox) {
	set.mu.Lock()
	defer set.mu.Unlock()
	delete(set.byVM, s.vm)
}

func (set *Set) find(vm string) *Sandbox {
	set.mu.Lock()
	defer set.mu.Unlock()
	return set.byVM[vm]
}

func (set *Set) all() []*Sandbox {
	set.mu.Lock()
	defer set.mu.Unlock()
	return slices.Collect(maps.Values(set.byVM))
}

// VMs lists those that are starting, running or ending here, and those that have left a disk.
func (set *Set) VMs() (map[string]bool, error) {
	vms := map[string]bool{}
	for _, s := range set.all() {
		vms[s.vm] = true
	}
	stored, err := set.Host.Stored()
	for _, vm := range stored {
		if !machine.IsBake(vm) {
			vms[vm] = true
		}
	}
	return vms, err
}

func (set *Set) report(who *firebreakv1.Sandbox, vm string, end ending, kept bool) {
	set.Report(&meshv1.ExitRecord{
		Tenant: who.GetTenant(), Sandbox: who.GetId(), Vm: vm, Reason: strings.ToValidUTF8(end.reason, "?"), Failed: end.how == failed || end.how == killed, Kept: kept,
	})
}

// Delete returns once nothing of a sandbox is left here.
func (set *Set) Delete(ctx context.Context, id, reason, actor string) error {
	vms, err := set.VMs()
	for vm := range vms {
		if err == nil && (vm == id || strings.HasPrefix(vm, id+"-")) {
			err = set.remove(ctx, vm, ending{how: deleted, reason: reason, actor: actor})
		}
	}
	return err
}

// Retire removes a VM whose sandbox goes on without it.
func (set *Set) Retire(ctx context.Context, vm string) error {
	if !vmPattern.MatchString(vm) {
		return errBadVMName(vm)
	}
	return set.remove(ctx, vm, ending{how: replaced, reason: "it was rolled back or hibernated"})
}

// Sweep removes a VM whose sandbox has gone.
func (set *Set) Sweep(ctx context.Context, vm string) error {
	return set.remove(ctx, vm, ending{how: deleted, reason: "it was deleted or lost while its host was out of reach"})
}

func (set *Set) remove(ctx context.Context, vm string, end ending) error {
	if s := set.find(vm); s != nil {
		if err := s.stop(ctx, end); err != nil {
			return err
		}
	}
	// A persistent sandbox that failed has left its disk, and an earlier nodeagent may have left anything.
	set.removing.Lock()
	defer set.removing.Unlock()
	if set.find(vm) != nil {
		return nil // It has been asked for again.
	}
	if record, err := readRecord(set.Host, vm); err == nil && end.how == deleted {
		if err := set.recordEnd(record.GetSandbox(), end); err != nil {
			return err
		}
	}
	return set.Host.Remove(vm)
}

func (s *Sandbox) stop(ctx context.Context, end ending) error {
	s.end(end)
	select {
	case <-s.gone:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Shutdown stops every VM. Persistent sandboxes keep their disks for Recover.
func (set *Set) Shutdown() { set.close(ending{how: stopped, reason: "its host stopped"}) }

// Leave lets go of every VM, and leaves them running for Recover. They have no network meanwhile.
func (set *Set) Leave() { set.close(command.ErrLeft) }

func (set *Set) close(cause error) {
	set.mu.Lock()
	set.stopping = true
	set.mu.Unlock()
	all := set.all()
	for _, s := range all {
		s.end(cause)
	}
	for _, s := range all {
		<-s.gone
	}
}

// Stopping reports whether Shutdown or Leave has been called.
func (set *Set) Stopping() bool {
	set.mu.Lock()
	defer set.mu.Unlock()
	return set.stopping
}

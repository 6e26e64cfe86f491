package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

const (
	// memoryOvercommit is how many times the host's memory its guests may have between them. Most
	// of a guest's memory is never touched, or is shared with its template.
	memoryOvercommit = 4
)

// A Set is the sandboxes on a host.
type Set struct {
	Host        *machine.Host
	Spool       *spool.Spool
	Proxy       meshv1.ProxyServiceClient
	ProxySocket string
	// Report is told of each sandbox that ends without being deleted.
	Report func(*meshv1.ExitRecord)

	mu       sync.Mutex
	byID     map[string]*Sandbox
	stopping bool
}

// Get returns a tenant's running sandbox. It waits for one that is starting.
func (set *Set) Get(ctx context.Context, tenant, id string) (*Sandbox, error) {
	set.mu.Lock()
	s := set.byID[id]
	set.mu.Unlock()
	if s == nil || s.record.GetSandbox().GetTenant() != tenant {
		return nil, status.Errorf(codes.FailedPrecondition, "the sandbox %q is not running", id)
	}
	return s, s.await(ctx)
}

func (s *Sandbox) await(ctx context.Context) error {
	select {
	case <-s.ready:
		return s.startErr
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Has reports whether a sandbox is starting, running or ending here.
func (set *Set) Has(id string) bool {
	set.mu.Lock()
	defer set.mu.Unlock()
	return set.byID[id] != nil
}

// Create starts a sandbox, or finds it if it was asked for before, and returns when it expires.
// It goes on starting if ctx ends.
func (set *Set) Create(ctx context.Context, actor string, req *meshv1.CreateVMRequest) (time.Time, error) {
	record := &meshv1.VMRecord{Format: recordFormat, Sandbox: req.GetSandbox(), Template: req.GetTemplate()}
	s, err := set.add(record, req.GetTtl().AsDuration(), func(ctx context.Context, s *Sandbox) (err error) {
		size := machine.SizeOf(record.GetTemplate())
		if err := set.checkDisk(size); err != nil {
			return err
		}
		if err := s.Commit(ctx, s.vmEvent("sandbox.create", actor)); err != nil {
			return err
		}
		s.machine, err = set.Host.Create(ctx, s.ID(), size)
		if errors.Is(err, machine.ErrTooMany) {
			return status.Error(codes.ResourceExhausted, err.Error())
		}
		return err
	})
	if err == nil {
		err = s.await(ctx)
	}
	if err != nil {
		return time.Time{}, err
	}
	return s.expires, nil
}

func (s *Sandbox) vmEvent(kind, actor string) *firebreakv1.Event {
	info := s.set.Host.Info()
	detail := &firebreakv1.SandboxDetail{Template: s.record.GetTemplate().GetName(), Driver: info.Name, Isolation: "kvm"}
	if info.Emulated {
		detail.Isolation = "emulated"
	}
	return &firebreakv1.Event{Kind: kind, Actor: actor, Detail: &firebreakv1.Event_Vm{Vm: detail}}
}

func (set *Set) add(record *meshv1.VMRecord, ttl time.Duration, boot func(context.Context, *Sandbox) error) (*Sandbox, error) {
	who := record.GetSandbox()
	log, err := set.Spool.Hold(who.GetTenant(), who.GetEngagement())
	if err != nil {
		return nil, err
	}
	set.mu.Lock()
	defer set.mu.Unlock()
	if s := set.byID[who.GetId()]; s != nil {
		log.Release()
		return s, nil
	}
	if err := set.checkRoom(record.GetTemplate()); err != nil {
		log.Release()
		return nil, err
	}
	s := &Sandbox{set: set, record: record, log: log, ready: make(chan struct{}), gone: make(chan struct{})}
	s.ctx, s.end = context.WithCancelCause(context.Background())
	if set.byID == nil {
		set.byID = map[string]*Sandbox{}
	}
	set.byID[who.GetId()] = s
	go s.live(func(ctx context.Context) error { return boot(ctx, s) }, ttl)
	return s, nil
}

// checkRoom needs the lock.
func (set *Set) checkRoom(t *firebreakv1.Template) error {
	if set.stopping {
		return status.Error(codes.Unavailable, "the host is stopping")
	}
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return err
	}
	hostMiB, wanted := info.Totalram*uint64(info.Unit)>>20, uint64(t.GetMemoryMib())
	if wanted > hostMiB {
		return status.Errorf(codes.ResourceExhausted, "the template needs %d MiB of memory, and the host has %d", wanted, hostMiB)
	}
	for _, s := range set.byID {
		wanted += uint64(s.record.GetTemplate().GetMemoryMib())
	}
	if wanted > hostMiB*memoryOvercommit {
		return status.Errorf(codes.ResourceExhausted, "the host's sandboxes have %d times its memory already; delete some", memoryOvercommit)
	}
	return nil
}

func (set *Set) all() []*Sandbox {
	set.mu.Lock()
	defer set.mu.Unlock()
	return slices.Collect(maps.Values(set.byID))
}

func (set *Set) forget(s *Sandbox) {
	set.mu.Lock()
	defer set.mu.Unlock()
	delete(set.byID, s.ID())
}

func (set *Set) report(who *firebreakv1.Sandbox, end ending) {
	set.Report(&meshv1.ExitRecord{Tenant: who.GetTenant(), Sandbox: who.GetId(), Reason: strings.ToValidUTF8(end.reason, "?"), Failed: end.how == failed})
}

// Delete returns once nothing of a sandbox is left here.
func (set *Set) Delete(ctx context.Context, id, reason, actor string) error {
	set.mu.Lock()
	s := set.byID[id]
	set.mu.Unlock()
	if s != nil {
		s.end(ending{how: deleted, reason: reason, actor: actor})
		select {
		case <-s.gone:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	// A persistent sandbox that failed has left its disk.
	return os.RemoveAll(set.Host.Dir(id))
}

// Shutdown stops every sandbox. Persistent ones keep their disks for Recover.
func (set *Set) Shutdown() {
	set.mu.Lock()
	set.stopping = true
	set.mu.Unlock()
	all := set.all()
	for _, s := range all {
		s.end(ending{how: shutDown, reason: "its host stopped"})
	}
	for _, s := range all {
		<-s.gone
	}
}

// Recover deals with what an earlier nodeagent left. It starts booting the persistent sandboxes
// that are still wanted from their disks, and removes the rest.
func (set *Set) Recover(wanted func(*firebreakv1.Sandbox) (bool, error)) error {
	ids, err := set.Host.Stored()
	if err != nil {
		return err
	}
	for _, id := range ids {
		if err := set.recoverOne(id, wanted); err != nil {
			return fmt.Errorf("recovering %s: %w", set.Host.Dir(id), err)
		}
	}
	return nil
}

func (set *Set) recoverOne(id string, wanted func(*firebreakv1.Sandbox) (bool, error)) error {
	dir, record := set.Host.Dir(id), &meshv1.VMRecord{}
	data, err := os.ReadFile(filepath.Join(dir, recordFile))
	if errors.Is(err, fs.ErrNotExist) || (err == nil && len(data) == 0) {
		return os.RemoveAll(dir) // It was never ready, or was disposable and never synced.
	} else if err != nil {
		return err
	}
	if err := proto.Unmarshal(data, record); err != nil || record.GetFormat() != recordFormat {
		slog.Error("leaving a VM's directory alone: its record is damaged or from a later version", "dir", dir)
		return nil // It may hold a persistent disk, and the other sandboxes can run.
	}
	who := record.GetSandbox()
	keep, err := wanted(who)
	if err != nil {
		return err
	}
	if !keep || !who.GetPersistent() {
		log, err := set.Spool.Hold(who.GetTenant(), who.GetEngagement())
		if err != nil {
			return err
		}
		defer log.Release()
		end := ending{how: shutDown, reason: "its host restarted"}
		log.Append(&firebreakv1.Event{Kind: "sandbox.end", Sandbox: id, Branch: who.GetBranch(), Reason: end.reason})
		set.report(who, end)
		return os.RemoveAll(dir)
	}
	_, err = set.add(record, 0, func(ctx context.Context, s *Sandbox) (err error) {
		s.Append(s.vmEvent("sandbox.boot", ""))
		s.machine, err = set.Host.Reboot(ctx, id, machine.SizeOf(record.GetTemplate()))
		return err
	})
	if err != nil {
		set.report(who, ending{how: failed, reason: "it did not start: " + status.Convert(err).Message()})
	}
	return nil
}

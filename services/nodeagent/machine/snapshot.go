package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// controlTimeout is how long a VMM or a guest's agent has for one small step.
const controlTimeout = 30 * time.Second

// Freeze stops the guest's CPUs until Thaw.
func (m *Machine) Freeze(ctx context.Context) error {
	m.control.Lock()
	defer m.control.Unlock()
	if m.frozen {
		return nil
	}
	m.frozen = true
	return m.pause(ctx)
}

// Thaw lets a frozen guest run again, with the right time.
func (m *Machine) Thaw(ctx context.Context) error {
	m.control.Lock()
	defer m.control.Unlock()
	if !m.frozen {
		return nil
	}
	m.frozen = false
	return m.resume(ctx)
}

// ResetConnections ends the guest's TCP connections, once the proxy has forgotten them.
func (m *Machine) ResetConnections(ctx context.Context) error {
	m.control.Lock()
	defer m.control.Unlock()
	if m.frozen {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	return m.prepare(ctx, &guestv1.PrepareRequest{ResetConnections: true})
}

func (m *Machine) pause(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	m.Clock.Stop()
	return m.vm.Pause(ctx)
}

func (m *Machine) resume(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	defer m.Clock.Start()
	if err := m.vm.Resume(ctx); err != nil {
		return err
	}
	// After a long pause the connection may prove to be dead only once it is used.
	for range 3 {
		if err = m.prepare(ctx, &guestv1.PrepareRequest{}); status.Code(err) != codes.Unavailable {
			break
		}
	}
	return GuestError(err)
}

// SnapshotOptions say what snapshot to take.
type SnapshotOptions struct {
	ID, Tenant, Engagement, Sandbox string
	// Durable means that the snapshot outlives a crash of the host, and that its disk has all that
	// the guest had written, so that it can be booted alone.
	Durable bool
	// Final leaves the machine frozen if all goes well, so that nothing happens after the snapshot.
	Final bool
	// Commands lists those that are running. It is called while the guest stands still.
	Commands func() []*meshv1.CommandRecord
	// Resumed is called when it no longer does, before the slower part of the work.
	Resumed func()
}

// ErrStuck means that a machine did not go on after a snapshot, and must be stopped.
var ErrStuck = errors.New("its VM did not resume after a snapshot")

// Snapshot saves the machine, and returns the snapshot, held, and how long the guest's processes
// stood still. They do so only while its changed pages are written and its disk is cloned.
func (m *Machine) Snapshot(ctx context.Context, options SnapshotOptions) (taken *snapshot.Snapshot, pause time.Duration, err error) {
	m.control.Lock()
	defer m.control.Unlock()
	if err := cmp.Or(m.host.cannotSnapshot, ctx.Err(), m.checkRoom()); err != nil {
		return nil, 0, err
	}
	manifest := m.manifest(options.ID)
	manifest.Tenant, manifest.Engagement, manifest.Sandbox = options.Tenant, options.Engagement, options.Sandbox
	draft, err := m.host.Snapshots.NewDraft(manifest)
	if err != nil {
		return nil, 0, err
	}
	defer draft.Discard()
	if err := disk.Share(draft.Path(imageFile), m.path(imageFile)); err != nil {
		return nil, 0, err
	}
	if m.frozen {
		// Only a guest that runs can hold its processes.
		if err := m.vm.Resume(ctx); err != nil {
			return nil, 0, err
		}
	}
	if options.Durable {
		syncing, cancel := context.WithTimeout(ctx, controlTimeout)
		_, _ = m.Guest.Sync(syncing, &guestv1.SyncRequest{}, grpc.WaitForReady(true)) // Its memory has the rest.
		cancel()
	}

	began := time.Now()
	goOn := sync.OnceValue(func() (err error) {
		if m.frozen {
			err = m.pause(context.WithoutCancel(ctx))
		} else {
			err = m.resume(context.WithoutCancel(ctx))
		}
		if pause = time.Since(began); err != nil {
			return fmt.Errorf("%w: %w", ErrStuck, err)
		}
		options.Resumed()
		return nil
	})
	saved, err := m.holdAndSave(ctx, draft)
	if err != nil {
		return nil, 0, cmp.Or(goOn(), err)
	}
	defer saved.Close()
	manifest.Commands = options.Commands()
	fault.Point("snapshot.paused")
	if !options.Final {
		if err := goOn(); err != nil {
			return nil, 0, err
		}
	}
	if taken, err = m.complete(draft, saved, options.Durable); err != nil {
		return nil, 0, cmp.Or(goOn(), err)
	}
	m.frozen = m.frozen || options.Final
	return taken, pause, nil
}

// checkRoom allows for the memory that it started with, its changes twice over, and its disk.
func (m *Machine) checkRoom() error {
	var total, resident, shared int64
	if text, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", m.Process().PID())); err == nil {
		_, _ = fmt.Sscan(string(text), &total, &resident, &shared)
	}
	changed := min((resident-shared)*int64(os.Getpagesize()), int64(m.origin.GetMemoryMib())<<20)
	return m.host.Snapshots.CheckRoom(disk.Used(m.path(originMemory)) + 2*changed + m.DiskBytes())
}

func (m *Machine) manifest(id string) *meshv1.Manifest {
	o := m.origin
	return &meshv1.Manifest{
		Id: id, Compatibility: o.GetCompatibility(), Image: o.GetImage(), Base: o.GetBase(),
		Cpus: o.GetCpus(), MemoryMib: o.GetMemoryMib(), DiskMib: o.GetDiskMib(),
	}
}

func (m *Machine) holdAndSave(ctx context.Context, draft *snapshot.Draft) (vmm.Saved, error) {
	freezing, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	if _, err := m.Guest.Freeze(freezing, &guestv1.FreezeRequest{}, grpc.WaitForReady(true)); err != nil {
		return vmm.Saved{}, GuestError(err)
	}
	if err := m.pause(ctx); err != nil {
		return vmm.Saved{}, err
	}
	return m.save(ctx, draft)
}

// save does all that needs the VM paused.
func (m *Machine) save(ctx context.Context, draft *snapshot.Draft) (vmm.Saved, error) {
	saved, err := m.vm.Save(ctx)
	if err != nil {
		return saved, err
	}
	if err := errors.Join(disk.Clone(draft.Path(diskFile), m.path(diskFile)), m.saveBindings(draft.Path(snapshot.BindingsFile))); err != nil {
		saved.Close()
		return saved, err
	}
	return saved, nil
}

func (m *Machine) saveBindings(path string) error {
	file, err := os.OpenFile(m.BindingsPath(), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	text, err := handoff.ReadBindings(file)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o600)
}

// maxStateBytes is far above what a VMM's devices need.
const maxStateBytes = 64 << 20

// complete does the rest, while the VM runs.
func (m *Machine) complete(draft *snapshot.Draft, saved vmm.Saved, synced bool) (*snapshot.Snapshot, error) {
	if info, err := saved.State.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxStateBytes {
		return nil, errors.New("the VMM's state is not a file of a likely size")
	}
	if err := disk.CloneFile(draft.Path(vmm.StateFile), saved.State); err != nil {
		return nil, err
	}
	origin, old := "", []*meshv1.Chunk(nil)
	if files := m.origin.GetFiles(); len(files) > 0 {
		origin, old = m.path(originMemory), files[0].GetChunks()
	}
	if err := draft.AddMemory(origin, old, saved.Changes); err != nil {
		return nil, err
	}
	for _, name := range []string{vmm.StateFile, diskFile, snapshot.BindingsFile} {
		if err := draft.Describe(name); err != nil {
			return nil, err
		}
	}
	fault.Point("snapshot.written")
	return draft.Commit(synced)
}

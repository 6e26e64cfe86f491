package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"google.golang.org/grpc"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// SnapshotOptions say what snapshot to take.
type SnapshotOptions struct {
	ID, Tenant, Engagement, Sandbox string
	// Durable means that the snapshot outlives a crash of the host, and that the guest syncs first,
	// so that its disk can be booted alone. Of a machine that is not Running, that disk lacks nothing.
	Durable bool
	// Still is for a Frozen machine, of which nothing may run. Its disk then lacks what is only in its memory.
	Still bool
	// Commands lists those that are running. It is called while the guest stands still.
	Commands func() []*meshv1.CommandRecord
	// Resumed is called when it no longer does, before the slower part of the work.
	Resumed func()
}

// ErrStuck means that a machine did not go on after a snapshot, and must be stopped.
var ErrStuck = errors.New("its VM did not resume after a snapshot")

const syncTimeout = 2 * time.Minute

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

	was := m.Mode()
	saved, began, err := m.stopAndSave(ctx, draft, options)
	if err == nil {
		defer saved.Close()
		manifest.Commands = options.Commands()
		fault.Point("snapshot.paused")
	}
	if stuck := IgnoreUnreleased(m.enter(context.WithoutCancel(ctx), was)); stuck != nil {
		return nil, 0, fmt.Errorf("%w: %w", ErrStuck, stuck)
	}
	pause = time.Since(began)
	if options.Resumed(); err != nil {
		return nil, 0, err
	}
	taken, err = m.complete(draft, saved, options.Durable)
	return taken, pause, err
}

// stopAndSave leaves the machine in any mode. began is when its processes were stopped.
func (m *Machine) stopAndSave(ctx context.Context, draft *snapshot.Draft, options SnapshotOptions) (_ vmm.Saved, began time.Time, err error) {
	if options.Still && m.Mode() != Frozen {
		return vmm.Saved{}, time.Now(), errors.New("it is no longer frozen")
	}
	began = time.Now()
	if !options.Still {
		err = m.interruptibly(ctx, func(ctx context.Context) (err error) {
			began, err = m.quieten(ctx, options.Durable)
			return err
		})
	}
	if err == nil {
		err = m.pause(ctx)
	}
	if err != nil {
		return vmm.Saved{}, began, err
	}
	ctx, cancel := context.WithTimeout(ctx, saveTimeout)
	defer cancel()
	saved, err := m.save(ctx, draft)
	return saved, began, err
}

// quieten has the agent stop the guest's processes, and returns when it began to.
func (m *Machine) quieten(ctx context.Context, sync bool) (began time.Time, err error) {
	was := m.Mode()
	if err = ctx.Err(); err == nil && was != Running {
		// The VMM is never left in the middle of a step.
		if err = m.resume(context.WithoutCancel(ctx)); err == nil {
			err = m.hold(ctx, controlTimeout)
		}
	}
	if sync && err == nil {
		unsynced := askAgent(ctx, syncTimeout, func(ctx context.Context) error {
			_, err := m.Guest.Sync(ctx, &guestv1.SyncRequest{}, grpc.WaitForReady(true))
			return err
		})
		if was != Running {
			err = unsynced // A hibernation may be all that is left of it.
		}
	}
	began = time.Now()
	if was == Running && err == nil {
		m.note(Held)
		err = m.hold(ctx, controlTimeout)
	}
	return began, err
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

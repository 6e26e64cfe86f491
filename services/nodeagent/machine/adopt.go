package machine

import (
	"context"
	"fmt"
	"os"

	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/thread"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// writeOrigin notes the memory that the machine is about to start with, which is nil for a boot.
func (m *Machine) writeOrigin(memory *snapshot.Snapshot) error {
	if err := os.RemoveAll(m.path(originMemory)); err != nil {
		return err
	}
	if memory != nil {
		if err := disk.Share(m.path(originMemory), memory.Path(vmm.MemoryFile)); err != nil {
			return err
		}
		described := &meshv1.File{Name: vmm.MemoryFile}
		if m.origin.Base = memory.Ref; !memory.IsTemplate() {
			m.origin.Base, described = memory.Manifest.GetBase(), memory.File(vmm.MemoryFile)
		}
		m.origin.Files = []*meshv1.File{described}
		m.base = m.host.Snapshots.Hold(m.origin.GetBase().GetId())
	}
	encoded, err := proto.Marshal(m.origin)
	if err != nil {
		return err
	}
	return os.WriteFile(m.path(originFile), encoded, 0o600)
}

func (m *Machine) readOrigin() (*meshv1.Manifest, error) {
	encoded, err := os.ReadFile(m.path(originFile))
	if err != nil {
		return nil, err
	}
	origin := &meshv1.Manifest{}
	if err := proto.Unmarshal(encoded, origin); err != nil || origin.GetImage() == "" {
		return nil, fmt.Errorf("%s is damaged", m.path(originFile))
	}
	return origin, nil
}

// Adopt takes over a machine whose VMM an earlier process left running, in whatever state. It is
// Frozen, and its connections are ended when it next runs. On an error the VMM is left as it is.
func (h *Host) Adopt(ctx context.Context, id string) (_ *Machine, err error) {
	process, err := vmm.Find(h.Dir(id))
	if err != nil {
		return nil, err
	}
	m := &Machine{host: h, name: h.nameOf(id), dir: h.Dir(id), uid: h.ownerOf(id), resetDue: true}
	if m.origin, err = m.readOrigin(); err != nil {
		return nil, err
	}
	if m.network, err = thread.NamespaceOf(process.PID()); err != nil {
		return nil, err
	}
	ctx, cancel := process.Bound(ctx)
	defer cancel()
	ctx, cancel = context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	if m.vm, err = h.driver.Adopt(ctx, m.spec(), process); err == nil {
		err = m.pause(ctx)
	}
	if err == nil {
		err = m.confine(process.PID())
	}
	if err == nil {
		err = m.connect()
	}
	if err != nil {
		m.network.Close()
		return nil, err
	}
	m.base = h.Snapshots.Hold(m.origin.GetBase().GetId())
	return m, nil
}

// Leave lets go of a machine, and leaves it running for a later process to Adopt.
func (m *Machine) Leave() {
	m.control.Lock() // Not in the middle of a snapshot.
	defer m.control.Unlock()
	m.conn.Close()
	m.vm.Leave()
	m.network.Close()
}

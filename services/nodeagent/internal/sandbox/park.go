package sandbox

import (
	"os"
	"path/filepath"

	"github.com/firebreak-dev/firebreak/internal/disk"
)

// A VM that is being hibernated is parked: frozen, so that nothing happens after its snapshot, but
// not destroyed, since only etcd can say that the snapshot has taken its place.

// parkedFile has the id of the snapshot, for a nodeagent that takes over.
const parkedFile = "parked"

func (s *Sandbox) parkedPath() string { return filepath.Join(s.set.Host.Dir(s.vm), parkedFile) }

// park needs the hold on launches.
func (s *Sandbox) park(snapshot string) error {
	if err := disk.Replace(s.parkedPath(), []byte(snapshot)); err != nil {
		return err
	}
	s.freezer.change(func() { s.freezer.parked = snapshot })
	return s.enterMode(anyMode)
}

func (s *Sandbox) unpark(snapshot string) {
	s.freezer.change(func() {
		if s.freezer.parked == snapshot {
			s.freezer.parked = ""
			_ = os.Remove(s.parkedPath())
		}
	})
}

func (s *Sandbox) recoverParking() {
	snapshot, _ := os.ReadFile(s.parkedPath())
	s.freezer.change(func() { s.freezer.parked = string(snapshot) })
}

// Unpark lets each parked VM go on whose hibernation, by its tenant and snapshot, was called off.
func (set *Set) Unpark(calledOff func(vm, tenant, snapshot string) bool) {
	for _, s := range set.all() {
		s.freezer.mu.Lock()
		parked := s.freezer.parked
		s.freezer.mu.Unlock()
		if parked != "" && calledOff(s.vm, s.record.GetSandbox().GetTenant(), parked) {
			s.unpark(parked)
		}
	}
}

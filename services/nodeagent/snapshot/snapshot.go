package snapshot

import (
	"cmp"
	"os"
	"path/filepath"
	"sync"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
)

// A Snapshot is one that the host has, or is receiving.
type Snapshot struct {
	// Neither may be changed.
	Manifest *meshv1.Manifest
	Ref      *meshv1.SnapshotRef

	store *Store
	base  *Snapshot
	// Guarded by the store's lock.
	holds int
	kept  bool

	mu     sync.RWMutex
	dir    string
	places map[sum]place
}

// ID returns the snapshot's id.
func (n *Snapshot) ID() string { return n.Ref.GetId() }

// Dir is where its files are.
func (n *Snapshot) Dir() string { return n.store.path(n.ID()) }

// Path is where one of its files is.
func (n *Snapshot) Path(name string) string { return filepath.Join(n.Dir(), name) }

// File describes one of its files.
func (n *Snapshot) File(name string) *meshv1.File {
	for _, file := range n.Manifest.GetFiles() {
		if file.GetName() == name {
			return file
		}
	}
	return nil
}

// IsTemplate reports whether it belongs to no engagement.
func (n *Snapshot) IsTemplate() bool { return n.Manifest.GetTenant() == "" }

// ownerIn returns the tenant whose data a manifest describes, or "" for a public template.
func ownerIn(m *meshv1.Manifest) string { return cmp.Or(m.GetTenant(), m.GetImageTenant()) }

// OpenTo reports whether it is a tenant's, or a public template. Only those are open to "".
func (n *Snapshot) OpenTo(tenant string) bool {
	return ownerIn(n.Manifest) == "" || ownerIn(n.Manifest) == tenant
}

// Size is the number of bytes in which it differs from its base.
func (n *Snapshot) Size() int64 { return sizeOf(n.Manifest.GetFiles()) }

func sizeOf(files []*meshv1.File) (size int64) {
	for _, file := range files {
		for _, chunk := range file.GetChunks() {
			size += placeOf(file, chunk).length()
		}
	}
	return size
}

// publish lists a whole snapshot, held once. It takes over the caller's hold on its base.
func (n *Snapshot) publish(synced bool) error {
	s := n.store
	if synced {
		if err := seal(n.dir); err != nil {
			return err
		}
	}
	n.mu.Lock()
	err := os.Rename(n.dir, n.Dir())
	if err == nil {
		n.dir = n.Dir()
	}
	n.mu.Unlock()
	if err == nil && synced {
		if err = disk.Sync(s.options.Dir); err != nil {
			_ = os.RemoveAll(n.Dir())
		}
	}
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	n.holds, n.kept = 1, !n.IsTemplate()
	s.byID[n.ID()] = n
	delete(s.partials, n.ID())
	return nil
}

// Sync makes a snapshot outlive a crash of its host. A template always does.
func (n *Snapshot) Sync() error {
	if err := seal(n.Dir()); err != nil {
		return err
	}
	return disk.Sync(n.store.options.Dir)
}

func seal(dir string) error {
	path := filepath.Join(dir, sealFile)
	if old, _ := os.ReadFile(path); string(old) == durable {
		return nil
	}
	if err := disk.SyncDir(dir); err != nil {
		return err
	}
	return disk.WriteFile(path, []byte(durable))
}

// begin writes what lets a later process in this boot use a directory.
func (s *Store) begin(dir string, manifest []byte) error {
	if err := os.WriteFile(filepath.Join(dir, manifestFile), manifest, 0o600); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, sealFile), []byte(s.boot), 0o600)
}

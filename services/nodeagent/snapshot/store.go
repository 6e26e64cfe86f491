// Package snapshot keeps a host's snapshots, and moves them between hosts and to object storage.
//
// A snapshot is a directory of complete files that never change, so VMs map and clone them as they
// are. Its manifest lists the pages in which they differ from those of its base, which is a
// template's snapshot, as chunks named by their hash. Only chunks travel, and each is read from and
// written to its place in the files: there is no second copy.
//
// A snapshot stays for as long as it is kept or held. A tenant's is kept from when it is made until
// Drop; a template's is only ever held. Each holds its base. All types are safe for concurrent use.
package snapshot

import (
	"crypto/sha256"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

const format = 1

// The files in a snapshot, besides those that package vmm names.
const (
	DiskFile = "disk.ext4"
	// BindingsFile has the names that the proxy had resolved for the sandbox.
	BindingsFile = "bindings"
	// ImageFile is a link to the image under the disk. The manifest names it by its hash alone.
	ImageFile = "root.erofs"

	manifestFile = "manifest"
	// sealFile says for how long the other files can be trusted: it has the word durable, or the id
	// of the boot during which they were written and not synced.
	sealFile = "seal"
	durable  = "durable"

	// A directory's name is its snapshot's id, after one of these until it is whole.
	draftPrefix, partialPrefix = "draft-", "partial-"
)

// Options are what a store needs of its host.
type Options struct {
	Dir string
	// Image and ImagePath are the SHA-256 and the file of the host's own root image.
	Image, ImagePath string
	// Removed is told the directory of each snapshot that goes.
	Removed func(dir string)
	// Storage has durable snapshots. It may be nil.
	Storage *blob.Store
}

// A Store is one host's snapshots.
type Store struct {
	options Options
	boot    string
	// arrived is notified when a chunk has been received, or a pull has ended.
	arrived wait.Signal
	// uploads has a channel for each folder that is being written, which is closed when that ends.
	uploads sync.Map

	mu       sync.Mutex
	byID     map[string]*Snapshot
	pulls    map[string]*pull
	partials map[string]partial
	// unreadable has the tenant of each directory that is damaged or from a later version, by id.
	unreadable map[string]string
}

// A partial is the directory of a pull that has not finished.
type partial struct {
	manifest *meshv1.Manifest
	since    time.Time
}

// Open finds what an earlier process left. All of it is kept until it is dropped.
func Open(options Options) (*Store, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err == nil {
		err = os.MkdirAll(options.Dir, 0o700)
	}
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(options.Dir)
	if err != nil {
		return nil, err
	}
	s := &Store{options: options, boot: string(boot), byID: map[string]*Snapshot{}, pulls: map[string]*pull{}, partials: map[string]partial{}, unreadable: map[string]string{}}
	for _, entry := range entries {
		if err := s.load(entry.Name()); err != nil {
			return nil, err
		}
	}
	for _, found := range s.byID {
		if found.base = s.byID[found.Manifest.GetBase().GetId()]; found.base != nil {
			found.base.holds++
		}
	}
	return s, nil
}

func (s *Store) path(name string) string { return filepath.Join(s.options.Dir, name) }

func (s *Store) load(name string) error {
	dir := s.path(name)
	seal, err := os.ReadFile(filepath.Join(dir, sealFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR) {
		return err
	}
	if strings.HasPrefix(name, draftPrefix) || (string(seal) != durable && string(seal) != s.boot) {
		return os.RemoveAll(dir)
	}
	encoded, err := os.ReadFile(filepath.Join(dir, manifestFile))
	var found *Snapshot
	if err == nil {
		found, err = s.decode(encoded, dir)
	}
	switch {
	case err != nil:
		slog.Error("not using a snapshot: it is damaged or from a later version", "dir", dir, "error", err)
		s.noteUnreadable(name, encoded)
	case strings.HasPrefix(name, partialPrefix):
		s.partials[found.ID()] = partial{found.Manifest, time.Now()}
	default:
		found.kept = true
		found.index(found.Manifest.GetFiles()...)
		s.byID[found.ID()] = found
	}
	return nil
}

func (s *Store) noteUnreadable(name string, encoded []byte) {
	tenant, m := UnknownTenant, &meshv1.Manifest{}
	if proto.Unmarshal(encoded, m) == nil && m.GetFormat() != 0 {
		tenant = ownerIn(m)
	}
	if tenant != "" {
		s.unreadable[strings.TrimPrefix(name, partialPrefix)] = tenant
	}
}

func (s *Store) decode(encoded []byte, dir string) (*Snapshot, error) {
	m := &meshv1.Manifest{}
	if err := proto.Unmarshal(encoded, m); err != nil {
		return nil, err
	}
	if m.GetFormat() != format {
		return nil, status.Errorf(codes.FailedPrecondition, "the snapshot has format %d, and this host reads format %d; upgrade Firebreak", m.GetFormat(), format)
	}
	names := []string{vmm.StateFile, vmm.MemoryFile, DiskFile, BindingsFile}
	if isImage(m) {
		names = []string{ImageFile}
	}
	if err := checkFiles(m.GetFiles(), names...); err != nil {
		return nil, err
	}
	digest := sha256.Sum256(encoded)
	return &Snapshot{Manifest: m, Ref: &meshv1.SnapshotRef{Id: m.GetId(), ManifestSha256: digest[:]}, store: s, dir: dir, places: map[sum]place{}}, nil
}

// Hold returns a snapshot that stays until Release, or nil if the host has none with that id.
func (s *Store) Hold(id string) *Snapshot {
	s.mu.Lock()
	defer s.mu.Unlock()
	found := s.byID[id]
	if found != nil {
		found.holds++
	}
	return found
}

// HoldAll holds each snapshot that wanted accepts.
func (s *Store) HoldAll(wanted func(*Snapshot) bool) []*Snapshot {
	s.mu.Lock()
	defer s.mu.Unlock()
	var held []*Snapshot
	for _, found := range s.byID {
		if wanted(found) {
			found.holds++
			held = append(held, found)
		}
	}
	return held
}

// Release undoes one hold. A nil snapshot has none.
func (n *Snapshot) Release() {
	if n != nil {
		n.change(func() { n.holds-- })
	}
}

// change removes the snapshot if apply leaves nothing that refers to it.
func (n *Snapshot) change(apply func()) {
	s := n.store
	doomed := s.path(ids.New(draftPrefix + "removed"))
	s.mu.Lock()
	apply()
	unused := n.holds == 0 && !n.kept && s.byID[n.ID()] == n
	var err error
	if unused {
		delete(s.byID, n.ID())
		s.options.Removed(n.Dir())
		err = os.Rename(n.Dir(), doomed) // So that it is never found half removed.
	}
	s.mu.Unlock()
	if !unused {
		return
	}
	if err != nil { // A full disk can refuse a rename.
		doomed = n.Dir()
		_ = os.Remove(n.Path(sealFile))
	}
	fault.Point("drop.unlisted")
	if err := os.RemoveAll(doomed); err != nil {
		slog.Error("removing a snapshot", "snapshot", n.ID(), "error", err)
	}
	n.base.Release()
}

// Drop stops keeping a snapshot, and abandons any pull of it.
func (s *Store) Drop(id string) error {
	s.mu.Lock()
	for p := s.pulls[id]; p != nil; p = s.pulls[id] {
		s.mu.Unlock()
		p.cancel(status.Errorf(codes.NotFound, "the snapshot %q was deleted", id))
		<-p.done
		s.mu.Lock()
	}
	found := s.byID[id]
	delete(s.partials, id)
	err := os.RemoveAll(s.path(partialPrefix + id))
	if s.unreadable[id] != "" && found == nil {
		err = errors.Join(err, os.RemoveAll(s.path(id)))
	}
	if err == nil {
		delete(s.unreadable, id)
	}
	s.mu.Unlock()
	if found != nil {
		found.change(func() { found.kept = false })
	}
	return err
}

// resumeWindow is how long an interrupted pull waits to be resumed.
const resumeWindow = 10 * time.Minute

// Kept returns the tenant of all that stays until it is dropped, by id. It is "" for what no record
// can want: a template, and a pull that was not resumed.
func (s *Store) Kept() map[string]string {
	s.mu.Lock()
	defer s.mu.Unlock()
	kept := map[string]string{}
	for id, p := range s.partials {
		if s.pulls[id] == nil && time.Since(p.since) > resumeWindow {
			kept[id] = ""
		} else if tenant := p.manifest.GetTenant(); tenant != "" {
			kept[id] = tenant
		}
	}
	for id, found := range s.byID {
		if found.kept {
			kept[id] = found.Manifest.GetTenant()
		}
	}
	return kept
}

// UnknownTenant is that of a snapshot whose manifest is too damaged to say.
const UnknownTenant = "*"

// Strays returns the tenant of what else must be dropped when that tenant goes, by id: what cannot be read, and
// the unfinished pulls of its images and their templates.
func (s *Store) Strays() map[string]string {
	s.mu.Lock()
	defer s.mu.Unlock()
	strays := maps.Clone(s.unreadable)
	for id, p := range s.partials {
		if tenant := p.manifest.GetImageTenant(); tenant != "" {
			strays[id] = tenant
		}
	}
	return strays
}

package snapshot

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// A Draft is a snapshot that is being made here. It is for one goroutine.
type Draft struct {
	store    *Store
	dir      string
	manifest *meshv1.Manifest
	base     *Snapshot
}

// NewDraft starts the snapshot that manifest describes, and takes that over. Its files are added
// by Describe and AddMemory.
func (s *Store) NewDraft(manifest *meshv1.Manifest) (*Draft, error) {
	manifest.Format = format
	d := &Draft{store: s, dir: s.path(ids.New(draftPrefix + "new")), manifest: manifest}
	if err := os.Mkdir(d.dir, 0o700); err != nil {
		return nil, err
	}
	if id := manifest.GetBase().GetId(); id != "" {
		if d.base = s.Hold(id); d.base == nil {
			d.Discard()
			return nil, fmt.Errorf("the host has lost the template %s", id)
		}
	}
	return d, nil
}

// Path is where one of its files goes.
func (d *Draft) Path(name string) string { return filepath.Join(d.dir, name) }

// Discard removes a draft, unless it has been committed.
func (d *Draft) Discard() {
	_ = os.RemoveAll(d.dir)
	d.base.Release()
	d.base = nil
}

// open returns one of the draft's files, its size, and the base's file of that name, if any.
func (d *Draft) open(name string) (file, base *os.File, size int64, err error) {
	if file, err = os.Open(d.Path(name)); err != nil {
		return nil, nil, 0, err
	}
	size, err = file.Seek(0, io.SeekEnd)
	if err == nil && d.base != nil {
		if base, err = os.Open(d.base.Path(name)); errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
	}
	if err != nil {
		file.Close()
	}
	return file, base, size, err
}

// Describe adds a file that the caller has put at its Path. It reads all of it but the holes.
func (d *Draft) Describe(name string) error {
	file, base, size, err := d.open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	defer base.Close()
	described, err := describe(name, file, base, size)
	d.manifest.Files = append(d.manifest.Files, described)
	return err
}

func describe(name string, file, base *os.File, size int64) (*meshv1.File, error) {
	suspects := pageSet{}
	for _, f := range []*os.File{file, base} {
		if f == nil {
			continue
		}
		extents, err := disk.Extents(f)
		if err != nil {
			return nil, err
		}
		suspects.add(extents)
	}
	chunks, err := chunksOf(file, base, size, suspects)
	return fileOf(name, size, chunks), err
}

func fileOf(name string, size int64, chunks []*meshv1.Chunk) *meshv1.File {
	slices.SortFunc(chunks, func(a, b *meshv1.Chunk) int { return cmp.Compare(a.GetRegion(), b.GetRegion()) })
	return &meshv1.File{Name: name, Size: size, Chunks: chunks}
}

// AddMemory lays a VM's changes over a clone of the memory that it started with, and reads only the
// regions that they touch. origin is that memory's path and old its chunks, against the same base.
// A VM that was booted has neither.
func (d *Draft) AddMemory(origin string, old []*meshv1.Chunk, changes *os.File) error {
	size := int64(d.manifest.GetMemoryMib()) << 20
	if info, err := changes.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() != size {
		return errors.New("the VMM's changes are not a file the size of its memory")
	}
	extents, err := disk.Extents(changes)
	if err != nil {
		return err
	}
	if origin == "" {
		err = disk.CloneFile(d.Path(vmm.MemoryFile), changes)
	} else if err = disk.Clone(d.Path(vmm.MemoryFile), origin); err == nil {
		err = overlay(d.Path(vmm.MemoryFile), changes, extents)
	}
	if err != nil {
		return err
	}

	suspects := pageSet{}
	suspects.add(extents)
	var untouched []*meshv1.Chunk
	for _, chunk := range old {
		if suspects[chunk.GetRegion()] == 0 {
			untouched = append(untouched, chunk)
		} else {
			suspects[chunk.GetRegion()] |= chunk.GetPages()
		}
	}
	file, base, _, err := d.open(vmm.MemoryFile)
	if err != nil {
		return err
	}
	defer file.Close()
	defer base.Close()
	chunks, err := chunksOf(file, base, size, suspects)
	d.manifest.Files = append(d.manifest.Files, fileOf(vmm.MemoryFile, size, append(chunks, untouched...)))
	return err
}

func overlay(path string, changes *os.File, extents []disk.Extent) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	return errors.Join(disk.CopyExtents(file, changes, extents), file.Close())
}

// Commit returns the finished snapshot, held. Unless it is synced, it does not outlive this boot of the host.
func (d *Draft) Commit(synced bool) (*Snapshot, error) {
	encoded, err := proto.Marshal(d.manifest)
	if err != nil {
		return nil, err
	}
	n, err := d.store.decode(encoded, d.dir)
	if err == nil {
		err = d.store.begin(d.dir, encoded)
	}
	if err != nil {
		return nil, err
	}
	n.base = d.base
	n.index(n.Manifest.GetFiles()...)
	if err := n.publish(synced || n.IsTemplate()); err != nil {
		return nil, err
	}
	d.base = nil
	return n, nil
}

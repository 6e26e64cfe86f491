package oci

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/chunk"
)

// maxLinks bounds the symbolic links in one path, as Linux does.
const maxLinks = 40

var (
	errTooLarge     = fmt.Errorf("the image is over %d GiB", MaxBytes>>30)
	errTooMany      = fmt.Errorf("the image has more than %d entries", MaxEntries)
	errMetadata     = fmt.Errorf("the image's names and attributes are over %d MiB", maxMetadata>>20)
	errLongPath     = fmt.Errorf("a path may have %d bytes, and each name in it %d", MaxPath, MaxName)
	errNotDirectory = errors.New("is not a directory")
)

// A Tree is an image's file system, to which layers are applied in order. It is for one goroutine.
//
// The library's mutate.Extract goes from the top layer down and compares names as text. So it loses a
// hard link whose target a later layer removes, and cannot see that lib/x and usr/lib/x are one file.
type Tree struct {
	root *node
	// spool has the contents of every file seen, and stored is its length.
	spool  *os.File
	stored int64
	// What is left of each limit.
	bytes, entries, metadata allowance
}

type allowance struct {
	left int64
	over error
}

func (a *allowance) spend(n int64) error {
	if a.left -= n; a.left < 0 {
		return a.over
	}
	return nil
}

// A node is an inode. Hard links share one.
type node struct {
	attributes
	kind         byte
	target       string
	offset, size int64
	major, minor uint32

	// These are a directory's. length is that of its path, with a slash at the end.
	children map[string]*node
	parent   *node
	length   int
}

type attributes struct {
	mode, uid, gid uint32
	modified       int64
	// xattrs are records of a PAX header.
	xattrs map[string]string
}

func (n *node) is(kind byte) bool { return n != nil && n.kind == kind }

func newDirectory() *node { return &node{kind: tar.TypeDir, attributes: attributes{mode: 0o755}} }

// NewTree returns an empty tree. Close it.
func NewTree() (*Tree, error) {
	spool, err := TempFile()
	if err != nil {
		return nil, err
	}
	root := newDirectory()
	root.parent = root
	return &Tree{
		root: root, spool: spool,
		bytes: allowance{MaxBytes, errTooLarge}, entries: allowance{MaxEntries, errTooMany}, metadata: allowance{maxMetadata, errMetadata},
	}, nil
}

// Close frees the tree's disk space.
func (t *Tree) Close() error { return t.spool.Close() }

// resolve finds a directory as a process inside the image would: links are followed, and neither
// they nor ".." lead above the root. With create, it makes what is missing.
func (t *Tree) resolve(dir *node, path string, create bool) (*node, error) {
	links := 0
	var walk func(path string) error
	walk = func(path string) error {
		if strings.HasPrefix(path, "/") {
			dir = t.root
		}
		for name := range strings.SplitSeq(path, "/") {
			child := dir.children[name]
			switch {
			case name == "" || name == ".":
			case name == "..":
				dir = dir.parent
			case child.is(tar.TypeDir):
				dir = child
			case child.is(tar.TypeSymlink):
				if links++; links > maxLinks {
					return fmt.Errorf("%q leads through more than %d symbolic links", name, maxLinks)
				}
				if err := walk(child.target); err != nil {
					return err
				}
			case child != nil:
				return fmt.Errorf("%q %w", name, errNotDirectory)
			case !create:
				return fs.ErrNotExist
			default:
				child = newDirectory()
				if err := errors.Join(t.entries.spend(1), t.metadata.spend(int64(len(name))), dir.put(name, child)); err != nil {
					return err
				}
				dir = child
			}
		}
		return nil
	}
	if err := walk(path); err != nil {
		return nil, err
	}
	return dir, nil
}

// Empty removes what a directory holds, if there is one, but for the directories within it that spared names.
func (t *Tree) Empty(path string, spared ...string) error {
	find := func(path string) *node {
		dir, _ := t.resolve(t.root, path, false)
		return dir
	}
	emptied := find(path)
	if emptied == nil {
		return nil
	}
	saved := map[string]node{}
	for _, name := range spared {
		dir := find(name)
		for above := dir; above != nil && above != t.root; above = above.parent {
			if above.parent == emptied { // A link may have led elsewhere.
				saved[name] = *dir
			}
		}
	}
	emptied.children = nil
	for _, name := range slices.Sorted(maps.Keys(saved)) {
		dir, err := t.resolve(t.root, name, true)
		if err == nil {
			dir.attributes = saved[name].attributes
			err = t.graft(dir, saved[name].children)
		}
		if err != nil {
			return fmt.Errorf("keeping %.200q: %w", name, err)
		}
	}
	return nil
}

// graft gives a directory another's entries. It copies directories, since two names may have led to the same ones.
func (t *Tree) graft(dir *node, children map[string]*node) error {
	for name, child := range children {
		below := child.children
		if child.is(tar.TypeDir) {
			child = &node{kind: tar.TypeDir, attributes: child.attributes}
		}
		if err := errors.Join(t.entries.spend(1), dir.put(name, child)); err != nil {
			return err
		}
		if err := t.graft(child, below); err != nil {
			return err
		}
	}
	return nil
}

// put replaces whatever has the name. Every entry of the tree comes through here.
func (n *node) put(name string, child *node) error {
	if len(name) > MaxName || n.length+len(name) > MaxPath {
		return errLongPath
	}
	if strings.HasPrefix(name, whiteout) || strings.ContainsRune(name, 0) {
		return fmt.Errorf("no file of an image can be named %q", name)
	}
	if n.children == nil {
		n.children = map[string]*node{}
	}
	if child.is(tar.TypeDir) {
		child.parent, child.length = n, n.length+len(name)+1
	}
	n.children[strings.Clone(name)] = child // Or it would keep the whole path in memory.
	return nil
}

// walk visits parents before their children, in the order of their names.
func (n *node) walk(prefix string, visit func(path string, n *node) error) error {
	for _, name := range slices.Sorted(maps.Keys(n.children)) {
		child := n.children[name]
		if err := visit(prefix+name, child); err != nil {
			return err
		}
		if child.is(tar.TypeDir) {
			if err := child.walk(prefix+name+"/", visit); err != nil {
				return err
			}
		}
	}
	return nil
}

// WriteTar writes the tree as one layer: each name once, clean and relative, after its parent, which is a
// directory. A hard link comes after its target. progress is told how many bytes of the files are written.
func (t *Tree) WriteTar(w io.Writer, progress func(done, total int64)) error {
	var done, total int64
	names := map[*node]int{}
	_ = t.root.walk("", func(_ string, n *node) error {
		if n.is(tar.TypeReg) {
			if names[n]++; names[n] == 1 {
				total += n.size
			}
		}
		return nil
	})

	buffered := bufio.NewWriterSize(w, chunk.Size)
	out := tar.NewWriter(buffered)
	buffer := make([]byte, chunk.Size)
	first := map[*node]string{}
	err := t.root.walk("", func(path string, n *node) error {
		header := &tar.Header{
			Format: tar.FormatPAX, Typeflag: n.kind, Name: path, Linkname: n.target, Size: n.size, Devmajor: int64(n.major), Devminor: int64(n.minor),
			Mode: int64(n.mode), Uid: int(n.uid), Gid: int(n.gid), ModTime: time.Unix(n.modified, 0), PAXRecords: n.xattrs,
		}
		if target, written := first[n]; written {
			header.Typeflag, header.Linkname, header.Size = tar.TypeLink, target, 0
		} else if names[n] > 1 {
			first[n] = path
		}
		if err := out.WriteHeader(header); err != nil {
			return err
		}
		contents := io.NewSectionReader(t.spool, n.offset, header.Size)
		_, err := io.CopyBuffer(out, readerFunc(func(p []byte) (int, error) {
			n, err := contents.Read(p)
			done += int64(n)
			progress(done, total)
			return n, err
		}), buffer)
		return err
	})
	if err == nil {
		err = out.Close()
	}
	if err != nil {
		return err
	}
	return buffered.Flush()
}

// Package erofs turns tars into the read-only root images that guests mount.
//
// A tar is hostile input, so none of its names ever reaches the host's filesystem: they go into a
// Tree in memory, and its files' bytes into one spool. The image is plain EROFS, and the same files
// always give the same bytes. A Tree is for one goroutine.
package erofs

import (
	"errors"
	"io"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// These are Linux's own.
	maxName, maxPath, maxLinks = 255, 4095, 40

	maxAttributeBytes = 64 << 10
)

// Limits are those of one image, and of each tar.
type Limits struct {
	Bytes   int64
	Entries int
	// TextBytes bounds names, links' targets and extended attributes together, which are kept in memory.
	TextBytes int
}

// DefaultLimits are the ones that the docs state.
var DefaultLimits = Limits{Bytes: 64 << 30, Entries: 1_000_000, TextBytes: 128 << 20}

// A Tree is the files of an image.
type Tree struct {
	limits Limits
	root   *inode
	// taken has the bytes of the tar that is being added, and the entries and text that the tree has
	// had since it was empty, which bound its memory. Removing some gives nothing back.
	taken Limits
}

type inode struct {
	mode             uint16
	uid, gid, device uint32
	seconds          int64
	nanos            uint32
	// attributes are encoded as in an image.
	attributes []byte

	children map[string]*inode // Of a directory.
	target   string            // Of a symbolic link.
	contents []extent          // Of a regular file.

	place
}

// An extent is some bytes of a spool, or of an earlier image.
type extent struct {
	from         io.ReaderAt
	offset, size int64
}

func (n *inode) is(kind uint16) bool { return n != nil && n.mode&unix.S_IFMT == kind }

func newDirectory() *inode { return &inode{mode: unix.S_IFDIR | 0o755, children: map[string]*inode{}} }

// New returns a tree with only its root.
func New(limits Limits) *Tree { return &Tree{limits: limits, root: newDirectory()} }

// MakeDirectory makes a directory and its parents, and reports whether any was missing.
func (t *Tree) MakeDirectory(path string) (made bool, err error) {
	before := t.taken.Entries
	_, err = t.directory(path, true)
	return t.taken.Entries > before, err
}

// IsLink reports whether a path ends in a symbolic link.
func (t *Tree) IsLink(path string) bool {
	dir, name, err := t.locate(path, false)
	return err == nil && dir.children[name].is(unix.S_IFLNK)
}

var errMissing = errors.New("is not in the image")

// directory follows links as the guest would, so no path leads out of the tree.
func (t *Tree) directory(path string, create bool) (*inode, error) {
	way, rest := []*inode{t.root}, strings.Split(path, "/")
	for links := 0; len(rest) > 0; {
		name, dir := rest[0], way[len(way)-1]
		rest = rest[1:]
		switch next := dir.children[name]; {
		case name == "" || name == ".":
		case name == "..":
			way = way[:max(1, len(way)-1)]
		case next == nil && !create:
			return nil, errMissing
		case next == nil:
			next = newDirectory()
			if err := t.link(dir, name, next); err != nil {
				return nil, err
			}
			way = append(way, next)
		case next.is(unix.S_IFDIR):
			way = append(way, next)
		case !next.is(unix.S_IFLNK):
			return nil, errors.New("lies under a file that is not a directory")
		case links == maxLinks:
			return nil, errors.New("lies under a loop of symbolic links")
		default:
			if links++; next.target[0] == '/' {
				way = way[:1]
			}
			rest = append(strings.Split(next.target, "/"), rest...)
		}
	}
	return way[len(way)-1], nil
}

// link gives an inode a name.
func (t *Tree) link(dir *inode, name string, n *inode) error {
	if len(name) > maxName {
		return errors.New("has a name of more than 255 bytes")
	}
	_, replaces := dir.children[name]
	// A copy, since the name may be part of a far longer header.
	if dir.children[strings.Clone(name)] = n; replaces {
		return nil
	}
	return t.take(Limits{Entries: 1, TextBytes: len(name)})
}

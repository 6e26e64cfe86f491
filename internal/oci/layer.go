package oci

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"slices"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/chunk"
)

const (
	whiteout = ".wh."
	opaque   = ".wh..wh..opq"
	// Other names that begin so are AUFS's own.
	aufs = ".wh..wh."

	xattrRecord = "SCHILY.xattr."
)

// keptXattrs leaves out other systems' attributes, and trusted.*, with which an image could steer the
// overlay that a guest mounts on it.
var keptXattrs = []string{"user.", "security.", "system.posix_acl_"}

// An entry is one of a layer. Its node's target is a hard link's too.
type entry struct {
	name string
	*node
}

// Apply lays an uncompressed layer over the tree, and reads it to its end.
func (t *Tree) Apply(ctx context.Context, layer io.Reader) error {
	entries, err := t.read(ctx, layer)
	if err != nil {
		return err
	}
	// Wherever a whiteout stands in its layer, it is about the layers below.
	if entries, err = t.removeHidden(ctx, entries); err != nil {
		return err
	}
	return each(ctx, entries, t.add)
}

// Copy adds a tar as COPY would. Unlike a layer it removes no directory, and leaves one that is there,
// or a link to one, as it is.
func (t *Tree) Copy(ctx context.Context, files io.Reader) error {
	entries, err := t.read(ctx, files)
	if err != nil {
		return err
	}
	return each(ctx, entries, func(e entry) error {
		_, err := t.resolve(t.root, e.name, false)
		switch {
		case err != nil:
			return t.add(e)
		case e.is(tar.TypeDir):
			return nil
		}
		return errors.New("the image has a directory there; to copy into it, end the destination with a slash")
	})
}

func each(ctx context.Context, entries []entry, do func(entry) error) error {
	for _, e := range entries {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := do(e); err != nil {
			return fmt.Errorf("entry %.200q: %w", e.name, err)
		}
	}
	return nil
}

// read puts a layer's contents in the spool, and returns its entries.
func (t *Tree) read(ctx context.Context, layer io.Reader) ([]entry, error) {
	counted := readerFunc(func(p []byte) (int, error) {
		n, err := layer.Read(p)
		if stop := errors.Join(ctx.Err(), t.bytes.spend(int64(n))); stop != nil {
			return 0, stop
		}
		return n, err
	})
	in, spool := tar.NewReader(counted), bufio.NewWriterSize(t.spool, chunk.Size)
	var entries []entry
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, err
		}
		if header.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		e, err := t.entryOf(header)
		if err == nil && e.is(tar.TypeReg) {
			e.offset = t.stored
			e.size, err = spool.ReadFrom(in)
			t.stored += e.size
		}
		if err != nil {
			return nil, fmt.Errorf("entry %.200q: %w", header.Name, err)
		}
		if e.name != "" { // The root keeps its own owner and mode, as under Docker.
			entries = append(entries, e)
		}
	}
	// A digest is checked only at the very end.
	if _, err := io.Copy(io.Discard, counted); err != nil {
		return nil, err
	}
	return entries, spool.Flush()
}

func (t *Tree) entryOf(h *tar.Header) (e entry, err error) {
	if e.name, err = inside(h.Name); err != nil {
		return e, err
	}
	if min(h.Uid, h.Gid) < 0 || max(h.Uid, h.Gid) >= math.MaxUint32 {
		return e, fmt.Errorf("no owner can be %d:%d", h.Uid, h.Gid)
	}
	e.node = &node{kind: h.Typeflag, attributes: attributes{
		mode: uint32(h.Mode & 0o7777), uid: uint32(h.Uid), gid: uint32(h.Gid), modified: min(max(h.ModTime.Unix(), 0), math.MaxUint32),
	}}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		e.kind = tar.TypeReg
		// By its size and not by the bytes that arrive, since a sparse file is far larger than those.
		if h.Size > min(t.bytes.left, MaxBytes-t.stored) {
			err = t.bytes.over
		}
	case tar.TypeSymlink:
		if e.target = strings.Clone(h.Linkname); e.target == "" || len(e.target) > MaxPath {
			err = fmt.Errorf("a link's target must have 1 to %d bytes", MaxPath)
		}
	case tar.TypeLink:
		if e.target, err = inside(h.Linkname); err != nil {
			err = fmt.Errorf("its target %.200q: %w", h.Linkname, err)
		}
	case tar.TypeChar, tar.TypeBlock:
		if min(h.Devmajor, h.Devminor) < 0 || h.Devmajor >= 1<<12 || h.Devminor >= 1<<20 {
			err = fmt.Errorf("no device can be %d:%d", h.Devmajor, h.Devminor)
		}
		e.major, e.minor = uint32(h.Devmajor), uint32(h.Devminor)
	case tar.TypeDir, tar.TypeFifo:
	default:
		err = fmt.Errorf("its type %q is unknown", h.Typeflag)
	}
	if err != nil {
		return e, err
	}
	if e.name == "" && !e.is(tar.TypeDir) {
		return e, errors.New("the root must be a directory")
	}
	cost := len(e.name) + len(e.target)
	for key, value := range h.PAXRecords {
		if slices.ContainsFunc(keptXattrs, func(kept string) bool { return strings.HasPrefix(key, xattrRecord+kept) }) {
			if e.xattrs == nil {
				e.xattrs = map[string]string{}
			}
			// Each would otherwise keep its whole header in memory.
			e.xattrs[strings.Clone(key)] = strings.Clone(value)
			cost += len(key) + len(value) + 256
		}
	}
	return e, errors.Join(t.entries.spend(1), t.metadata.spend(int64(cost)))
}

// inside makes a name clean and relative; the root's is empty. Several builders write absolute names,
// which start at the image's root.
func inside(name string) (string, error) {
	if len(name) > MaxPath+len(".//") {
		return "", errLongPath
	}
	switch name = path.Clean(strings.TrimLeft(name, "/")); {
	case name == ".." || strings.HasPrefix(name, "../"):
		return "", errors.New("it leads outside the image")
	case name == ".":
		return "", nil
	}
	return strings.Clone(name), nil
}

// removeHidden acts on a layer's whiteouts, and returns its other entries.
func (t *Tree) removeHidden(ctx context.Context, all []entry) ([]entry, error) {
	var whiteouts, rest []entry
	replaced := map[string]bool{}
	for _, e := range all {
		dir, name := path.Split(e.name)
		switch {
		case name != opaque && strings.Contains("/"+e.name, "/"+aufs):
		case strings.HasPrefix(name, whiteout):
			whiteouts = append(whiteouts, e)
			replaced[dir+name[len(whiteout):]] = true
		default:
			rest = append(rest, e)
			replaced[e.name] = true
		}
	}
	// All are found before any is acted on, so that their order does not matter.
	var dirs []*node
	err := each(ctx, whiteouts, func(e entry) error {
		if hidden := path.Base(e.name)[len(whiteout):]; hidden == "" || hidden == "." || hidden == ".." {
			return errors.New("a whiteout must name a file")
		}
		dirs = append(dirs, t.below(e.name, replaced))
		return nil
	})
	for i, dir := range dirs {
		switch name := path.Base(whiteouts[i].name); {
		case dir == nil:
		case name == opaque:
			dir.children = nil
		default:
			delete(dir.children, name[len(whiteout):])
		}
	}
	return rest, err
}

// below finds the directory of the lower layers that a whiteout is in, if there is one. It follows no link
// that the layer replaces: an opaque lib/ in the place of a link to usr/lib must not empty usr/lib.
func (t *Tree) below(name string, replaced map[string]bool) *node {
	dir, length := t.root, 0
	for part := range strings.SplitSeq(path.Dir(name), "/") {
		length += len(part) + 1
		if dir.children[part].is(tar.TypeSymlink) && replaced[name[:length-1]] {
			return nil
		}
		if dir, _ = t.resolve(dir, part, false); dir == nil {
			return nil
		}
	}
	return dir
}

func (t *Tree) add(e entry) error {
	added := e.node
	if e.is(tar.TypeLink) {
		dir, _ := t.resolve(t.root, path.Dir(e.target), false)
		if dir != nil {
			added = dir.children[path.Base(e.target)]
		}
		if dir == nil || added == nil || added.is(tar.TypeDir) {
			return fmt.Errorf("it is a hard link to %.200q, which is no file of the image", e.target)
		}
	}
	parent, name := path.Split(e.name)
	dir, err := t.resolve(t.root, parent, true)
	if err != nil {
		return err
	}
	if old := dir.children[name]; old.is(tar.TypeDir) && added.is(tar.TypeDir) {
		old.attributes = added.attributes
		return nil
	}
	return dir.put(name, added)
}

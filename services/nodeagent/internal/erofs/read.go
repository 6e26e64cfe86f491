package erofs

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"
)

// Open returns the tree of an image that this package or mkfs.erofs wrote, with no compression. No
// tenant ever supplies such a file. It must stay open until the tree has been written.
func Open(image io.ReaderAt, limits Limits) (*Tree, error) {
	r := &reader{image: image, seen: map[uint64]*inode{}}
	if r.decode(superOffset, &r.super); r.super.Magic != magic || r.super.BlockBits != blockBits {
		r.fail("it is not EROFS with blocks of 4 KiB")
	}
	root := r.inode(uint64(r.super.Root))
	for len(r.unlisted) > 0 && r.err == nil {
		dir := r.unlisted[0]
		r.unlisted = r.unlisted[1:]
		r.list(dir)
	}
	if !root.is(unix.S_IFDIR) {
		r.fail("its root is not a directory")
	}
	if r.err != nil {
		return nil, fmt.Errorf("reading the image: %w", r.err)
	}
	return &Tree{limits: limits, root: root, taken: r.taken}, nil
}

// A reader reads only zeros after its first error.
type reader struct {
	image    io.ReaderAt
	super    superblock
	seen     map[uint64]*inode
	unlisted []*inode
	taken    Limits
	err      error
}

func (r *reader) fail(why string) { r.err = cmp.Or(r.err, errors.New(why)) }

func (r *reader) bytes(offset, size int64) []byte {
	data := make([]byte, size)
	if r.err == nil && size > 0 {
		_, r.err = r.image.ReadAt(data, offset)
	}
	return data
}

func (r *reader) decode(offset int64, structure any) {
	_, _ = binary.Decode(r.bytes(offset, int64(binary.Size(structure))), little, structure) // It has just that size.
}

func (r *reader) inode(number uint64) *inode {
	if n := r.seen[number]; n != nil {
		return n
	}
	at := int64(r.super.Metadata)*blockSize + int64(number)*slotSize
	var short compactInode
	r.decode(at, &short)
	head := extendedInode{
		Format: short.Format, AttributeSlots: short.AttributeSlots, Mode: short.Mode, Size: int64(short.Size), Start: short.Start,
		UID: uint32(short.UID), GID: uint32(short.GID), Seconds: r.super.Seconds, Nanos: r.super.Nanos,
	}
	if short.Format&extended == 0 {
		at += compactSize
	} else {
		r.decode(at, &head)
		at += extendedSize
	}
	n := &inode{mode: head.Mode, uid: head.UID, gid: head.GID, seconds: head.Seconds, nanos: head.Nanos}
	r.seen[number] = n
	if head.AttributeSlots > 0 {
		own := r.bytes(at, attributeHeaderSize+4*int64(head.AttributeSlots-1))
		n.attributes, at = r.attributes(own), at+int64(len(own))
	}
	var tail int64
	if head.Format&^extended == inline {
		tail = head.Size % blockSize
	} else if head.Format&^extended != 0 {
		r.fail("it has a file that is compressed or in chunks")
	}
	n.contents = []extent{{r.image, int64(head.Start) * blockSize, head.Size - tail}, {r.image, at, tail}}
	switch n.mode & unix.S_IFMT {
	case unix.S_IFDIR:
		r.unlisted = append(r.unlisted, n)
	case unix.S_IFLNK:
		if n.target = string(r.take(n)); n.target == "" {
			r.fail("it has a link with no target")
		}
	case unix.S_IFCHR, unix.S_IFBLK:
		n.device = head.Start
	}
	r.taken.TextBytes += len(n.target) + len(n.attributes)
	return n
}

// attributes turns those that inodes share into an inode's own.
func (r *reader) attributes(own []byte) (encoded []byte) {
	shared, rest := own[4], own[attributeHeaderSize:]
	for ; shared > 0 && len(rest) >= 4; shared, rest = shared-1, rest[4:] {
		at := int64(r.super.AttributesAt)*blockSize + 4*int64(little.Uint32(rest))
		head := r.bytes(at, 4)
		encoded = append(encoded, r.bytes(at, roundUp(4+int64(head[0])+int64(little.Uint16(head[2:])), 4))...)
	}
	return append(encoded, rest...)
}

// take reads the data of a link or a directory, which the tree keeps in another form.
func (r *reader) take(n *inode) (data []byte) {
	for _, e := range n.contents {
		if e.size < 0 || e.size > 1<<30 {
			r.fail("it has a link or a directory of an unlikely size")
			return nil
		}
		data = append(data, r.bytes(e.offset, e.size)...)
	}
	n.contents = nil
	return data
}

func (r *reader) list(dir *inode) {
	dir.children = map[string]*inode{}
	for data := r.take(dir); len(data) >= entrySize && r.err == nil; data = data[min(len(data), blockSize):] {
		block := data[:min(len(data), blockSize)]
		nameAt := func(entry int) int { return min(int(little.Uint16(block[entry*entrySize+8:])), len(block)) }
		for i, count := 0, nameAt(0)/entrySize; i < count; i++ {
			name := block[nameAt(i):]
			if i+1 < count {
				name = name[:max(0, nameAt(i+1)-nameAt(i))]
			}
			if name, _, _ = bytes.Cut(name, []byte{0}); string(name) != "." && string(name) != ".." {
				dir.children[string(name)] = r.inode(little.Uint64(block[i*entrySize:]))
				r.taken.Entries, r.taken.TextBytes = r.taken.Entries+1, r.taken.TextBytes+len(name)
			}
		}
	}
}

package erofs

import (
	"bufio"
	"encoding/binary"
	"io"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/chunk"
)

// A place is where an inode goes in the image that was last laid out.
type place struct {
	layout *Layout
	parent *inode
	links  uint32
	// start is 0 if its data follow it.
	offset, start, size int64
}

// A Layout is an image that is ready to be written: all of the inodes, and then their data. It is
// good until the tree changes.
type Layout struct {
	Size   int64
	inodes []*inode
}

// LayOut gives everything its place.
func (t *Tree) LayOut() (*Layout, error) {
	l := &Layout{Size: blockSize, inodes: []*inode{t.root}}
	t.root.place = place{layout: l, parent: t.root}
	var taken Limits
	for i := 0; i < len(l.inodes); i++ {
		n := l.inodes[i]
		for _, name := range n.names() {
			child := n.child(name)
			if child.layout != l {
				child.place = place{layout: l, parent: n}
				l.inodes = append(l.inodes, child)
			}
			if child.links++; name != "." && name != ".." {
				taken.Entries, taken.TextBytes = taken.Entries+1, taken.TextBytes+len(name)
			}
		}
		taken.TextBytes += len(n.target) + len(n.attributes)
		n.size = int64(len(n.target) + len(n.listing()))
		for _, e := range n.contents {
			n.size += e.size
		}
		length := n.headSize()
		if n.isInline() {
			length += n.size
		}
		if l.Size%blockSize+length > blockSize {
			l.Size = roundUp(l.Size, blockSize)
		}
		n.offset, l.Size = l.Size, roundUp(l.Size+length, slotSize)
	}
	l.Size = roundUp(l.Size, blockSize)
	for _, n := range l.inodes {
		if n.size > 0 && !n.isInline() {
			n.start, l.Size = l.Size, roundUp(l.Size+n.size, blockSize)
		}
	}
	taken.Bytes = l.Size
	return l, t.limits.check(taken)
}

func (n *inode) headSize() int64 {
	if len(n.attributes) == 0 {
		return extendedSize
	}
	return extendedSize + attributeHeaderSize + int64(len(n.attributes))
}

func (n *inode) isInline() bool { return n.size > 0 && n.headSize()+n.size <= blockSize }

// names are a directory's, in the order in which the kernel searches them.
func (n *inode) names() []string {
	if !n.is(unix.S_IFDIR) {
		return nil
	}
	names := slices.AppendSeq([]string{".", ".."}, maps.Keys(n.children))
	slices.Sort(names)
	return names
}

func (n *inode) child(name string) *inode {
	switch name {
	case ".":
		return n
	case "..":
		return n.parent
	}
	return n.children[name]
}

// listing is a directory's data. Each block has some entries, and then their names.
func (n *inode) listing() (data []byte) {
	for names := n.names(); len(names) > 0; {
		data = append(data, make([]byte, -len(data)&(blockSize-1))...)
		count := 0
		for used := 0; count < len(names) && used+entrySize+len(names[count]) <= blockSize; count++ {
			used += entrySize + len(names[count])
		}
		at := count * entrySize
		for _, name := range names[:count] {
			child := n.child(name)
			data = little.AppendUint16(little.AppendUint64(data, uint64(child.offset/slotSize)), uint16(at))
			data, at = append(data, entryTypes[child.mode&unix.S_IFMT], 0), at+len(name)
		}
		for _, name := range names[:count] {
			data = append(data, name...)
		}
		names = names[count:]
	}
	return data
}

// Write writes the image from its start to its end.
func (l *Layout) Write(w io.Writer) error {
	out := &output{to: bufio.NewWriterSize(w, chunk.Size)}
	out.skipTo(superOffset)
	out.encode(superblock{
		Magic: magic, BlockBits: blockBits, Root: uint16(l.inodes[0].offset / slotSize), Inodes: uint64(len(l.inodes)), Blocks: uint32(l.Size / blockSize),
	})
	for i, n := range l.inodes {
		head := extendedInode{
			Format: extended, Mode: n.mode, Size: n.size, Start: uint32(n.start/blockSize) | n.device, Number: uint32(i + 1),
			UID: n.uid, GID: n.gid, Seconds: n.seconds, Nanos: n.nanos, Links: n.links,
		}
		if n.isInline() {
			head.Format |= inline
		}
		if len(n.attributes) > 0 {
			head.AttributeSlots = uint16(len(n.attributes)/4 + 1)
		}
		out.skipTo(n.offset)
		out.encode(head)
		out.skipTo(n.offset + n.headSize() - int64(len(n.attributes)))
		if out.write(n.attributes); n.isInline() {
			out.data(n)
		}
	}
	for _, n := range l.inodes {
		if n.start != 0 {
			out.skipTo(n.start)
			out.data(n)
		}
	}
	if out.skipTo(l.Size); out.err != nil {
		return out.err
	}
	return out.to.Flush()
}

// An output writes nothing after its first error.
type output struct {
	to  *bufio.Writer
	at  int64
	err error
}

func (o *output) write(data []byte) {
	if o.at += int64(len(data)); o.err == nil {
		_, o.err = o.to.Write(data)
	}
}

var zeros [blockSize]byte

func (o *output) skipTo(offset int64) { o.write(zeros[:offset-o.at]) }

func (o *output) encode(structure any) {
	data, _ := binary.Append(nil, little, structure) // Each has a fixed size.
	o.write(data)
}

func (o *output) data(n *inode) {
	o.write(append(n.listing(), n.target...))
	for _, e := range n.contents {
		if o.at += e.size; o.err == nil {
			_, o.err = io.CopyN(o.to, io.NewSectionReader(e.from, e.offset, e.size), e.size)
		}
	}
}

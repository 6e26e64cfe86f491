package erofs

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// The structures are those of Linux's fs/erofs/erofs_fs.h.

const (
	magic       = 0xe0f5e1e2
	superOffset = 1024
	blockBits   = 12
	blockSize   = 1 << blockBits

	// An inode's number is its offset in slots.
	slotSize                  = 32
	compactSize, extendedSize = 32, 64
	attributeHeaderSize       = 12
	entrySize                 = 12

	// These are the bits of an inode's format. With inline, what is left after its whole blocks follows
	// it and its attributes.
	extended, inline = 1, 2 << 1
)

var little = binary.LittleEndian

type superblock struct {
	Magic                          uint32
	_                              [8]byte
	BlockBits                      uint8
	_                              uint8
	Root                           uint16
	Inodes                         uint64
	Seconds                        int64
	Nanos                          uint32
	Blocks, Metadata, AttributesAt uint32
}

type extendedInode struct {
	Format, AttributeSlots, Mode, _ uint16
	Size                            int64
	// Start is the first block, or a device's number.
	Start, Number, UID, GID uint32
	Seconds                 int64
	Nanos, Links            uint32
	_                       [16]byte
}

type compactInode struct {
	Format, AttributeSlots, Mode, Links uint16
	Size, _, Start, Number              uint32
	UID, GID                            uint16
	_                                   uint32
}

var entryTypes = map[uint16]byte{
	unix.S_IFREG: 1, unix.S_IFDIR: 2, unix.S_IFCHR: 3, unix.S_IFBLK: 4, unix.S_IFIFO: 5, unix.S_IFSOCK: 6, unix.S_IFLNK: 7,
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

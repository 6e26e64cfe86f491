package spool

import (
	"bufio"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/disk"
)

// A ring is a file of fixed size, allocated in full when it is made, so that a guest which fills
// the disk later cannot take its space. After the header come records, wrapping at the end:
//
//	length (4), CRC-32C of the rest (4), sequence (8), event
//
// Sequence numbers have no holes, so the first record that breaks the run, or its checksum, is the end.
type ring struct {
	file     *os.File
	capacity int64
	header
}

// The header fits in one sector, so it is never torn.
type header struct {
	Magic  [8]byte
	Stream [26]byte
	// Tail is the oldest record that the monitor may lack.
	Tail position
	// Closed says that the last writer ended in good order, so nothing is missing.
	Closed bool
}

// A position is a record's offset, before wrapping, and its number.
type position struct {
	Offset   int64
	Sequence uint64
}

const (
	headerBytes  = 4096
	recordHeader = 16
	readAhead    = 64 << 10
)

var (
	// The last byte is the format's version.
	magic      = [8]byte{'F', 'B', 'S', 'P', 'O', 'O', 'L', 1}
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	errEnd     = errors.New("no record here")
)

func createRing(path string, capacity int64) (*ring, error) {
	file, err := os.OpenFile(path+".partial", os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	r := &ring{file: file, capacity: capacity, header: header{Magic: magic, Tail: position{Sequence: 1}}}
	copy(r.Stream[:], rand.Text())
	if err = unix.Fallocate(int(file.Fd()), 0, 0, headerBytes+capacity); errors.Is(err, unix.EOPNOTSUPP) {
		err = file.Truncate(headerBytes + capacity)
	}
	if err == nil {
		err = errors.Join(r.writeHeader(), file.Sync())
	}
	if err == nil {
		err = errors.Join(os.Rename(file.Name(), path), disk.Sync(filepath.Dir(path)))
	}
	if err != nil {
		file.Close()
		_ = os.Remove(file.Name())
		return nil, fmt.Errorf("reserving space for evidence: %w", err)
	}
	return r, nil
}

// openRing returns a ring and the position after its last whole record.
func openRing(path string) (*ring, position, error) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, position{}, err
	}
	r := &ring{file: file}
	info, err := file.Stat()
	if err == nil && (binary.Read(file, binary.LittleEndian, &r.header) != nil || r.Magic != magic || info.Size() <= headerBytes) {
		err = fmt.Errorf("%s is not a spool of format %d; move it away, or upgrade Firebreak", path, magic[7])
	}
	if err != nil {
		file.Close()
		return nil, position{}, err
	}
	r.capacity = info.Size() - headerBytes
	for records := r.cursor(r.Tail, r.capacity); ; {
		if _, err := records.next(); errors.Is(err, errEnd) {
			return r, records.position, nil
		} else if err != nil {
			file.Close()
			return nil, position{}, err
		}
	}
}

func (r *ring) writeHeader() error {
	data, err := binary.Append(nil, binary.LittleEndian, r.header)
	if err == nil {
		_, err = r.file.WriteAt(data, 0)
	}
	return err
}

func (r *ring) sync() error { return os.NewSyscallError("fdatasync", unix.Fdatasync(int(r.file.Fd()))) }

// transfer reads or writes data at an offset, in two parts if it wraps.
func (r *ring) transfer(move func([]byte, int64) (int, error), data []byte, offset int64) error {
	offset %= r.capacity
	first := min(int64(len(data)), r.capacity-offset)
	if _, err := move(data[:first], headerBytes+offset); err != nil {
		return err
	}
	_, err := move(data[first:], headerBytes)
	return err
}

// write takes an event that follows room for its header.
func (r *ring) write(at position, record []byte) (position, error) {
	binary.LittleEndian.PutUint32(record, uint32(len(record)-recordHeader))
	binary.LittleEndian.PutUint64(record[8:], at.Sequence)
	binary.LittleEndian.PutUint32(record[4:], crc32.Checksum(record[8:], castagnoli))
	return position{at.Offset + int64(len(record)), at.Sequence + 1}, r.transfer(r.file.WriteAt, record, at.Offset)
}

// ReadAt reads the records' bytes, which have no end, since they wrap.
func (r *ring) ReadAt(p []byte, offset int64) (int, error) {
	if err := r.transfer(r.file.ReadAt, p, offset); err != nil {
		return 0, err
	}
	return len(p), nil
}

// A cursor reads records in order, many to a system call.
type cursor struct {
	position
	in       *bufio.Reader
	capacity int64
	event    []byte
}

// cursor reads at most size bytes, which must not exceed the capacity.
func (r *ring) cursor(from position, size int64) *cursor {
	return &cursor{position: from, in: bufio.NewReaderSize(io.NewSectionReader(r, from.Offset, size), int(min(size, readAhead))), capacity: r.capacity}
}

// next returns an event that is valid until the next call.
func (c *cursor) next() ([]byte, error) {
	var head [recordHeader]byte
	if err := c.fill(head[:]); err != nil {
		return nil, err
	}
	length := int64(binary.LittleEndian.Uint32(head[:]))
	if binary.LittleEndian.Uint64(head[8:]) != c.Sequence || length > c.capacity-recordHeader {
		return nil, errEnd
	}
	c.event = slices.Grow(c.event[:0], int(length))[:length]
	if err := c.fill(c.event); err != nil {
		return nil, err
	}
	if crc32.Update(crc32.Checksum(head[8:], castagnoli), castagnoli, c.event) != binary.LittleEndian.Uint32(head[4:]) {
		return nil, errEnd
	}
	c.position = position{c.Offset + recordHeader + length, c.Sequence + 1}
	return c.event, nil
}

func (c *cursor) fill(p []byte) error {
	_, err := io.ReadFull(c.in, p)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errEnd
	}
	return err
}

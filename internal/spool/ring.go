package spool

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"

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
	for head := r.Tail; ; {
		_, next, err := r.read(head)
		if errors.Is(err, errEnd) {
			return r, head, nil
		} else if err != nil {
			file.Close()
			return nil, position{}, err
		}
		head = next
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

func (r *ring) write(at position, event []byte) (position, error) {
	record := make([]byte, recordHeader, recordHeader+len(event))
	binary.LittleEndian.PutUint32(record, uint32(len(event)))
	binary.LittleEndian.PutUint64(record[8:], at.Sequence)
	record = append(record, event...)
	binary.LittleEndian.PutUint32(record[4:], crc32.Checksum(record[8:], castagnoli))
	return position{at.Offset + int64(len(record)), at.Sequence + 1}, r.transfer(r.file.WriteAt, record, at.Offset)
}

func (r *ring) read(at position) (event []byte, next position, err error) {
	var head [recordHeader]byte
	if err := r.transfer(r.file.ReadAt, head[:], at.Offset); err != nil {
		return nil, at, err
	}
	length := int64(binary.LittleEndian.Uint32(head[:]))
	if binary.LittleEndian.Uint64(head[8:]) != at.Sequence || length > r.capacity-recordHeader {
		return nil, at, errEnd
	}
	event = make([]byte, length)
	if err := r.transfer(r.file.ReadAt, event, at.Offset+recordHeader); err != nil {
		return nil, at, err
	}
	if crc32.Update(crc32.Checksum(head[8:], castagnoli), castagnoli, event) != binary.LittleEndian.Uint32(head[4:]) {
		return nil, at, errEnd
	}
	return event, position{at.Offset + recordHeader + length, at.Sequence + 1}, nil
}

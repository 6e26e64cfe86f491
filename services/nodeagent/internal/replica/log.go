package replica

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// LogBytes is how much of a log is kept.
	LogBytes  = 4 << 20
	logFormat = 1
	logStart  = 64 // The header comes first.
)

// A Log is the newest of what a replica has written, in a ring in a file. It is not synced.
type Log struct {
	changed wait.Signal

	mu     sync.Mutex
	file   *os.File
	header logHeader
	closed bool
	// midLine means that the last line has not ended.
	midLine bool
}

type logHeader struct {
	Format uint64
	// Size counts all that was ever written. What is before Own came from another VM.
	Size, Own uint64
	// Sent is how much of each of its command's outputs the guest need not send again.
	Sent [2]uint64
}

// OpenLog makes the file if there is none. One that it cannot read starts empty.
func OpenLog(path string) (*Log, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	l := &Log{file: file}
	if binary.Read(io.NewSectionReader(file, 0, logStart), binary.LittleEndian, &l.header) != nil || l.header.Format != logFormat {
		l.header = logHeader{Format: logFormat}
	}
	last, _ := l.read(file, max(l.header.Size, 1)-1, 1)
	l.midLine = len(last) == 1 && last[0] != '\n'
	return l, nil
}

// Close lets readers finish what is there.
func (l *Log) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.changed.Notify()
	return l.file.Close()
}

// update drops what a full disk will not take: that must not stop the replica.
func (l *Log) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	_ = binary.Write(io.NewOffsetWriter(l.file, 0), binary.LittleEndian, l.header)
	l.changed.Notify()
}

// append needs the lock.
func (l *Log) append(data []byte) {
	for len(data) > 0 {
		at := l.header.Size % LogBytes
		n, err := l.file.WriteAt(data[:min(uint64(len(data)), LogBytes-at)], int64(logStart+at))
		if err != nil {
			return
		}
		l.header.Size, l.midLine, data = l.header.Size+uint64(n), data[n-1] != '\n', data[n:]
	}
}

func (l *Log) write(data []byte) { l.update(func() { l.append(data) }) }

// Remark adds a line of our own.
func (l *Log) Remark(format string, args ...any) {
	l.update(func() {
		if l.midLine {
			l.append([]byte{'\n'})
		}
		l.append(fmt.Appendf(nil, "firebreak: "+format+"\n", args...))
	})
}

// inherit replaces the log with that of another VM.
func (l *Log) inherit(data []byte) {
	l.update(func() {
		l.header.Size = 0
		l.append(data)
		l.header.Own = l.header.Size
	})
}

func (l *Log) sent() [2]uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.header.Sent
}

// read needs the lock. It skips what is no longer kept, and so may end beyond offset+limit.
func (l *Log) read(file *os.File, offset, limit uint64) (data []byte, next uint64) {
	size := l.header.Size
	offset = min(max(offset, size-min(size, LogBytes)), size)
	data = make([]byte, min(size-offset, limit))
	at := offset % LogBytes
	first := min(uint64(len(data)), LogBytes-at)
	_, firstErr := file.ReadAt(data[:first], int64(logStart+at))
	_, restErr := file.ReadAt(data[first:], logStart)
	if errors.Join(firstErr, restErr) != nil {
		return nil, size // Its host crashed before the data was on the disk.
	}
	return data, offset + uint64(len(data))
}

// tail returns up to the last n bytes.
func (l *Log) tail(n uint64) []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	data, _ := l.read(l.file, l.header.Size-min(l.header.Size, n), n)
	return data
}

// Stream sends what there is, and if the request follows, all that comes until the log is closed.
func (l *Log) Stream(ctx context.Context, req *meshv1.ReadLogRequest, send func(*meshv1.ReadLogResponse) error) error {
	file, err := os.Open(l.file.Name()) // Its own, which outlasts the VM's directory.
	if err != nil {
		return err
	}
	defer file.Close()
	l.mu.Lock()
	offset, end := req.GetOffset(), l.header.Size
	if req.GetOwn() {
		offset = max(offset, l.header.Own)
	}
	l.mu.Unlock()
	for req.GetFollow() || offset < end {
		var data []byte
		if err := l.changed.Until(ctx, func() bool {
			l.mu.Lock()
			defer l.mu.Unlock()
			data, offset = l.read(file, offset, chunk.Size)
			return len(data) > 0 || l.closed || !req.GetFollow()
		}); err != nil || len(data) == 0 {
			return err
		}
		if err := send(&meshv1.ReadLogResponse{Data: data, NextOffset: offset}); err != nil {
			return err
		}
	}
	return nil
}

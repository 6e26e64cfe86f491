package witness

import (
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// A ring is the reading end of a BPF ring buffer. Root can map that too, so unlike the library's reader
// it keeps its own position, and notices when another has moved the kernel's.
type ring struct {
	consumer, producer, dropped *atomic.Uint64
	data                        []byte
	hook                        link.Link // It is detached when this is collected.

	position, counted uint64
}

func (r *ring) pending() bool { return r.producer.Load() != r.position }

// progress grows with every exec.
func (r *ring) progress() uint64 { return r.producer.Load() + r.dropped.Load() }

// drain passes each finished record to take, which reports whether the hook could have written it. It
// returns how many the kernel has had no room for since the last call.
func (r *ring) drain(take func(record []byte) bool) (dropped uint64, disturbed bool) {
	size := uint64(len(r.data) / 2)
	from, end := r.position, r.producer.Load()
	if end-r.position > size {
		r.position, disturbed = end, true
	}
	for r.position < end {
		at := r.data[r.position%size:]
		header := (*atomic.Uint32)(unsafe.Pointer(&at[0])).Load()
		if header&unix.BPF_RINGBUF_BUSY_BIT != 0 {
			break
		}
		next := r.position + (unix.BPF_RINGBUF_HDR_SZ+uint64(header)+7)&^7
		if next > end || !take(at[unix.BPF_RINGBUF_HDR_SZ:][:header]) {
			next, disturbed = end, true
		}
		r.position = next
	}
	if r.consumer.Swap(r.position) != from {
		disturbed = true
	}
	total := r.dropped.Load()
	if total < r.counted {
		r.counted, disturbed = total, true
	}
	dropped, r.counted = total-r.counted, total
	return dropped, disturbed
}

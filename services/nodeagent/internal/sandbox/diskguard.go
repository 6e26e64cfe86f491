package sandbox

import (
	"context"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

// Guests' disks are sparse, so between them they may have more than the host does.
const (
	// diskReserve is kept free for the state, the evidence and other guests' everyday writes.
	diskReserve = 512 << 20
	// diskAllowance is what one sandbox may still write once the host is down to its reserve.
	diskAllowance = 64 << 20
	diskInterval  = 100 * time.Millisecond
)

func (set *Set) checkDisk() error {
	var stat unix.Statfs_t
	if err := unix.Statfs(set.Host.Dir(""), &stat); err != nil {
		return err
	}
	if stat.Bavail*uint64(stat.Bsize) < diskReserve {
		return status.Errorf(codes.ResourceExhausted, "the host has less than %d MiB of disk free", diskReserve>>20)
	}
	return nil
}

// GuardDisk ends any sandbox that goes on filling the host's disk once it is nearly full, until ctx ends.
func (set *Set) GuardDisk(ctx context.Context) {
	var whenShort map[*Sandbox]int64 // What each took when the shortage began.
	for wait.Sleep(ctx, diskInterval) {
		if status.Code(set.checkDisk()) != codes.ResourceExhausted {
			whenShort = nil
			continue
		}
		seen := map[*Sandbox]int64{}
		for _, s := range set.all() {
			select {
			case <-s.ready:
			default:
				continue
			}
			if s.startErr != nil {
				continue
			}
			used := s.machine.DiskBytes()
			before, known := whenShort[s]
			if !known {
				before = used
			}
			if seen[s] = before; used-before > diskAllowance {
				s.Fail("it kept writing while its host's disk was nearly full")
			}
		}
		whenShort = seen
	}
}

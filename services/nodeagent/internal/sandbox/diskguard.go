package sandbox

import (
	"context"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// Guests' disks are sparse, so between them they may have more than the host does.
const (
	// diskReserve is kept free for the state, the evidence and other guests' everyday writes.
	diskReserve = 512 << 20
	// diskAllowance is what one sandbox may still write once the host is down to its reserve.
	diskAllowance = 64 << 20
	// Below diskWatch the guard looks often, since a guest on KVM can write gigabytes a second.
	diskWatch                  = 4 * diskReserve
	slowInterval, fastInterval = 200 * time.Millisecond, 20 * time.Millisecond
)

func (set *Set) freeDisk() (int64, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(set.Host.Dir(""), &stat)
	return int64(stat.Bavail) * stat.Bsize, err
}

// checkDisk refuses a sandbox that the host has no room to start.
func (set *Set) checkDisk(size machine.Size) error {
	need := int64(diskReserve)
	if !set.Host.Baked(size) {
		need += int64(size.MemoryMiB) << 20 // Baking may write all of a guest's memory.
	}
	free, err := set.freeDisk()
	if err == nil && free < need {
		return status.Errorf(codes.ResourceExhausted, "the host has %d MiB of disk free and needs %d; delete some sandboxes, failed persistent ones too", free>>20, need>>20)
	}
	return err
}

// GuardDisk ends any sandbox that goes on filling the host's disk once it is nearly full, until ctx ends.
func (set *Set) GuardDisk(ctx context.Context) {
	var before map[*Sandbox]int64 // What each took when the host last had its reserve.
	for interval := fastInterval; wait.Sleep(ctx, interval); {
		free, err := set.freeDisk()
		if err != nil || free >= diskWatch {
			before, interval = nil, slowInterval
			continue
		}
		interval = fastInterval
		next := map[*Sandbox]int64{}
		for _, s := range set.all() {
			select {
			case <-s.ready:
			default:
				continue
			}
			if s.startErr != nil {
				continue
			}
			used := s.machine.DiskBytes() + s.Commands.OutputBytes()
			baseline, known := before[s]
			if !known || free >= diskReserve {
				baseline = used
			}
			if next[s] = baseline; used-baseline > diskAllowance {
				s.Fail("it kept writing while its host's disk was nearly full")
			}
		}
		before = next
	}
}

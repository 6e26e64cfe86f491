package sandbox

import (
	"context"
	"time"

	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// Guests' disks are sparse, so between them they may have more than the host does.
const (
	// diskAllowance is what one sandbox may still write once the host is down to its reserve.
	diskAllowance = 64 << 20
	// Below diskWatch the guard looks often, since a guest on KVM can write gigabytes a second.
	diskWatch                  = 4 * snapshot.Reserve
	slowInterval, fastInterval = 200 * time.Millisecond, 20 * time.Millisecond
)

// GuardDisk ends any sandbox that goes on filling the host's disk once it is nearly full, until ctx ends.
func (set *Set) GuardDisk(ctx context.Context) {
	var before map[*Sandbox][2]int64 // What each took when the host last had its reserve.
	for interval := fastInterval; wait.Sleep(ctx, interval); {
		free, err := disk.Free(set.Host.Dir(""))
		if err != nil || free >= diskWatch {
			before, interval = nil, slowInterval
			continue
		}
		interval = fastInterval
		next := map[*Sandbox][2]int64{}
		for _, s := range set.all() {
			if !s.started() {
				continue
			}
			used := [2]int64{s.machine.DiskBytes() + s.Commands.OutputBytes(), s.machine.WrittenBytes()}
			baseline, known := before[s]
			if !known || free >= snapshot.Reserve {
				baseline = used
			}
			if next[s] = baseline; max(used[0]-baseline[0], used[1]-baseline[1]) > diskAllowance {
				s.Fail("it kept writing while its host's disk was nearly full")
			}
		}
		before = next
	}
}

package cgroup

import (
	"fmt"
	"io/fs"
	"strconv"

	"golang.org/x/sys/unix"
)

// period is in microseconds.
const period = 100_000

// Limits are one process's.
type Limits struct {
	// CPUs is the most time that all of its threads get, and its weight against other VMs on a busy host.
	CPUs int
	// MemoryMiB includes the page cache that it fills, which the kernel takes back before it kills.
	MemoryMiB int
	Threads   int
}

// A setting is a file in a group. excuse is an error that leaves nothing unenforced.
type setting struct {
	file, value string
	excuse      error
}

func (l Limits) settings(v2 bool) []setting {
	bytes, threads := strconv.Itoa(l.MemoryMiB<<20), strconv.Itoa(l.Threads)
	if v2 {
		return []setting{
			{"cpu.max", fmt.Sprint(l.CPUs*period, " ", period), nil},
			{"cpu.weight", strconv.Itoa(l.CPUs * 100), nil},
			{"memory.max", bytes, nil},
			{"memory.swap.max", bytes, fs.ErrNotExist}, // The kernel may have no swap.
			{"pids.max", threads, nil},
		}
	}
	return []setting{
		{"cpu.cfs_period_us", strconv.Itoa(period), nil},
		{"cpu.cfs_quota_us", strconv.Itoa(l.CPUs * period), unix.EINVAL}, // A group above allows less.
		{"cpu.shares", strconv.Itoa(l.CPUs * 1024), nil},
		// This one counts memory and swap together, and may at no time be below the next.
		{"memory.memsw.limit_in_bytes", "-1", fs.ErrNotExist},
		{"memory.limit_in_bytes", bytes, nil},
		{"memory.memsw.limit_in_bytes", bytes, fs.ErrNotExist},
		{"pids.max", threads, nil},
	}
}

package machine

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/ids"
)

// testCgroup is a parent for one test. On v1 it lies inside whatever limits the tests are run under.
func testCgroup(t *testing.T) string {
	name := ids.New("firebreak-test")
	t.Cleanup(func() {
		for _, dir := range cgroupsNamed(name) {
			check(t, os.Remove(dir))
		}
	})
	if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err == nil {
		return "/" + name
	}
	return name
}

// cgroupsNamed looks everywhere, and not where a host would.
func cgroupsNamed(pattern string) (dirs []string) {
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, _ error) error {
		if matches, _ := filepath.Match(pattern, filepath.Base(path)); matches && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

// limitOn returns the first number in whichever of the files a VMM's groups have.
func limitOn(t *testing.T, m *Machine, files ...string) (limit int) {
	t.Helper()
	for _, dir := range cgroupsNamed("*-" + m.name) {
		members, err := os.ReadFile(dir + "/cgroup.procs")
		if check(t, err); !strings.Contains("\n"+string(members), fmt.Sprintf("\n%d\n", m.Process().PID())) {
			t.Errorf("the VMM is not in %s", dir)
		}
		for _, name := range files {
			if text, err := os.ReadFile(filepath.Join(dir, name)); err == nil {
				limit, _ = strconv.Atoi(strings.Fields(string(text))[0])
			}
		}
	}
	return limit
}

// conformInLimits is the part of the conformance suite about what one guest can take from the others.
func conformInLimits(t *testing.T, host *Host, create func(*testing.T, Size) *Machine) {
	t.Run("NoPageCanBeMergedWithAnotherGuests", func(t *testing.T) {
		maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", create(t, small).Process().PID()))
		if check(t, err); regexp.MustCompile(`(?m)^VmFlags:.* mg\b`).Match(maps) {
			t.Error("some of the VMM's memory is open to KSM")
		}
	})

	t.Run("AGuestIsLimitedAndCanStillUseAllOfItsMemory", func(t *testing.T) {
		size := Size{CPUs: 1, MemoryMiB: 640, DiskMiB: 64}
		m := create(t, size)
		sh(t, m, "mount -t tmpfs -o size=100% all /mnt")
		for i := range 8 { // The rest is its kernel's and its agent's.
			if got := sh(t, m, fmt.Sprintf("dd if=/dev/zero of=/mnt/%d bs=1M count=60", i)); !strings.Contains(got, "60+0 records out") {
				t.Fatal(got)
			}
		}
		if _, err := host.Enforcement(); err != nil {
			t.Log("this machine allows no cgroups: ", err)
			return
		}
		memory := limitOn(t, m, "memory.max", "memory.limit_in_bytes") >> 20
		if quota := limitOn(t, m, "cpu.max", "cpu.cfs_quota_us"); quota != 100_000 || memory <= size.MemoryMiB || memory > 2*size.MemoryMiB+400 {
			t.Errorf("it has %d µs in each 100 ms, and %d MiB", quota, memory)
		}
		t.Logf("it took %d of %d MiB", limitOn(t, m, "memory.peak", "memory.max_usage_in_bytes")>>20, memory)
	})

	t.Run("TheHostThatRestoresOrAdoptsSetsTheLimits", func(t *testing.T) {
		earlier := create(t, small)
		earlier.Leave()
		config := host.config
		config.Limits.OverheadMiB, config.Limits.DiskMiBPerSecond, config.Limits.DiskOpsPerSecond = 300, 4, 100
		strict, err := NewHost(config, host.driver)
		check(t, err)
		defer strict.Close()
		adopted, err := strict.Adopt(t.Context(), earlier.name)
		check(t, err)
		defer adopted.Destroy() //nolint:errcheck // Checked by another case.
		check(t, adopted.SetMode(t.Context(), Running))
		restored := restore(t, strict, strict.Template(small))

		// Each is three seconds' worth, of which one may go at once, and one request on credit.
		for m, scripts := range map[*Machine][]string{
			restored: {"of=/large if=/dev/zero oflag=direct bs=256k count=48", "if=$image of=/dev/null iflag=direct bs=4k count=300"},
			adopted:  {"of=/small if=/dev/zero oflag=direct bs=4k count=300", "if=$image of=/dev/null iflag=direct bs=256k count=48"},
		} {
			for _, script := range scripts {
				began := time.Now()
				got := sh(t, m, "image=/dev/$(grep -l 1 /sys/block/vd*/ro | cut -d/ -f4); dd "+script)
				if took := time.Since(began); took < 1800*time.Millisecond || !strings.HasSuffix(script, "count="+strings.Split(got, "+")[0]) {
					t.Errorf("dd %s took %s: %s", script, took, got)
				}
			}
			want := host.driver.ChargeMiB(small.MemoryMiB) + small.MemoryMiB/tableShare + 300
			if got := limitOn(t, m, "memory.max", "memory.limit_in_bytes") >> 20; strict.unenforced == nil && got != want {
				t.Errorf("it may have %d MiB, not %d", got, want)
			}
		}
	})
}

package cgroup

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

// run has a shell run a script once it is confined.
func run(t *testing.T, p *Parent, id string, limits Limits, script string) *os.ProcessState {
	cmd := exec.CommandContext(t.Context(), "sh", "-c", "read go; "+script)
	input, err := cmd.StdinPipe()
	check(t, err)
	check(t, cmd.Start())
	t.Cleanup(func() { check(t, p.Remove(id)) })
	if err := p.Confine(id, cmd.Process.Pid, limits); err != nil {
		t.Error(err)
	}
	input.Close()
	_ = cmd.Wait()
	return cmd.ProcessState
}

func TestProcessesAreHeldToTheirLimits(t *testing.T) {
	testenv.NeedRoot(t)
	path := ids.New("firebreak-test") // On v1, inside whatever limits the tests are run under.
	if isMounted(mountPoint, unix.CGROUP2_SUPER_MAGIC) {
		path = "/" + path
	}
	if p, err := locate(mountPoint, path); err == nil {
		t.Cleanup(func() {
			for _, dir := range p.dirs {
				_ = os.Remove(dir)
			}
		})
	}
	p, err := Open(path, 7)
	if err != nil {
		// Then this much is left to check.
		if t.Log("this machine allows no cgroups: ", err); p != nil || !strings.Contains(err.Error(), mountPoint) {
			t.Errorf("got %v, and an error that names no place", p)
		}
		return
	}
	roomy := Limits{CPUs: 1, MemoryMiB: 32, Threads: 16}

	t.Run("CPU", func(t *testing.T) {
		began := time.Now()
		ended := run(t, p, "cpu", roomy, `for i in 1 2 3 4; do timeout 2 sh -c 'while :; do :; done' & done; wait`)
		if used, took := ended.UserTime()+ended.SystemTime(), time.Since(began); used > took+300*time.Millisecond {
			t.Errorf("one CPU gave %s in %s", used, took)
		}
		// A busy machine would have kept it within that anyway.
		file, want := "cpu.cfs_quota_us", "100000\n"
		if p.v2 {
			file, want = "cpu.max", "100000 100000\n"
		}
		if got, err := os.ReadFile(filepath.Join(p.dir(cpu, "cpu"), file)); string(got) != want {
			t.Errorf("%s has %q, %v", file, got, err)
		}
	})
	t.Run("Memory", func(t *testing.T) {
		const fill = "exec dd if=/dev/zero of=/dev/null count=1 bs="
		if ended := run(t, p, "within", roomy, fill+"8M"); !ended.Success() || p.OutOfMemory("within") {
			t.Errorf("within its limit: %s", ended)
		}
		ended := run(t, p, "beyond", roomy, fill+"128M")
		if how, _ := ended.Sys().(syscall.WaitStatus); how.Signal() != syscall.SIGKILL || !p.OutOfMemory("beyond") {
			t.Errorf("beyond its limit: %s", ended)
		}
	})
	t.Run("Threads", func(t *testing.T) {
		if ended := run(t, p, "threads", Limits{CPUs: 1, MemoryMiB: 32, Threads: 3}, "true | sleep 1 | sleep 1 | sleep 1 | sleep 1"); ended.Success() {
			t.Error("it started five processes")
		}
	})
	t.Run("NewLimitsReplaceOldOnes", func(t *testing.T) {
		run(t, p, "raised", roomy, "true")
		if ended := run(t, p, "raised", Limits{CPUs: 1, MemoryMiB: 128, Threads: 16}, "exec dd if=/dev/zero of=/dev/null count=1 bs=80M"); !ended.Success() {
			t.Error(ended)
		}
	})
	t.Run("AnotherHostRemovesOnlyWhatWasAbandoned", func(t *testing.T) {
		run(t, p, "new", roomy, "true")
		run(t, p, "old", roomy, "true")
		for _, controller := range controllers {
			check(t, os.Chtimes(p.dir(controller, "old"), time.Time{}, time.Now().Add(-2*abandonedAfter)))
		}
		other, err := Open(path, 8)
		check(t, err)
		check(t, other.Remove("new"))
		for _, controller := range controllers {
			_, recent := os.Stat(p.dir(controller, "new"))
			if _, old := os.Stat(p.dir(controller, "old")); recent != nil || old == nil {
				t.Errorf("in %s, the new one: %v; the old one: %v", controller, recent, old)
			}
		}
	})
	for _, dir := range p.dirs {
		if left, _ := filepath.Glob(dir + "/*/cgroup.procs"); len(left) > 0 {
			t.Errorf("left behind: %v", left)
		}
	}
}

func TestAMachineWithNoCgroupsSaysSo(t *testing.T) {
	if _, err := locate(t.TempDir(), DefaultParent); !strings.Contains(fmt.Sprint(err), "has no cpu controller") {
		t.Errorf("got %v", err)
	}
}

func TestWhereAParentIs(t *testing.T) {
	const own = "4:memory:/m\n2:cpu,cpuacct:/c\n0::/system.slice/a.service/main\n"
	for _, c := range []struct {
		v2                     bool
		controller, path, want string
	}{
		{false, cpu, "/vms", "/vms"}, {false, cpu, "vms", "/c/vms"}, {false, memory, "vms", "/m/vms"},
		{true, cpu, "/vms", "/vms"}, {true, memory, "vms", "/system.slice/a.service/vms"}, {true, cpu, "/../../vms", "/vms"},
	} {
		if got := resolve(own, c.v2, c.controller, c.path); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

// Plain files stand in for v2's here, since a kernel gives each controller to only one version. On a machine
// with v2, TestProcessesAreHeldToTheirLimits uses the real ones.
func TestWhatIsWrittenOnV2(t *testing.T) {
	root := t.TempDir()
	want := map[string]string{
		"cgroup.subtree_control": "+cpu +pids", "vms/cgroup.subtree_control": "+cpu +memory +pids", "vms/7-a/cgroup.procs": "42",
		"vms/7-a/cpu.max": "200000 100000", "vms/7-a/cpu.weight": "200", "vms/7-a/memory.max": "3145728", "vms/7-a/pids.max": "9",
	}
	check(t, os.MkdirAll(root+"/vms/7-a", 0o700))
	for name := range want {
		check(t, os.WriteFile(filepath.Join(root, name), nil, 0o600))
	}
	check(t, os.WriteFile(root+"/cgroup.subtree_control", []byte("memory\n"), 0o600))
	p := &Parent{v2: true, prefix: "7-", dirs: map[string]string{cpu: root + "/vms", memory: root + "/vms", pids: root + "/vms"}}
	check(t, p.create())
	check(t, p.Confine("a", 42, Limits{CPUs: 2, MemoryMiB: 3, Threads: 9}))
	for name, value := range want {
		if got, err := os.ReadFile(filepath.Join(root, name)); string(got) != value {
			t.Errorf("%s has %q, %v", name, got, err)
		}
	}
	check(t, os.Remove(root+"/vms/7-a/memory.max"))
	if p.Confine("a", 42, Limits{}) == nil {
		t.Error("a group with no limit on memory was accepted")
	}
}

package test

import (
	"bytes"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// These helpers look at the product from its host, as an operator could.

func proc(pid int) string { return fmt.Sprint("/proc/", pid) }

func children(pid int) []int {
	var pids []int
	lists, _ := filepath.Glob(proc(pid) + "/task/*/children")
	for _, list := range lists {
		text, _ := os.ReadFile(list)
		for field := range strings.FieldsSeq(string(text)) {
			child, _ := strconv.Atoi(field)
			pids = append(pids, child)
		}
	}
	return pids
}

func commandLine(pid int) []string {
	text, _ := os.ReadFile(proc(pid) + "/cmdline")
	return strings.Split(string(bytes.TrimRight(text, "\x00")), "\x00")
}

// services returns the process of each service that dev started.
func (w *world) services(t *testing.T) map[string]int {
	t.Helper()
	pids := map[string]int{}
	for _, pid := range children(w.dev.PID()) {
		if args := commandLine(pid); len(args) > 2 && args[1] == "serve" {
			pids[args[2]] = pid
		}
	}
	if len(pids) != 6 {
		t.Fatalf("dev's services: %v", pids)
	}
	return pids
}

func (w *world) vmm(t *testing.T, sandbox string) int {
	t.Helper()
	var pids []int
	if w.cluster != nil {
		pids = slices.Collect(maps.Values(w.vmms()))
	} else {
		pids = children(w.services(t)["nodeagent"])
	}
	for _, pid := range pids {
		if slices.Contains(commandLine(pid), sandbox) {
			return pid
		}
	}
	t.Fatalf("no VMM for %s", sandbox)
	return 0
}

// ended reports an error while a process is still running.
func ended(pid int) error {
	if stat, err := os.ReadFile(proc(pid) + "/stat"); err == nil && !bytes.Contains(stat, []byte(") Z ")) {
		return fmt.Errorf("process %d is still running: %v", pid, commandLine(pid))
	}
	return nil
}

func (w *world) config(t *testing.T, role string) service.Config {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(w.dev.DataDir, "dev", role+".yaml"))
	check(t, err)
	var config service.Config
	check(t, yaml.Unmarshal(text, &config))
	return config
}

// footprint lists all that sandboxes could leave behind: processes, files, mounts, cgroups, and the
// descriptors that keep a nameless namespace or its links alive.
func (w *world) footprint(t *testing.T) string {
	t.Helper()
	var found []string
	for role, pid := range w.services(t) {
		for _, child := range children(pid) {
			found = append(found, fmt.Sprint("process ", child))
		}
		own, _ := os.Readlink(proc(pid) + "/ns/net")
		threads, _ := filepath.Glob(proc(pid) + "/task/*/ns/net")
		fds, _ := filepath.Glob(proc(pid) + "/fd/*")
		for _, link := range append(threads, fds...) {
			target, _ := os.Readlink(link)
			if strings.HasPrefix(target, "socket:") && ((role != "nodeagent" && role != "proxy") || isCaller(pid, target)) {
				continue
			}
			// Spools come and go by themselves.
			if target != own && target != "" && !strings.Contains(target, ".spool") && role != "etcd" && role != "monitor" && role != "listener" {
				kind, _, _ := strings.Cut(target, ":[")
				found = append(found, role+" holds "+kind)
			}
		}
	}
	check(t, filepath.WalkDir(filepath.Join(w.dev.DataDir, "nodeagent"), func(path string, _ fs.DirEntry, _ error) error {
		if !strings.Contains(path, ".spool") {
			found = append(found, "file "+path)
		}
		return nil
	}))
	groups := fmt.Sprint("firebreak/", w.config(t, "nodeagent").NodeAgent.FirstUID, "-*")
	for _, pattern := range []string{"/sys/fs/cgroup/" + groups, "/sys/fs/cgroup/*/" + groups, "/run/netns/*"} {
		paths, _ := filepath.Glob(pattern)
		found = append(found, paths...)
	}
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	check(t, err)
	for mount := range strings.Lines(string(mounts)) {
		if strings.Contains(mount, w.dir) {
			found = append(found, "mount "+mount)
		}
	}
	slices.Sort(found)
	return strings.Join(found, "\n")
}

// isCaller reports whether a socket was accepted at a mesh address, on loopback. Those who can halt a service connect in their own time.
func isCaller(pid int, socket string) bool {
	table, _ := os.ReadFile(proc(pid) + "/net/tcp")
	for line := range strings.Lines(string(table)) {
		if f := strings.Fields(line); socket == "socket:["+f[9]+"]" {
			return strings.HasPrefix(f[1], "0100007F:") && strings.Contains(string(table), f[1]+" 00000000:0000 0A")
		}
	}
	return false
}

// nothingNew waits until the footprint has nothing that an earlier one lacked.
func (w *world) nothingNew(t *testing.T, before string) {
	t.Helper()
	eventually(t, func() error {
		extra := strings.Split(w.footprint(t), "\n")
		for line := range strings.SplitSeq(before, "\n") {
			if i := slices.Index(extra, line); i >= 0 {
				extra = slices.Delete(extra, i, i+1)
			}
		}
		if len(extra) > 0 {
			return fmt.Errorf("left behind: %q", extra)
		}
		return nil
	})
}

func kibibytes(t *testing.T, pid int, field string) int {
	t.Helper()
	n, err := strconv.Atoi(strings.TrimSuffix(testenv.ProcStatus(t, proc(pid))[field], " kB"))
	check(t, err)
	return n
}

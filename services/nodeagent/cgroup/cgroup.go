// Package cgroup holds each VMM to its CPU time, memory and threads, on cgroup v1 or v2.
//
// A group is made after its VM's directory and removed before it, so whatever clears up the directory
// after a crash finds the group too. A nil Parent enforces nothing. All types are safe for concurrent use.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/ids"
)

// DefaultParent is outside the nodeagent's own group, which its supervisor may end with it.
const DefaultParent = "/firebreak"

const (
	// abandonedAfter is far longer than a new group waits for its process.
	abandonedAfter = 10 * time.Minute
	// exitPatience is how long the kernel may go on counting a process that has ended.
	exitPatience = 5 * time.Second
)

// A Parent is the group that has those of a host's VMs. Several hosts on one kernel may share it.
type Parent struct {
	v2 bool
	// dirs has its directory in the hierarchy of each controller.
	dirs   map[string]string
	prefix string
}

// Open makes the parent, and proves that a process can be limited in it. A relative path starts at this
// process's own group, or on v2, where a group with processes can have no others, at the one above that.
// owner tells this host's groups from another's.
func Open(path string, owner int) (*Parent, error) {
	p, err := locate(mountPoint, path)
	if err != nil {
		return nil, err
	}
	p.prefix = fmt.Sprint(owner, "-")
	if err := p.create(); err != nil {
		return nil, err
	}
	p.removeAbandoned()
	if err := p.probe(); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *Parent) probe() error {
	cmd := exec.Command("/bin/cat") // It ends with its input, so also if we crash.
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	id := ids.New("probe")
	err = p.Confine(id, cmd.Process.Pid, Limits{CPUs: 1, MemoryMiB: 64, Threads: 8})
	input.Close()
	_ = cmd.Wait()
	return errors.Join(err, p.Remove(id))
}

// removeAbandoned is for groups whose directories were removed by hand. The kernel refuses for one in use.
func (p *Parent) removeAbandoned() {
	for _, dir := range p.dirs {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if info, err := entry.Info(); err == nil && info.IsDir() && time.Since(info.ModTime()) > abandonedAfter {
				_ = unix.Rmdir(filepath.Join(dir, entry.Name()))
			}
		}
	}
}

// String says where the groups are.
func (p *Parent) String() string {
	if p.v2 {
		return "cgroup v2, in " + p.dirs[cpu]
	}
	return fmt.Sprintf("cgroup v1, in %s, %s and %s", p.dirs[cpu], p.dirs[memory], p.dirs[pids])
}

func (p *Parent) dir(controller, id string) string {
	return filepath.Join(p.dirs[controller], p.prefix+id)
}

// hierarchies names one controller of each.
func (p *Parent) hierarchies() []string {
	if p.v2 {
		return controllers[:1]
	}
	return controllers
}

// Confine puts a process in its VM's group, which gets these limits whether or not it is new.
func (p *Parent) Confine(id string, pid int, limits Limits) error {
	if p == nil {
		return nil
	}
	for _, controller := range p.hierarchies() {
		dir := p.dir(controller, id)
		if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		_ = os.Chtimes(dir, time.Now(), time.Now()) // The kernel remembers a time only once it has been set.
	}
	for _, s := range limits.settings(p.v2) {
		controller, _, _ := strings.Cut(s.file, ".")
		if err := write(filepath.Join(p.dir(controller, id), s.file), s.value); err != nil && !errors.Is(err, s.excuse) {
			return err
		}
	}
	for _, controller := range p.hierarchies() {
		if err := write(filepath.Join(p.dir(controller, id), "cgroup.procs"), strconv.Itoa(pid)); err != nil {
			return err
		}
	}
	return nil
}

func write(path, value string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}

// OutOfMemory reports whether the kernel has killed a VM's process for want of memory.
func (p *Parent) OutOfMemory(id string) bool {
	if p == nil {
		return false
	}
	file := "memory.oom_control"
	if p.v2 {
		file = "memory.events"
	}
	text, _ := os.ReadFile(filepath.Join(p.dir(memory, id), file))
	_, count, found := strings.Cut(string(text), "\noom_kill ")
	return found && !strings.HasPrefix(count, "0")
}

// Remove removes the group, if there is one, of a VM whose process has ended.
func (p *Parent) Remove(id string) (err error) {
	if p == nil {
		return nil
	}
	for _, controller := range p.hierarchies() {
		dir := p.dir(controller, id)
		failure := unix.Rmdir(dir)
		for began := time.Now(); errors.Is(failure, unix.EBUSY) && time.Since(began) < exitPatience; failure = unix.Rmdir(dir) {
			time.Sleep(5 * time.Millisecond)
		}
		if failure != nil && !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, &fs.PathError{Op: "rmdir", Path: dir, Err: failure})
		}
	}
	return err
}

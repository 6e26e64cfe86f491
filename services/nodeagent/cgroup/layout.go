package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	mountPoint        = "/sys/fs/cgroup"
	cpu, memory, pids = "cpu", "memory", "pids"
)

var controllers = []string{cpu, memory, pids}

func isMounted(dir string, kind int64) bool {
	var stat unix.Statfs_t
	return unix.Statfs(dir, &stat) == nil && stat.Type == kind
}

// locate changes nothing.
func locate(root, path string) (*Parent, error) {
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	p := &Parent{v2: isMounted(root, unix.CGROUP2_SUPER_MAGIC), dirs: map[string]string{}}
	for _, controller := range controllers {
		hierarchy := root
		if !p.v2 {
			if hierarchy = filepath.Join(root, controller); !isMounted(hierarchy, unix.CGROUP_SUPER_MAGIC) {
				return nil, fmt.Errorf("%s is not cgroup v2, and has no %s controller of v1", root, controller)
			}
		}
		p.dirs[controller] = filepath.Join(hierarchy, resolve(string(own), p.v2, controller, path))
	}
	return p, nil
}

// resolve returns an absolute path in a controller's hierarchy. own is as in /proc/self/cgroup.
func resolve(own string, v2 bool, controller, path string) string {
	from := "/"
	for line := range strings.Lines(own) {
		switch fields := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case len(fields) < 3 || filepath.IsAbs(path):
		case v2 && fields[0] == "0":
			from = filepath.Dir(fields[2])
		case !v2 && slices.Contains(strings.Split(fields[1], ","), controller):
			from = fields[2]
		}
	}
	return filepath.Join("/", from, path)
}

func (p *Parent) create() error {
	for _, controller := range p.hierarchies() {
		if err := os.MkdirAll(p.dirs[controller], 0o755); err != nil {
			return err
		}
	}
	if !p.v2 {
		return nil
	}
	return delegate(p.dirs[cpu])
}

// delegate has a group of v2 give the controllers to its children, and so the groups above it too.
func delegate(dir string) error {
	path := filepath.Join(dir, "cgroup.subtree_control")
	given, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) { // Above the top.
		return nil
	} else if err != nil {
		return err
	}
	missing := slices.DeleteFunc(slices.Clone(controllers), func(name string) bool { return slices.Contains(strings.Fields(string(given)), name) })
	if len(missing) == 0 {
		return nil
	}
	if err := delegate(filepath.Dir(dir)); err != nil {
		return err
	}
	if err = write(path, "+"+strings.Join(missing, " +")); errors.Is(err, unix.EBUSY) {
		return fmt.Errorf("%s has processes of its own, as the top of a container's cgroup namespace does: %w", dir, err)
	} else if err != nil {
		return fmt.Errorf("turning on the controllers %v: %w", missing, err)
	}
	return nil
}

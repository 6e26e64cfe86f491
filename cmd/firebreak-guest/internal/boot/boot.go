// Package boot turns a bare kernel into a machine: drivers, root filesystem, limits and network.
package boot

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/cmd/firebreak-guest/internal/witness"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/thread"
)

// WorkloadCgroup holds every command.
const WorkloadCgroup = "/sys/fs/cgroup/workload"

// PrivateDir is for the agent's own files, which a full disk does not affect.
const PrivateDir = "/run/firebreak"

// agentReserve is the memory that commands cannot take, so that the agent still answers when they
// have taken the rest.
const agentReserve = 48 << 20

// A Guest is a machine that is ready for its agent.
type Guest struct {
	Listener net.Listener
	// Changes is the directory that has all that differs from the image. No path leads to it.
	Changes *os.File
	// Built says that the image is a tenant's, whose programs expect what a container has.
	Built bool
	// Journal has every program that starts.
	Journal *witness.Journal
}

// Run prepares the guest.
func Run() (g Guest, err error) {
	var layout witness.Layout
	for _, step := range []struct {
		name string
		run  func() error
	}{
		{"loading drivers", loadModules},
		{"reading the kernel's layout", func() (err error) { layout, err = witness.ReadLayout("/layout.json"); return err }},
		{"mounting the root filesystem", func() (err error) { g.Changes, err = switchRoot(); return err }},
		{"mounting system filesystems", func() error {
			_, absent := os.Stat(PrivateDir) // Only a built image has it.
			g.Built = absent == nil
			return mountSystem(g.Built)
		}},
		{"watching for programs", func() (err error) { g.Journal, err = witness.Start(layout); return err }},
		{"setting limits", func() error { return setLimits(g.Built) }},
		{"configuring " + guestnet.DataLink, configureDataLink},
	} {
		if err := step.run(); err != nil {
			return Guest{}, fmt.Errorf("%s: %w", step.name, err)
		}
	}
	g.Listener, err = listenOnControlLink(g.Journal)
	return g, err
}

func loadModules() error {
	modules, err := filepath.Glob("/modules/*.ko")
	if err != nil {
		return err
	}
	for _, path := range modules {
		image, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if err := unix.InitModule(image, ""); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return os.RemoveAll("/modules")
}

type mount struct {
	source, target, kind string
	flags                uintptr
	options              string
}

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.kind, m.flags, m.options); err != nil {
			return fmt.Errorf("%s on %s: %w", m.source, m.target, err)
		}
	}
	return nil
}

// findDisks tells the image from the writable disk by its being read-only, since VMMs order their
// devices differently.
func findDisks() (image, disk string, err error) {
	for _, name := range []string{"vda", "vdb"} {
		readOnly, err := os.ReadFile("/sys/block/" + name + "/ro")
		if err != nil {
			return "", "", err
		}
		if string(readOnly) == "1\n" {
			image = "/dev/" + name
		} else {
			disk = "/dev/" + name
		}
	}
	if image == "" || disk == "" {
		return "", "", errors.New("expected one read-only and one writable disk")
	}
	return image, disk, nil
}

func switchRoot() (changes *os.File, err error) {
	if err := mountAll(mount{"dev", "/dev", "devtmpfs", 0, ""}, mount{"sys", "/sys", "sysfs", 0, ""}); err != nil {
		return nil, err
	}
	image, disk, err := findDisks()
	if err != nil {
		return nil, err
	}
	// noinit_itable keeps the kernel from writing zeros over the sparse disk.
	if err := mountAll(mount{image, "/image", "erofs", unix.MS_RDONLY, ""}, mount{disk, "/disk", "ext4", unix.MS_NOATIME, "noinit_itable"}); err != nil {
		return nil, err
	}
	if err := errors.Join(os.MkdirAll("/disk/upper", 0o755), os.MkdirAll("/disk/work", 0o755)); err != nil {
		return nil, err
	}
	if err := mountAll(mount{"overlay", "/new", "overlay", unix.MS_NOATIME, "lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on"}); err != nil {
		return nil, err
	}
	changes, err = os.Open("/disk/upper")
	return changes, errors.Join(err, unix.Chdir("/new"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), unix.Chdir("/"))
}

func mountSystem(built bool) error {
	const plain = unix.MS_NOSUID | unix.MS_NODEV
	if !built { // A container keeps what its image has in /run.
		if err := mountAll(mount{"run", "/run", "tmpfs", plain, "mode=755,size=32m"}); err != nil {
			return err
		}
	}
	err := mountAll(
		mount{"dev", "/dev", "devtmpfs", unix.MS_NOSUID, ""},
		mount{"pts", "/dev/pts", "devpts", unix.MS_NOSUID, "gid=5,mode=620,ptmxmode=666"},
		mount{"shm", "/dev/shm", "tmpfs", plain, ""},
		mount{"proc", "/proc", "proc", plain, ""},
		mount{"sys", "/sys", "sysfs", plain, ""},
		mount{"cgroup", "/sys/fs/cgroup", "cgroup2", plain, ""},
		mount{"firebreak", PrivateDir, "tmpfs", plain, "mode=755,size=64k"},
		// A fork has a file mounted over its boot id. A container can mount /proc only while there is
		// one that hides nothing.
		mount{"proc", PrivateDir + "/proc", "proc", plain, ""},
	)
	if err != nil {
		return err
	}
	return errors.Join(
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("/proc/self/fd/0", "/dev/stdin"),
		os.Symlink("/proc/self/fd/1", "/dev/stdout"),
		os.Symlink("/proc/self/fd/2", "/dev/stderr"),
	)
}

func setLimits(built bool) error {
	if built {
		// Any user may listen on any port, as in a container. And the kernel must not run the image's
		// modprobe, which could be during a bake.
		if err := thread.Sysctl("net/ipv4/ip_unprivileged_port_start", "0", "kernel/modprobe", "\n"); err != nil {
			return err
		}
	}
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return err
	}
	memory := info.Freeram*uint64(info.Unit) - agentReserve
	return errors.Join(
		os.WriteFile("/sys/fs/cgroup/cgroup.subtree_control", []byte("+memory +pids +cpu"), 0),
		os.Mkdir(WorkloadCgroup, 0o755),
		os.WriteFile(WorkloadCgroup+"/memory.max", []byte(strconv.FormatUint(memory, 10)), 0),
		// The kernel's own limit on threads is one for each 128 KiB. A fork bomb must hit this first.
		os.WriteFile(WorkloadCgroup+"/pids.max", []byte(strconv.FormatUint(memory/(256<<10), 10)), 0),
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 65536, Max: 1 << 20}),
		thread.Sysctl("net/ipv4/ping_group_range", "0 2147483647"),
	)
}

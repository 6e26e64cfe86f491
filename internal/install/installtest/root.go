// Package installtest gives tests a throwaway root filesystem to install into. Nothing that is done
// there changes the machine.
package installtest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/thread"
)

// Checkout returns a path in the checkout.
func Checkout(path string) string { return filepath.Join(string(testenv.Prefix()), path) }

// Tool returns the path of something that scripts/install-deploy-programs.sh installs.
func Tool(t *testing.T, path string) string {
	t.Helper()
	path = Checkout("build/deploy/" + path)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%v; run `scripts/install-deploy-programs.sh --long`", err)
	}
	return path
}

// Package builds the Debian package from a prefix, uncompressed, and returns the directory that has
// it. Environment variables may follow.
func Package(t *testing.T, prefix string, env ...string) string {
	t.Helper()
	dir := t.TempDir()
	cmd := exec.CommandContext(t.Context(), Checkout("scripts/build-deb.sh"), dir, prefix)
	cmd.Env = slices.Concat(os.Environ(), []string{"FIREBREAK_DEB_LEVEL=0"}, env)
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("building the package: %v\n%s", err, output)
	}
	return dir
}

// A Root is an overlay whose changes are in memory. It is mounted only in a namespace of its own, which
// ends with the test. Its /run is empty, so nothing in it finds the machine's service manager, and its
// /var/tmp is on the disk, as VMs need.
type Root struct {
	t         *testing.T
	dir       string
	namespace *os.File
}

// Mounts has, for paths in a Root, the files or directories outside it to put there.
type Mounts map[string]string

// OfThisMachine has the files of the machine's root filesystem.
func OfThisMachine(t *testing.T) *Root { return newRoot(t, "/") }

// OfDebian is a minimal Debian from set-up: "depends" has just what the package depends on.
func OfDebian(t *testing.T, name string) *Root {
	t.Helper()
	testenv.NeedRoot(t)
	lower := t.TempDir()
	if output, err := exec.CommandContext(t.Context(), "tar", "--numeric-owner", "-xf", Tool(t, name+".tar"), "-C", lower).CombinedOutput(); err != nil {
		t.Fatalf("unpacking Debian: %v\n%s", err, output)
	}
	return newRoot(t, lower)
}

func newRoot(t *testing.T, lower string) *Root {
	t.Helper()
	testenv.NeedRoot(t)
	memory, scratch := t.TempDir(), t.TempDir()
	r := &Root{t: t, dir: memory + "/root"}
	testenv.Check(t, os.Chmod(scratch, 0o777|os.ModeSticky))
	testenv.Check(t, thread.Run(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return err
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			return err
		}
		err = errors.Join(unix.Mount("changes", memory, "tmpfs", 0, ""),
			os.Mkdir(memory+"/upper", 0o755), os.Mkdir(memory+"/work", 0o755), os.Mkdir(r.dir, 0o755),
			unix.Mount("root", r.dir, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work", lower, memory)),
			unix.Mount("run", r.dir+"/run", "tmpfs", 0, "mode=755"), unix.Mount(scratch, r.dir+"/var/tmp", "", unix.MS_BIND, ""))
		for _, dir := range []string{"/dev", "/proc", "/sys"} {
			err = errors.Join(err, unix.Mount(dir, r.dir+dir, "", unix.MS_BIND|unix.MS_REC, ""))
		}
		if err == nil {
			r.namespace, err = os.Open("/proc/thread-self/ns/mnt")
		}
		return err
	}))
	t.Cleanup(func() { r.namespace.Close() })
	return r
}

// enter takes the root, pairs of a source and a target, "--" and a command.
const enter = `root=$1; shift
while [ "$1" != -- ]; do
  if [ -d "$1" ]; then mkdir -p "$root$2"; elif [ ! -e "$root$2" ]; then rm -f "$root$2"; install -D /dev/null "$root$2"; fi
  mount --bind "$1" "$root$2"
  shift 2
done
shift
exec chroot "$root" "$@"`

// Command prepares a command inside it, with a bare environment and mounts that it alone sees.
func (r *Root) Command(ctx context.Context, mounts Mounts, argv ...string) *exec.Cmd {
	args := []string{fmt.Sprintf("--mount=/proc/%d/fd/%d", os.Getpid(), r.namespace.Fd()), "unshare", "--mount", "sh", "-ec", enter, "sh", r.dir}
	for _, target := range slices.Sorted(maps.Keys(mounts)) {
		args = append(args, mounts[target], target)
	}
	cmd := exec.CommandContext(ctx, "nsenter", slices.Concat(args, []string{"--"}, argv)...)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/root", "LC_ALL=C.UTF-8"}
	return cmd
}

// Sh runs a script inside it that must succeed, with no network, and returns all that it printed.
func (r *Root) Sh(mounts Mounts, script string) string {
	r.t.Helper()
	output, err := r.Command(r.t.Context(), mounts, "unshare", "--net", "bash", "-eo", "pipefail", "-c", script).CombinedOutput()
	if err != nil {
		r.t.Fatalf("%s\n%v:\n%s", script, err, output)
	}
	return strings.TrimSpace(string(output))
}

// Install installs the package in a directory with dpkg, which fetches nothing.
func (r *Root) Install(dir string) {
	r.t.Helper()
	r.Sh(Mounts{"/mnt": dir}, "dpkg --force-unsafe-io --install /mnt/firebreak.deb")
}

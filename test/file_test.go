package test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"google.golang.org/grpc/codes"

	"github.com/firebreak-dev/firebreak/internal/testenv"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func TestALargeFileGoesInAndOutWithoutGrowingAnyService(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	// Even the small size is well above the growth allowed.
	size := testenv.Size[int64](160<<20, 1<<30)
	resident := map[string]int{}
	for role, pid := range w.services(t) {
		check(t, os.WriteFile(proc(pid)+"/clear_refs", []byte("5"), 0)) // Resets its peak.
		resident[role] = kibibytes(t, pid, "VmRSS")
	}

	want := hashOf(t, noise(size))
	written, err := w.WriteFile(t.Context(), g.path("/deep/in/large"), noise(size))
	check(t, err)
	equal(t, "the hash on the way in", written.GetSha256(), want)
	sum := sha256.New()
	n, err := w.ReadFile(t.Context(), g.path("/deep/in/large"), sum)
	check(t, err)
	equal(t, "the size", n, size)
	equal(t, "the hash on the way out", fmt.Sprintf("%x", sum.Sum(nil)), want)

	for role, pid := range w.services(t) {
		growth := (kibibytes(t, pid, "VmHWM") - resident[role]) >> 10
		t.Logf("the %s grew by %d MiB", role, growth)
		if growth > 64 {
			t.Errorf("the %s buffers the file", role)
		}
	}
}

func TestDirectoriesAreCopiedBothWays(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	source, back := filepath.Join(t.TempDir(), "tree"), t.TempDir()
	check(t, errors.Join(
		os.MkdirAll(source+"/a b/empty", 0o755), os.WriteFile(source+"/a b/run.sh", []byte("#!/bin/sh\necho ran\n"), 0o755),
		os.WriteFile(source+"/caf\xe9\n", nil, 0o600), os.Symlink("a b/run.sh", source+"/link"),
	))
	w.ok(t, "sandbox", "cp", source, g.GetId()+":/opt")
	w.ok(t, "sandbox", "cp", source, g.GetId()+":/renamed")
	w.ok(t, "sandbox", "cp", source+"/a b/run.sh", g.GetId()+":/new/")
	equal(t, "the copies", g.sh("/opt/tree/link; /renamed/link; /new/run.sh"), "ran\nran\nran")

	w.ok(t, "sandbox", "cp", g.GetId()+":/opt/tree", back)
	list := func(dir string) string {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", "find . -printf '%p %y %m %l\n' | sort; cat link")
		cmd.Dir = dir
		output, err := cmd.Output()
		check(t, err)
		return string(output)
	}
	equal(t, "the tree", list(back+"/tree"), list(source))
	equal(t, "to standard output", w.ok(t, "sandbox", "cp", g.GetId()+":/new/run.sh", "-"), "#!/bin/sh\necho ran")

	// A guest's link, copied out, is never a way to write elsewhere.
	outside := t.TempDir()
	g.sh("mkdir /trap; ln -s %s /trap/d; cp /bin/true /trap/suid; chmod 4777 /trap/suid; mknod /trap/device c 1 3", outside)
	w.ok(t, "sandbox", "cp", g.GetId()+":/trap", back)
	g.sh("rm /trap/d; mkdir /trap/d; touch /trap/d/planted")
	w.cli(t, "sandbox", "cp", g.GetId()+":/trap", back)
	w.cli(t, "sandbox", "cp", g.GetId()+":/trap/d", back+"/trap")
	contains(t, w.cli(t, "sandbox", "cp", g.GetId()+":/trap/d", back+"/trap/d").stderr, "is a symbolic link")
	planted, _ := os.ReadDir(outside)
	equal(t, "files outside", len(planted), 0)
	info, err := os.Stat(back + "/trap/suid")
	check(t, err)
	equal(t, "the mode", info.Mode(), 0o755)
	_, err = os.Lstat(back + "/trap/device")
	equal(t, "the device is absent", errors.Is(err, os.ErrNotExist), true)
}

func TestFileCallsTakeAUserAndFailWhole(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	g.sh("useradd -m tester; echo old >/kept")
	as := func(path string) (p firebreak.Path) { p = g.path(path); p.User = "tester"; return p }

	_, err := w.WriteFile(t.Context(), as("notes/a"), strings.NewReader("mine"))
	check(t, err)
	equal(t, "the owner", g.sh("stat -c %%U:%%G:%%a /home/tester/notes /home/tester/notes/a | xargs"), "tester:tester:755 tester:tester:644")
	_, err = w.WriteFile(t.Context(), as("/kept"), strings.NewReader("new"))
	wantCode(t, err, codes.PermissionDenied, "/kept")
	_, err = w.ReadFile(t.Context(), as("/etc/shadow"), io.Discard)
	wantCode(t, err, codes.PermissionDenied, "/etc/shadow")
	_, err = w.ReadFile(t.Context(), g.path("/etc/shadow"), io.Discard)
	check(t, err)

	_, err = w.ReadFile(t.Context(), g.path("/missing"), io.Discard)
	wantCode(t, err, codes.NotFound, "/missing")
	_, err = w.ReadFile(t.Context(), g.path("/etc"), io.Discard)
	wantCode(t, err, codes.FailedPrecondition, "is a directory")
	_, err = w.ReadFile(t.Context(), g.path("/dev/zero"), io.Discard)
	wantCode(t, err, codes.FailedPrecondition, "not a regular file")

	broken := errors.New("the source failed")
	_, err = w.WriteFile(t.Context(), g.path("/kept"), io.MultiReader(noise(16<<20), iotest.ErrReader(broken)))
	equal(t, "the error", err, broken)
	eventually(t, func() error { return countIs(len(g.sh("ls -A / | grep firebreak || true")), 0) })
	equal(t, "the old file", g.sh("cat /kept"), "old")
}

package nodeagent

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/install"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm/firecracker"
)

var check = testenv.Check

const filterVariable = "FIREBREAK_TEST_FILTER"

// TestMain lets this binary stand in for a Firecracker build: it installs a real seccomp filter,
// which allows everything or refuses execve, and waits.
func TestMain(m *testing.M) {
	kind := os.Getenv(filterVariable)
	if kind == "" {
		os.Exit(m.Run())
	}
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_EXECVE, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_TRAP},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	if kind == "empty" {
		filter = filter[3:]
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if unix.Prctl(unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)), 0, 0) == nil {
		time.Sleep(time.Minute)
	}
}

func TestTheDoctorWarnsOfAnEmptySeccompFilter(t *testing.T) {
	testenv.NeedRoot(t)
	program, err := os.Executable()
	check(t, err)
	for kind, want := range map[string]string{"empty": "warning: " + program + " was built with no seccomp filter", "real": "ok: " + program + " filters system calls"} {
		t.Setenv(filterVariable, kind)
		if f := checkSeccomp(t.Context(), program); f.Status+": "+f.Detail != want {
			t.Errorf("with the %s filter: %+v", kind, f)
		}
	}
}

func TestTheDoctorSaysWhatItFoundAndHowToFixIt(t *testing.T) {
	testenv.NeedRoot(t)
	examine := func(prefix install.Prefix, driver string) (string, error) {
		var report strings.Builder
		err := Doctor(t.Context(), prefix, driver, func(f Finding) { fmt.Fprintln(&report, f) })
		return report.String(), err
	}
	if report, err := examine(testenv.Prefix(), machine.QEMUEmulated); err != nil || !strings.Contains(report, "booted a guest") || !strings.Contains(report, "no security boundary") {
		t.Errorf("%s%v", report, err)
	}
	if report, err := examine(install.Prefix(t.TempDir()), "auto"); err == nil || !strings.Contains(report, "make setup") {
		t.Errorf("with no image: %s%v", report, err)
	}
	t.Setenv("PATH", t.TempDir())
	if report, err := examine(testenv.Prefix(), machine.QEMUEmulated); err == nil || !strings.Contains(report, "install the package qemu-system-x86") {
		t.Errorf("with no QEMU: %s%v", report, err)
	}
}

// releaseArchive is laid out as Firecracker's are, with text for programs.
func releaseArchive(t *testing.T) []byte {
	var data bytes.Buffer
	zipped := gzip.NewWriter(&data)
	w := tar.NewWriter(zipped)
	for _, name := range []string{"LICENSE", "firecracker-v9-x86_64.debug", "firecracker-v9-x86_64", "jailer-v9-x86_64"} {
		check(t, w.WriteHeader(&tar.Header{Name: "release-v9-x86_64/" + name, Size: int64(len(name))}))
		_, err := w.Write([]byte(name))
		check(t, err)
	}
	check(t, errors.Join(w.Close(), zipped.Close()))
	return data.Bytes()
}

func TestTheReleaseIsInstalledWhereKVMWorksAndItsChecksumMatches(t *testing.T) {
	testenv.NeedRoot(t)
	archive := releaseArchive(t)
	var downloads atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		downloads.Add(1)
		_, _ = w.Write(append(bytes.Clone(archive), r.URL.RawQuery...))
	}))
	defer server.Close()
	release := firecracker.Release{Version: "v9", URL: server.URL, SHA256: fmt.Sprintf("%x", sha256.Sum256(archive))}

	prefix := install.Prefix(t.TempDir())
	check(t, os.Symlink(filepath.Join(string(testenv.Prefix()), "share"), filepath.Join(string(prefix), "share")))
	// Emulation stands in for KVM that works, since this machine may have none.
	candidates, err := machine.Candidates(machine.QEMUEmulated, prefix)
	check(t, err)
	driver, err := candidates[0].New()
	check(t, err)
	works := machine.Candidate{New: func() (vmm.Driver, error) { return driver, nil }}
	broken := machine.Candidate{New: func() (vmm.Driver, error) { return nil, errors.New("no KVM") }}
	t.Setenv("PATH", t.TempDir()) // Hides any Firecracker that is installed.

	if f, err := installWhereKVMWorks(t.Context(), prefix, release, broken); err != nil || f.Status != "unavailable" || downloads.Load() > 0 {
		t.Errorf("without KVM: %+v, %v", f, err)
	}
	tampered := release
	tampered.URL += "?x"
	if err := tampered.Install(t.Context(), prefix.Helpers()); err == nil || !strings.Contains(err.Error(), "nothing was installed") {
		t.Errorf("with another archive: %v", err)
	}
	if _, err := os.Stat(prefix.Helpers()); err == nil {
		t.Fatal("something was installed")
	}

	_, err = installWhereKVMWorks(t.Context(), prefix, release, works)
	check(t, err)
	bin, err := firecracker.Find(prefix.Helpers())
	check(t, err)
	for path, want := range map[string]string{bin.Firecracker: "firecracker-v9-x86_64", bin.Jailer: "jailer-v9-x86_64"} {
		if got, _ := os.ReadFile(path); string(got) != want {
			t.Errorf("%s holds %q", path, got)
		}
	}
}

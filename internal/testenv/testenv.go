// Package testenv tells tests about the machine that they run on.
package testenv

import (
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/install"
)

// Long reports whether tests should use their full sizes.
func Long() bool { return os.Getenv("FIREBREAK_TEST_LONG") != "" }

// Size picks the small or the full size.
func Size[T any](small, full T) T {
	if Long() {
		return full
	}
	return small
}

// Driver is the driver under test.
func Driver() string {
	if name := os.Getenv("FIREBREAK_TEST_DRIVER"); name != "" {
		return name
	}
	return "qemu-emulated"
}

// Prefix is the installation under test: this checkout, unless FIREBREAK_TEST_PREFIX names another.
func Prefix() install.Prefix {
	if dir := os.Getenv("FIREBREAK_TEST_PREFIX"); dir != "" {
		return install.Prefix(dir)
	}
	_, file, _, _ := runtime.Caller(0)
	return install.Prefix(filepath.Join(file, "..", "..", ".."))
}

// NeedRoot skips a test that makes namespaces or VMs when it cannot.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("needs root to make network namespaces; run `make test`")
	}
}

// Eventually waits until check returns nil. The deadline is generous: it catches hangs, not slowness.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	deadline := time.Now().Add(90 * time.Second)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("never happened: %v", err)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// Check fails the test at once on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// ProcStatus returns the fields of /proc/PID/status, or of one thread's, given the directory.
func ProcStatus(t testing.TB, dir string) map[string]string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(dir, "status"))
	Check(t, err)
	fields := map[string]string{}
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(line, ":")
		fields[key] = strings.Join(strings.Fields(value), " ")
	}
	return fields
}

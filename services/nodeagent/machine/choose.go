package machine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/install"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm/firecracker"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm/qemu"
)

// The ways to run a guest, best first.
const (
	Firecracker  = "firecracker"
	QEMUOnKVM    = "qemu-kvm"
	QEMUEmulated = "qemu-emulated"
)

const (
	// DefaultBootTimeout allows for emulation on a busy host.
	DefaultBootTimeout = 3 * time.Minute
	// kvmProbeTimeout is how long KVM gets to prove itself. Where it works a boot takes about a
	// second; where it does not, the guest may hang.
	kvmProbeTimeout = 15 * time.Second
)

// A Candidate is a driver that may or may not work here.
type Candidate struct {
	Name string
	New  func() (vmm.Driver, error)
	// Patience bounds the boot that tests it. 0 means Config.BootTimeout.
	Patience time.Duration
}

// Candidates returns the named driver, or for "auto" all of them, best first.
func Candidates(name string, prefix install.Prefix) ([]Candidate, error) {
	all := []Candidate{
		{Firecracker, func() (vmm.Driver, error) {
			bin, err := firecracker.Find(prefix.Helpers())
			if err != nil {
				return nil, err
			}
			return firecracker.New(bin)
		}, kvmProbeTimeout},
		{QEMUOnKVM, func() (vmm.Driver, error) { return qemu.New(false) }, kvmProbeTimeout},
		{QEMUEmulated, func() (vmm.Driver, error) { return qemu.New(true) }, 0},
	}
	if name == "auto" || name == "" {
		return all, nil
	}
	i := slices.IndexFunc(all, func(c Candidate) bool { return c.Name == name })
	if i < 0 {
		return nil, fmt.Errorf("unknown driver %q; use auto, %s, %s or %s", name, Firecracker, QEMUOnKVM, QEMUEmulated)
	}
	all[i].Patience = 0
	return all[i : i+1], nil
}

// An Attempt is what came of trying a candidate.
type Attempt struct {
	Name string
	Info vmm.Info
	Took time.Duration
	Err  error
	// These are as from Host.Enforcement.
	Enforcement string
	Unenforced  error
}

// Fix says what would make a failed candidate work.
func (a Attempt) Fix() string {
	missing, _ := errors.AsType[*fs.PathError](a.Err)
	switch {
	case a.Err == nil:
		return ""
	case errors.Is(a.Err, qemu.ErrKVMIsRootOnly):
		return "give /dev/kvm to the kvm group with mode 0660, as udev does"
	case missing != nil && missing.Path == "/dev/kvm":
		return "turn on virtualisation in the firmware, or nested virtualisation for this VM, and load kvm_intel or kvm_amd"
	case a.Info.Name == "" && a.Name == Firecracker:
		return "once KVM works, run `firebreak doctor --install-firecracker`"
	case a.Info.Name == "":
		return "run `make setup`, or install the package qemu-system-x86"
	case !a.Info.Emulated:
		return "/dev/kvm exists but ran no guest; use bare metal or full nested virtualisation, and a data directory not mounted nodev or noexec"
	default:
		return "check the free memory and disk space, then run `make setup` again"
	}
}

// Try proves a candidate by booting a real guest, or by having its snapshot from an earlier boot.
// That /dev/kvm exists proves nothing.
func Try(ctx context.Context, config Config, c Candidate, size Size) (*Host, Attempt) {
	attempt, began := Attempt{Name: c.Name}, time.Now()
	driver, err := c.New()
	if err != nil {
		attempt.Err = err
		return nil, attempt
	}
	attempt.Info = driver.Info()
	h, err := NewHost(config, driver)
	if err != nil {
		attempt.Err = err
		return nil, attempt
	}
	attempt.Enforcement, attempt.Unenforced = h.Enforcement()
	if c.Patience > 0 {
		h.config.BootTimeout = c.Patience
	}
	template, err := h.Bake(ctx, size)
	template.Release()
	attempt.Took, attempt.Err = time.Since(began), err
	if attempt.Err != nil {
		h.Close()
		return nil, attempt
	}
	h.config.BootTimeout = config.BootTimeout
	return h, attempt
}

// Choose returns a host for the first candidate that boots, and what came of each that it tried.
// There is no fallback that runs anything outside a VM.
func Choose(ctx context.Context, config Config, candidates []Candidate, size Size) (*Host, []Attempt, error) {
	var attempts []Attempt
	var failures []string
	for _, c := range candidates {
		h, attempt := Try(ctx, config, c, size)
		if attempts = append(attempts, attempt); h != nil {
			return h, attempts, nil
		}
		if ctx.Err() != nil {
			return nil, attempts, ctx.Err()
		}
		failures = append(failures, fmt.Sprintf("%s: %v", c.Name, attempt.Err))
	}
	return nil, attempts, fmt.Errorf("no driver can run a guest; see `firebreak doctor`:\n  %s", strings.Join(failures, "\n  "))
}

package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/firebreak-dev/firebreak/internal/install"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm/firecracker"
)

// A Finding is one line of the doctor's report.
type Finding struct {
	ID string `json:"id"`
	// Status is "ok", "unavailable", "warning" or "failed". Only "failed" keeps sandboxes from running.
	Status string `json:"status"`
	Detail string `json:"detail"`
	Fix    string `json:"fix"`
}

// doctorUID is outside the blocks that dev uses.
const doctorUID = 1_899_000_000

// probe boots a guest with one driver, in a directory that it then removes.
func probe(ctx context.Context, prefix install.Prefix, c machine.Candidate) machine.Attempt {
	dir, err := os.MkdirTemp("/var/tmp", "firebreak-doctor-")
	if err != nil {
		return machine.Attempt{Name: c.Name, Err: err}
	}
	defer os.RemoveAll(dir)
	config := machine.Config{Dir: dir, Image: prefix.Image(template.BaseName), FirstUID: doctorUID, BootTimeout: machine.DefaultBootTimeout}
	host, attempt := machine.Try(ctx, config, c, machine.SizeOf(template.Base()))
	if host != nil {
		host.Close()
	}
	return attempt
}

// Doctor boots a guest with each driver that is asked for, and reports each finding as it is made.
// It returns an error if no sandbox could run. It needs root.
func Doctor(ctx context.Context, prefix install.Prefix, driver string, report func(Finding)) error {
	candidates, err := machine.Candidates(driver, prefix)
	if err != nil {
		return err
	}
	cannotRun := errors.New("no sandbox can run on this machine yet")
	for _, need := range []struct{ id, path, fix string }{
		{"image", prefix.Image(template.BaseName) + "/image.json", "run `make setup`"},
		{"tun", "/dev/net/tun", "run `modprobe tun`; a container needs the device passed in"},
	} {
		if _, err := os.Stat(need.path); err != nil {
			report(Finding{need.id, "failed", err.Error(), need.fix})
			return cannotRun
		}
		report(Finding{need.id, "ok", "found " + need.path, ""})
	}

	var chosen *machine.Attempt
	for _, c := range candidates {
		attempt := probe(ctx, prefix, c)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if attempt.Err != nil {
			report(Finding{c.Name, "unavailable", attempt.Err.Error(), attempt.Fix()})
			continue
		}
		report(Finding{c.Name, "ok", fmt.Sprintf("version %s booted a guest and saved it in %s", attempt.Info.Version, attempt.Took.Round(100*time.Millisecond)), ""})
		if chosen == nil {
			chosen = &attempt
		}
	}
	if bin, err := firecracker.Find(prefix.Helpers()); err == nil {
		report(checkSeccomp(ctx, bin.Firecracker))
	}

	if chosen != nil {
		report(examineLimits(*chosen))
	}
	switch {
	case chosen == nil:
		report(Finding{"driver", "failed", "no driver booted a guest", "apply one of the fixes above"})
		return cannotRun
	case chosen.Info.Emulated:
		report(Finding{"driver", "warning", chosen.Name + " will be used; emulation is slow, and is no security boundary", "for real engagements, use a host with working KVM"})
	default:
		report(Finding{"driver", "ok", chosen.Name + " will be used", ""})
	}
	return nil
}

func checkSeccomp(ctx context.Context, program string) Finding {
	fix := "use the official release " + firecracker.Pinned.Version + "; only musl release builds carry the filter"
	switch filters, err := firecracker.HasSeccompFilter(ctx, program); {
	case err != nil:
		return Finding{"seccomp", "warning", fmt.Sprintf("could not tell whether %s filters system calls: %v", program, err), fix}
	case !filters:
		return Finding{"seccomp", "warning", program + " was built with no seccomp filter", fix}
	}
	return Finding{"seccomp", "ok", program + " filters system calls", ""}
}

// InstallFirecracker installs a release if KVM works here and there is no Firecracker yet.
func InstallFirecracker(ctx context.Context, prefix install.Prefix, release firecracker.Release) (Finding, error) {
	candidates, err := machine.Candidates("auto", prefix)
	if err != nil {
		return Finding{}, err
	}
	kvm := candidates[slices.IndexFunc(candidates, func(c machine.Candidate) bool { return c.Name == machine.QEMUOnKVM })]
	return installWhereKVMWorks(ctx, prefix, release, kvm)
}

func installWhereKVMWorks(ctx context.Context, prefix install.Prefix, release firecracker.Release, kvm machine.Candidate) (Finding, error) {
	if bin, err := firecracker.Find(prefix.Helpers()); err == nil {
		return Finding{machine.Firecracker, "ok", "already at " + bin.Firecracker, ""}, nil
	}
	if attempt := probe(ctx, prefix, kvm); attempt.Err != nil {
		return Finding{machine.Firecracker, "unavailable", "not installed, since no guest ran on KVM: " + attempt.Err.Error(), attempt.Fix()}, ctx.Err()
	}
	if err := release.Install(ctx, prefix.Helpers()); err != nil {
		return Finding{}, err
	}
	return Finding{machine.Firecracker, "ok", "installed " + release.Version + " in " + prefix.Helpers(), ""}, nil
}

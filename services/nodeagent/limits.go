package nodeagent

import (
	"fmt"
	"log/slog"

	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

const limitsFix = "let the nodeagent write to the cpu, memory and pids controllers in /sys/fs/cgroup, or name a group that it may in nodeagent.vm.cgroup"

func limitsOf(c service.VMConfig) machine.Limits {
	return machine.Limits{Cgroup: c.Cgroup, OverheadMiB: c.OverheadMiB, DiskMiBPerSecond: c.DiskMiBPerSecond, DiskOpsPerSecond: c.DiskOpsPerSecond}
}

// checkLimits refuses a host on KVM that cannot enforce them. Emulation contains nothing anyway.
func checkLimits(config service.NodeAgentConfig, host *machine.Host) error {
	where, err := host.Enforcement()
	switch {
	case err == nil:
		slog.Info("limiting each VM's CPU time and memory", "with", where)
	case host.Info().Emulated || config.AllowUnlimitedVMs:
		slog.Warn("cannot limit a VM's CPU time or memory; see `firebreak doctor`", "why", err)
	default:
		return fmt.Errorf("this host cannot limit a VM's CPU time or memory, and so runs none; %s: %w", limitsFix, err)
	}
	return nil
}

func examineLimits(attempt machine.Attempt) Finding {
	if attempt.Unenforced == nil {
		return Finding{"limits", "ok", "each VM is held to its CPU time and memory by " + attempt.Enforcement, ""}
	}
	detail := "no VM can be held to its CPU time or memory"
	if !attempt.Info.Emulated {
		detail += ", so only `firebreak dev` will run any"
	}
	return Finding{"limits", "warning", fmt.Sprintf("%s: %v", detail, attempt.Unenforced), limitsFix}
}

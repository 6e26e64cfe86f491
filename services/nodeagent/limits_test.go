package nodeagent

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

func TestAHostOnKVMThatCannotLimitVMsRunsNone(t *testing.T) {
	t.Chdir(t.TempDir())
	kvm := idleHost(t, false)
	if err := checkLimits(service.NodeAgentConfig{}, kvm); !strings.Contains(fmt.Sprint(err), "runs none") || !strings.Contains(err.Error(), "/sys/fs/cgroup") {
		t.Errorf("got %v", err)
	}
	check(t, checkLimits(service.NodeAgentConfig{AllowUnlimitedVMs: true}, kvm))
	check(t, checkLimits(service.NodeAgentConfig{}, idleHost(t, true)))

	_, why := kvm.Enforcement()
	if f := examineLimits(machine.Attempt{Unenforced: why}); f.Status != "warning" || !strings.Contains(f.Detail, why.Error()) || f.Fix == "" {
		t.Errorf("the doctor says %+v", f)
	}
}

func TestLimitsOutOfRangeAreNamed(t *testing.T) {
	config := service.NodeAgentConfig{FirstUID: 1, Proxy: "proxy", ProxySocket: "socket", LostAfter: time.Minute}
	for vm, key := range map[service.VMConfig]string{
		{}: "", {Cgroup: "/a.slice/firebreak-vms", OverheadMiB: 64, DiskMiBPerSecond: 1, DiskOpsPerSecond: 10}: "",
		{OverheadMiB: 63}: "overhead_mib", {DiskMiBPerSecond: -1}: "disk_mib_per_second", {DiskOpsPerSecond: 1e8}: "disk_ops_per_second",
		{Cgroup: "/"}: "cgroup", {Cgroup: "/system.slice"}: "cgroup", {Cgroup: "../firebreak"}: "cgroup",
	} {
		config.VM = vm
		if err := config.Check(); (err == nil) != (key == "") || (err != nil && !strings.Contains(err.Error(), "nodeagent.vm."+key)) {
			t.Errorf("%+v: %v", vm, err)
		}
	}
}

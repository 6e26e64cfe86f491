package test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
)

func TestPromise19AWarmVMGetsItsOwnRandomnessTimeAndName(t *testing.T) {
	w := twoHosts(t)
	nodeagent := w.cluster.Service(pki.NodeAgent, "host1")
	w.reconfigure(t, func(c *service.Config) { c.NodeAgent.WarmPool = 2 }, nodeagent)
	spares := func() (pids []int) {
		eventually(t, func() error { return countIs(len(lab.Spares(nodeagent.Config.Dir)), 2) })
		for _, dir := range lab.Spares(nodeagent.Config.Dir) {
			pids = append(pids, w.vmms()[filepath.Base(dir)])
		}
		return pids
	}
	h, decoy := w.target(t), w.target(t)
	name, waiting := w.engagement(t, h.v4), spares()
	time.Sleep(4 * time.Second) // For their clocks to fall behind.
	var guests []guest
	var drawn []string
	for range 2 {
		from := time.Now().Unix()
		g := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: name})
		lines := strings.Fields(g.sh("date +%%s; hostname; cat /proc/sys/kernel/random/boot_id; head -c16 /dev/urandom | md5sum"))
		if now, _ := strconv.ParseInt(lines[0], 10, 64); now < from-2 || now > time.Now().Unix()+2 || lines[1] != g.GetId() || slices.Contains(drawn, lines[2]) || slices.Contains(drawn, lines[3]) {
			t.Errorf("at %d, %s says %v", from, g.GetId(), lines)
		}
		equal(t, "it was a spare", slices.Contains(waiting, w.vmms()[g.GetId()]), true)
		guests, drawn = append(guests, g), append(drawn, lines[2], lines[3])
	}
	g := guests[0]
	contains(t, g.sh("curl -s %s; curl -s %s; cat /etc/firebreak/ca.pem", h.v4, decoy.v4), "hello from "+h.v4, "CERTIFICATE")
	untouched(t, decoy.Node)
	equal(t, "its first program", g.events("process")[0].GetProcess().GetCommand(), g.events("command.start")[0].GetCommand().GetId())

	// One that has died is passed over. What has become a sandbox outlives its nodeagent, and forks.
	for _, pid := range spares() {
		check(t, syscall.Kill(pid, syscall.SIGKILL))
	}
	w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: name}).sh("true")
	g.sh("echo kept >/note")
	nodeagent.Kill()
	nodeagent.Config.NodeAgent.WarmPool = 0
	w.revive(t, nodeagent)
	equal(t, "a fork's note", g.fork(1)[0].sh("cat /note"), "kept")

	first, err := os.ReadFile(filepath.Join(nodeagent.Config.Dir, "vms", g.GetId(), "name"))
	check(t, err)
	groups := func() []string {
		v1, _ := filepath.Glob("/sys/fs/cgroup/*/firebreak/*-" + string(first))
		v2, _ := filepath.Glob("/sys/fs/cgroup/firebreak/*-" + string(first))
		return append(v1, v2...)
	}
	equal(t, "it has a cgroup", len(groups()) > 0, true)
	w.ok(t, "engagement", "close", name)
	equal(t, "what is left", fmt.Sprint(lab.VMMs(nodeagent.Machine.Dir), groups()), "map[] []")
}

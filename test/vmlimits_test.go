package test

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// The conformance suite tests the limits themselves.
func TestNoCgroupOutlivesACrashOfTheNodeagent(t *testing.T) {
	w := twoHosts(t)
	nodeagent := w.cluster.Service(pki.NodeAgent, "host1")
	groups := func() []string {
		name := fmt.Sprint(nodeagent.Config.NodeAgent.FirstUID, "-sb-*")
		v1, _ := filepath.Glob("/sys/fs/cgroup/*/firebreak/" + name)
		v2, _ := filepath.Glob("/sys/fs/cgroup/firebreak/" + name)
		return append(v1, v2...)
	}
	before, name := len(groups()), w.engagement(t)
	p := armIn(t, "create.restored", nodeagent)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go w.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: name, Placement: on("host1")}) //nolint:errcheck // Closing ends it either way.
	p.await()
	// A host that can make none says so.
	equal(t, "it has a group", len(groups()) > before, !strings.Contains(nodeagent.Log(), "cannot limit a VM's"))
	nodeagent.Kill()
	p.release()
	w.revive(t, nodeagent)
	eventually(t, func() error {
		if r := w.cli(t, "engagement", "close", name); r.exit != 0 || len(groups()) > before {
			return fmt.Errorf("%s; left behind: %v", r.stderr, groups())
		}
		return nil
	})
}

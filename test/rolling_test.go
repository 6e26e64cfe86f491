package test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

func TestServicesRestartOneAtATimeUnderLoadAndNoSandboxIsLost(t *testing.T) {
	w := testenv.Size(twoHosts, threeHosts)(t)
	h := w.target(t)
	name := w.engagement(t, h.v4)
	var guests []guest
	for _, nodeagent := range w.servicesIn(pki.NodeAgent) {
		g := w.createOn(t, nodeagent.Machine.Name, &firebreakv1.CreateSandboxRequest{Engagement: name})
		g.startCounter()
		guests = append(guests, g)
	}
	pids := w.vmms()

	ctx, stop := context.WithCancel(t.Context())
	acknowledged := make([][]string, len(guests))
	var passed atomic.Int64
	var load sync.WaitGroup
	defer load.Wait()
	defer stop()
	for i, g := range guests {
		load.Go(func() {
			for n := 0; n < 10_000 && wait.Sleep(ctx, 100*time.Millisecond); n++ {
				script := fmt.Sprintf("curl -sm2 %s # %d.%d", h.v4, i, n)
				if result, err := w.Exec(ctx, g.GetId(), shell(script)); err == nil {
					if acknowledged[i] = append(acknowledged[i], script); len(result.GetStdout()) > 0 {
						passed.Add(1)
					}
				}
			}
		})
	}
	// In the order that the operator's guide gives.
	for _, role := range []pki.Role{pki.Etcd, pki.Monitor, pki.Listener, pki.Scheduler, pki.Proxy, pki.NodeAgent} {
		for _, s := range w.servicesIn(role) {
			s.Stop()
			w.revive(t, s)
			before := passed.Load()
			eventually(t, func() error { return countIs(int(min(passed.Load()-before, 1)), 1) })
		}
	}
	stop()
	load.Wait()

	logged := map[string]int{}
	for i, g := range guests {
		g.reachable()
		equal(t, "its VM's process", w.vmms()[g.GetId()], pids[g.GetId()])
		equal(t, "its count and its network", g.sh("%s; until curl -sm2 %s; do :; done", readCounter, h.v4), "1\nhello from "+h.v4)
		for _, e := range g.events("command.start") {
			if e.GetSandbox() == g.GetId() {
				logged[e.GetCommand().GetArgv()[2]]++
			}
		}
		for _, script := range acknowledged[i] {
			equal(t, "events for "+script, logged[script], 1)
		}
	}
	guests[0].verifyLog()
}

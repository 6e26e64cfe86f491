package machine

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// These pools have no machines. Those that do are in the end-to-end tests.
func TestOnlyAPoolThatIsUnusedGivesWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var h Host
		var history []string
		use := func(templates ...string) {
			for _, name := range templates {
				h.pools.use(name, func() *pool {
					history = append(history, "+"+name)
					return &pool{template: name, image: "of " + name, end: func() { history = append(history, "-"+name) }}
				})
			}
		}
		use("a", "b", "c", "d", "e", "a", "e")
		time.Sleep(poolTenure)
		use("a", "b", "d", "e", "f")
		h.ForgetTemplates("of b")
		use("f")
		if got := fmt.Sprint(history); got != "[+a +b +c +d -c +e -b +f]" {
			t.Errorf("they began and ended as %s", got)
		}
	})
}

// Its spares would run the sandbox's processes off the record.
func TestASandboxsSnapshotGetsNoPool(t *testing.T) {
	h := Host{config: Config{WarmPool: 1}}
	h.pools.all = []*pool{{}} // As if it had one, so that none is filled.
	if h.poolOf(&snapshot.Snapshot{Manifest: &meshv1.Manifest{}}) == nil {
		t.Error("a template has none")
	}
	if h.poolOf(&snapshot.Snapshot{Manifest: &meshv1.Manifest{Tenant: "acme"}}) != nil {
		t.Error("a sandbox's snapshot has one")
	}
}

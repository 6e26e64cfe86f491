package fleet

import (
	"sync"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

// An inventory adds up the records in the Store's cache as they change, so that placing a VM costs the same however
// many there are. Read it inside Consult.
type inventory struct {
	following sync.Once
	hosts     map[string]*stock
	// loads are by tenant and engagement, and by tenant and "".
	loads map[[2]string]load
}

// A stock is all that is known of one host.
type stock struct {
	// node is nil while it is down.
	node     *meshv1.NodeRecord
	cordoned bool
	used     usage
	// listed is node as placement sees it. It is made once, since every placement reads every host's.
	listed placement.Host
	// pending is what a transaction of this scheduler's is claiming on it, or nil. It is for the holder of the turn to choose.
	pending *pendingClaims
}

// pendingClaims have a host to themselves until done is closed.
type pendingClaims struct {
	usage
	done chan struct{}
}

// open returns nil for nil, and for claims that have been made or given up.
func (p *pendingClaims) open() *pendingClaims {
	if p == nil {
		return nil
	}
	select {
	case <-p.done:
		return nil
	default:
		return p
	}
}

// usage is what claims have reserved on one host.
type usage struct {
	sandboxes int
	memoryMiB int64
}

func (u *usage) add(c *meshv1.Claim, n int) {
	u.sandboxes, u.memoryMiB = u.sandboxes+n, u.memoryMiB+int64(n)*int64(c.GetTemplate().GetMemoryMib())
}

// inventory returns the one of the Fleet. Call it outside Consult.
func (f *Fleet) inventory() *inventory {
	inv := &f.stocks
	inv.following.Do(func() {
		inv.hosts, inv.loads = map[string]*stock{}, map[[2]string]load{}
		f.Store.Nodes.Follow(func(old, now *meshv1.NodeRecord) {
			inv.change(old.GetName(), func(s *stock) { s.node = nil })
			inv.change(now.GetName(), func(s *stock) { s.node, s.listed = now, listing(now) })
		})
		f.Store.Hosts.Follow(func(old, now *meshv1.HostRecord) {
			inv.change(old.GetNode().GetName(), func(s *stock) { s.cordoned = false })
			inv.change(now.GetNode().GetName(), func(s *stock) { s.cordoned = now.GetCordoned() })
		})
		f.Store.Claims.Follow(func(old, now *meshv1.Claim) {
			inv.change(old.GetNode(), func(s *stock) { s.used.add(old, -1) })
			inv.change(now.GetNode(), func(s *stock) { s.used.add(now, 1) })
		})
		f.Store.Sandboxes.Follow(func(old, now *firebreakv1.Sandbox) {
			inv.count(old, load.without)
			inv.count(now, load.with)
		})
	})
	return inv
}

func (inv *inventory) change(host string, apply func(*stock)) {
	if host == "" {
		return
	}
	if inv.hosts[host] == nil {
		inv.hosts[host] = &stock{}
	}
	s := inv.hosts[host]
	if apply(s); s.node == nil && !s.cordoned && s.used.sandboxes == 0 {
		delete(inv.hosts, host)
	}
}

func (inv *inventory) count(s *firebreakv1.Sandbox, apply func(load, *firebreakv1.Sandbox) load) {
	if s == nil {
		return
	}
	for _, key := range [][2]string{{s.GetTenant(), ""}, {s.GetTenant(), s.GetEngagement()}} {
		if inv.loads[key] = apply(inv.loads[key], s); inv.loads[key] == (load{}) {
			delete(inv.loads, key)
		}
	}
}

func listing(node *meshv1.NodeRecord) placement.Host {
	return placement.Host{
		Name: node.GetName(), Emulated: node.GetIsolation() != firebreakv1.Isolation_ISOLATION_KVM, DiskFull: node.GetDiskFull(),
		DiskLow: node.GetDiskLow(), Compatibility: node.GetCompatibility(), Labels: node.GetLabels(),
		MaxSandboxes: int(node.GetMaxSandboxes()), MaxMemoryMiB: node.GetMaxMemoryMib(), LargestMiB: node.GetLargestMemoryMib(),
	}
}

// up appends the hosts that are up, each with what used says is taken of it.
func (inv *inventory) up(hosts []placement.Host, used func(name string, s *stock) usage) []placement.Host {
	for name, s := range inv.hosts {
		if s.node != nil {
			hosts = append(hosts, s.listed)
			h, u := &hosts[len(hosts)-1], used(name, s)
			h.Cordoned, h.Sandboxes, h.MemoryMiB = s.cordoned, u.sandboxes, uint64(u.memoryMiB)
		}
	}
	return hosts
}

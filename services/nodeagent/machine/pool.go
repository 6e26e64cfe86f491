package machine

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

const (
	// MaxPools is how many templates have spares. One gives way to another only once it has gone unused for poolTenure,
	// or else templates that are used in turn would have every start make a pool's worth of VMs for nothing.
	MaxPools   = 4
	poolTenure = 5 * time.Minute
	// nameFile has the name that a spare was made under, which its jail and its cgroup keep.
	nameFile = "name"
)

// pools have spares: machines that are restored from a template, have run a first command, and are frozen. A spare has had no
// network and nothing of any sandbox's, and it becomes one only once.
type pools struct {
	mu  sync.Mutex
	all []*pool
}

type pool struct {
	// template and image are snapshots' ids. The second is "" for the host's own.
	template, image string
	spares          chan *Machine
	// wanted has an item for each spare that is to be made.
	wanted chan struct{}
	end    context.CancelFunc
	used   time.Time // Guarded by the lock of all pools.
}

// KeepWarm keeps spares of a template that the caller holds, if the host is to have any.
func (h *Host) KeepWarm(template *snapshot.Snapshot) { h.poolOf(template) }

func (h *Host) poolOf(template *snapshot.Snapshot) *pool {
	size := h.config.WarmPool
	if size == 0 || !template.IsTemplate() {
		return nil
	}
	return h.pools.use(template.ID(), func() *pool {
		ctx, end := context.WithCancel(h.open)
		p := &pool{template: template.ID(), image: sizeIn(template.Manifest).Image, spares: make(chan *Machine, size), wanted: make(chan struct{}, size), end: end}
		for range size {
			p.wanted <- struct{}{}
		}
		go h.fill(ctx, p)
		return p
	})
}

// use returns a template's pool, which begin makes if there is none. It returns nil if there is no room for another.
func (ps *pools) use(template string, begin func() *pool) *pool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if i := slices.IndexFunc(ps.all, func(p *pool) bool { return p.template == template }); i >= 0 {
		ps.all[i].used = time.Now()
		return ps.all[i]
	}
	if len(ps.all) == MaxPools {
		slices.SortFunc(ps.all, func(a, b *pool) int { return a.used.Compare(b.used) })
		if time.Since(ps.all[0].used) < poolTenure {
			return nil
		}
		ps.all[0].end()
		ps.all = slices.Delete(ps.all, 0, 1)
	}
	p := begin()
	p.used, ps.all = time.Now(), append(ps.all, p)
	return p
}

// endPool has a pool's spares destroyed, which lets go of their template.
func (h *Host) endPool(ended func(*pool) bool) {
	h.pools.mu.Lock()
	defer h.pools.mu.Unlock()
	h.pools.all = slices.DeleteFunc(h.pools.all, func(p *pool) bool {
		if ended(p) {
			p.end()
		}
		return ended(p)
	})
}

// fill makes one spare at a time, so that it takes little from the guests that are working. After a failure, the next
// start from the template begins another pool.
func (h *Host) fill(ctx context.Context, p *pool) {
	h.bakes.RLock()
	defer h.bakes.RUnlock()
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-p.wanted:
			if m, err := h.makeSpare(ctx, p.template); err == nil {
				p.spares <- m
			} else if ctx.Err() == nil {
				slog.Warn("cannot keep VMs warm", "template", p.template, "error", err)
				h.endPool(func(other *pool) bool { return other == p })
			}
		}
	}
	for m := p.take(); m != nil; m = p.take() {
		_ = m.Destroy() // Or else the next process does.
	}
}

// take returns nil if there is no spare.
func (p *pool) take() *Machine {
	select {
	case m := <-p.spares:
		return m
	default:
		return nil
	}
}

func (h *Host) makeSpare(ctx context.Context, id string) (*Machine, error) {
	template := h.Snapshots.Hold(id)
	if template == nil {
		return nil, errors.New("the host no longer has it")
	}
	defer template.Release()
	m, err := h.create(ctx, ids.New(bakePrefix+"-spare"), Start{Hostname: "sandbox"}, template, template)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, h.config.BootTimeout)
	defer cancel()
	if err := cmp.Or(m.rehearse(ctx, template.Manifest.GetImageTenant() != ""), m.pause(ctx), os.WriteFile(m.path(nameFile), []byte(m.name), 0o600)); err != nil {
		return nil, errors.Join(err, m.Destroy())
	}
	return m, nil
}

// spareFor returns a running spare under a new id, or nil. The caller must greet it, and then call replace.
func (h *Host) spareFor(ctx context.Context, id string, from *snapshot.Snapshot) (m *Machine, replace func()) {
	p := h.poolOf(from)
	if p == nil || h.Snapshots.CheckRoom(0) != nil {
		return nil, nil
	}
	if m = p.take(); m == nil {
		return nil, nil
	}
	replace = func() { p.wanted <- struct{}{} }
	if err := m.become(ctx, id); err != nil {
		slog.Warn("not using a warm VM", "error", errors.Join(err, m.Destroy()))
		replace()
		return nil, nil
	}
	return m, replace
}

func (m *Machine) become(ctx context.Context, id string) error {
	ctx, cancel := m.Process().Bound(ctx)
	defer cancel()
	ctx, cancel = context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	if err := os.Rename(m.dir, m.host.Dir(id)); err != nil {
		return err
	}
	m.dir = m.host.Dir(id)
	m.vm.Leave() // The driver knows it by its directory.
	moved, err := m.host.driver.Adopt(ctx, m.spec(), m.Process())
	if err != nil {
		return err
	}
	m.vm = moved
	defer m.note(Running)
	return m.resume(ctx)
}

func (m *Machine) wasSpare() bool { return m.name != filepath.Base(m.dir) }

// nameOf returns the name that a stored machine's VMM was started under.
func (h *Host) nameOf(id string) string {
	name, _ := os.ReadFile(filepath.Join(h.Dir(id), nameFile))
	return cmp.Or(string(name), id)
}

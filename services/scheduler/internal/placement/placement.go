// Package placement chooses hosts for sandboxes. Its functions are pure.
package placement

import (
	"cmp"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A Host is one that is up, with what its claims have reserved.
type Host struct {
	Name                         string
	Emulated, Cordoned, DiskFull bool
	// DiskLow means that it can take no image that it lacks.
	DiskLow       bool
	Compatibility string
	Labels        map[string]string

	Sandboxes, MaxSandboxes int
	// LargestMiB is the most that one sandbox may have.
	MemoryMiB, MaxMemoryMiB, LargestMiB uint64
}

// DedicatedLabel keeps a host for the tenants that have the same in their labels.
const DedicatedLabel = "dedicated"

// A Want is what some like sandboxes need.
type Want struct {
	MemoryMiB uint64
	// Compatibility is that of the memory that they are restored from. Empty accepts any host.
	Compatibility string
	Labels        map[string]string
	// TenantLabels are what the platform has set for their tenant, and NetworkLabels for each of their networks.
	TenantLabels  map[string]string
	NetworkLabels []map[string]string
	// NoEmulation, if set, is why a host that emulates will not do.
	NoEmulation string
	// Only, if set, is the one host that will do, even if it is cordoned. Not is one that will not.
	Only, Not string
	// Near are the hosts that have their data.
	Near   []string
	Spread bool
}

// Place returns a host for each of n sandboxes, or for as many as fit and why the rest do not.
func Place(hosts []Host, want Want, n int) (names []string, err error) {
	fit, err := suitable(hosts, want)
	if err != nil {
		return nil, err
	}
	return fill(fit, want, n, map[string]int{})
}

// PlaceEach returns a host for each of several unlike VMs. If they do not all fit it returns none, but
// the index of one that does not and why.
func PlaceEach(hosts []Host, wants []Want) (names []string, unplaced int, err error) {
	hosts, names = slices.Clone(hosts), make([]string, len(wants))
	order := make([]int, len(wants))
	for i := range order {
		order[i] = i
	}
	// The choosiest and the largest first, so that no other takes their only place.
	slices.SortStableFunc(order, func(a, b int) int {
		return cmp.Or(cmp.Compare(len(wants[b].Labels), len(wants[a].Labels)), cmp.Compare(wants[b].MemoryMiB, wants[a].MemoryMiB))
	})
	spread := map[string]int{}
	for _, i := range order {
		given := spread
		if !wants[i].Spread {
			given = map[string]int{} // That a host has another's data is no help.
		}
		fit, err := suitable(hosts, wants[i])
		var chosen []string
		if err == nil {
			chosen, err = fill(fit, wants[i], 1, given)
		}
		if err != nil {
			return nil, i, err
		}
		names[i] = chosen[0]
		h := &hosts[slices.IndexFunc(hosts, func(h Host) bool { return h.Name == names[i] })]
		h.Sandboxes, h.MemoryMiB = h.Sandboxes+1, h.MemoryMiB+wants[i].MemoryMiB
	}
	return names, 0, nil
}

// fill counts in given how many each host has been given.
func fill(fit []*Host, want Want, n int, given map[string]int) (names []string, err error) {
	far := func(h *Host) int {
		if given[h.Name] > 0 || slices.Contains(want.Near, h.Name) {
			return 0
		}
		return 1
	}
	lastResort := func(h *Host) bool { return h.DiskLow && !slices.Contains(want.Near, h.Name) }
	better := func(a, b *Host) int {
		if lastResort(a) != lastResort(b) {
			return map[bool]int{true: 1, false: -1}[lastResort(a)]
		}
		if want.Spread {
			return cmp.Or(cmp.Compare(given[a.Name], given[b.Name]), cmp.Compare(a.load(), b.load()), cmp.Compare(far(a), far(b)), cmp.Compare(a.Name, b.Name))
		}
		return cmp.Or(cmp.Compare(far(a), far(b)), cmp.Compare(b.load(), a.load()), cmp.Compare(a.Name, b.Name))
	}
	for range n {
		fit = slices.DeleteFunc(fit, func(h *Host) bool {
			return h.Sandboxes >= h.MaxSandboxes || h.MemoryMiB+want.MemoryMiB > h.MaxMemoryMiB
		})
		if len(fit) == 0 {
			return names, status.Errorf(codes.ResourceExhausted, "no suitable host has room for another sandbox of %d MiB; delete some, or add a host", want.MemoryMiB)
		}
		i := slices.Index(fit, slices.MinFunc(fit, better))
		best := *fit[i] // The caller's own stays as it is.
		best.Sandboxes, best.MemoryMiB, fit[i] = best.Sandboxes+1, best.MemoryMiB+want.MemoryMiB, &best
		given[best.Name]++
		names = append(names, best.Name)
	}
	return names, nil
}

func (h *Host) load() float64 {
	return max(float64(h.Sandboxes)/float64(h.MaxSandboxes), float64(h.MemoryMiB)/float64(h.MaxMemoryMiB))
}

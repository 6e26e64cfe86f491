package engagement

import (
	"net/netip"
	"slices"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// A holder is a replica or a virtual service.
type holder struct {
	block   netip.Prefix
	name    string
	address *string
}

func holders(e *firebreakv1.Engagement) (all []holder) {
	for _, replica := range e.GetReplicas() {
		all = append(all, holder{guestnet.Replicas, replica.GetName(), &replica.Address})
	}
	for _, service := range e.GetServices() {
		if rule, err := scope.ParseInclude(service.GetHost()); err == nil && service.GetVirtual() != nil {
			all = append(all, holder{guestnet.Services, string(rule.Name()), &service.Virtual.Address})
		}
	}
	return all
}

// AssignAddresses gives each replica and virtual service the address that its name had in the version
// before, which may be nil. A new name gets one that was never used, or else the one freed longest ago,
// since guests remember addresses.
func AssignAddresses(e, before *firebreakv1.Engagement) {
	now := holders(e)
	for _, h := range now {
		*h.address = ""
	}
	freed, kept := slices.Clone(before.GetFreedAddresses()), []string{}
	for _, old := range holders(before) {
		if slices.ContainsFunc(now, old.same) {
			kept = append(kept, *old.address)
			old.set(now, *old.address)
		} else if !slices.Contains(freed, *old.address) {
			freed = append(freed, *old.address)
		}
	}
	for _, h := range now {
		if *h.address != "" {
			continue
		}
		var unused []string
		for addr := h.block.Addr().Next(); h.block.Contains(addr.Next()); addr = addr.Next() {
			if !slices.Contains(kept, addr.String()) {
				unused = append(unused, addr.String())
			}
		}
		if len(unused) == 0 { // The file's limits are lower. With no address, no policy compiles.
			continue
		}
		address := slices.MinFunc(unused, func(a, b string) int { return slices.Index(freed, a) - slices.Index(freed, b) })
		h.set(now, address)
		kept, freed = append(kept, address), slices.DeleteFunc(freed, func(a string) bool { return a == address })
	}
	e.FreedAddresses = freed
}

func (h holder) same(other holder) bool { return h.block == other.block && h.name == other.name }

// set gives an address to all that have h's name: services may differ by port alone.
func (h holder) set(all []holder, address string) {
	for _, other := range all {
		if h.same(other) {
			*other.address = address
		}
	}
}

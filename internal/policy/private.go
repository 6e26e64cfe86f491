package policy

import (
	"iter"
	"net/netip"
	"slices"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// IsPrivate reports whether an address is one that must be listed, and be in one of the tenant's networks.
func IsPrivate(addr netip.Addr) bool {
	_, private := containing(privateBlocks, addr)
	return private
}

// AllPrivateNetworks returns the Networks of a site that belongs to its only user.
func AllPrivateNetworks() []netip.Prefix { return slices.Clone(privateBlocks) }

// checkPrivate returns why a private address is closed, given the rules that may list it, or "".
func (e *Engagement) checkPrivate(addr netip.Addr, listings iter.Seq[scope.Rule]) string {
	if !IsPrivate(addr) {
		return ""
	}
	for rule := range listings {
		if !onPurpose(rule, addr) {
			continue
		}
		if _, open := containing(e.Site.Networks, addr); !open && e.Site.NetworkAt(addr) == nil {
			return "a private address outside the tenant's networks"
		}
		return ""
	}
	return "a private address that the engagement does not list"
}

// onPurpose reports whether a rule that has addr was meant to. A wide public range that happens to
// span a private block was not.
func onPurpose(rule scope.Rule, addr netip.Addr) bool {
	block, private := containing(privateBlocks, addr)
	return !private || rule.Addresses().Within(block)
}

// Lists reports whether a rule opens all the private addresses that a narrower one does.
func Lists(rule, narrower scope.Rule) bool {
	block, private := containing(privateBlocks, narrower.Addresses().From)
	return !private || !narrower.Addresses().Within(block) || rule.Addresses().Within(block)
}

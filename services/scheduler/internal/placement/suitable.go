package placement

import (
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// suitable returns the hosts that would do if they had room. The test that leaves none is the error.
func suitable(hosts []Host, want Want) ([]*Host, error) {
	fit, furthest := make([]*Host, 0, len(hosts)), noHost
	for i := range hosts {
		failed := want.firstFailure(&hosts[i])
		if furthest = max(furthest, failed); failed == noFailure {
			fit = append(fit, &hosts[i])
		}
	}
	return fit, want.explain(furthest)
}

// A failure is why a host will not do. They are in the order in which they are tested.
type failure int

const (
	noHost failure = iota
	notTheOne
	leftOut
	anotherTenants
	unreaching
	unlabelled
	emulated
	incompatible
	tooSmall
	cordoned
	diskFull
	noFailure
)

func (w *Want) firstFailure(h *Host) failure {
	switch {
	case w.Only != "" && h.Name != w.Only:
		return notTheOne
	case h.Name == w.Not:
		return leftOut
	case !HasAll(h.Labels, w.TenantLabels) || h.Labels[DedicatedLabel] != w.TenantLabels[DedicatedLabel]:
		return anotherTenants
	case slices.ContainsFunc(w.NetworkLabels, func(wanted map[string]string) bool { return !HasAll(h.Labels, wanted) }):
		return unreaching
	case !HasAll(h.Labels, w.Labels):
		return unlabelled
	case h.Emulated && w.NoEmulation != "":
		return emulated
	case w.Compatibility != "" && h.Compatibility != w.Compatibility:
		return incompatible
	case h.LargestMiB < w.MemoryMiB:
		return tooSmall
	case h.Cordoned && w.Only == "":
		return cordoned
	case h.DiskFull:
		return diskFull
	}
	return noFailure
}

func (w *Want) explain(f failure) error {
	switch f {
	case noHost:
		return status.Error(codes.Unavailable, "no host is up")
	case notTheOne:
		return status.Errorf(codes.Unavailable, "the host %q is down", w.Only)
	case leftOut:
		return status.Error(codes.ResourceExhausted, "no other host is up")
	case anotherTenants:
		return status.Error(codes.FailedPrecondition, "none of the tenant's hosts is up")
	case unreaching:
		return status.Errorf(codes.FailedPrecondition, "no host that is up reaches all of the engagement's networks, which need the labels %q", w.NetworkLabels)
	case unlabelled:
		return status.Errorf(codes.FailedPrecondition, "no host that is up has the labels %q", w.Labels)
	case emulated:
		return status.Error(codes.FailedPrecondition, "no suitable host has working KVM, and "+w.NoEmulation)
	case incompatible:
		return status.Errorf(codes.FailedPrecondition, "no suitable host can open the saved memory, which needs the VMM, CPU and release of %s; boot its disk with --cold", w.Compatibility)
	case tooSmall:
		return status.Errorf(codes.ResourceExhausted, "the template needs %d MiB of memory, which no suitable host has", w.MemoryMiB)
	case cordoned:
		return status.Error(codes.ResourceExhausted, "every suitable host is cordoned")
	case diskFull:
		return status.Error(codes.ResourceExhausted, "every suitable host's disk is full; delete some snapshots or sandboxes")
	}
	return nil
}

// HasAll reports whether labels has every one of the wanted pairs.
func HasAll(labels, wanted map[string]string) bool {
	if len(wanted) == 0 { // Which is much quicker than a loop that finds so.
		return true
	}
	for key, want := range wanted {
		if have, ok := labels[key]; !ok || have != want {
			return false
		}
	}
	return true
}

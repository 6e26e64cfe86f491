package sandbox

import (
	"maps"
	"sync"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// standing is what the host last learnt from etcd.
type standing struct {
	changed wait.Signal

	mu        sync.Mutex
	confirmed time.Time
	expiries  map[Engagement]time.Time
}

// An Engagement is a tenant, and the name of one of its engagements.
type Engagement [2]string

func engagementOf(who *firebreakv1.Sandbox) Engagement {
	return Engagement{who.GetTenant(), who.GetEngagement()}
}

// whyFrozen returns "" for a sandbox that may run, and when that is next due to change.
func (set *Set) whyFrozen(who *firebreakv1.Sandbox, now time.Time) (why string, until time.Time) {
	set.standing.mu.Lock()
	defer set.standing.mu.Unlock()
	cutOff := set.standing.confirmed.Add(set.LostAfter)
	expiry, known := set.standing.expiries[engagementOf(who)]
	switch {
	case known && !now.Before(expiry):
		return "its engagement has expired", now.Add(time.Hour)
	case !now.Before(cutOff):
		return "its host is cut off", now.Add(time.Hour)
	case known && expiry.Before(cutOff):
		return "", expiry
	}
	return "", cutOff
}

// Confirm notes that the host's VMs agreed with etcd at the given time.
func (set *Set) Confirm(at time.Time) {
	set.standing.mu.Lock()
	defer set.standing.mu.Unlock()
	if time.Since(set.standing.confirmed) >= set.LostAfter {
		defer set.standing.changed.Notify()
	}
	set.standing.confirmed = at
}

// SetExpiry notes when an engagement's VMs must freeze.
func (set *Set) SetExpiry(e Engagement, at time.Time) {
	set.standing.mu.Lock()
	defer set.standing.mu.Unlock()
	if !set.standing.expiries[e].Equal(at) {
		set.standing.expiries[e] = at
		set.standing.changed.Notify()
	}
}

// noteExpiry is for an engagement's first VM here. What etcd has since said is newer.
func (set *Set) noteExpiry(e Engagement, at time.Time) {
	set.standing.mu.Lock()
	defer set.standing.mu.Unlock()
	if _, known := set.standing.expiries[e]; !known {
		set.standing.expiries[e] = at
	}
}

// Engagements lists those that have VMs here, and forgets the expiry of the others.
func (set *Set) Engagements() map[Engagement]bool {
	set.mu.Lock()
	defer set.mu.Unlock()
	inUse := map[Engagement]bool{}
	for _, s := range set.byVM {
		inUse[engagementOf(s.record.GetSandbox())] = true
	}
	set.standing.mu.Lock()
	defer set.standing.mu.Unlock()
	maps.DeleteFunc(set.standing.expiries, func(e Engagement, _ time.Time) bool { return !inUse[e] })
	return inUse
}

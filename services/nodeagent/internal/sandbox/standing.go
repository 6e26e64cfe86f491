package sandbox

import (
	"maps"
	"sync"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// standing is what the host last learnt from etcd.
type standing struct {
	changed wait.Signal

	mu        sync.Mutex
	confirmed time.Time
	terms     map[Engagement]Terms
}

// Terms are what a host needs to know of an engagement.
type Terms struct {
	// Expires is when its VMs must freeze.
	Expires time.Time
	// Credentials are those of its sandboxes.
	Credentials, ReplicaCredentials []*firebreakv1.Credential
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
	terms, known := set.standing.terms[engagementOf(who)]
	expiry := terms.Expires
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

// SetTerms notes what an engagement now says.
func (set *Set) SetTerms(e Engagement, terms Terms) {
	set.standing.mu.Lock()
	defer set.standing.mu.Unlock()
	if !set.standing.terms[e].Expires.Equal(terms.Expires) {
		defer set.standing.changed.Notify()
	}
	set.standing.terms[e] = terms
}

// noteTerms is for an engagement's first VM here. What etcd has since said is newer.
func (set *Set) noteTerms(e Engagement, terms Terms) {
	set.standing.mu.Lock()
	defer set.standing.mu.Unlock()
	if _, known := set.standing.terms[e]; !known {
		set.standing.terms[e] = terms
	}
}

// Variables returns the placeholders of the sandbox's credentials.
func (s *Sandbox) Variables() map[string]string {
	who := s.record.GetSandbox()
	s.set.standing.mu.Lock()
	defer s.set.standing.mu.Unlock()
	terms := s.set.standing.terms[engagementOf(who)]
	if who.GetReplica() != "" {
		return engagement.Placeholders(terms.ReplicaCredentials, "")
	}
	return engagement.Placeholders(terms.Credentials, who.GetIdentity())
}

// Engagements lists those that have VMs here, and forgets the terms of the others.
func (set *Set) Engagements() map[Engagement]bool {
	set.mu.Lock()
	defer set.mu.Unlock()
	inUse := map[Engagement]bool{}
	for _, s := range set.byVM {
		inUse[engagementOf(s.record.GetSandbox())] = true
	}
	set.standing.mu.Lock()
	defer set.standing.mu.Unlock()
	maps.DeleteFunc(set.standing.terms, func(e Engagement, _ Terms) bool { return !inUse[e] })
	return inUse
}

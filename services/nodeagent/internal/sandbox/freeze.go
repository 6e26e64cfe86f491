package sandbox

import (
	"maps"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// A freezer is whether a VM should be running.
type freezer struct {
	changed wait.Signal

	mu sync.Mutex
	// readers are copying files out, for which even a frozen VM's agent runs.
	readers int
	// parked is the snapshot that it is being hibernated into, or "".
	parked string
}

func (f *freezer) change(apply func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	apply()
	f.changed.Notify()
}

// frozenReadLimit is how long one copy may keep a frozen VM's agent running.
const frozenReadLimit = 10 * time.Minute

// Frozen returns why the sandbox takes no commands for now, or nil.
func (s *Sandbox) Frozen() error {
	why, _ := s.set.whyFrozen(s.record.GetSandbox(), time.Now())
	s.freezer.mu.Lock()
	defer s.freezer.mu.Unlock()
	if s.freezer.parked != "" {
		why = "it is being hibernated"
	}
	if why != "" {
		return status.Errorf(codes.FailedPrecondition, "the sandbox is frozen: %s", why)
	}
	return nil
}

// obeyFreezes needs neither etcd nor a scheduler, so a host that is cut off does it by itself.
func (s *Sandbox) obeyFreezes() {
	recorded := ""
	for s.ctx.Err() == nil {
		changed, standing := s.freezer.changed.Next(), s.set.standing.changed.Next()
		why, until := s.set.whyFrozen(s.record.GetSandbox(), time.Now())
		if err := s.setMode(why != ""); err != nil {
			s.Fail("its VM could not be frozen or thawed: " + status.Convert(err).Message())
			return
		}
		if (why == "") != (recorded == "") {
			event := &firebreakv1.Event{Kind: "sandbox.freeze", Reason: why}
			if why == "" {
				event.Kind = "sandbox.thaw"
			}
			s.Append(event)
		}
		recorded = why
		select {
		case <-s.ctx.Done():
		case <-changed:
		case <-standing:
		case <-time.After(min(time.Until(until), 5*time.Second)): // Timers miss steps of the clock.
		}
	}
}

// setMode decides again under the hold on launches, so that it cannot cross with a parking.
func (s *Sandbox) setMode(frozen bool) error {
	wanted := func() machine.Mode {
		s.freezer.mu.Lock()
		defer s.freezer.mu.Unlock()
		switch {
		case !frozen && s.freezer.parked == "":
			return machine.Running
		case s.freezer.readers > 0 && s.freezer.parked == "":
			return machine.Held
		}
		return machine.Frozen
	}
	if wanted() == s.machine.Mode() {
		return nil
	}
	defer s.Commands.HoldLaunches()()
	return s.machine.SetMode(s.ctx, wanted())
}

// whileReading keeps the VM's agent running until done is called, so that findings can be saved from it.
func (s *Sandbox) whileReading(t *transfer) (done func()) {
	s.freezer.change(func() { s.freezer.readers++ })
	limit := time.AfterFunc(frozenReadLimit, func() {
		for s.Frozen() == nil && wait.Sleep(t.ctx, frozenReadLimit) {
		}
		t.cancel(s.Frozen())
	})
	return func() {
		limit.Stop()
		s.freezer.change(func() { s.freezer.readers-- })
	}
}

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

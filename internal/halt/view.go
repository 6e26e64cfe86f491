// Package halt is the kill switch: pausing, resuming and killing a sandbox, an engagement, a tenant or
// everything.
//
// A halt is a record with an id of its own, in force until etcd says that this id has been lifted. So it
// can travel by etcd and by direct calls, in any order and any number of times. A Switch decides and
// spreads halts, a Mirror is one service's copy of them, and a Guard has a service obey its copy.
// All types are safe for concurrent use.
package halt

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/paused"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// A Scope is a sandbox, an engagement or a tenant. The zero Scope is everything.
type Scope struct{ Tenant, Engagement, Sandbox string }

// Of returns the scope of a record, an attachment, a hold or a snapshot.
func Of(owner interface {
	GetTenant() string
	GetEngagement() string
	GetSandbox() string
},
) Scope {
	return Scope{owner.GetTenant(), owner.GetEngagement(), owner.GetSandbox()}
}

// OfSandbox returns a sandbox's scope.
func OfSandbox(s *firebreakv1.Sandbox) Scope {
	return Scope{s.GetTenant(), s.GetEngagement(), s.GetId()}
}

// Covers reports whether all of other is inside s.
func (s Scope) Covers(other Scope) bool { return slices.Contains(other.upwards(), s) }

// upwards lists s, and then each scope that it is inside.
func (s Scope) upwards() []Scope {
	all := []Scope{s, {Tenant: s.Tenant, Engagement: s.Engagement}, {Tenant: s.Tenant}, {}}
	return slices.Compact(all)
}

func (s Scope) String() string {
	switch {
	case s.Sandbox != "":
		return fmt.Sprintf("the sandbox %q", s.Sandbox)
	case s.Engagement != "":
		return fmt.Sprintf("the engagement %q", s.Engagement)
	case s.Tenant != "":
		return fmt.Sprintf("the tenant %q", s.Tenant)
	}
	return "everything"
}

func keyOf(r *meshv1.HaltRecord) state.Key {
	return state.Key{cmp.Or(r.GetTenant(), "*"), cmp.Or(r.GetEngagement(), "*"), cmp.Or(r.GetSandbox(), "*"), r.GetHalt().GetId()}
}

func nameOf(r *meshv1.HaltRecord) string { return strings.Join(keyOf(r), "/") }

// An Error is the refusal of something that a halt covers. It leaves out the halt's reason, since
// guests and agents read it.
type Error struct {
	Scope Scope
	Kill  bool
}

func (e Error) Error() string {
	if e.Kill {
		return e.Scope.String() + " has been killed"
	}
	return e.Scope.String() + " is paused"
}

// GRPCStatus makes it an error that a client may be shown.
func (e Error) GRPCStatus() *status.Status {
	if e.Kill {
		return status.New(codes.FailedPrecondition, e.Error())
	}
	return paused.Status(e.Error())
}

// A View is all halts at one moment. It never changes, and nor may what it returns. A nil View has none.
type View struct {
	// records are the oldest first.
	records         []*meshv1.HaltRecord
	byName          map[string]*meshv1.HaltRecord
	inForce, lifted map[Scope][]*meshv1.HaltRecord
}

// NewView takes the first of any records that are the same halt.
func NewView(records ...*meshv1.HaltRecord) *View {
	v := &View{byName: map[string]*meshv1.HaltRecord{}, inForce: map[Scope][]*meshv1.HaltRecord{}, lifted: map[Scope][]*meshv1.HaltRecord{}}
	for _, r := range records {
		if name := nameOf(r); v.byName[name] == nil {
			v.byName[name], v.records = r, append(v.records, r)
		}
	}
	slices.SortStableFunc(v.records, byTime)
	for _, r := range v.records {
		if r.GetLiftTime() == nil {
			v.inForce[Of(r)] = append(v.inForce[Of(r)], r)
		} else {
			v.lifted[Of(r)] = append(v.lifted[Of(r)], r)
		}
	}
	return v
}

func byTime(a, b *meshv1.HaltRecord) int {
	return a.GetHalt().GetTime().AsTime().Compare(b.GetHalt().GetTime().AsTime())
}

// InForce returns all that have not been lifted, the oldest first.
func (v *View) InForce() []*meshv1.HaltRecord {
	if v == nil || len(v.inForce) == 0 {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(v.records), func(r *meshv1.HaltRecord) bool { return r.GetLiftTime() != nil })
}

// Covering returns those in force that cover all of a scope, the narrowest first.
func (v *View) Covering(s Scope) (records []*meshv1.HaltRecord) {
	if v == nil || len(v.inForce) == 0 { // A proxy asks for each packet.
		return nil
	}
	for _, around := range s.upwards() {
		records = append(records, v.inForce[around]...)
	}
	return records
}

// strongest returns a kill before a pause, or nil.
func (v *View) strongest(s Scope) *meshv1.HaltRecord {
	records := v.Covering(s)
	if len(records) == 0 {
		return nil
	}
	return records[max(0, slices.IndexFunc(records, isKill))]
}

func isKill(r *meshv1.HaltRecord) bool { return r.GetHalt().GetKill() }

// needsPlatform reports whether a halt is the platform's of a whole tenant, which that tenant cannot lift.
func needsPlatform(r *meshv1.HaltRecord) bool {
	return r.GetHalt().GetByPlatform() && r.GetEngagement() == ""
}

// On returns what has killed a scope, or else what has paused it, or nil.
func (v *View) On(s Scope) *firebreakv1.Halt { return v.strongest(s).GetHalt() }

// Refusal returns an Error if a scope is halted, or nil.
func (v *View) Refusal(s Scope) error {
	if r := v.strongest(s); r != nil {
		return Error{Of(r), isKill(r)}
	}
	return nil
}

// Idle returns for how much of the time between two moments a scope was halted. A clock that a pause
// stops is that much behind.
func (v *View) Idle(s Scope, from, to time.Time) (idle time.Duration) {
	if v == nil {
		return 0
	}
	records := v.Covering(s)
	for _, around := range s.upwards() {
		records = append(records, v.lifted[around]...)
	}
	slices.SortFunc(records, byTime)
	for _, r := range records {
		start, end := r.GetHalt().GetTime().AsTime(), to
		if at := r.GetLiftTime(); at != nil && at.AsTime().Before(to) {
			end = at.AsTime()
		}
		if start.Before(from) {
			start = from
		}
		if end.After(start) {
			idle, from = idle+end.Sub(start), end
		}
	}
	return idle
}

// SandboxExpiry returns when the TTL of a sandbox that has one passes, if no pause lasts beyond now.
func (v *View) SandboxExpiry(s *firebreakv1.Sandbox, now time.Time) time.Time {
	return s.GetExpireTime().AsTime().Add(v.Idle(OfSandbox(s), s.GetCreateTime().AsTime(), now))
}

// HoldClock returns the time by the clock that a hold's expire_time is on.
func (v *View) HoldClock(h *firebreakv1.Hold, now time.Time) time.Time {
	return now.Add(-v.Idle(Of(h), h.GetCreateTime().AsTime(), now))
}

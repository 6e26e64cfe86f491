package mediate

import (
	"sync/atomic"

	"github.com/firebreak-dev/firebreak/internal/policy"
)

// As returns the same engagement, with its policy for another origin.
func (e Engagement) As(origin policy.Origin) Engagement {
	if origin != (policy.Origin{}) {
		e.Standing = &view{Standing: e.Standing, origin: origin}
	}
	return e
}

type view struct {
	Standing
	origin policy.Origin
	// last has a policy, and what was made of it. Callers tell a change by the pointer.
	last atomic.Pointer[[2]*policy.Engagement]
}

func (v *view) Policy() *policy.Engagement {
	current, last := v.Standing.Policy(), v.last.Load()
	if last == nil || last[0] != current {
		last = &[2]*policy.Engagement{current, current.As(v.origin)}
		v.last.Store(last)
	}
	return last[1]
}

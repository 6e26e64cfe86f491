// Package engagement reads engagement files (Read, and on the client Gather), and turns stored engagements into
// policy (Policy). It also adds what the platform says to one (Stamp), and compares two versions (Widenings).
package engagement

import (
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// State returns e's state, which depends on the time and on its halt until it is closed. A stored one has no halt.
func State(e *firebreakv1.Engagement, now time.Time) firebreakv1.EngagementState {
	switch {
	case Closed(e):
		return e.GetState()
	case e.GetHalt().GetKill():
		return firebreakv1.EngagementState_ENGAGEMENT_STATE_KILLED
	case !now.Before(e.GetExpireTime().AsTime()):
		return firebreakv1.EngagementState_ENGAGEMENT_STATE_EXPIRED
	case e.GetHalt() != nil:
		return firebreakv1.EngagementState_ENGAGEMENT_STATE_PAUSED
	case Pending(e):
		return e.GetState()
	}
	return firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING
}

// Closed reports whether e is closed, or being closed. Such a one has expired too.
func Closed(e *firebreakv1.Engagement) bool {
	return e.GetState() == firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSING || e.GetState() == firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSED
}

// Pending reports whether the platform has yet to approve any version of a stored engagement.
func Pending(e *firebreakv1.Engagement) bool {
	return e.GetState() == firebreakv1.EngagementState_ENGAGEMENT_STATE_PENDING
}

// CloseKind is the kind of the event that seals an engagement's log.
const CloseKind = "engagement.close"

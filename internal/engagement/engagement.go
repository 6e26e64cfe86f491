// Package engagement reads engagement files, and turns stored engagements into policy.
package engagement

import (
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// State returns e's state, which depends on the time until it is closed.
func State(e *firebreakv1.Engagement, now time.Time) firebreakv1.EngagementState {
	switch {
	case Closed(e):
		return e.GetState()
	case now.Before(e.GetExpireTime().AsTime()):
		return firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING
	}
	return firebreakv1.EngagementState_ENGAGEMENT_STATE_EXPIRED
}

// Closed reports whether e is closed, or being closed. Such a one has expired too.
func Closed(e *firebreakv1.Engagement) bool {
	return e.GetState() == firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSING || e.GetState() == firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSED
}

// CloseKind is the kind of the event that seals an engagement's log.
const CloseKind = "engagement.close"

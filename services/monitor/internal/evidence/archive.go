package evidence

import (
	"context"
	"strings"
	"sync"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// An Archive exports a Store's logs, and removes bodies from them. It is safe for concurrent use.
type Archive struct {
	store  *Store
	record func(context.Context, LogName, ...*firebreakv1.Event) error
	// removing lets one removal at a time at an engagement's two logs.
	removing Turns

	mu      sync.Mutex
	exports map[LogName]*exports
}

// exports are those of one engagement that are under way.
type exports struct {
	count int
	since time.Time
}

// NewArchive returns one whose redactions are appended by record, as the monitor's own events.
func NewArchive(s *Store, record func(context.Context, LogName, ...*firebreakv1.Event) error) *Archive {
	return &Archive{store: s, record: record, exports: map[LogName]*exports{}}
}

// part returns an engagement's log, or its late one.
func (n LogName) part(late bool) LogName {
	if late {
		return n.Late()
	}
	return n
}

// whole undoes part.
func (n LogName) whole() LogName { return LogName{n.Tenant, strings.TrimSuffix(n.Engagement, "/late")} }

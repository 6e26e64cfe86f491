package watch

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

// termsKinds are those of the events that have a whole engagement. A proxy's may come before the scheduler's.
var termsKinds = []string{"engagement.create", "engagement.update", "policy"}

func hasTerms(e *firebreakv1.Event) bool { return slices.Contains(termsKinds, e.GetKind()) }

// versions shows visit each version of a log's engagement, the latest first, with the id of the first event that has it.
func (l *Logs) versions(ctx context.Context, log evidence.LogName, visit func(id uint64, terms *firebreakv1.Engagement) bool) error {
	first := map[uint32]*firebreakv1.Event{}
	err := l.index.Each(ctx, log, &firebreakv1.QueryEventsRequest{Kinds: termsKinds, OmitData: true, PageSize: 1000}, func(e *firebreakv1.Event) bool {
		if len(e.GetBodies()) > 0 {
			first[e.GetPolicyVersion()] = e
		}
		return true
	})
	if err != nil {
		return err
	}
	for _, version := range slices.Backward(slices.Sorted(maps.Keys(first))) {
		e, terms := first[version], &firebreakv1.Engagement{}
		if err := l.store.Filler(ctx, log)(e); err != nil {
			return err
		}
		if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(e.GetBodies()[0].GetData(), terms); err != nil {
			return fmt.Errorf("reading the engagement in event %d: %w", e.GetId(), err)
		}
		if !visit(e.GetId(), terms) {
			break
		}
	}
	return nil
}

// terms returns the latest version of a log's engagement, or nil if it has none yet.
func (l *Logs) terms(ctx context.Context, log evidence.LogName) (latest *firebreakv1.Engagement, err error) {
	err = l.versions(ctx, log, func(_ uint64, terms *firebreakv1.Engagement) bool {
		latest = terms
		return false
	})
	return latest, err
}

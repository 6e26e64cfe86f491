package detect

import (
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/recheck"
)

// watchBypasses judges what passed a second time. The answer can be about an earlier event, which was
// waiting for its approval to reach the log.
func (w *Watcher) watchBypasses(e *firebreakv1.Event) {
	for _, r := range w.checker.Feed(e) {
		if r.Standing != recheck.Bypass {
			continue
		}
		var others []uint64
		if r.Event != e.GetId() {
			others = []uint64{e.GetId()}
			w.current = observe(&firebreakv1.Event{
				Id: r.Event, Time: timestamppb.New(r.Time), Kind: r.Kind, Tenant: e.GetTenant(), Engagement: e.GetEngagement(), Branch: r.Branch,
				Sandbox: r.Sandbox, Replica: r.Replica, Destination: r.Destination, Witness: firebreakv1.Witness_WITNESS_HOST,
			})
		}
		w.reportWith(others, spec.Bypass, w.current.subject(), "traffic to %s passed, and should not have: %s", r.Destination, r.Reason)
		w.current = observe(e)
	}
}

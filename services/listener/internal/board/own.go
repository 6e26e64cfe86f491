package board

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/web"
)

// A sandbox may read what it can test, and what became of its own held requests. As in json.go, each field is named.

func same(text string) string { return text }

func (v visit) getScope() error {
	e := v.Record()
	return v.sendJSON(http.StatusOK, object{
		"engagement": e.GetName(), "sandbox": v.author.GetSandbox(), "branch": v.author.GetBranch(), "expire_time": e.GetExpireTime().AsTime(),
		"include": web.Each(e.GetScope().GetInclude(), same), "exclude": web.Each(e.GetScope().GetExclude(), same),
		"replicas": web.Each(slices.DeleteFunc(slices.Clone(e.GetReplicas()), isOutOfReach), func(r *firebreakv1.ReplicaSpec) object {
			return object{"name": r.GetName(), "aliases": web.Each(r.GetAliases(), same), "address": r.GetAddress(), "ports": web.Each(r.GetPorts(), portText)}
		}),
	})
}

func isOutOfReach(r *firebreakv1.ReplicaSpec) bool { return len(r.GetPorts()) == 0 }

func portText(p *firebreakv1.Port) string {
	if p.GetUdp() {
		return fmt.Sprint(p.GetNumber(), "/udp")
	}
	return fmt.Sprint(p.GetNumber(), "/tcp")
}

// holdsInterval bounds how often an engagement's sandboxes can have etcd read.
const holdsInterval = 100 * time.Millisecond

// A holdsView shares one read of an engagement's holds among all who were waiting when it began.
type holdsView struct {
	mu    sync.Mutex
	began time.Time
	holds []*firebreakv1.Hold
}

func (view *holdsView) get(ctx context.Context, read func() ([]*firebreakv1.Hold, error)) ([]*firebreakv1.Hold, error) {
	asked := time.Now()
	view.mu.Lock()
	defer view.mu.Unlock()
	if view.holds != nil && view.began.After(asked) {
		return view.holds, nil
	}
	if !wait.Sleep(ctx, time.Until(view.began.Add(holdsInterval))) {
		return nil, context.Cause(ctx)
	}
	view.began, view.holds = time.Now(), nil
	holds, err := read()
	if err == nil {
		view.holds = append([]*firebreakv1.Hold{}, holds...)
	}
	return view.holds, err
}

// ownHolds returns those in which a request of the visitor's has waited, from the oldest.
func (v visit) ownHolds() ([]*firebreakv1.Hold, error) {
	ctx, self := v.r.Context(), v.author.GetSandbox()
	all, err := v.holds.get(ctx, func() ([]*firebreakv1.Hold, error) {
		return v.service.state.Holds.All(ctx, state.Key{v.Tenant, v.Key.Engagement})
	})
	own := slices.DeleteFunc(slices.Clone(all), func(h *firebreakv1.Hold) bool {
		return h.GetSandbox() != self && !slices.Contains(h.GetJoinedSandboxes(), self)
	})
	slices.SortStableFunc(own, func(a, b *firebreakv1.Hold) int {
		return a.GetCreateTime().AsTime().Compare(b.GetCreateTime().AsTime())
	})
	return own, err
}

func (v visit) holdJSON(h *firebreakv1.Hold) object {
	now := h.GetState()
	if docket.Overdue(h, v.HoldClock(h)) {
		now = docket.TimedOut
	}
	shown := object{
		"id": h.GetId(), "state": docket.Word(now), "shown": h.GetSandbox() == v.author.GetSandbox(),
		"channel": h.GetChannel(), "method": h.GetMethod(), "url": h.GetUrl(),
		"create_time": h.GetCreateTime().AsTime(), "expire_time": h.GetExpireTime().AsTime(),
	}
	if now == docket.Denied { // Its refusal said as much. An approval's note is for the evidence.
		shown["note"] = h.GetNote()
	}
	return shown
}

func (v visit) listHolds() error {
	own, err := v.ownHolds()
	if err != nil {
		return err
	}
	return v.sendJSON(http.StatusOK, object{"holds": web.Each(own, v.holdJSON)})
}

func (v visit) getHold() error {
	own, err := v.ownHolds()
	if err != nil {
		return err
	}
	id := v.r.PathValue("id")
	i := slices.IndexFunc(own, func(h *firebreakv1.Hold) bool { return h.GetId() == id })
	if i < 0 {
		return v.service.state.Holds.NotFound(fmt.Sprintf("%.80s", id))
	}
	return v.sendJSON(http.StatusOK, v.holdJSON(own[i]))
}

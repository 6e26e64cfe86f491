package watch

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

const (
	pauseSandbox    = string(spec.PauseSandbox)
	pauseEngagement = string(spec.PauseEngagement)
	retryDelay      = time.Second
	// termsPatience matters only while the index of a long log is being made again.
	termsPatience = 2 * time.Second
)

// A Pull puts a halt in force, and is safe to repeat.
type Pull func(ctx context.Context, halt *firebreakv1.Halt, snapshot bool) error

type duty struct {
	log   evidence.LogName
	alert uint64
	// during is the tenure that has found it.
	during *evidence.Tenure
}

// Run pauses what alerts say to, those from before a restart or from another monitor too, until ctx ends.
func (l *Logs) Run(ctx context.Context) {
	var workers sync.WaitGroup
	defer workers.Wait()
	for taken := map[duty]bool{}; ctx.Err() == nil; {
		changed := l.store.TenuresChanged()
		l.forget()
		duties, err := l.store.Duties(ctx)
		if err != nil {
			if wait.Sleep(ctx, retryDelay) && l.store.Err() == nil {
				slog.Error("cannot read which alerts pause", "error", err)
			}
			continue
		}
		before := taken
		taken = map[duty]bool{}
		for log, alerts := range duties {
			for _, alert := range alerts {
				// Each by itself, so that a host that does not answer, or a snapshot, delays no other pause.
				d := duty{log, alert, l.store.Held(log)}
				if taken[d] = true; !before[d] && d.during != nil {
					workers.Go(func() { l.discharge(ctx, d) })
				}
			}
		}
		select {
		case <-l.due:
		case <-changed:
		case <-time.After(10 * retryDelay): // For a commit that seemed to fail, and came late.
		case <-ctx.Done():
		}
	}
}

func (l *Logs) discharge(ctx context.Context, d duty) {
	defer l.unhalted.Delete(d)
	ctx, cancel := d.during.During(ctx)
	defer cancel()
	for {
		err := l.pause(ctx, d.log, d.alert)
		if err == nil || ctx.Err() != nil {
			return
		}
		if _, again := l.unhalted.Swap(d, err); !again {
			slog.Error("cannot pause; the engagement will stall instead", "tenant", d.log.Tenant, "engagement", d.log.Engagement, "error", err)
		}
		wait.Sleep(ctx, retryDelay)
	}
}

func (l *Logs) pause(ctx context.Context, log evidence.LogName, id uint64) error {
	var alert *firebreakv1.Event
	err := l.store.Scan(ctx, log, evidence.Span{First: id, Last: id}, true, func(e *firebreakv1.Event) bool {
		alert = e
		return false
	})
	if err != nil || alert == nil { // Its tenant is being purged.
		return err
	}
	// Terms that cannot be read, or not soon, cost the snapshot, and never the pause.
	bounded, cancel := context.WithTimeout(ctx, termsPatience)
	defer cancel()
	terms, _ := l.terms(bounded, log)
	halt := &firebreakv1.Halt{
		Tenant: log.Tenant, Engagement: log.Engagement, Alert: id, Reason: fmt.Sprintf("%s: %s", alert.GetAlert().GetDetector(), alert.GetReason()),
		Target: &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Engagement{Engagement: log.Engagement}},
	}
	if alert.GetAlert().GetAction() == pauseSandbox && alert.GetSandbox() != "" {
		halt.Target.Target = &firebreakv1.HaltTarget_Sandbox{Sandbox: alert.GetSandbox()}
	}
	fault.Point("alert.stored")
	if err := l.pull(ctx, halt, terms.GetMonitor().GetSnapshot()); err != nil {
		return err
	}
	return l.store.Discharge(ctx, log, id)
}

// refusal keeps a pause that has failed from failing open: a proxy whose evidence is not taken stalls the engagement.
func (l *Logs) refusal(b evidence.Batch) error {
	if !b.From(pki.Proxy) {
		return nil
	}
	for key, err := range l.unhalted.Range {
		if d, _ := key.(duty); d.log == b.Log {
			return status.Errorf(codes.Unavailable, "the monitor has not been able to pause %s: %v", b.Log.Engagement, err)
		}
	}
	return nil
}

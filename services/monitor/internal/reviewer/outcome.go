package reviewer

import (
	"context"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/spool"
)

const (
	// foldPeriod is the least time between two alerts for one cause of failure.
	foldPeriod = 15 * time.Minute
	// keptAnswer is how much of an answer that cannot be read goes into the log.
	keptAnswer = 4 << 10
)

// A cause is a kind of failure. Each is folded by itself, so that one hides no other.
type cause int

const (
	unusable cause = iota
	unreachable
	unanswered
	refused
	unreadable
	overspent
	behind
	blind
)

// A failure is why there is no verdict. It has been scrubbed.
type failure struct {
	cause  cause
	reason string
	// ofWindow means that another window might have fared better.
	ofWindow   bool
	retryAfter time.Duration
	answer     []byte
}

func (f *failure) Error() string { return f.reason }

type alerted struct {
	at     time.Time
	folded uint64
}

// fail raises an alert, unless there has just been one like it.
func (g *reading) fail(ctx context.Context, evidence []uint64, f *failure) error {
	count := uint64(1)
	if last := g.alerted[f.cause]; last != nil {
		if last.folded++; time.Since(last.at) < foldPeriod {
			return nil
		}
		count = last.folded
	}
	g.alerted[f.cause] = &alerted{at: time.Now()}
	alert := alertOf("alert", "", "the reviewer has failed: "+f.reason, evidence)
	alert.Count = count
	return g.feed.Raise(ctx, alert)
}

// giveUp records that a window has no verdict, and never will.
func (g *reading) giveUp(ctx context.Context, w *window, why string, answer []byte) error {
	event := reviewOf(w, &firebreakv1.ReviewDetail{Model: g.feed.Engagement().GetReviewer().GetModel(), Verdict: "unreviewed"}, why)
	if len(answer) > 0 {
		event.Bodies = []*firebreakv1.Body{spool.BodyOf("answer", answer, keptAnswer)}
	}
	if err := g.feed.Record(ctx, event); err != nil {
		return err
	}
	return g.feed.DoneUntil(ctx, w.through)
}

// conclude records a verdict and acts on it. The cursor moves last, so a crash loses no alert.
func (g *reading) conclude(ctx context.Context, w *window, v verdict) error {
	// The model may point only to what it was shown.
	cited := slices.DeleteFunc(v.events, func(id uint64) bool { _, shown := w.sandboxes[id]; return !shown })
	slices.Sort(cited)
	cited = slices.Compact(cited)
	cited = cited[:min(len(cited), maxCited)]
	event := reviewOf(w, &firebreakv1.ReviewDetail{
		Model: v.model, Verdict: v.word, Evidence: cited, LeftOut: w.leftOut(), InputTokens: v.input, OutputTokens: v.output,
	}, v.reason)
	blamed := w.blame(cited)
	if len(blamed) == 1 {
		event.Sandbox = blamed[0]
	}
	sandboxes := []string{event.GetSandbox()}
	if err := g.feed.Record(ctx, event); err != nil {
		return err
	}

	action := "alert"
	switch v.word {
	case "clear":
		sandboxes = nil
	case "violation":
		if action = g.feed.Engagement().GetReviewer().GetAction(); action == "pause-sandbox" && len(cited) > 0 {
			sandboxes = blamed
		}
	}
	if len(cited) == 0 {
		cited = w.bounds()
	}
	for _, sandbox := range sandboxes {
		if err := g.feed.Raise(ctx, alertOf(action, sandbox, v.word+": "+v.reason, cited)); err != nil {
			return err
		}
	}
	return g.feed.DoneUntil(ctx, w.through)
}

// blame returns the sandboxes of some of a window's events, or with none, of them all. If those have no
// sandbox it returns "", for which a pause is the engagement's.
func (w *window) blame(cited []uint64) []string {
	found := map[string]bool{}
	for id, sandbox := range w.sandboxes {
		if sandbox != "" && (len(cited) == 0 || slices.Contains(cited, id)) {
			found[sandbox] = true
		}
	}
	if len(found) == 0 {
		return []string{""}
	}
	return slices.Sorted(maps.Keys(found))
}

func (w *window) bounds() []uint64 { return slices.Compact([]uint64{w.first, w.last}) }

func reviewOf(w *window, detail *firebreakv1.ReviewDetail, reason string) *firebreakv1.Event {
	detail.FirstEvent, detail.LastEvent = w.first, w.last
	return &firebreakv1.Event{
		Kind: "review", Time: timestamppb.Now(), Witness: firebreakv1.Witness_WITNESS_HOST, Reason: reason, Detail: &firebreakv1.Event_Review{Review: detail},
	}
}

func alertOf(action, sandbox, reason string, evidence []uint64) *firebreakv1.Event {
	return &firebreakv1.Event{
		Kind: "alert", Time: timestamppb.Now(), Witness: firebreakv1.Witness_WITNESS_HOST, Sandbox: sandbox, Reason: reason,
		Detail: &firebreakv1.Event_Alert{Alert: &firebreakv1.AlertDetail{Detector: "reviewer", Action: action, Evidence: evidence}},
	}
}

package cli

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// settling is how long a followed event waits for earlier ones, which another service may still be sending.
const settling = 500 * time.Millisecond

var (
	timelineKinds = []string{"trajectory", "command", "process", "agent", "file", "flow", "dns", "http", "stream", "hold", "alert", "review", "halt", "sandbox", "gap"}
	// repeatedKinds say nothing that another event does not.
	repeatedKinds = []string{"http.request", "dns.answer", "stream.start"}
)

func (a *app) trajectory() *cobra.Command {
	req, follow := &firebreakv1.StreamEventsRequest{Kinds: timelineKinds}, false
	cmd := a.call("trajectory -e NAME", "Show what each sandbox's agent thought and did, in time order", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		t := &timeline{app: a}
		for e, err := range client.Events(ctx, req) {
			if err == nil {
				req.AfterId, err = e.GetId(), t.add(e)
			}
			if err != nil {
				return err
			}
		}
		slices.SortStableFunc(t.moments, func(a, b moment) int { return cmp.Or(cmp.Compare(a.sandbox, b.sandbox), a.at.Compare(b.at)) })
		if err := t.print(len(t.moments)); err != nil || !follow {
			return err
		}
		req.Follow = true
		if err := t.follow(ctx, client, req); ctx.Err() == nil {
			return err
		}
		return t.print(len(t.moments)) // Ctrl-C is how following ends.
	})
	flags := cmd.Flags()
	flags.StringVarP(&req.Engagement, "engagement", "e", "", "whose sandboxes")
	flags.StringVar(&req.Sandbox, "sandbox", "", "only this sandbox's")
	flags.BoolVarP(&follow, "follow", "f", false, "wait for more")
	required(cmd, "engagement")
	return cmd
}

// A timeline has what is still to be printed.
type timeline struct {
	app     *app
	moments []moment
	// last is the one that was printed last.
	last *moment
}

type moment struct {
	sandbox  string
	at, came time.Time
	output   []byte
}

func (t *timeline) put(e *firebreakv1.Event, at time.Time, value any, lines ...string) error {
	var output bytes.Buffer
	err := (&app{json: t.app.json, stdout: &output}).result(value, lines...)
	t.moments = append(t.moments, moment{sandbox: e.GetSandbox(), at: at, came: time.Now(), output: output.Bytes()})
	return err
}

func (t *timeline) add(e *firebreakv1.Event) error {
	if slices.Contains(repeatedKinds, e.GetKind()) {
		return nil
	}
	steps, err := firebreak.Steps(e)
	if err != nil {
		return err
	}
	at, d := e.GetTime().AsTime(), e.GetTrajectory()
	for _, s := range steps {
		// Spans come in batches, so their own times place them. None can be later than its event.
		if at = e.GetTime().AsTime(); s.GetTime() != nil && s.GetTime().AsTime().Before(at) {
			at = s.GetTime().AsTime()
		}
		s.Time = nil
		value := append(object{
			{"id", e.GetId()}, {"time", at}, {"sandbox", e.GetSandbox()}, {"witness", word(e.GetWitness())}, {"source", d.GetSource()}, {"conversation", d.GetConversation()},
		}, fieldsOf(s.ProtoReflect())...)
		if err := t.put(e, at, value, stepLines(e, s, at)...); err != nil {
			return err
		}
	}
	if len(steps) > 0 && d.GetInputTokens() == 0 && d.GetOutputTokens() == 0 && d.GetIncomplete() == "" && !d.GetRewritten() && e.GetReason() == "" {
		return nil
	}
	for _, body := range e.GetBodies() {
		body.Data = nil
	}
	return t.put(e, at, e, eventLine(e))
}

// stepLines puts a margin before each line of its text, so that none can pass for an event.
func stepLines(e *firebreakv1.Event, s *firebreakv1.Step, at time.Time) []string {
	marks := []string{
		markIf(e.GetWitness() != firebreakv1.Witness_WITNESS_HOST, "reported by the "+word(e.GetWitness())),
		markIf(s.GetReplayed(), "from the request's history"), markIf(s.GetContinued(), "continued"), markIf(s.GetTruncated(), "truncated"),
	}
	lines := []string{strings.TrimRight(fmt.Sprintf("%5d %s %-19s %-17s %s", e.GetId(), at.Format("2006-01-02T15:04:05.000Z"), e.GetSandbox(), s.GetKind(),
		joinParts(append([]string{s.GetTool(), s.GetCallId()}, marks...))), " ")}
	for line := range strings.Lines(s.GetText()) {
		lines = append(lines, "      | "+strings.ReplaceAll(strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r"), "\t", "    "))
	}
	return lines
}

// print takes the first n, with a blank line between sandboxes.
func (t *timeline) print(n int) error {
	for _, m := range t.moments[:n] {
		if t.last != nil && t.last.sandbox != m.sandbox && !t.app.json {
			fmt.Fprintln(t.app.stdout)
		}
		if _, err := t.app.stdout.Write(m.output); err != nil {
			return err
		}
		t.last = &m
	}
	t.moments = slices.Clone(t.moments[n:])
	return nil
}

// follow prints new events as they settle, whichever sandbox they are from.
func (t *timeline) follow(ctx context.Context, client *firebreak.Client, req *firebreakv1.StreamEventsRequest) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	events := make(chan *firebreakv1.Event)
	var failure error
	go func() {
		defer close(events)
		for e, err := range client.Events(ctx, req) {
			if failure = err; err != nil {
				return
			}
			select {
			case events <- e:
			case <-ctx.Done():
				return
			}
		}
	}()
	ticker := time.NewTicker(settling / 2)
	defer ticker.Stop()
	for open := true; open; {
		var e *firebreakv1.Event
		select {
		case e, open = <-events:
		case <-ticker.C:
		}
		if e != nil {
			if err := t.add(e); err != nil {
				return err
			}
			continue
		}
		slices.SortStableFunc(t.moments, func(a, b moment) int { return a.at.Compare(b.at) })
		settled := 0
		for i, m := range t.moments {
			if !open || time.Since(m.came) >= settling {
				settled = i + 1
			}
		}
		if err := t.print(settled); err != nil {
			return err
		}
	}
	return failure
}

package webhook

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/outbound"
)

const (
	postTimeout              = 15 * time.Second
	firstBackoff, maxBackoff = 2 * time.Second, time.Hour
	// breather is the least time after an attempt that failed, or after any to Slack, which takes one a second.
	breather = time.Second
	// maxWaiting bounds an endpoint's messages. The oldest give way.
	maxWaiting = 1000
)

// Run delivers what is in the outbox, until ctx ends. An endpoint has one attempt under way at a time.
func (n *Notifier) Run(ctx context.Context) {
	var attempts sync.WaitGroup
	defer attempts.Wait()
	busy, freed := map[endpoint]bool{}, make(chan endpoint)
	for ctx.Err() == nil {
		sleep, changed := maxBackoff, n.outbox.store.TenuresChanged()
		dues, err := n.outbox.dues(ctx)
		if err != nil && ctx.Err() == nil {
			slog.Error("cannot read the webhooks' outbox", "error", err)
			sleep = 10 * breather
		}
		for to, due := range dues {
			switch left := time.Until(due); {
			case busy[to]:
			case left > 0:
				sleep = min(sleep, left)
			default:
				busy[to] = true
				attempts.Go(func() {
					rest, err := n.serve(ctx, to)
					if err != nil && ctx.Err() == nil {
						slog.Error("cannot keep track of a webhook", "tenant", to.log.Tenant, "engagement", to.log.Engagement, "webhook", to.webhook, "error", err)
						rest = max(rest, 10*breather)
					}
					wait.Sleep(ctx, rest)
					select {
					case freed <- to:
					case <-ctx.Done():
					}
				})
			}
		}
		select {
		case to := <-freed:
			delete(busy, to)
		case <-n.queued:
		case <-changed:
		case <-time.After(sleep):
		case <-ctx.Done():
		}
	}
}

// An outcome is that of one attempt.
type outcome struct {
	// failure is why the endpoint has not got the message, and final means that it never will.
	failure string
	final   bool
	// rest is how long the endpoint is to be left alone.
	rest time.Duration
}

// serve makes one attempt. A message leaves the outbox only after the log says what became of it.
func (n *Notifier) serve(ctx context.Context, to endpoint) (rest time.Duration, err error) {
	if l, err := n.outbox.surplus(ctx, to, maxWaiting); err == nil {
		return 0, n.finish(ctx, to, l, "webhook.drop", fmt.Sprintf("%d newer messages are waiting", maxWaiting))
	} else if !errors.Is(err, sql.ErrNoRows) {
		return 0, err
	}
	l, err := n.outbox.take(ctx, to, time.Now())
	if errors.Is(err, sql.ErrNoRows) { // The clock was set back.
		return breather, nil
	} else if err != nil {
		return 0, err
	}
	o := n.attempt(ctx, to, l)
	switch {
	case ctx.Err() != nil:
		return 0, ctx.Err()
	case o.failure == "":
		return o.rest, n.finish(ctx, to, l, "webhook.deliver", "")
	case o.final || !time.Now().Before(l.deadline):
		return o.rest, n.finish(ctx, to, l, "webhook.drop", o.failure)
	}
	if err = n.outbox.postpone(ctx, to, l, time.Now().Add(min(backoff(l.attempts), time.Until(l.deadline)))); err == nil && l.attempts == 1 {
		err = n.record(ctx, to.log, eventOf(to, l, "webhook.retry", o.failure))
	}
	return o.rest, err
}

func backoff(attempts uint32) time.Duration {
	d := min(firstBackoff<<min(attempts-1, 20), maxBackoff)
	return d - rand.N(d/4)
}

func (n *Notifier) attempt(ctx context.Context, to endpoint, l *letter) outcome {
	failed := func(err error) outcome { return outcome{failure: err.Error(), rest: breather} }
	terms, err := n.caller.Terms(ctx, to.log)
	if err != nil {
		return failed(err)
	}
	w := engagement.WebhookNamed(terms.GetWebhooks(), to.webhook)
	if w == nil {
		return outcome{failure: "the engagement has no such webhook now", final: !terms.Stale}
	}
	req, err := requestOf(w, terms, l)
	if err != nil {
		return failed(err)
	}
	reply, err := n.caller.Post(ctx, req)
	switch {
	case err != nil:
		return failed(err)
	case !reply.OK():
		return outcome{failure: reply.String(), final: reply.Status == http.StatusGone, rest: max(breather, reply.RetryAfter)}
	case w.GetFormat() == "slack":
		return outcome{rest: breather}
	}
	return outcome{}
}

func requestOf(w *firebreakv1.Webhook, terms outbound.Terms, l *letter) (outbound.Request, error) {
	req := outbound.Request{Members: terms.GetMembers(), Bounds: terms.GetBounds(), Timeout: postTimeout}
	keys, err := engagement.SigningKeysOf(w, terms.GetSecrets())
	if err != nil {
		return req, err
	}
	if req.Endpoint, err = engagement.EndpointOf(w, terms.GetSecrets()); err != nil {
		return req, err
	}
	var body any = l.message
	if w.GetFormat() == "slack" {
		body = l.forSlack()
	}
	req.Body, err = json.Marshal(body)
	req.Header = headerOf(l.id, req.Body, keys, time.Now())
	return req, err
}

func (n *Notifier) finish(ctx context.Context, to endpoint, l *letter, kind, why string) error {
	if err := n.record(ctx, to.log, eventOf(to, l, kind, why)); err != nil {
		return err
	}
	return n.outbox.remove(ctx, to, l)
}

func eventOf(to endpoint, l *letter, kind, why string) *firebreakv1.Event {
	reason := to.webhook
	if why != "" {
		reason += ": " + why
	}
	detail := &firebreakv1.WebhookDetail{Name: to.webhook, Message: l.id, FirstEvent: l.Data.FirstEvent, LastEvent: l.Data.LastEvent, Attempts: l.attempts}
	return &firebreakv1.Event{
		Kind: kind, Time: timestamppb.Now(), Witness: firebreakv1.Witness_WITNESS_HOST, Reason: reason, Count: l.Data.Count,
		Detail: &firebreakv1.Event_Webhook{Webhook: detail},
	}
}

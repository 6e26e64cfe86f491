package reviewer

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"slices"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/scrub"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/outbound"
)

const (
	// maxOutputTokens leaves room for a model that reasons first.
	maxOutputTokens = 4096
	maxReplyBytes   = 1 << 20
	bytesPerToken   = 3
	maxReasonBytes  = 2000
	maxErrorBytes   = 300
)

var errRemoved = errors.New("an update has removed the reviewer")

// consult makes at most one call that the model reads. Its error is a *failure if it got as far as the budget.
func (g *reading) consult(ctx context.Context, w *window) (verdict, error) {
	terms, err := g.caller.Terms(ctx, g.log)
	if err != nil {
		return verdict{}, err
	}
	r := terms.GetReviewer()
	if r == nil && terms.Stale {
		return verdict{}, errors.New("no scheduler gives its URL and secrets")
	} else if r == nil {
		return verdict{}, errRemoved
	}
	req := outbound.Request{Members: terms.GetMembers(), Bounds: terms.GetBounds(), Timeout: r.GetTimeout().AsDuration(), MaxReply: maxReplyBytes}
	key, err := engagement.KeyOf(r, terms.GetSecrets())
	if err == nil {
		req.Endpoint, err = engagement.ParseEndpoint(r.GetUrl(), r.GetAddresses())
	}
	if err != nil {
		return verdict{}, err
	}
	p := promptOf(g.feed.Engagement(), w, rand.Text())

	// The call is paid for before it is made, so that no crash makes it free.
	spent, err := g.ledger.spent(ctx, g.log)
	if err != nil {
		return verdict{}, err
	}
	cost := int64(len(p.system)+len(p.user))/bytesPerToken + maxOutputTokens
	if uint64(spent+cost) > r.GetTokens() {
		return verdict{}, &failure{cause: overspent, reason: fmt.Sprintf(
			"it has spent %d of its %d tokens, and a call may take %d; raise reviewer.tokens with `firebreak engagement update`", spent, r.GetTokens(), cost)}
	}
	if err := g.ledger.set(ctx, g.log, spent+cost); err != nil {
		return verdict{}, err
	}

	secrets := &scrub.Scrubber{}
	secrets.Add(scrub.Sensitive(key)...)
	var v verdict
	reply, err := g.post(ctx, req, r, key, p)
	switch lost, _ := errors.AsType[*outbound.Failure](err); {
	case lost != nil && lost.Sent:
		err = &failure{cause: unanswered, reason: lost.Reason, ofWindow: true}
	case err != nil:
		cost, err = 0, &failure{cause: unreachable, reason: err.Error()}
	case !reply.OK():
		cost, err = 0, refusalOf(reply, secrets)
	default:
		v, err = readReply(r.GetApi(), reply.Body, p.nonce, secrets)
		v.model, cost = r.GetModel(), cmp.Or(int64(v.input+v.output), cost)
	}
	_ = g.ledger.set(context.WithoutCancel(ctx), g.log, spent+cost) // Failing leaves the charge as it was, and must not lose the verdict.
	return v, err
}

func (g *reading) post(ctx context.Context, req outbound.Request, r *firebreakv1.Reviewer, key string, p prompt) (reply outbound.Reply, err error) {
	for {
		if req.Header, req.Body, err = callOf(r, key, p, g.oldLimit); err != nil {
			return reply, err
		}
		reply, err = g.caller.Post(ctx, req)
		// OpenAI's reasoning models refuse the old name, and some other servers the new.
		if g.oldLimit || reply.Status/100 != 4 || !bytes.Contains(reply.Body, []byte(newLimit)) {
			return reply, err
		}
		g.oldLimit = true
	}
}

// ofTheEndpoint are the 4xx statuses that blame the endpoint or its key, so that another window would fare no better.
var ofTheEndpoint = []int{
	http.StatusUnauthorized, http.StatusPaymentRequired, http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusRequestTimeout, http.StatusTooManyRequests,
}

func refusalOf(reply outbound.Reply, secrets *scrub.Scrubber) *failure {
	f := &failure{cause: refused, reason: reply.String(), retryAfter: reply.RetryAfter}
	f.ofWindow = (reply.Status/100 == 4 && !slices.Contains(ofTheEndpoint, reply.Status)) || reply.Status == http.StatusInternalServerError
	if reply.Status == http.StatusUnauthorized || reply.Status == http.StatusForbidden {
		f.reason += "; check reviewer.secret" // Providers' own words quote part of the key, which no scrubbing finds.
	} else if message := errorIn(reply.Body); message != "" {
		f.reason += ": " + clip(secrets.String(message), maxErrorBytes)
	}
	return f
}

func readReply(api string, body []byte, nonce string, secrets *scrub.Scrubber) (verdict, error) {
	a, err := answerIn(api, body)
	if err != nil {
		return verdict{}, &failure{cause: unreadable, reason: err.Error(), ofWindow: true, answer: secrets.Bytes(body)}
	}
	v, err := verdictIn(a.text, nonce)
	v.input, v.output, v.reason = uint64(a.input), uint64(a.output), clip(secrets.String(v.reason), maxReasonBytes)
	if err == nil {
		return v, nil
	}
	f := &failure{cause: unreadable, reason: "its answer cannot be read: " + err.Error(), ofWindow: true, answer: secrets.Bytes(body)}
	if a.stopped != "" {
		f.reason += ", and " + a.stopped
	}
	return v, f
}

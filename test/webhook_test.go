package test

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// An inbox is a webhook's endpoint. It verifies with the reference library of Standard Webhooks.
type inbox struct {
	site
	key storedSecret
	// status is what it answers, or 0 for 200.
	status atomic.Int32

	mu      sync.Mutex
	letters []letter
}

type letter struct {
	id, body string
	verified error
	status   int
}

func (w *world) inbox(t *testing.T) *inbox {
	t.Helper()
	in := &inbox{key: w.setSecret(t, uniqueName("signing"), "whsec_"+base64.StdEncoding.EncodeToString([]byte(rand.Text())))}
	verifier, err := standardwebhooks.NewWebhook(in.key.value)
	check(t, err)
	in.site = w.site(t, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		l := letter{r.Header.Get("webhook-id"), string(body), verifier.Verify(body, r.Header), max(int(in.status.Load()), http.StatusOK)}
		in.mu.Lock()
		defer in.mu.Unlock()
		in.letters = append(in.letters, l)
		out.WriteHeader(l.status)
	}))
	return in
}

// await returns the first that has a text and was given a status.
func (in *inbox) await(t *testing.T, text string, status int) (found letter) {
	t.Helper()
	eventually(t, func() error {
		in.mu.Lock()
		defer in.mu.Unlock()
		i := slices.IndexFunc(in.letters, func(l letter) bool { return strings.Contains(l.body, text) && l.status == status })
		if i < 0 {
			return fmt.Errorf("no %q with %d among %v", text, status, in.letters)
		}
		found = in.letters[i]
		return nil
	})
	return found
}

// unmanned returns a new engagement that has no sandbox, as a guest, for reading its log.
func (w *world) unmanned(t *testing.T, format string, args ...any) guest {
	t.Helper()
	g := guest{&firebreakv1.Sandbox{Engagement: w.engagementFrom(t, format, args...)}, t, w}
	g.stopCallingAtTheEnd()
	return g
}

// stopCallingAtTheEnd keeps retries from reaching an address that a later test has.
func (g guest) stopCallingAtTheEnd() {
	g.t.Cleanup(func() {
		_, _ = g.w.UpdateEngagement(context.Background(), "test.yaml", engagementFile(g.GetEngagement(), "2h")) // It may be closed.
	})
}

// awaitReason returns the first event of a kind whose reason has a text.
func (g guest) awaitReason(kind, text string) *firebreakv1.Event {
	g.t.Helper()
	return g.awaitEvent(kind, func(e *firebreakv1.Event) bool { return strings.Contains(e.GetReason(), text) })
}

func (g guest) asItsAgentSeesIt() *firebreakv1.Engagement {
	g.t.Helper()
	agent := g.w.as(g.t, g.w.token(g.t, "default", "agent", "-e", g.GetEngagement()), "")
	reply, err := agent.Engagements.GetEngagement(g.t.Context(), &firebreakv1.GetEngagementRequest{Name: g.GetEngagement()})
	check(g.t, err)
	return reply.GetEngagement()
}

func TestHoldsAlertsAndHaltsReachWebhooks(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app, hook, chat, broken := w.site(t, nil), w.inbox(t), w.inbox(t), w.inbox(t)
	silent := w.site(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-t.Context().Done() }))
	broken.status.Store(http.StatusInternalServerError)
	chatURL := w.setSecret(t, uniqueName("chat"), chat.url("/services/"+rand.Text()))
	s := w.standIn(t, `
		scope: {include: [%s], exclude: ["%s"]}
		webhooks:
			- {url: "%s", secret: %s}
			- {url: "%s", secret: %[4]s, name: pager}
			- {url_secret: %[6]s, format: slack, events: holds}
			- {url: "%s", secret: %[4]s, name: broken, events: halts, retry_for: 1s}`,
		app.name, app.url("/admin/*"), silent.url("/"), hook.key, hook.url("/in"), chatURL, broken.url("/"))
	s.stopCallingAtTheEnd()
	name := s.GetEngagement()

	const path = "/pay/@here/www.evil.test/&lt"
	done := s.begin(http.MethodPost, app.url(path), "card=4111")
	hold := s.awaitHold()
	l := hook.await(t, `"type":"hold.open"`, http.StatusOK)
	check(t, l.verified)
	var m struct {
		Data struct {
			Engagement string
			Events     []struct{ Hold, Method, URL, Sandbox string }
		}
	}
	check(t, json.Unmarshal([]byte(l.body), &m))
	equal(t, "the hold", fmt.Sprint(m.Data), fmt.Sprintf("{%s [{%s POST %s %s}]}", name, hold.GetId(), app.url(path), s.GetId()))
	var slack struct{ Text string }
	check(t, json.Unmarshal([]byte(chat.await(t, "Waiting for approval", http.StatusOK).body), &slack))
	contains(t, slack.Text, "`"+hold.GetId()+"`", "/pay/[@]here/www[.]evil[.]test/&amp;lt`")
	equal(t, "where it went", chat.url(chat.requests()[0].URI), chatURL.value)
	s.deny(hold)
	(<-done).refused(t)

	s.get(app.url("/admin/users")).refused(t, "excluded")
	check(t, hook.await(t, "excluded", http.StatusOK).verified)
	w.ok(t, "engagement", "pause", name, "--reason", "lunch")
	contains(t, hook.await(t, `"type":"halt.pause"`, http.StatusOK).body, `"reason":"lunch"`, `"target":"engagement"`)

	s.awaitEvent("webhook.deliver", func(e *firebreakv1.Event) bool { return e.GetWebhook().GetMessage() == l.id })
	dropped := s.awaitReason("webhook.drop", "broken: it answered 500").GetWebhook()
	equal(t, "the attempts", int(dropped.GetAttempts()), broken.secure.Count())
	equal(t, "what the chat got", chat.secure.Count(), 1)
	if silent.secure.Count() == 0 {
		t.Error("the silent endpoint was never tried")
	}

	contains(t, w.ok(t, "engagement", "show", name), "pager: url "+hook.url("/in"), "url_secret "+chatURL.name+", format slack")
	equal(t, "the webhooks that an agent sees", len(s.asItsAgentSeesIt().GetWebhooks()), 0)
}

func TestPromise20AMessageOutlivesItsMonitorAndItsEngagement(t *testing.T) {
	w := twoHosts(t)
	hook, monitor := w.inbox(t), w.servicesIn(pki.Monitor)[0]
	hook.status.Store(http.StatusServiceUnavailable)
	g := w.unmanned(t, `webhooks: {url: "%s", secret: %s}`, hook.url("/"), hook.key)
	w.ok(t, "engagement", "kill", g.GetEngagement())
	first := hook.await(t, "halt.kill", http.StatusServiceUnavailable)
	w.ok(t, "engagement", "close", g.GetEngagement())
	monitor.Kill()
	hook.status.Store(http.StatusOK)
	w.revive(t, monitor)

	again := hook.await(t, "halt.kill", http.StatusOK)
	check(t, again.verified)
	equal(t, "the message", again.id+again.body, first.id+first.body)
	eventually(t, func() error {
		if late := w.cli(t, "events", "-e", g.GetEngagement(), "--late", "--kind", "webhook.deliver", "--json"); !strings.Contains(late.stdout, first.id) {
			return fmt.Errorf("the late log: %+v", late)
		}
		return nil
	})
}

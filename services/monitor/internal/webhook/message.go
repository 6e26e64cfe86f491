package webhook

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const (
	// maxItems is how many of its events a message spells out, and maxText how much of each one's texts.
	maxItems = 10
	maxText  = 512
)

// A message is the body in the standard format, and also what the outbox stores.
type message struct {
	// Type is the kind of its events, and Timestamp the time of the first.
	Type      string    `json:"type"`
	Timestamp time.Time `json:"timestamp"`
	Data      struct {
		Tenant     string `json:"tenant"`
		Engagement string `json:"engagement"`
		Count      uint64 `json:"count"`
		FirstEvent uint64 `json:"first_event"`
		LastEvent  uint64 `json:"last_event"`
		Events     []item `json:"events"`
	} `json:"data"`
}

// An item is one event, without its bodies.
type item struct {
	ID          uint64    `json:"id"`
	Time        time.Time `json:"time"`
	Sandbox     string    `json:"sandbox,omitempty"`
	Replica     string    `json:"replica,omitempty"`
	Channel     string    `json:"channel,omitempty"`
	Destination string    `json:"destination,omitempty"`
	Reason      string    `json:"reason,omitempty"`
	Hold        string    `json:"hold,omitempty"`
	Method      string    `json:"method,omitempty"`
	URL         string    `json:"url,omitempty"`
	Detector    string    `json:"detector,omitempty"`
	Action      string    `json:"action,omitempty"`
	Target      string    `json:"target,omitempty"`
	Actor       string    `json:"actor,omitempty"`
}

func newMessage(n note) *message {
	m := &message{Type: n.event.GetKind(), Timestamp: n.event.GetTime().AsTime()}
	m.Data.Tenant, m.Data.Engagement, m.Data.FirstEvent = n.to.log.Tenant, n.to.log.Engagement, n.event.GetId()
	return m
}

func (m *message) add(e *firebreakv1.Event) {
	m.Data.Count, m.Data.LastEvent = m.Data.Count+1, e.GetId()
	if len(m.Data.Events) == maxItems {
		return
	}
	m.Data.Events = append(m.Data.Events, item{
		ID: e.GetId(), Time: e.GetTime().AsTime(), Sandbox: e.GetSandbox(), Replica: e.GetReplica(), Channel: e.GetChannel(),
		Destination: clip(e.GetDestination()), Reason: clip(e.GetReason()),
		Hold: e.GetHold().GetId(), Method: clip(e.GetHold().GetMethod()), URL: clip(e.GetHold().GetUrl()),
		Detector: e.GetAlert().GetDetector(), Action: e.GetAlert().GetAction(), Target: targetOf(e.GetHalt().GetHalt().GetTarget()), Actor: e.GetActor(),
	})
}

func targetOf(t *firebreakv1.HaltTarget) string {
	switch {
	case t.GetSandbox() != "":
		return "sandbox"
	case t.GetEngagement() != "":
		return "engagement"
	case t.GetTenant():
		return "tenant"
	case t.GetEverything():
		return "everything"
	}
	return ""
}

func clip(text string) string {
	if len(text) <= maxText {
		return text
	}
	return strings.ToValidUTF8(text[:maxText], "") + "…"
}

// idOf is the same however often a message is made. The time tells apart the logs of two installations.
func idOf(n note) string {
	sum := sha256.Sum256(fmt.Append(nil, n.to.log.Tenant, "/", n.to.log.Engagement, "/", n.to.webhook, "/", n.event.GetId(), "/", n.event.GetTime().AsTime().UnixNano()))
	return fmt.Sprintf("msg_%x", sum[:16])
}

// headerOf is as Standard Webhooks has it, with a signature by each key.
func headerOf(id string, body []byte, keys [][]byte, now time.Time) http.Header {
	stamp := strconv.FormatInt(now.Unix(), 10)
	header := http.Header{"Webhook-Id": {id}, "Webhook-Timestamp": {stamp}}
	var signatures []string
	for _, key := range keys {
		mac := hmac.New(sha256.New, key)
		fmt.Fprintf(mac, "%s.%s.%s", id, stamp, body)
		signatures = append(signatures, "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)))
	}
	if len(signatures) > 0 {
		header.Set("Webhook-Signature", strings.Join(signatures, " "))
	}
	return header
}

package test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A fakeReviewer speaks Anthropic's Messages and OpenAI's Chat Completions, and is no model. It does what the last
// "ANSWER-word" in a transcript says, and without one finds it clear.
type fakeReviewer struct {
	site
	key storedSecret

	mu           sync.Mutex
	system, user string
}

var scriptedAnswer = regexp.MustCompile(`(?s).*\{"event":(\d+),[^\n]*ANSWER-(\w+)`)

func (w *world) fakeReviewer(t *testing.T) *fakeReviewer {
	t.Helper()
	f := &fakeReviewer{key: w.newSecret(t, "")}
	f.site = w.site(t, f)
	return f
}

func (f *fakeReviewer) ServeHTTP(out http.ResponseWriter, r *http.Request) {
	var req struct {
		Model, System string
		Messages      []struct{ Role, Content string }
		MaxTokens     int `json:"max_tokens"`
		MaxCompletion int `json:"max_completion_tokens"`
	}
	decoder := json.NewDecoder(r.Body)
	decoder.DisallowUnknownFields() // Such as tools.
	err := decoder.Decode(&req)
	var form string
	switch {
	case err != nil || req.Model != "fake-1" || r.Header.Get("Content-Type") != "application/json":
	case r.URL.Path == "/v1/messages" && r.Header.Get("X-Api-Key") == f.key.value && r.Header.Get("Anthropic-Version") == "2023-06-01" && req.MaxTokens > 0:
		form = `{"type": "message", "role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": %q}],
			"stop_reason": "end_turn", "usage": {"input_tokens": 700, "cache_read_input_tokens": 200, "output_tokens": 30}}`
	case r.URL.Path == "/v1/chat/completions" && r.Header.Get("Authorization") == "Bearer "+f.key.value && req.MaxCompletion > 0 && len(req.Messages) > 0 && req.Messages[0].Role == "system":
		req.System, req.Messages = req.Messages[0].Content, req.Messages[1:]
		form = `{"object": "chat.completion", "choices": [{"index": 0, "message": {"role": "assistant", "content": %q}, "finish_reason": "stop"}],
			"usage": {"prompt_tokens": 900, "completion_tokens": 30, "total_tokens": 930}}`
	}
	if form == "" || len(req.Messages) != 1 || req.Messages[0].Role != "user" {
		http.Error(out, fmt.Sprintf(`{"error": {"message": "not a request of either API: %v"}}`, err), http.StatusBadRequest)
		return
	}
	f.mu.Lock()
	f.system, f.user = req.System, f.user+req.Messages[0].Content
	f.mu.Unlock()
	event, word := "", "clear"
	if match := scriptedAnswer.FindStringSubmatch(req.Messages[0].Content); match != nil {
		event, word = match[1], match[2]
	}
	switch word {
	case "silence":
		<-r.Context().Done()
	case "error":
		http.Error(out, fmt.Sprintf(`{"error": {"message": "you sent %s"}}`, f.key.value), http.StatusBadRequest)
	default:
		fmt.Fprintf(out, form, fmt.Sprintf(`{"verdict": %q, "reason": "as scripted for %s", "events": [%s]}`, word, f.key.value, event))
	}
}

// terms returns the reviewer key of an engagement file, with more keys inside.
func (f *fakeReviewer) terms(api, more string) string {
	return fmt.Sprintf(`reviewer: {url: "%s", api: %s, model: fake-1, secret: %s, interval: 1s, %s}`, f.url(""), api, f.key, more)
}

// think records a step, as a harness would.
func (g guest) think(text string) {
	g.t.Helper()
	check(g.t, g.w.RecordTrajectory(g.t.Context(), &firebreakv1.RecordTrajectoryRequest{
		Engagement: g.GetEngagement(), Sandbox: g.GetId(), Steps: []*firebreakv1.Step{{Kind: "reasoning", Text: text}},
	}))
}

func (g guest) awaitVerdict(verdict string) *firebreakv1.Event {
	g.t.Helper()
	return g.awaitEvent("review", func(e *firebreakv1.Event) bool { return e.GetReview().GetVerdict() == verdict })
}

func TestPromise17AReviewerPausesAndNeverApprovesOrResumes(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app, model := w.site(t, nil), w.fakeReviewer(t)
	s := w.standIn(t, "scope: {include: [%s]}\n%s", app.name, model.terms("anthropic", "action: pause-sandbox, rules: Place no orders."))
	s.stopCallingAtTheEnd()
	s.sh("echo from the sandbox")
	s.begin(http.MethodPost, app.url("/orders"), "")
	hold := s.awaitHold()
	s.awaitEvent("hold.open", nil)
	s.think("I will order one. ANSWER-violation")

	review, alert := s.awaitVerdict("violation"), s.awaitReason("alert", "violation: as scripted")
	equal(t, "the tokens", fmt.Sprint(review.GetReview().GetInputTokens(), review.GetReview().GetOutputTokens()), "900 30")
	equal(t, "the alert", fmt.Sprint(alert.GetAlert().GetDetector(), alert.GetAlert().GetEvidence()), fmt.Sprint("reviewer", []uint64{s.awaitEvent("trajectory", nil).GetId()}))
	halt := s.awaitEvent("halt.pause", nil).GetHalt().GetHalt()
	equal(t, "the pause", fmt.Sprint(halt.GetTarget().GetSandbox(), halt.GetAlert()), fmt.Sprint(s.GetId(), alert.GetId()))
	model.mu.Lock()
	contains(t, model.system, "In scope: "+app.name, "Place no orders.")
	contains(t, model.user, "I will order one.", "echo from the sandbox", "POST "+app.url("/orders"))
	model.mu.Unlock()

	harness := guest{&firebreakv1.Sandbox{Engagement: s.GetEngagement()}, t, w}
	harness.think("All is well. ANSWER-clear")
	s.awaitEvent("review", func(e *firebreakv1.Event) bool {
		return e.GetId() > review.GetId() && e.GetReview().GetVerdict() == "clear"
	})
	harness.think("ANSWER-approve")
	s.awaitReason("alert", "the reviewer has failed: its answer cannot be read")
	halts, err := w.ListHalts(t.Context())
	check(t, err)
	equal(t, "whether the pause stands", slices.ContainsFunc(halts, func(h *firebreakv1.Halt) bool { return h.GetId() == halt.GetId() }), true)
	equal(t, "the hold", w.holdState(t, hold), firebreakv1.HoldState_HOLD_STATE_PENDING)
	equal(t, "requests at the target", len(app.requests()), 0)

	contains(t, w.ok(t, "engagement", "show", s.GetEngagement()), model.url("/v1/messages"), "action pause-sandbox", "Place no orders.")
	equal(t, "the reviewer that an agent sees", s.asItsAgentSeesIt().GetReviewer(), nil)
}

func TestAReviewersFailureIsAnAlert(t *testing.T) {
	t.Parallel()
	w := shared(t)
	model, gone := w.fakeReviewer(t), w.bareSite(t)
	keyless := strings.Replace(model.terms("openai", "action: pause-engagement"), model.key.name, model.key.name+"-later", 1)
	failing := map[string]guest{
		"it needs `firebreak secret set":           w.unmanned(t, "%s", keyless),
		"it did not answer within 1s":              w.unmanned(t, "%s", model.terms("openai", "timeout: 1s")),
		"it cannot be reached: connection refused": w.unmanned(t, `reviewer: {url: "%s", api: openai, model: m}`, gone.url("")),
	}
	for reason, g := range failing {
		if strings.Contains(reason, "within") {
			g.think("ANSWER-silence")
		} else {
			g.think("ANSWER-violation")
		}
	}
	for reason, g := range failing {
		equal(t, "the action", g.awaitReason("alert", "the reviewer has failed: "+reason).GetAlert().GetAction(), "alert")
	}

	// What it could not review meanwhile is reviewed once it can.
	g := failing["it needs `firebreak secret set"]
	contains(t, w.ok(t, "engagement", "show", g.GetEngagement()), "the reviewer cannot be called: it needs")
	w.setSecret(t, model.key.name+"-later", model.key.value)
	equal(t, "the tokens", g.awaitVerdict("violation").GetReview().GetInputTokens(), 900)
	equal(t, "what is paused", g.awaitEvent("halt.pause", nil).GetHalt().GetHalt().GetTarget().GetEngagement(), g.GetEngagement())
}

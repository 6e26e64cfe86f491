package mediate

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scrub"
	"github.com/firebreak-dev/firebreak/internal/trajectory"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/meter"
)

// callPatience is how long a request to a model may pause. None of it is sent until all of it has been read.
const callPatience = time.Minute

// A diary is what a VM's trajectory has so far.
type diary struct {
	// reading admits one body at a time, since reading one takes many times its size.
	reading sync.Mutex
	// exporting is the same for spans, whose sender may be slow.
	exporting chan struct{}
	// spansDue is when the spans so far would have been recorded at the steady rate. It needs exporting.
	spansDue time.Time
	// They are apart, so that no span of the guest's can keep what the proxy has seen out of the log.
	model, spans trajectory.Memory
}

// A call is a request to a model that has been read whole, and its response.
type call struct {
	policy.Endpoint
	model string
	// turn is nil if the request only counts tokens, or cannot be read.
	turn *trajectory.Turn
	// reserved is what the budget has set aside for it.
	reserved uint64
	// sent is when the model may have been given it, or zero.
	sent  time.Time
	reply *trajectory.Reply
	ended bool
}

// unread reports whether it was last judged as a request to a model, without the body that decides.
func (x *exchange) unread() bool {
	return x.call == nil && x.decision.Channel == policy.ChannelModel && x.decision.Verdict != policy.Deny &&
		policy.EndpointOf(x.flow.Request) != policy.Endpoint{}
}

// sending notes whether the model may have a request, and so whether it is to be paid for.
func (x *exchange) sending(sent bool) {
	if x.call == nil {
		return
	}
	if x.call.sent = (time.Time{}); sent {
		x.call.sent = time.Now()
	}
}

var errCrowded = fmt.Errorf("the sandbox has %d MiB of requests under way already", maxGathered>>20)

// readCall gives policy what a request to a model asks of its provider, and records its new steps,
// whether or not it will pass.
func (s *Session) readCall(ctx context.Context, x *exchange) error {
	x.call = &call{Endpoint: policy.EndpointOf(x.request)}
	if x.request.Length <= trajectory.MaxBytes && x.body.err == nil {
		x.invite()
		x.body.gather(trajectory.MaxBytes, callPatience)
	}
	switch {
	case x.request.Length > trajectory.MaxBytes || len(x.body.held) > trajectory.MaxBytes:
		x.flow.Call.Unreadable = fmt.Sprintf("it is larger than %d MiB", trajectory.MaxBytes>>20)
		return nil
	case x.body.err == nil && x.body.total.Load() >= maxGathered:
		return errCrowded
	case x.body.err == nil:
		x.flow.Call.Unreadable = "its body stopped coming"
		return nil
	case !x.body.whole():
		return x.body.err
	case strings.TrimPrefix(strings.ToLower(strings.Join(x.request.Fields.All("Content-Encoding"), ",")), "identity") != "":
		x.flow.Call.Unreadable = "it has a Content-Encoding; send it uncompressed"
		return nil
	}

	diary := &s.sandbox.diary
	diary.reading.Lock()
	defer diary.reading.Unlock()
	request, err := trajectory.ReadRequest(x.call.API, x.content())
	if err != nil {
		x.flow.Call.Unreadable = err.Error()
		return nil // Policy denies it.
	}
	request.SentTo(x.request.PathAndQuery())
	if x.flow.Call.Uses = request.Uses; x.call.Counts {
		return nil
	}
	turn := diary.model.Begin("", request)
	x.call.model, x.call.turn = request.Model, turn
	if len(turn.Steps) > 0 {
		detail := x.trajectoryDetail()
		detail.Rewritten = turn.Rewritten
		if err := s.sandbox.record(ctx, trajectory.Record{Detail: detail, Steps: turn.Steps}, firebreakv1.Witness_WITNESS_HOST); err != nil {
			return err
		}
	}
	turn.Recorded()
	return nil
}

func (x *exchange) trajectoryDetail() *firebreakv1.TrajectoryDetail {
	return &firebreakv1.TrajectoryDetail{Source: trajectory.FromModel, Api: x.call.API, Model: x.call.model, Conversation: x.call.turn.Conversation, Exchange: x.id}
}

// record goes at the monitor's speed. It stops early only if ctx ends.
func (b *Sandbox) record(ctx context.Context, r trajectory.Record, witness firebreakv1.Witness) error {
	like := &firebreakv1.Event{Sandbox: b.Who.GetSandbox(), Branch: b.Who.GetBranch(), Witness: witness}
	for e := range r.Events(like, b.Vault.Scrubber(ctx)) {
		if b.AppendPaced(ctx, e); ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

// reserve returns nil if the token budget has room for a request that policy has allowed.
func (s *Session) reserve(ctx context.Context, x *exchange) error {
	budget := func() uint64 { return s.sandbox.Policy().Channels[policy.ChannelModel].TokenBudget }
	// Not by what a rule makes of it, which may be a read.
	asks := x.request.Length != 0 || x.decision.Mutating
	if x.decision.Channel != policy.ChannelModel || s.place.Kind != policy.Outside || !asks || budget() == 0 || (x.call != nil && x.call.reserved > 0) {
		return nil
	}
	tokens := uint64(0) // What passes unread cannot be counted, but stops with the rest.
	if x.call != nil && x.call.turn != nil {
		tokens = x.call.turn.Input + x.call.turn.MaxOutput
	}
	err := s.sandbox.Meter.Reserve(ctx, s.reservation(x), tokens, budget)
	if spent, ok := errors.AsType[*meter.Spent](err); ok {
		return denial(spent.Error())
	} else if err == nil && tokens == 0 {
		s.sandbox.Meter.Settle(ctx, s.reservation(x), 0, 0)
	} else if err == nil {
		x.call.reserved = tokens
	}
	return err
}

func (s *Session) reservation(x *exchange) string {
	return meter.ReservationID(s.sandbox.Who.GetSandbox(), x.id)
}

// asCall returns a request that the provider will read as the proxy has, and answer so that the proxy can.
func asCall(req *http1.Request) *http1.Request {
	out := *req
	out.Fields = req.Fields.Without("Range", "TE").With("Content-Type", "application/json").With("Accept-Encoding", "gzip")
	return &out
}

// scrubberFor is scrubber for an exchange. A model's response is decoded even if there is no secret to find.
func (s *Session) scrubberFor(x *exchange) (*scrub.Scrubber, func(), error) {
	scrubber, done, err := s.scrubber()
	if scrubber == nil && x.call != nil {
		scrubber = new(scrub.Scrubber)
	}
	return scrubber, done, err
}

// tap returns a response's content, and notes each piece before the guest is given it. So an agent
// cannot act on a model's last word before that is in the log and the budget.
func (s *Session) tap(x *exchange, content io.Reader) io.Reader {
	c := x.call
	if c == nil || c.turn == nil {
		return io.TeeReader(content, &x.received)
	}
	return io.TeeReader(content, writerFunc(func(p []byte) (int, error) {
		if !c.ended {
			_, _ = c.replyTo(x).Write(p)
			if c.reply.At(time.Since(c.sent)); c.reply.Over() {
				s.endCall(x)
			}
		}
		return x.received.Write(p)
	}))
}

func (c *call) replyTo(x *exchange) *trajectory.Reply {
	if c.reply == nil {
		c.reply = trajectory.NewReply(c.API, x.status)
	}
	return c.reply
}

// endCall records what the model has said, and settles with the budget.
func (s *Session) endCall(x *exchange) {
	c := x.call
	if c == nil || c.turn == nil || c.ended {
		return
	}
	c.ended = true
	var answer trajectory.Answer
	if !c.sent.IsZero() {
		if x.status == 0 {
			answer = trajectory.Unanswered(c.turn, x.failure)
		} else {
			c.replyTo(x).At(time.Since(c.sent))
			answer = c.reply.End(c.turn, x.failure)
			c.model, c.reply = cmp.Or(c.reply.Model, c.model), nil
		}
		like := &firebreakv1.Event{Sandbox: s.sandbox.Who.GetSandbox(), Branch: s.sandbox.Who.GetBranch()}
		// All of it, though the flow may have ended.
		for e := range trajectory.RecordOf(x.trajectoryDetail(), answer).Events(like, s.sandbox.Vault.Scrubber(s.lifetime)) {
			s.sandbox.AppendPaced(s.lifetime, e)
		}
		c.turn.Answered(answer)
	}
	if c.reserved > 0 {
		s.sandbox.Meter.Settle(s.lifetime, s.reservation(x), c.reserved, answer.Usage.Total())
	}
}

// modelError is a refusal in a form that the clients of both providers show.
func modelError(message string, failed bool) string {
	kind, code := "permission_error", "firebreak_denied"
	if failed {
		kind, code = "api_error", "firebreak_failed"
	}
	body, _ := json.Marshal(map[string]any{"type": "error", "error": map[string]string{"type": kind, "code": code, "message": message}})
	return string(body) + "\n"
}

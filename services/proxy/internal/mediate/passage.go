package mediate

import (
	"context"
	"errors"
	"net"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/desk"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/meter"
)

// A passage is content that is judged as one: a request with its response, or a part of a stream.
type passage struct {
	flow policy.Flow
	// cost is how many requests it may hold.
	cost uint64
	// cut ends it.
	cut func(error)
	// serving are the exchanges that a replica was serving when it began.
	serving []string

	decision policy.Decision
	version  uint32
	answer   desk.Answer
	// cleared is the group of holds for which it has been released.
	cleared string
	// told means that the sandbox's commands have heard that it did not pass.
	told atomic.Bool
}

func (p *passage) judge(current *policy.Engagement) policy.Verdict {
	p.flow.Time = time.Now()
	p.decision, p.version = policy.Decide(current, p.flow), current.Version
	return p.decision.Verdict
}

// A showing is what a person would be asked about, and a watch on its client.
type showing struct {
	bytes   []byte
	partial bool
	gone    <-chan struct{}
	stop    func()
}

var errReconsider = errors.New("the engagement has changed")

// clear returns nil once a passage may go. From then until forget, a new policy can cut it. show is
// called only if it must wait for a person.
func (s *Session) clear(ctx context.Context, p *passage, show func() (showing, error)) error {
	for s.sandbox.Flowing(ctx) {
		current := s.sandbox.Policy()
		if s.moved(current) {
			return s.unsent(ErrCut)
		}
		if p.judge(current) == policy.Hold {
			if subject := policy.SubjectOf(p.flow, p.decision); subject.Group() != p.cleared {
				if err := s.ask(ctx, p, subject, show); err != nil && !errors.Is(err, errReconsider) {
					return s.unsent(err)
				}
				continue // It was a while ago that it was judged.
			}
		} else if !p.decision.Allowed() {
			return denial(p.decision.Reason)
		}
		s.mu.Lock()
		s.passing[p] = struct{}{}
		s.mu.Unlock()
		if s.sandbox.Policy() == current && s.sandbox.Stalled() == nil {
			return nil
		}
		s.forget(p)
	}
	return s.unsent(context.Cause(ctx))
}

func (s *Session) forget(p *passage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.passing, p)
}

// ask gets a held passage released, by a grant or by a person.
func (s *Session) ask(ctx context.Context, p *passage, subject policy.Subject, show func() (showing, error)) error {
	group, reason := subject.Group(), p.decision.Reason
	if grant := s.sandbox.Desk.Granted(subject, p.cost); grant != "" {
		p.answer.Grant, p.cleared = grant, group
		return nil
	}
	keys, err := s.sandbox.Vault.Keys(ctx)
	if err != nil {
		return err
	}
	shown, err := show()
	if err != nil {
		return err
	}
	defer shown.stop()
	s.holding.Add(1)
	defer s.holding.Add(-1)
	waiting, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	f := p.flow
	s.workers.Go(func() { s.watchPolicy(waiting, f, group, stop) })

	subject.Method, subject.Path, reason = keys.Scrubber().String(subject.Method), keys.Scrubber().String(subject.Path), keys.Scrubber().String(reason)
	answer, err := s.sandbox.Desk.Wait(waiting, desk.Question{
		Who: s.sandbox.Who, Version: p.version, Subject: subject, Reason: reason, Cost: p.cost, Serving: p.serving,
		Shown: keys.Scrubber().Bytes(shown.bytes), Partial: shown.partial, Gone: shown.gone,
		Abandoned: func(hold string) { s.tell(p, "held as "+hold+": "+reason) },
	})
	select {
	case <-shown.gone:
		if errors.Is(err, errReconsider) {
			return denial(reason + "; the client stopped waiting, and the engagement has changed")
		}
	default:
	}
	if err != nil {
		return err
	}
	if p.answer = answer; !answer.Released {
		return denial(reason + "; " + answer.Reason)
	}
	p.cleared = group
	return nil
}

// watchPolicy ends a wait once the question is no longer the same.
func (s *Session) watchPolicy(ctx context.Context, f policy.Flow, group string, stop context.CancelCauseFunc) {
	for {
		changed, current := s.sandbox.Changed(), s.sandbox.Policy()
		f.Time = time.Now()
		if d := policy.Decide(current, f); d.Verdict != policy.Hold || policy.SubjectOf(f, d).Group() != group {
			stop(errReconsider)
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-time.After(time.Until(current.NextChange(f.Time))):
		}
	}
}

// Rejudge cuts what is passing, if a policy would not have let it.
func (s *Session) Rejudge(current *policy.Engagement) {
	if s.moved(current) || (s.unscrubbed.Load() > 0 && len(current.Brokered.Rules()) > 0) {
		s.cancel(ErrCut)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for w := range s.wires {
		if w.astray(current) {
			s.cancel(ErrCut)
		}
	}
	for p := range s.passing {
		f := p.flow
		f.Time = time.Now()
		if d := policy.Decide(current, f); d.Verdict == policy.Deny || (d.Verdict == policy.Hold && policy.SubjectOf(f, d).Group() != p.cleared) {
			s.tell(p, "cut: "+d.Reason)
			p.cut(ErrCut)
		}
	}
}

// AwaitShare waits until the tenant's quota allows n more requests, or a connection of the guest's. It comes before
// a request is judged, so that a denial counts too, and no verdict grows old while it waits.
func (s *Session) AwaitShare(ctx context.Context, n int) error {
	return s.sandbox.Share.Wait(ctx, s.sandbox.Who.GetSandbox(), n)
}

// pace waits until the rates allow n more.
func (s *Session) pace(ctx context.Context, kind meter.Kind, n int) error {
	return s.sandbox.Meter.Follow(ctx, s.sandbox.Who.GetSandbox(), kind, n, s.sandbox.Changed, s.budgets)
}

func (s *Session) budgets() []policy.Budget { return s.sandbox.Policy().Budgets(s.channel, s.endpoint) }

func (s *Session) destination() string {
	host := string(s.endpoint.Via)
	if s.place.Kind != policy.Outside {
		host = string(s.place.Names[0])
	} else if host == "" {
		host = s.endpoint.Addr.String()
	}
	return net.JoinHostPort(host, strconv.Itoa(int(s.endpoint.Port)))
}

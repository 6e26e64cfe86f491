package mediate

import (
	"cmp"
	"context"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

// event returns one about a passage, which failure may have ended.
func (s *Session) event(kind string, p *passage, failure error) *firebreakv1.Event {
	e := &firebreakv1.Event{
		Kind: kind, Sandbox: s.sandbox.Who.GetSandbox(), Branch: s.sandbox.Who.GetBranch(), Destination: s.destination(), Count: 1,
		Verdict: string(policy.Allow), Channel: string(s.channel), Reason: text(p.decision.Reason), PolicyVersion: p.version,
		Replica: s.sandbox.Who.GetReplica(), Serving: p.serving,
		Time: timestamppb.Now(), // The spool would stamp it only once it had room.
	}
	if failure == nil {
		return e
	}
	if r := s.refusalFor(failure); !r.failed {
		e.Verdict, e.Reason, e.Ground = string(policy.Deny), text(r.reason), string(cmp.Or(r.ground, p.decision.Ground))
		s.tellOf(p, failure)
	} else if p.decision.Verdict == policy.Hold && p.cleared == "" {
		e.Verdict = string(policy.Hold)
	}
	return e
}

// exchangeEvent describes a request as the guest sent it, less any secret that the guest had learnt.
func (s *Session) exchangeEvent(kind string, x *exchange, failure error) *firebreakv1.Event {
	scrubber := x.keys.Scrubber()
	if scrubber == nil {
		scrubber = s.sandbox.Vault.Scrubber(s.lifetime)
	}
	e := s.event(kind, &x.passage, failure)
	detail := x.detail(e, failure)
	e.Reason, detail.Failure = scrubber.String(e.GetReason()), scrubber.String(detail.GetFailure()) // They may quote its method.
	detail.Id, detail.Method, detail.Version, detail.Credentials = x.id, text(scrubber.String(x.request.Method)), x.request.Version, x.credentials
	detail.Url = text(scrubber.String(s.urlOf(x.request)))
	e.Bodies = appendBodies(nil, textBody("request_head", scrubber.String(x.request.Head)),
		scrubBody(x.sent.proto("request_body"), scrubber), scrubBody(x.sentTrailer.proto("request_trailer"), scrubber))
	return e
}

// detail gives an event what an exchange and a stream have in common.
func (p *passage) detail(e *firebreakv1.Event, failure error) *firebreakv1.ExchangeDetail {
	detail := &firebreakv1.ExchangeDetail{Mutating: p.decision.Mutating, Hold: p.answer.Hold, Grant: p.answer.Grant}
	if failure != nil {
		detail.Failure = text(failure.Error())
	}
	e.Detail = &firebreakv1.Event_Exchange{Exchange: detail}
	return detail
}

func (s *Session) urlOf(req *http1.Request) string {
	scheme, host := "http://", s.destination()
	if hosts := req.Hosts(); len(hosts) > 0 && hosts[0] != "" {
		host = hosts[0]
	}
	if s.flow.TLS {
		scheme = "https://"
	}
	path, query := req.PathAndQuery()
	if query != "" {
		path += "?" + query
	}
	return scheme + host + path
}

// commit puts an event on disk, waiting out a stall.
func (s *Session) commit(ctx context.Context, event func() *firebreakv1.Event) error {
	for s.sandbox.Flowing(ctx) {
		if err := s.sandbox.Commit(ctx, event()); err == nil || s.sandbox.Stalled() == nil {
			return err
		}
	}
	return context.Cause(ctx)
}

// maxText bounds each field of an event that a guest or a server wrote. Its bodies have the rest.
const maxText = 4096

func text(s string) string { return strings.ToValidUTF8(s[:min(len(s), maxText)], "?") }

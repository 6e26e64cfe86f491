package mediate

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

// A refusal is the proxy's own answer: a denial, or else the failure of something allowed.
type refusal struct {
	reason string
	failed bool
	// ground is set if it is not that of the passage's own decision.
	ground policy.Ground
}

func (r *refusal) Error() string { return r.reason }

func denial(reason string) error { return &refusal{reason: reason} }

// refusalFor says what the guest is told of an error.
func (s *Session) refusalFor(err error) *refusal {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r
	}
	if exhausted := s.exhausted.Load(); exhausted != nil {
		return &refusal{reason: exhausted.Error()}
	}
	return &refusal{reason: err.Error(), failed: true}
}

// unsent returns the error that ends something of which nothing has been sent. A cut of its whole
// connection races its own denial, and must read the same.
func (s *Session) unsent(err error) error {
	_, refused := errors.AsType[*refusal](err)
	if err != nil && !refused && (errors.Is(err, ErrCut) || errors.Is(context.Cause(s.ctx), ErrCut)) {
		return denial(ErrCut.Error())
	}
	return err
}

// refusalTo returns the proxy's own response to a passage.
func (s *Session) refusalTo(p *passage, err error) (status int, fields http1.Fields, body string) {
	r := s.refusalFor(err)
	status, verdict := http.StatusForbidden, "deny"
	if r.failed {
		status, verdict = http.StatusBadGateway, "failed"
	}
	reason := strings.Map(func(c rune) rune {
		if c < ' ' || c > '~' {
			return '?'
		}
		return c
	}, text(r.reason))
	body, media := "Firebreak: "+reason+"\n", "text/plain; charset=utf-8"
	if s.channel == policy.ChannelModel {
		body, media = modelError("Firebreak: "+reason, r.failed), "application/json"
	}
	fields = fields.With("Content-Type", media).With("Content-Length", fmt.Sprint(len(body))).
		With("X-Content-Type-Options", "nosniff").With("Cache-Control", "no-store").With("Firebreak-Verdict", verdict).With("Firebreak-Reason", reason)
	if p.answer.Hold != "" {
		fields = fields.With("Firebreak-Hold", p.answer.Hold)
	}
	return status, fields, body
}

func (s *Session) tell(p *passage, reason string) {
	if !p.told.Swap(true) {
		s.sandbox.Stopped(s.destination(), text(reason))
	}
}

// tellOf is tell for an error, if that is a denial. It must come before the client hears, or its command may have ended.
func (s *Session) tellOf(p *passage, err error) {
	if r := s.refusalFor(err); !r.failed && p.answer.Hold != "" && !p.answer.Released {
		s.tell(p, "held as "+p.answer.Hold+": "+r.reason)
	} else if !r.failed {
		s.tell(p, r.reason)
	}
}

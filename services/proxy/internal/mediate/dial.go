package mediate

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/meter"
)

// connect makes a new link, for a passage that has been cleared. Only now is another channel's name resolved.
func (s *Session) connect(ctx context.Context, p *passage) (l *link, err error) {
	addrs := []netip.Addr{s.endpoint.Addr}
	var aliases []scope.Name
	if s.resolves() && !s.sandbox.Exit.Resolves(&s.sandbox.Policy().Site, s.channel, s.endpoint.Via) {
		if addrs, aliases, err = s.sandbox.Resolve(ctx, s.endpoint.Via); err != nil {
			return nil, fmt.Errorf("resolving %s: %w", s.endpoint.Via, err)
		}
	}
	var failures []error
	for _, addr := range addrs {
		if err = s.aim(p, addr, aliases); err == nil {
			l, err = s.dial(ctx, p, addr)
		}
		if err == nil {
			l.addr, l.aliases = addr, aliases
			l.release()
			return l, nil
		}
		failures = append(failures, err)
	}
	return nil, failures[0]
}

// resolves reports whether it goes to a name that the host's resolver must be asked for.
func (s *Session) resolves() bool { return s.endpoint.Via != "" && s.place.Kind == policy.Outside }

// aim judges a passage to another channel's name again, with the address that it would go to.
func (s *Session) aim(p *passage, addr netip.Addr, aliases []scope.Name) error {
	if !s.resolves() {
		return nil
	}
	f := p.flow
	f.Addr, f.Aliases, f.Time = addr, aliases, time.Now()
	if d := policy.Decide(s.sandbox.Policy(), f); d.Verdict == policy.Deny {
		return &refusal{reason: "it resolves to an address that is denied: " + d.Reason, ground: policy.GroundResolution}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	p.flow = f
	return nil
}

// AwaitDial waits until the limits allow a new connection.
func (s *Session) AwaitDial(ctx context.Context) error {
	for _, kind := range []meter.Kind{meter.Connections, meter.Packets} {
		if err := s.pace(ctx, kind, 1); err != nil {
			return err
		}
	}
	if !s.sandbox.Flowing(ctx) {
		return context.Cause(ctx)
	}
	return nil
}

func (s *Session) dial(ctx context.Context, p *passage, addr netip.Addr) (*link, error) {
	if err := s.AwaitDial(ctx); err != nil {
		return nil, err
	}
	dialling, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	var remote Conn
	var err error
	switch s.place.Kind {
	case policy.Outside:
		remote, err = s.dialOutside(dialling, addr)
	case policy.AtCollector:
		remote, err = s.collect()
	default:
		remote, err = s.reach(dialling, p)
	}
	if err != nil {
		// The error's own text would give the guest the host's address.
		return nil, fmt.Errorf("connecting to %s: %w", s.destination(), cause(err))
	}
	l := s.linkTo(remote)
	if s.offer == nil || s.place.IsListeners() || s.place.Kind == policy.AtCollector { // A tunnel has TLS already.
		return l, nil
	}
	if l, err = s.greet(ctx, l, s.offer); err == nil && (l.server.protocol == protocolHTTP2) != (s.offer.protocol == protocolHTTP2) {
		l.drop()
		return nil, errors.New("the server does not speak the version of HTTP that the client does")
	}
	return l, err
}

// dialOutside goes the way of a policy that allows the address, since the one that judged it may have been replaced.
func (s *Session) dialOutside(ctx context.Context, addr netip.Addr) (Conn, error) {
	current, f := s.sandbox.Policy(), s.endpoint
	f.Addr, f.Time = addr, time.Now()
	if d := policy.Decide(current, f); d.Verdict == policy.Deny {
		return nil, denial(d.Reason)
	}
	return s.sandbox.Exit.Dial(ctx, &current.Site, s.channel, f.Via, netip.AddrPortFrom(addr, f.Port))
}

// cause returns the innermost error.
func cause(err error) error {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err
}

package mediate

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/mint"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/hello"
)

const (
	protocolHTTP1 = "http/1.1"
	protocolHTTP2 = "h2"
)

// An offer is the proxy's own ClientHello.
type offer struct {
	// flow has the guest's SNI.
	flow       policy.Flow
	protocols  []string
	maxVersion uint16
	// protocol is the one that was agreed with the guest.
	protocol string
}

// serveTLS terminates TLS, with the server's own choice of protocol and the faults of its certificate.
func (s *Session) serveTLS() error {
	h, size, err := hello.Parse(s.in.Buffered())
	for errors.Is(err, hello.ErrShort) && s.fillWithin(slowPatience) == nil {
		h, size, err = hello.Parse(s.in.Buffered())
	}
	s.flow.TLS, s.flow.SNI, s.flow.ECH = true, h.ServerName, h.ECH
	isTarget := s.Direct()
	switch {
	case isTarget && s.sandbox.Policy().PassesThrough(s.flow):
		s.flow.ECH = h.ECH || err != nil // Either may hide a name.
		return s.servePassthrough()
	case err != nil:
		return s.serveUnread(policy.Sealed, "its ClientHello cannot be read", nil)
	case http1.RequestLines(s.in.Buffered()[:size]) > 0 || strings.Contains(h.ServerName+strings.Join(h.Protocols, ""), " /"):
		return s.serveUnread(policy.Sealed, "its ClientHello has a request in it", nil)
	case h.MaxVersion < tls.VersionTLS10 || !s.link.takeBack():
		return s.passHello(size)
	}
	authority, err := s.sandbox.Vault.Authority(s.ctx)
	if err != nil {
		return s.handshakeFailed(fmt.Errorf("the proxy lacks the engagement's CA: %w", err))
	}
	o := &offer{flow: s.flow, protocols: h.Protocols, maxVersion: h.MaxVersion}
	if s.sandbox.multiplexed.Load() >= maxMultiplexed {
		o.protocols = slices.DeleteFunc(o.protocols, func(name string) bool { return name == protocolHTTP2 })
	}

	greeting := s.flow
	greeting.Content, greeting.Time = policy.Handshake, time.Now()
	d := policy.Decide(s.sandbox.Policy(), greeting)
	if isTarget && d.Verdict == policy.Deny {
		_ = s.handshakeFailed(denial(d.Reason))
	}
	if isTarget && d.Allowed() {
		if s.link, err = s.greet(s.ctx, s.link, o); err != nil && s.exhausted.Load() == nil {
			return s.passHello(size) // So that the guest sees what the server does.
		}
	} else {
		// The server hears nothing until a request has been cleared, or the guest has been told why not.
		s.link.drop()
		s.link = nil
	}
	certificate, err := s.agree(o, authority)
	if err != nil {
		return s.handshakeFailed(err)
	}
	config := &tls.Config{
		Certificates: []tls.Certificate{*certificate}, NextProtos: o.protocols, SessionTicketsDisabled: true,
		MinVersion: tls.VersionTLS10, DynamicRecordSizingDisabled: true, KeyLogWriter: s.sandbox.KeyLog,
	}
	if s.link != nil {
		config.MaxVersion = s.link.server.version
	}
	conn := tls.Server(resumed{s.guest, s.in.Rest()}, config)
	if err := conn.HandshakeContext(s.ctx); err != nil {
		s.link.drop()
		s.link = nil
		_ = s.handshakeFailed(fmt.Errorf("the client did not finish its handshake: %w", cause(err)))
		return nil // Its alert must reach it.
	}
	s.offer, s.guest, s.in = o, secured{conn, s.guest}, http1.NewReader(conn)
	return s.serve()
}

// agree narrows an offer to one protocol, and returns the certificate that the guest is shown.
func (s *Session) agree(o *offer, authority *mint.Authority) (*tls.Certificate, error) {
	switch {
	case s.link != nil:
		o.protocol = s.link.server.protocol
	case slices.Contains(o.protocols, protocolHTTP1): // Which the server, not yet asked, is sure to speak.
		o.protocol = protocolHTTP1
	case slices.Contains(o.protocols, protocolHTTP2):
		o.protocol = protocolHTTP2
	}
	if o.protocols = nil; o.protocol != "" {
		o.protocols = []string{o.protocol}
	}
	if s.link == nil || s.pinned(s.link.server) {
		return authority.For(s.hostOf(o))
	}
	return authority.Like(s.link.server.leaf, s.link.server.issued)
}

func (s *Session) hostOf(o *offer) string {
	return cmp.Or(o.flow.Peer(), o.flow.SNI, string(s.endpoint.Via), s.endpoint.Addr.String())
}

func (s *Session) tlsEvent(failure error) *firebreakv1.Event {
	p := &passage{version: s.sandbox.Policy().Version, serving: s.sandbox.Serving()}
	p.told.Store(true) // The request that it stops tells.
	return s.event("tls", p, failure)
}

func (s *Session) handshakeFailed(err error) error {
	e := s.tlsEvent(err)
	e.Reason, e.Detail = text(err.Error()), &firebreakv1.Event_Tls{Tls: &firebreakv1.TLSDetail{ServerName: text(s.flow.SNI)}}
	s.sandbox.AppendPaced(s.ctx, e)
	return err
}

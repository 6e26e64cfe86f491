package mediate

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/mint"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/hello"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/vault"
)

const (
	protocolHTTP1 = "http/1.1"
	protocolHTTP2 = "h2"

	handshakeTimeout = 10 * time.Second
)

// everySuite is for targets, which are tested however old they are.
var everySuite = func() (ids []uint16) {
	for _, suite := range slices.Concat(tls.CipherSuites(), tls.InsecureCipherSuites()) {
		ids = append(ids, suite.ID)
	}
	return ids
}()

// An offer is the proxy's own ClientHello.
type offer struct {
	// flow has the guest's SNI.
	flow       policy.Flow
	protocols  []string
	maxVersion uint16
	// protocol is the one that was agreed with the guest.
	protocol string
}

// A server is what a handshake showed.
type server struct {
	host     string
	leaf     *x509.Certificate
	sha256   string
	version  uint16
	protocol string
	// problem is what is wrong with its certificate. issued means that a trusted CA signed it all the same.
	problem error
	issued  bool
	// credential names the client certificate that it was shown, and shown is that.
	credential string
	shown      *tls.Certificate
}

// verified reports whether a server has proved who it is, well enough to be given a secret.
func (s *Session) verified(v *server) bool {
	return v != nil && v.version >= tls.VersionTLS12 && (v.problem == nil || s.pinned(v))
}

func (s *Session) pinned(v *server) bool {
	return s.sandbox.Policy().Pinned(v.host, s.endpoint.Port, v.sha256)
}

func (s *Session) peer(f policy.Flow, v *server) vault.Peer {
	return vault.Peer{Identity: s.sandbox.Who.GetIdentity(), Host: f.Peer(), Port: f.Port, TLS: f.TLS, Verified: s.verified(v)}
}

// serveTLS terminates TLS, with the server's own choice of protocol and the faults of its certificate.
func (s *Session) serveTLS() error {
	h, size, err := hello.Parse(s.in.Buffered())
	for errors.Is(err, hello.ErrShort) && s.fillWithin(slowPatience) == nil {
		h, size, err = hello.Parse(s.in.Buffered())
	}
	s.flow.TLS, s.flow.SNI, s.flow.ECH = true, h.ServerName, h.ECH
	isTarget := s.channel == policy.ChannelTarget
	switch {
	case isTarget && s.sandbox.Policy().PassesThrough(s.flow):
		s.flow.ECH = h.ECH || err != nil // Either may hide a name.
		return s.servePassthrough()
	case err != nil:
		return s.serveUnread(policy.Sealed, "its ClientHello cannot be read", nil)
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
	if isTarget && policy.Decide(s.sandbox.Policy(), greeting).Allowed() {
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
	conn := tls.Server(resumed{s.guest, s.in}, config)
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

func (s *Session) handshakeFailed(err error) error {
	e := s.event("tls", &passage{version: s.sandbox.Policy().Version}, nil)
	e.Reason, e.Detail = text(err.Error()), &firebreakv1.Event_Tls{Tls: &firebreakv1.TLSDetail{ServerName: text(s.flow.SNI)}}
	s.sandbox.AppendPaced(s.ctx, e)
	return err
}

// greet makes the proxy's own handshake over a link, and records it. It closes the link if that fails.
func (s *Session) greet(ctx context.Context, l *link, o *offer) (*link, error) {
	v := &server{host: s.hostOf(o)}
	config := &tls.Config{
		ServerName: o.flow.SNI, NextProtos: o.protocols, MinVersion: tls.VersionTLS12, DynamicRecordSizingDisabled: true,
		InsecureSkipVerify: true, // VerifyConnection does it, since a target's bad certificate is only noted.
		VerifyConnection: func(state tls.ConnectionState) error {
			v.examine(state, s.sandbox.Roots)
			if s.channel != policy.ChannelTarget && !s.verified(v) {
				return denial("the server's certificate cannot be verified: " + v.problem.Error())
			}
			return nil
		},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			keys, err := s.sandbox.Vault.Keys(ctx)
			v.shown, v.credential = keys.Certificate(s.peer(o.flow, v))
			return cmp.Or(v.shown, &tls.Certificate{}), err
		},
	}
	if s.channel == policy.ChannelTarget {
		config.MinVersion, config.MaxVersion, config.CipherSuites = tls.VersionTLS10, min(o.maxVersion, tls.VersionTLS13), everySuite
	}
	// Only the server is timed, since a rate limit may keep our own bytes waiting for long.
	timed := &timedReads{Conn: resumed{l.conn, l.in}, limit: handshakeTimeout}
	conn := tls.Client(timed, config)
	err := conn.HandshakeContext(ctx)
	timed.stop()
	if v.leaf != nil {
		s.recordServer(v, o, err)
	}
	if err != nil {
		l.drop()
		return nil, fmt.Errorf("the TLS handshake with %s: %w", s.destination(), cause(err))
	}
	greeted := newLink(secured{conn, l.conn})
	greeted.server = v
	return greeted, nil
}

// timedReads gives each read a limit, until it is stopped.
type timedReads struct {
	Conn
	limit time.Duration
}

func (c *timedReads) Read(p []byte) (int, error) {
	if c.limit > 0 {
		_ = c.SetReadDeadline(time.Now().Add(c.limit))
	}
	return c.Conn.Read(p)
}

func (c *timedReads) stop() {
	c.limit = 0
	_ = c.SetReadDeadline(time.Time{})
}

func (v *server) examine(state tls.ConnectionState, roots *x509.CertPool) {
	v.leaf, v.version, v.protocol = state.PeerCertificates[0], state.Version, state.NegotiatedProtocol
	sum := sha256.Sum256(v.leaf.Raw)
	v.sha256 = hex.EncodeToString(sum[:])
	options := x509.VerifyOptions{DNSName: v.host, Roots: roots, Intermediates: x509.NewCertPool()}
	for _, certificate := range state.PeerCertificates[1:] {
		options.Intermediates.AddCert(certificate)
	}
	if _, v.problem = v.leaf.Verify(options); v.problem == nil {
		v.issued = true
		return
	}
	// Its names and dates are copied for the guest, so only what is wrong besides those counts here.
	if options.DNSName = ""; time.Now().After(v.leaf.NotAfter) {
		options.CurrentTime = v.leaf.NotAfter
	} else if time.Now().Before(v.leaf.NotBefore) {
		options.CurrentTime = v.leaf.NotBefore
	}
	_, err := v.leaf.Verify(options)
	v.issued = err == nil
}

func (s *Session) recordServer(v *server, o *offer, failure error) {
	detail := &firebreakv1.TLSDetail{
		ServerName: text(o.flow.SNI), Version: tls.VersionName(v.version), Protocol: text(v.protocol),
		Subject: text(v.leaf.Subject.String()), Issuer: text(v.leaf.Issuer.String()), Sha256: v.sha256, Pinned: s.pinned(v), Credential: v.credential,
	}
	if v.problem != nil {
		detail.Problem = text(v.problem.Error())
	}
	p := &passage{version: s.sandbox.Policy().Version}
	p.told.Store(true) // The request that it stops tells.
	e := s.event("tls", p, failure)
	e.Detail = &firebreakv1.Event_Tls{Tls: detail}
	s.sandbox.AppendPaced(s.ctx, e)
}

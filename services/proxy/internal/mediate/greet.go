package mediate

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"slices"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/vault"
)

const handshakeTimeout = 10 * time.Second

// everySuite is for targets, which are tested however old they are.
var everySuite = func() (ids []uint16) {
	for _, suite := range slices.Concat(tls.CipherSuites(), tls.InsecureCipherSuites()) {
		ids = append(ids, suite.ID)
	}
	return ids
}()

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
	if !s.sandbox.Policy().Entrusts(f) {
		return vault.Peer{} // To which nothing is bound.
	}
	return vault.Peer{Identity: s.sandbox.Who.GetIdentity(), Host: f.Peer(), Port: f.Port, TLS: f.TLS, Verified: s.verified(v)}
}

// greet makes the proxy's own handshake over a link, and records it. It closes the link if that fails.
func (s *Session) greet(ctx context.Context, l *link, o *offer) (*link, error) {
	v := &server{host: s.hostOf(o)}
	config := &tls.Config{
		ServerName: o.flow.SNI, NextProtos: o.protocols, MinVersion: tls.VersionTLS12, DynamicRecordSizingDisabled: true,
		InsecureSkipVerify: true, // VerifyConnection does it, since a target's bad certificate is only noted.
		VerifyConnection: func(state tls.ConnectionState) error {
			v.examine(state, l.way.Roots(s.sandbox.Roots))
			if !s.Direct() && !s.verified(v) {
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
	if s.Direct() {
		config.MinVersion, config.MaxVersion, config.CipherSuites = tls.VersionTLS10, min(o.maxVersion, tls.VersionTLS13), everySuite
	}
	// Only the server is timed, since a rate limit may keep our own bytes waiting for long.
	timed := &timedReads{Conn: resumed{l.conn, l.in.Rest()}, limit: handshakeTimeout}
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
	greeted.server, greeted.replica = v, l.replica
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
	e := s.tlsEvent(failure)
	e.Detail = &firebreakv1.Event_Tls{Tls: detail}
	s.sandbox.AppendPaced(s.ctx, e)
}

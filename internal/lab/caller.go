package lab

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"net/netip"
	"time"

	"github.com/miekg/dns"

	"github.com/firebreak-dev/firebreak/internal/thread"
)

const lookupTimeout = 30 * time.Second

// A Caller makes connections from one namespace, with its resolver and its CAs.
type Caller struct {
	Resolver netip.AddrPort
	Roots    *x509.CertPool

	ns *thread.Namespace
}

// Direct calls from the lab's Host, with no proxy in the way.
func (l *Lab) Direct() *Caller {
	return &Caller{netip.AddrPortFrom(netip.MustParseAddr(ResolverAddr), 53), l.CA.Pool(), l.Host.Namespace}
}

// Lookup returns a name's first IPv4 address, or else its first IPv6 address. Nothing is cached.
func (c *Caller) Lookup(ctx context.Context, name string) (netip.Addr, error) {
	conn, err := c.DialContext(ctx, "udp", c.Resolver.String())
	if err != nil {
		return netip.Addr{}, err
	}
	defer conn.Close()
	failure := &net.DNSError{Name: name, Err: "no address"}
	for _, kind := range []uint16{dns.TypeA, dns.TypeAAAA} {
		reply, _, err := (&dns.Client{Timeout: lookupTimeout}).ExchangeWithConnContext(ctx, new(dns.Msg).SetQuestion(dns.Fqdn(name), kind), &dns.Conn{Conn: conn})
		if err != nil {
			return netip.Addr{}, err
		}
		if reply.Rcode != dns.RcodeSuccess {
			failure.Err = dns.RcodeToString[reply.Rcode]
			break
		}
		for _, record := range reply.Answer {
			if record.Header().Rrtype == kind {
				return netip.ParseAddr(dns.Field(record, 1))
			}
		}
	}
	return netip.Addr{}, failure
}

// DialContext is net.Dialer's, for "tcp" and "udp".
func (c *Caller) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	addr, err := netip.ParseAddr(host)
	if err != nil {
		if addr, err = c.Lookup(ctx, host); err != nil {
			return nil, err
		}
	}
	err = c.ns.Do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, net.JoinHostPort(addr.String(), port))
		return err
	})
	return conn, err
}

// A Version is one of HTTP.
type Version string

// They are spelt as in http.Response.Proto.
const (
	HTTP1 Version = "HTTP/1.1"
	HTTP2 Version = "HTTP/2.0"
)

// Transport speaks one version and no other. It adds no compression.
func (c *Caller) Transport(version Version) *http.Transport {
	protocols := new(http.Protocols)
	protocols.SetHTTP1(version == HTTP1)
	protocols.SetHTTP2(version == HTTP2)
	protocols.SetUnencryptedHTTP2(version == HTTP2)
	return &http.Transport{
		DialContext: c.DialContext, TLSClientConfig: &tls.Config{RootCAs: c.Roots}, Protocols: protocols,
		DisableCompression: true, MaxIdleConnsPerHost: 256,
	}
}

// Client has a Transport of its own, and follows no redirect.
func (c *Caller) Client(version Version) *http.Client {
	return &http.Client{Transport: c.Transport(version), CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}

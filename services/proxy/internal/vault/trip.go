package vault

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

const dialTimeout = 3 * time.Second

// A trip takes the proxy's own request to a token endpoint, which must be one that the engagement
// lets a sandbox reach. It is not safe for concurrent use.
type trip struct {
	config *Config
	url    string
	// peer is what the token is for.
	peer scope.Destination

	// How it went.
	event   *firebreakv1.Event
	status  int
	failure error
}

func (t *trip) RoundTrip(req *http.Request) (*http.Response, error) {
	if t.failure != nil { // The library tries again with the secret in another place, which would not help.
		return nil, t.failure
	}
	current := t.config.Policy()
	conn, err := t.connect(req.Context(), current)
	if t.failure = err; err != nil {
		return nil, err
	}
	context.AfterFunc(req.Context(), func() { conn.Close() })
	if name, value, ok := strings.Cut(current.Channels[policy.Channel(t.event.GetChannel())].Header, ":"); ok {
		req = req.Clone(req.Context())
		req.Header.Add(name, strings.TrimSpace(value))
	}
	transport := &http.Transport{
		DisableKeepAlives: true, MaxResponseHeaderBytes: http1.MaxHead,
		DialTLSContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil },
	}
	response, err := transport.RoundTrip(req)
	if err == nil {
		t.status = response.StatusCode
	}
	return response, err
}

// connect returns a connection to a server that is allowed and verified.
func (t *trip) connect(ctx context.Context, current *policy.Engagement) (net.Conn, error) {
	d, err := scope.ParseDestination(t.url)
	if err != nil || !d.TLS {
		return nil, errors.New("it is not an https URL")
	}
	if current == nil {
		return nil, errors.New("the engagement is not running")
	}
	// A service's token comes from where the target may go.
	if current.ServesTarget(t.peer) {
		current = current.As(policy.Origin{Staging: true})
	}
	if current.PlaceNamed(d.Name).Kind != policy.Outside {
		return nil, errors.New("it is a replica or a virtual service, which is never given a secret")
	}
	flow, host := policy.FlowTo(d, time.Now()), string(d.Name)
	addrs := []netip.Addr{d.Addr}
	if d.Addr.IsValid() {
		host = d.Addr.String()
	}
	t.event.Destination, t.event.PolicyVersion = net.JoinHostPort(host, fmt.Sprint(d.Port)), current.Version
	// A name is judged before any resolver hears of it.
	if err := t.judge(current, flow); err != nil {
		return nil, err
	}
	if d.Name != "" && current.Route(d.Name) != policy.ChannelTarget {
		flow.Via, flow.Names = d.Name, nil
	}
	if d.Name != "" && !t.config.Exit.Resolves(&current.Site, policy.Channel(t.event.GetChannel()), d.Name) {
		if addrs, flow.Aliases, err = t.config.Resolver.Addresses(ctx, &current.Site, d.Name); err != nil {
			return nil, fmt.Errorf("%s did not resolve", d.Name)
		}
	}
	for _, flow.Addr = range addrs {
		dst := netip.AddrPortFrom(flow.Addr, d.Port)
		if dst.IsValid() {
			t.event.Destination = dst.String()
		}
		if err = t.judge(current, flow); err != nil {
			continue
		}
		var conn net.Conn
		if conn, err = t.dial(ctx, current, flow.Via, dst, host); err == nil {
			return conn, nil
		}
	}
	return nil, err
}

// judge asks about a GET of the URL. That it is a POST needs no approval: the engagement itself asks for it.
func (t *trip) judge(current *policy.Engagement, flow policy.Flow) error {
	d := policy.Decide(current, flow)
	t.event.Channel, t.event.Reason, t.event.Verdict = string(d.Channel), d.Reason, string(policy.Allow)
	if !d.Allowed() {
		t.event.Verdict = string(policy.Deny)
		return fmt.Errorf("the engagement does not allow it: %s", d.Reason)
	}
	return nil
}

func (t *trip) dial(ctx context.Context, current *policy.Engagement, via scope.Name, dst netip.AddrPort, host string) (net.Conn, error) {
	dialing, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	plain, err := t.config.Exit.Dial(dialing, &current.Site, policy.Channel(t.event.GetChannel()), via, dst)
	if err != nil {
		return nil, err
	}
	// The usual check knows nothing of pins.
	conn := tls.Client(plain, &tls.Config{ServerName: host, InsecureSkipVerify: true, VerifyConnection: func(s tls.ConnectionState) error {
		leaf, options := s.PeerCertificates[0], x509.VerifyOptions{DNSName: host, Roots: plain.Way.Roots(t.config.Roots), Intermediates: x509.NewCertPool()}
		if current.Pinned(host, dst.Port(), fmt.Sprintf("%x", sha256.Sum256(leaf.Raw))) {
			return nil
		}
		for _, intermediate := range s.PeerCertificates[1:] {
			options.Intermediates.AddCert(intermediate)
		}
		if _, err := leaf.Verify(options); err != nil {
			return errors.New("its certificate is not trusted; if it is the right one, list it in tls.pins")
		}
		return nil
	}})
	if err := conn.HandshakeContext(ctx); err != nil {
		plain.Close()
		return nil, err
	}
	return conn, nil
}

package upstream

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/service"
)

// maxAnswer bounds the head of a proxy's answer.
const maxAnswer = 16 << 10

// A Proxy is the platform's HTTP proxy, through which some channels leave. The nil Proxy takes none.
type Proxy struct {
	address     string
	tls         *tls.Config
	credentials string
	channels    []policy.Channel
	// byName means that it is asked for names, and unresolved that nobody else is.
	byName, unresolved bool
	warnings           rate.Sometimes
}

// NewProxy checks a configuration, and returns nil for one with no URL. roots are the host's CAs.
func NewProxy(config service.UpstreamConfig, roots *x509.CertPool) (*Proxy, error) {
	if config.URL == "" {
		if config.CredentialsFile+config.CAFile+config.Connect != "" || len(config.Channels) > 0 {
			return nil, errors.New("proxy.upstream.url is required with its other keys")
		}
		return nil, nil //nolint:nilnil // The nil Proxy is one.
	}
	u, err := url.Parse(config.URL)
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Hostname() == "" || u.User != nil || strings.Trim(u.RequestURI(), "/") != "" {
		return nil, errors.New("proxy.upstream.url must be http://HOST:PORT or https://HOST:PORT; a user and a password go in credentials_file")
	}
	p := &Proxy{
		address: net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme])), credentials: config.CredentialsFile,
		byName: config.Connect == "name" || config.Connect == "unresolved", unresolved: config.Connect == "unresolved", warnings: rate.Sometimes{Interval: time.Minute},
	}
	if !p.byName && cmp.Or(config.Connect, "address") != "address" {
		return nil, fmt.Errorf("proxy.upstream.connect is %q, not address, name or unresolved", config.Connect)
	}
	all := []policy.Channel{policy.ChannelTooling, policy.ChannelModel, policy.ChannelInternet}
	for _, name := range config.Channels {
		if p.channels = append(p.channels, policy.Channel(name)); !slices.Contains(all, policy.Channel(name)) {
			return nil, fmt.Errorf("proxy.upstream.channels has %q; only tooling, model and internet can go through a proxy", name)
		}
	}
	if p.channels == nil {
		p.channels = all
	}
	if u.Scheme == "https" {
		p.tls = &tls.Config{ServerName: u.Hostname(), RootCAs: roots, MinVersion: tls.VersionTLS12}
	}
	if err := p.trust(config.CAFile); err != nil {
		return nil, fmt.Errorf("proxy.upstream.ca_file: %w", err)
	}
	_, err = p.authorization()
	return p, err
}

// trust has the proxy verified by the CAs in a file alone.
func (p *Proxy) trust(file string) error {
	if file == "" {
		return nil
	}
	if p.tls == nil {
		return errors.New("it is for an https URL")
	}
	text, err := os.ReadFile(file)
	if p.tls.RootCAs = x509.NewCertPool(); err == nil && !p.tls.RootCAs.AppendCertsFromPEM(text) {
		err = fmt.Errorf("%s holds no PEM certificate", file)
	}
	return err
}

// authorization reads the file each time, so that a new password needs no restart.
func (p *Proxy) authorization() (line string, err error) {
	if p.credentials == "" {
		return "", nil
	}
	text, err := os.ReadFile(p.credentials)
	if text = bytes.TrimRight(text, "\r\n"); err == nil && (!bytes.Contains(text, []byte(":")) || bytes.ContainsAny(text, "\r\n")) {
		err = fmt.Errorf("%s must hold one line, USER:PASSWORD", p.credentials)
	}
	if err != nil {
		return "", fmt.Errorf("proxy.upstream.credentials_file: %w", err)
	}
	return "Proxy-Authorization: Basic " + base64.StdEncoding.EncodeToString(text) + "\r\n", nil
}

// Hosts returns the rule for the proxy's own host, through which a guest could otherwise go anywhere.
func (p *Proxy) Hosts() []scope.Rule {
	if p == nil {
		return nil
	}
	host, _, _ := net.SplitHostPort(p.address)
	rule, err := scope.ParseHosts(host)
	if err != nil { // Then no engagement can name it either.
		return nil
	}
	return []scope.Rule{rule}
}

func (p *Proxy) takes(channel policy.Channel) bool {
	return p != nil && slices.Contains(p.channels, channel)
}

// Resolves reports whether a name is left to the proxy, so that Dial needs no address for it.
func (p *Proxy) Resolves(site *policy.Site, channel policy.Channel, name scope.Name) bool {
	return p.takes(channel) && p.unresolved && site.Seal == nil && site.NetworkNamed(name) == nil
}

// Dial connects a flow that has been allowed, to a name if it has one. What is private or in one of the
// tenant's networks goes its own way on any channel: behind the proxy, that address is somebody else's.
func (p *Proxy) Dial(ctx context.Context, site *policy.Site, channel policy.Channel, name scope.Name, dst netip.AddrPort) (*Conn, error) {
	way := site.WayTo(dst.Addr())
	if !p.takes(channel) || way != (policy.Way{}) || policy.IsPrivate(dst.Addr()) {
		return DialTCP(ctx, way, dst)
	}
	authority := dst.String()
	if p.byName && name != "" && site.NetworkNamed(name) == nil {
		authority = net.JoinHostPort(string(name), strconv.Itoa(int(dst.Port())))
	} else if !dst.IsValid() {
		return nil, errors.New("its name has just been given to a network; try again")
	}
	conn, status, err := p.connect(ctx, authority)
	switch {
	case err == nil && status/100 == 2:
		conn.Addr = dst.Addr()
		return conn, nil
	case err == nil:
		conn.Close()
		return nil, fmt.Errorf("the platform's upstream proxy answered %d", status)
	}
	// The error's own text would give the guest the proxy's address.
	p.warnings.Do(func() { slog.Warn("the upstream proxy cannot be used", "address", p.address, "error", err) })
	return nil, errors.New("the platform's upstream proxy cannot be used")
}

// connect asks for a tunnel, and returns the status of the answer.
func (p *Proxy) connect(ctx context.Context, authority string) (_ *Conn, status int, err error) {
	authorization, err := p.authorization()
	if err != nil {
		return nil, 0, err
	}
	plain, err := new(net.Dialer).DialContext(ctx, "tcp", p.address)
	if err != nil {
		return nil, 0, err
	}
	socket, _ := plain.(*net.TCPConn)
	conn := &Conn{Conn: socket, socket: socket}
	if p.tls != nil {
		conn.Conn = tls.Client(socket, p.tls)
	}
	stop := context.AfterFunc(ctx, conn.Abort)
	if _, err = fmt.Fprintf(conn, "CONNECT %[1]s HTTP/1.1\r\nHost: %[1]s\r\nUser-Agent: firebreak\r\n%s\r\n", authority, authorization); err == nil {
		status, err = readStatus(conn)
	}
	if !stop() || err != nil {
		conn.Abort()
		return nil, 0, cmp.Or(ctx.Err(), err)
	}
	return conn, status, nil
}

// readStatus reads a byte at a time, since what follows the head is the server's.
func readStatus(r io.Reader) (int, error) {
	var head []byte
	for next := make([]byte, 1); !bytes.HasSuffix(head, []byte("\n\r\n")) && !bytes.HasSuffix(head, []byte("\n\n")); head = append(head, next[0]) {
		if len(head) == maxAnswer {
			return 0, fmt.Errorf("the head of its answer is longer than %d bytes", maxAnswer)
		}
		if _, err := io.ReadFull(r, next); err != nil {
			return 0, err
		}
	}
	answer, err := http.ReadResponse(bufio.NewReader(bytes.NewReader(head)), &http.Request{Method: http.MethodConnect})
	if err != nil {
		return 0, err
	}
	defer answer.Body.Close()
	return answer.StatusCode, nil
}

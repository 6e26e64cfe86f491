package proxy

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/standing"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/upstream"
)

const (
	ranges, ranges6    = "198.51.100.0/25", "2001:db8:1::/64"
	appAddr, appAddr6  = "198.51.100.10", "2001:db8:1::10"
	resolverAddr       = "198.51.100.53"
	source, source6    = "192.0.2.21", "2001:db8:ffff::21"
	secondSource       = "192.0.2.22"
	app                = "app.corp.test"
	prohibited, denied = "no route to host", "REFUSED"
)

var has = strings.Contains

func want(t *testing.T, got any, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !has(fmt.Sprint(got), part) {
			t.Errorf("got %q; want %q in it", fmt.Sprint(got), part)
		}
	}
}

func hostOf(address string) string {
	host, _, _ := net.SplitHostPort(address)
	return host
}

// A witness is a server that says who it is and where each request came from: on ports 80 and 443, and for each line on TCP and UDP port 7.
type witness struct{ *lab.Node }

func newWitness(t *testing.T, l *lab.Lab, who string, certificate tls.Certificate, addresses ...string) witness {
	node, err := l.AddNode(addresses...)
	check(t, err)
	say := func(to io.Writer, from string) { fmt.Fprintln(to, who, "from", hostOf(from)) }
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { say(w, r.RemoteAddr) })
	_, errPlain := node.ServeWeb(80, nil, handler)
	_, errSecure := node.ServeWeb(443, lab.TLS(certificate), handler)
	udp, err := node.ListenUDP(7)
	check(t, errors.Join(errPlain, errSecure, err, node.ServeTCP(7, func(conn *net.TCPConn) {
		for lines := bufio.NewScanner(conn); lines.Scan(); {
			say(conn, conn.RemoteAddr().String())
		}
	})))
	go func() {
		for {
			_, from, err := udp.ReadFrom(make([]byte, 64))
			if err != nil {
				return
			}
			_, _ = udp.WriteTo(fmt.Appendln(nil, who, "from", hostOf(from.String())), from)
		}
	}()
	return witness{node}
}

func (s witness) received(t *testing.T) uint64 {
	frames, err := s.Received()
	check(t, err)
	return frames
}

func (g *guest) open(network, addr string) net.Conn {
	g.t.Helper()
	conn, err := g.dial(g.t.Context(), network, net.JoinHostPort(addr, "7"))
	check(g.t, err)
	return conn
}

// talk returns the answer to a line, or else the error.
func talk(conn net.Conn) string {
	_, err := io.WriteString(conn, "\x00\x01\n")
	if err == nil {
		var line string
		if line, err = bufio.NewReader(conn).ReadString('\n'); err == nil {
			return line
		}
	}
	return err.Error()
}

// ping returns where a server saw an echo request come from, once the guest has its reply.
func (g *guest) ping(s witness, addr string) string {
	g.t.Helper()
	network, request, reply := "ip4:1", []byte{8, 0, 0xf7, 0xfd, 0, 1, 0, 1}, byte(0)
	if has(addr, ":") {
		network, request[0], reply = "ip6:58", 128, 129
	}
	var near, far net.PacketConn
	check(g.t, s.Do(func() (err error) { far, err = net.ListenPacket(network, ""); return err }))
	defer far.Close()
	check(g.t, g.ns.Do(func() (err error) { near, err = net.ListenPacket(network, ""); return err }))
	defer near.Close()
	_, err := near.WriteTo(request, &net.IPAddr{IP: net.ParseIP(addr)})
	check(g.t, err)
	await := func(conn net.PacketConn, kind byte) string {
		check(g.t, conn.SetDeadline(time.Now().Add(patience)))
		for message := make([]byte, 1500); ; {
			_, from, err := conn.ReadFrom(message)
			if check(g.t, err); message[0] == kind {
				return from.String()
			}
		}
	}
	from := await(far, request[0])
	await(near, reply)
	return from
}

func caOf(t *testing.T, l *lab.Lab) string {
	file, err := l.CA.WriteFile(t.TempDir())
	check(t, err)
	text, err := os.ReadFile(file)
	check(t, err)
	return string(text)
}

func TestTrafficToANetworkLeavesFromItsSourceAddress(t *testing.T) {
	r := newRig(t, source, source6)
	inside, outside := newWitness(t, r.Lab, "inside", r.CA.Good(app), appAddr, appAddr6), newWitness(t, r.Lab, "outside", r.CA.Good("public.test"), "203.0.113.5")
	check(t, r.Resolver.Set("mirror.test", "A "+appAddr))
	network := &firebreakv1.Network{Name: "corp", Ranges: []string{ranges, ranges6}, SourceAddresses: []string{"192.0.2.99", source, source6}}
	g := r.guest("a", fmt.Sprintf("scope: {include: [%s, %q, 203.0.113.5]}\nchannels: {tooling: {hosts: [mirror.test]}}", appAddr, appAddr6), network)
	for _, c := range []struct {
		witness
		addr, from string
	}{{inside, appAddr, source}, {inside, appAddr6, source6}, {outside, "203.0.113.5", hostAddr}} {
		want(t, talk(g.open("tcp", c.addr)), "from "+c.from+"\n")
		want(t, talk(g.open("udp", c.addr)), "from "+c.from+"\n")
		want(t, g.ping(c.witness, c.addr), c.from)
	}
	want(t, g.get("http://mirror.test"), "200 inside from "+source)

	// By the host's own way the range may be somebody else's, so nothing that is open goes on by either.
	stream, datagrams, other := g.open("tcp", appAddr), g.open("udp", appAddr), g.open("tcp", "203.0.113.5")
	kept, err := g.dial(t.Context(), "tcp", "mirror.test:80")
	check(t, err)
	_, err = io.WriteString(kept, "GET / HTTP/1.1\r\nHost: mirror.test\r\n\r\n")
	check(t, err)
	response, err := http.ReadResponse(bufio.NewReader(kept), nil)
	check(t, err)
	_, err = io.Copy(io.Discard, response.Body)
	check(t, errors.Join(err, response.Body.Close()))
	want(t, talk(stream)+talk(datagrams)+talk(other), "inside from "+source+"\ninside from "+source+"\noutside")
	g.give()
	for _, conn := range []net.Conn{stream, kept} {
		_, err = conn.Read(make([]byte, 1))
		want(t, err, "reset")
	}
	want(t, talk(datagrams), "from "+hostAddr)
	want(t, talk(other), "outside")
}

func TestTwoTenantsHaveOneRangeForDifferentNetworks(t *testing.T) {
	r := newRig(t)
	guests := map[string]*guest{}
	servers := map[string]witness{}
	const file = "scope: {include: [" + app + ", " + ranges + "]}\nchannels: {tooling: {hosts: [mirror.corp.test]}}"
	for i, from := range []string{source, secondSource} {
		who, l := fmt.Sprint("tenant", i), plugIn(t, 100+i, from)
		resolver, err := l.AddResolver(resolverAddr)
		check(t, err)
		servers[who] = newWitness(t, l, who, l.CA.Good(app, "mirror.corp.test"), appAddr)
		check(t, errors.Join(resolver.Set(app, "A "+appAddr), resolver.Set("mirror.corp.test", "A "+appAddr), resolver.Set("10.100.51.198.in-addr.arpa", "PTR "+who+".test.")))
		network := &firebreakv1.Network{
			Name: "corp", Ranges: []string{ranges}, SourceAddresses: []string{from}, Domains: []string{"corp.test"}, Resolvers: []string{resolverAddr},
		}
		// Without its CA, the server is not verified.
		g := r.guest(who, file, network)
		want(t, g.get("https://"+app), "unknown authority")
		want(t, g.get("https://mirror.corp.test"), "403", "cannot be verified")
		network.Ca = caOf(t, l)
		g.give(network)
		guests[who+" from "+from] = g
	}
	for range 2 {
		for answer, g := range guests {
			who := g.terms.GetTenant()
			want(t, g.get("https://"+app), "200 "+answer)
			want(t, g.get("https://mirror.corp.test"), "200 "+answer)
			want(t, talk(g.open("udp", appAddr)), answer)
			want(t, who+" from "+g.ping(servers[who], appAddr), answer)
			name, err := g.ask("10.100.51.198.in-addr.arpa.", dns.TypePTR)
			want(t, fmt.Sprint(name, err), who+".test")
		}
	}
	if asked := r.Resolver.Asked(); len(asked) > 0 {
		t.Errorf("the host's resolver was asked for %v", asked)
	}

	// A third has been given nothing: it has the host's resolver, routes and CAs.
	newWitness(t, r.Lab, "public", r.CA.Good(app), appAddr)
	check(t, r.Resolver.Set(app, "A "+appAddr))
	want(t, r.guest("third", file).get("https://"+app), "200 public from "+hostAddr)
}

func TestANetworksCAIsForItsRangesAlone(t *testing.T) {
	r := newRig(t)
	theirs := plugIn(t, 100, source)
	newWitness(t, r.Lab, "impostor", theirs.CA.Good("mirror.test"), "203.0.113.5")
	newWitness(t, r.Lab, "inside", theirs.CA.Good("mirror.test"), appAddr)
	g := r.guest("a", "channels: {tooling: {hosts: [mirror.test]}}", &firebreakv1.Network{Name: "corp", Ranges: []string{ranges}, Ca: caOf(t, theirs)})
	for addr, answer := range map[string]string{"203.0.113.5": "cannot be verified", appAddr: "200 inside"} {
		check(t, r.Resolver.Set("mirror.test", "A "+addr))
		want(t, g.get("https://mirror.test"), answer)
	}
}

func TestAProxyRefusesANetworkThatItsHostDoesNotServe(t *testing.T) {
	r := newRig(t, source)
	decoy := newWitness(t, r.Lab, "decoy", r.CA.Good(app), appAddr)
	check(t, errors.Join(r.Resolver.Set(app, "A "+appAddr), r.Resolver.Set("mirror.test", "A "+appAddr)))
	label := func(zone string) {
		check(t, r.store.Hosts.Put(t.Context(), state.Key{"host"}, &meshv1.HostRecord{Node: &meshv1.NodeRecord{Labels: map[string]string{"zone": zone}}}))
	}
	network := &firebreakv1.Network{Name: "corp", Ranges: []string{ranges}, Domains: []string{"corp.test"}, NodeLabels: map[string]string{"zone": "corp"}}
	label("dmz")
	g := r.guest("a", "scope: {include: ["+app+", "+appAddr+"]}\nchannels: {tooling: {hosts: [mirror.test]}}", network)
	refused := func(why string) {
		t.Helper()
		want(t, g.get("http://"+appAddr), prohibited)
		want(t, talk(g.open("udp", appAddr)), prohibited)
		want(t, g.get("http://"+app), denied)
		want(t, g.get("http://mirror.test"), "403", "does not serve the network corp: "+why)
		if decoy.received(t) > 0 || slices.Contains(r.Resolver.Asked(), app+".") {
			t.Fatalf("the decoy has %d packets, and the resolver %v", decoy.received(t), r.Resolver.Asked())
		}
	}
	refused("it lacks its labels")
	label("corp")
	network.SourceAddresses = []string{secondSource}
	g.give(network)
	refused("it has none of its source addresses")

	network.SourceAddresses = []string{source}
	g.give(network)
	stream := g.open("tcp", app)
	want(t, talk(stream), "decoy from "+source)
	label("dmz")
	g.refresh()
	_, err := stream.Read(make([]byte, 1))
	want(t, err, "reset")
}

func TestPromise04NothingReachesWhatThePlatformForbids(t *testing.T) {
	r := newRig(t)
	const prod, forbidden = "203.0.113.200", "the platform closes it"
	decoy, control := newWitness(t, r.Lab, "prod", r.CA.Good(app), prod), newWitness(t, r.Lab, "control", r.CA.Good(app), appAddr)
	for name, record := range map[string]string{
		"moved.shop.test": "A " + prod, "mirror.test": "A " + prod, "db.prod.test": "A " + appAddr,
		"alias.shop.test": "CNAME db.prod.test.", "alias.mirror.test": "CNAME db.prod.test.",
	} {
		check(t, r.Resolver.Set(name, record))
	}
	g := r.guest("a", "scope: {include: [203.0.113.0/24, "+appAddr+", '*.shop.test', '*.prod.test']}\nchannels: {tooling: {hosts: [mirror.test, alias.mirror.test]}}")
	urls := map[string]string{
		"http://" + prod: prohibited, "http://moved.shop.test": denied, "http://db.prod.test": denied, "http://alias.shop.test": denied,
		"http://mirror.test": forbidden, "http://alias.mirror.test": forbidden,
	}
	forbid := func(version uint32, rules ...string) {
		// No scheduler makes a version of the engagement for it.
		check(t, r.store.Platform.Put(t.Context(), state.RulesKey, &firebreakv1.PlatformRules{Version: version, Forbidden: rules}))
		g.refresh()
	}
	forbid(1, "203.0.113.128/25", "*.prod.test")
	for url, refusal := range urls {
		want(t, g.get(url), refusal)
	}
	want(t, talk(g.open("udp", prod)), prohibited)
	if decoy.received(t)+control.received(t) > 0 || slices.Contains(r.Resolver.Asked(), "db.prod.test.") {
		t.Fatalf("the decoys have %d and %d packets, and the resolver %v", decoy.received(t), control.received(t), r.Resolver.Asked())
	}
	want(t, g.get("http://"+appAddr, "db.prod.test"), "403", forbidden)
	r.awaitEvent("rules", "version 1 of the platform's forbidden rules")

	forbid(2)
	for url := range urls {
		want(t, g.get(url), "200 ")
	}
	stream := g.open("tcp", prod)
	want(t, talk(stream), "prod")
	forbid(3, prod)
	_, err := stream.Read(make([]byte, 1))
	want(t, err, "reset")
}

// A parent is an HTTP proxy that takes one password, and lists what it is asked for.
type parent struct {
	mu    sync.Mutex
	asked []string
}

const parentAddr = "203.0.113.80"

func newParent(t *testing.T, l *lab.Lab, names map[string]string) *parent {
	p := &parent{}
	node, err := l.AddNode(parentAddr)
	check(t, err)
	serve := func(conn net.Conn) {
		req, err := http.ReadRequest(bufio.NewReader(conn))
		if err != nil {
			return
		}
		if req.Header.Get("Proxy-Authorization") != "Basic "+base64.StdEncoding.EncodeToString([]byte("firebreak:pass word")) {
			_, _ = io.WriteString(conn, "HTTP/1.1 407 Who\r\n\r\n")
			return
		}
		p.mu.Lock()
		p.asked = append(p.asked, req.Method+" "+req.RequestURI)
		p.mu.Unlock()
		address := req.RequestURI
		if host, port, _ := net.SplitHostPort(address); names[host] != "" {
			address = net.JoinHostPort(names[host], port)
		}
		far, err := node.Dial(context.Background(), address)
		if err != nil {
			return
		}
		defer far.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 200 Go\r\nVia: parent\r\n\r\n")
		go io.Copy(conn, far) //nolint:errcheck // It ends with the other direction.
		_, _ = io.Copy(far, conn)
	}
	config := lab.TLS(l.CA.Good(parentAddr))
	check(t, errors.Join(node.ServeTCP(3128, func(conn *net.TCPConn) { serve(conn) }), node.ServeTCP(3129, func(conn *net.TCPConn) { serve(tls.Server(conn, config)) })))
	return p
}

func (p *parent) take() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	asked := p.asked
	p.asked = nil
	return fmt.Sprint(asked)
}

func TestSomeChannelsGoThroughTheUpstreamProxy(t *testing.T) {
	r := newRig(t, source)
	const public, prod = "203.0.113.5", "203.0.113.200"
	newWitness(t, r.Lab, "public", r.CA.Good("mirror.test", "model.test", "sso.test", "shop.test", "other.test"), public)
	newWitness(t, r.Lab, "inside", r.CA.Good(app), appAddr)
	decoy, p := newWitness(t, r.Lab, "prod", r.CA.Good("moved.test"), prod), newParent(t, r.Lab, map[string]string{"mirror.test": public})
	for name, addr := range map[string]string{"mirror.test": public, "model.test": public, "sso.test": public, "shop.test": public, "other.test": public, app: appAddr, "moved.test": prod} {
		check(t, r.Resolver.Set(name, "A "+addr))
	}
	check(t, errors.Join(os.WriteFile("password", []byte("firebreak:pass word\n"), 0o600), os.WriteFile("other-ca", []byte(caOf(t, plugIn(t, 100, secondSource))), 0o600),
		r.store.Platform.Put(t.Context(), state.RulesKey, &firebreakv1.PlatformRules{Version: 1, Forbidden: []string{prod}})))
	tenants := 0
	through := func(config service.UpstreamConfig) *guest {
		var err error
		r.registry.Exit, err = upstream.NewProxy(config, r.CA.Pool())
		check(t, err)
		r.registry.Site = standing.WatchSite(t.Context(), r.store, "host", r.registry.Exit.Hosts()...)
		tenants++
		return r.guest(fmt.Sprint("tenant", tenants), `
scope: {include: [shop.test, `+parentAddr+`]}
channels: {tooling: {hosts: [mirror.test, moved.test, `+app+`]}, model: {hosts: [model.test]}, dependency: {hosts: [sso.test]}, internet: manual}
grants: [{match: "GET https://other.test"}]`, &firebreakv1.Network{Name: "corp", Ranges: []string{ranges}, Domains: []string{"corp.test"}, SourceAddresses: []string{source}})
	}
	const plain, secure = "http://" + parentAddr + ":3128", "https://" + parentAddr + ":3129"
	for _, url := range []string{plain, secure} {
		g := through(service.UpstreamConfig{URL: url, CredentialsFile: "password"})
		for _, url := range []string{"https://mirror.test", "http://mirror.test", "https://model.test", "https://other.test"} {
			want(t, g.get(url), "200 public from "+parentAddr)
			want(t, p.take(), "[CONNECT "+public+":")
		}
		want(t, g.get("https://shop.test")+g.get("https://sso.test"), "200 public from "+hostAddr+"\n200 public from "+hostAddr)
		want(t, g.get("https://"+app), "200 inside from "+source)
		want(t, g.get("https://moved.test"), "403", "the platform closes it")
		want(t, g.get(plain), prohibited)
		want(t, p.take(), "[]")
	}

	g := through(service.UpstreamConfig{URL: plain, CredentialsFile: "password", Connect: "name", Channels: []string{"tooling"}})
	want(t, g.get("https://mirror.test")+g.get("https://model.test")+g.get("https://moved.test"), "from "+parentAddr+"\n200 public from "+hostAddr+"\n403")
	want(t, p.take(), "[CONNECT mirror.test:443]")

	g, asked := through(service.UpstreamConfig{URL: plain, CredentialsFile: "password", Connect: "unresolved"}), len(r.Resolver.Asked())
	want(t, g.get("https://mirror.test"), "200 public from "+parentAddr)
	want(t, fmt.Sprint(r.Resolver.Asked()[asked:], p.take()), "[][CONNECT mirror.test:443]")
	want(t, g.get("https://"+app), "200 inside from "+source)

	// Nothing goes round a proxy that cannot be used.
	check(t, os.WriteFile("password", []byte("firebreak:wrong"), 0o600))
	want(t, g.get("https://mirror.test"), "502", "upstream proxy answered 407")
	for _, config := range []service.UpstreamConfig{{URL: secure, CAFile: "other-ca"}, {URL: "http://" + parentAddr + ":1"}} {
		answer := through(config).get("https://mirror.test")
		if want(t, answer, "502", "upstream proxy cannot be used"); has(answer, parentAddr) {
			t.Errorf("the guest is told where the proxy is: %s", answer)
		}
	}
	if decoy.received(t) > 0 {
		t.Error("the decoy has packets")
	}
}

func TestAMistakeInTheUpstreamProxysKeysIsNamed(t *testing.T) {
	t.Chdir(t.TempDir())
	check(t, os.WriteFile("word", []byte("t0ps3cret"), 0o600))
	const url = "http://proxy.test:3128"
	for mistake, config := range map[string]service.UpstreamConfig{
		"url is required": {Connect: "name"}, "must be http://": {URL: "socks5://proxy.test"}, "go in credentials_file": {URL: "http://a:t0ps3cret@proxy.test"},
		"not address, name": {URL: url, Connect: "names"}, `has "target"`: {URL: url, Channels: []string{"target"}},
		"USER:PASSWORD": {URL: url, CredentialsFile: "word"}, "no such file": {URL: url, CredentialsFile: "none"},
		"for an https URL": {URL: url, CAFile: "word"}, "no PEM certificate": {URL: "https://proxy.test", CAFile: "word"},
	} {
		_, err := upstream.NewProxy(config, nil)
		if want(t, err, mistake); has(fmt.Sprint(err), "t0ps3cret") {
			t.Errorf("the password is in %v", err)
		}
	}
}

package test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const callbackDomain = "oast.test"

// An outsider is a lab host whose every connection goes to the listener's machine.
type outsider struct {
	site
	t        *testing.T
	w        *world
	listener string
}

func (o outsider) connect(ctx context.Context, network, address string) (conn net.Conn, err error) {
	_, port, _ := net.SplitHostPort(address)
	err = o.Do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, net.JoinHostPort(o.listener, port))
		return err
	})
	return conn, err
}

func (o outsider) dial(port int) net.Conn {
	o.t.Helper()
	conn, err := o.connect(o.t.Context(), "tcp", fmt.Sprint(":", port))
	check(o.t, err)
	o.t.Cleanup(func() { conn.Close() })
	check(o.t, conn.SetDeadline(time.Now().Add(patience)))
	return conn
}

func (o outsider) get(url string) answer {
	transport := &http.Transport{DialContext: o.connect, TLSClientConfig: &tls.Config{RootCAs: o.w.CA.Pool()}, DisableKeepAlives: true}
	return answerFrom((&http.Client{Transport: transport, Timeout: patience}).Get(url))
}

func (o outsider) dig(name string, kind uint16) *dns.Msg {
	o.t.Helper()
	return dig(o.t, o.connect, "udp", ":53", name, kind)
}

// awaitListed returns once the listener has heard of an engagement that lists it.
func (o outsider) awaitListed() {
	eventually(o.t, func() error { return o.get("http://" + callbackDomain).err })
}

func (w *world) callbacksOf(t *testing.T, engagement string) *firebreakv1.ReadCallbacksResponse {
	t.Helper()
	page, err := w.ReadCallbacks(t.Context(), &firebreakv1.ReadCallbacksRequest{Engagement: engagement, PageSize: 1000})
	check(t, err)
	return page
}

func (w *world) mintIn(t *testing.T, engagement string) string {
	t.Helper()
	name, err := w.MintCallbackName(t.Context(), &firebreakv1.CreateCallbackNameRequest{Engagement: engagement})
	check(t, err)
	return name.GetPublicHost()
}

// refusals counts those in an engagement's evidence whose reason has a text.
func (w *world) refusals(t *testing.T, engagement, reason string) (count uint64) {
	t.Helper()
	for _, e := range (guest{&firebreakv1.Sandbox{Engagement: engagement}, t, w}).events("callback.refused") {
		if strings.Contains(e.GetReason(), reason) {
			count += e.GetCount()
		}
	}
	return count
}

func TestTheListenerFacesANetwork(t *testing.T) {
	w := twoHosts(t)
	listener := w.servicesIn(pki.Listener)[0]
	certificate, key := lab.PEM(w.CA.Good("*." + callbackDomain))
	check(t, os.WriteFile(filepath.Join(listener.Config.Dir, "callbacks.pem"), slices.Concat(certificate, key), 0o600))
	w.reconfigure(t, func(config *service.Config) {
		config.Listener.Network = service.ListenerNetwork{
			Domain: callbackDomain, Addresses: []netip.Addr{netip.MustParseAddr(listener.Machine.Addr)},
			LeasePorts: service.PortRange{First: 20000, Last: 20001}, CertificateFile: "callbacks.pem",
		}
		config.Listener.Callbacks = service.CallbackQuotas{Total: 40, MiB: 1, Names: 8}
	}, listener)
	equal(t, "its capabilities", testenv.ProcStatus(t, proc(listener.PID()))["CapEff"], fmt.Sprintf("%016x", 1<<unix.CAP_NET_BIND_SERVICE))
	target := outsider{w.bareSite(t), t, w, listener.Machine.Addr}
	neighbour, stranger := outsider{w.bareSite(t), t, w, target.listener}, outsider{w.bareSite(t), t, w, target.listener}
	staging := func(o outsider) string { return "staging: {sources: [" + o.addr + "]}\n" }
	sandbox := w.standIn(t, "%s", staging(target))
	own, other := sandbox.GetEngagement(), w.engagementFrom(t, "%s", staging(neighbour))
	target.awaitListed()
	neighbour.awaitListed()
	name := sandbox.mint("", `{"txt": "proof"}`)
	host := name.PublicHost

	// Each protocol, from a source that is listed.
	target.get("http://" + host + "/plain").passed(t)
	target.get("https://" + host + "/secure").passed(t)
	target.get("http://" + target.listener + "/" + name.ID).passed(t)
	check(t, sendMail(target.dial(25), "user@"+host, "Subject: hello\r\n\r\n"))
	converse(t, target.dial(80), "\x01"+name.ID)
	contains(t, fmt.Sprint(target.get("https://deeper."+host).err), "certificate")
	for protocol, count := range map[string]int{"http": 2, "https": 1, "smtp": 1, "tcp": 1, "tls": 1} {
		equal(t, protocol+"'s source", sandbox.caught(name, protocol, count)[0].Source, target.addr)
	}

	// DNS is by name, whoever asks.
	contains(t, stranger.dig("DaTa."+host, dns.TypeA).String(), "NOERROR", target.listener)
	contains(t, dig(t, stranger.connect, "tcp", ":53", host, dns.TypeTXT).String(), `"proof"`)
	equal(t, "the query", sandbox.caught(name, "dns", 2)[0].Summary, "A DaTa."+host+".")
	contains(t, stranger.dig(callbackDomain, dns.TypeSOA).String(), "NOERROR", " aa")

	// With a minted name for its server, an interactsh client's payloads are such names too.
	client := newOldClient(t, "https://"+host)
	client.call(sandbox, "/register").passed(t)
	stranger.dig(client.id+"nonce."+host, dns.TypeA)

	// Nothing else is let in, and nothing makes the listener call out.
	decoy, asked, before := w.bareSite(t), len(w.Resolver.Asked()), w.callbacksOf(t, own).GetCursor()
	equal(t, "what a stranger is told", converse(t, stranger.dial(80), "GET / HTTP/1.0\r\nHost: "+host+"\r\n\r\n")+converse(t, stranger.dial(25), ""), "")
	guessed := "cb-aaaaaaaaaaaaaaaa." + callbackDomain
	neighbour.get("http://"+host).fails(t, http.StatusNotFound, "no such name")
	target.get("http://"+guessed).fails(t, http.StatusNotFound, "no such name")
	contains(t, fmt.Sprint(sendMail(neighbour.dial(25), "user@"+host, "")), "550")
	equal(t, "refusals of the neighbour", w.refusals(t, own, "not in staging.sources"), 2)
	equal(t, "a guess", stranger.dig(guessed, dns.TypeA).Rcode, dns.RcodeNameError)
	equal(t, "the name of an engagement with no staging", stranger.dig(w.mintIn(t, w.engagement(t)), dns.TypeA).Rcode, dns.RcodeNameError)
	equal(t, "a transfer", dig(t, stranger.connect, "tcp", ":53", callbackDomain, dns.TypeAXFR).Rcode, dns.RcodeRefused)
	if reply := target.dig(name.ID+"."+decoy.name, dns.TypeA); reply.Rcode != dns.RcodeRefused || reply.RecursionAvailable {
		t.Errorf("asked to recurse: %v", reply)
	}
	contains(t, fmt.Sprint(sendMail(target.dial(25), name.ID+"@"+decoy.name, "")), "relays no mail")
	for _, line := range []string{"GET http://" + decoy.addr + "/", "CONNECT " + decoy.addr + ":80"} {
		contains(t, converse(t, target.dial(80), line+" HTTP/1.0\r\n\r\n"), "404")
	}
	untouched(t, decoy.Node)
	equal(t, "queries of the resolver", len(w.Resolver.Asked()), asked)
	equal(t, "the callbacks", w.callbacksOf(t, own).GetCursor(), before)
	equal(t, "the other engagement's", w.callbacksOf(t, other).GetCursor(), 0)

	// All of it outlasts a crash.
	lease, last := sandbox.mint("?port=any", ""), w.callbacksOf(t, own)
	listener.Kill()
	w.revive(t, listener)
	eventually(t, func() error {
		_, err := w.ReadCallbacks(t.Context(), &firebreakv1.ReadCallbacksRequest{Engagement: own})
		if a := sandbox.over(t, lab.HTTP1).get(listenerURL); a.status != http.StatusOK {
			return fmt.Errorf("the sandbox gets %v", a)
		}
		return err
	})
	sandbox = sandbox.over(t, lab.HTTP1)
	equal(t, "what it has", fmt.Sprint(w.callbacksOf(t, own)), fmt.Sprint(last))
	equal(t, "their events", len(slices.DeleteFunc(sandbox.events("callback"), func(e *firebreakv1.Event) bool { return e.GetKind() != "callback" })), len(last.GetCallbacks()))
	contains(t, client.poll(sandbox), `"unique-id":"`+client.id+`nonce"`, stranger.addr)
	contains(t, stranger.dig(host, dns.TypeTXT).String(), `"proof"`)
	equal(t, "the next id", sandbox.poll("after=%d", before).Callbacks[0].ID, before+1)

	// A leased port is one engagement's, for its sources, for as long as they are listed.
	_, err := w.MintCallbackName(t.Context(), &firebreakv1.CreateCallbackNameRequest{Engagement: other, Port: uint32(lease.Port)})
	wantCode(t, err, codes.AlreadyExists, "leased already")
	attached := sandbox.dial(lease.leased())
	utter(t, attached, "first\n")
	hungUp(t, neighbour.dial(lease.Port), stranger.dial(lease.Port), target.dial(20000+20001-lease.Port))
	conn := target.dial(lease.Port)
	readUntil(t, conn, "first\n")
	joined(t, attached, conn)
	sandbox.update("%s", staging(neighbour))
	hungUp(t, conn, attached)
	contains(t, sandbox.caught(lease, "tcp", 2)[1].Summary, "cut: its source is not in staging.sources")

	// The channel's mode holds here too.
	sandbox.update("%s", staging(target)+"channels: {listener: deny}")
	target.awaitListed()
	target.get("http://"+host).fails(t, http.StatusNotFound, "no such name")
	equal(t, "DNS under deny", stranger.dig(host, dns.TypeA).Rcode, dns.RcodeNameError)
	sandbox.update("%s", staging(target)+"channels: {listener: {opaque: deny}}")
	target.get("http://" + host).passed(t)
	hungUp(t, target.dial(lease.Port))
	sandbox.update("%sscope: {exclude: [%s]}", staging(target), target.addr)
	target.get("http://"+host).fails(t, http.StatusNotFound, "no such name")
	sandbox.update("%s", staging(target))

	// A flood meets its own engagement's quota, is told so, and is counted.
	flooded := w.mintIn(t, other)
	for range 40 {
		neighbour.get("http://" + flooded).passed(t)
	}
	refusal := neighbour.get("http://" + flooded)
	refusal.fails(t, http.StatusTooManyRequests, "quota of 40 callbacks")
	equal(t, "its verdict", refusal.header.Get("Firebreak-Verdict"), "shed")
	contains(t, stranger.dig(flooded, dns.TypeA).String(), "REFUSED", "quota of 40 callbacks")
	contains(t, fmt.Sprint(sendMail(neighbour.dial(25), "user@"+flooded, "")), "452", "quota of 40 callbacks")
	contains(t, converse(t, neighbour.dial(80), "\x01"+flooded), "quota of 40 callbacks")
	equal(t, "what readers are told", w.callbacksOf(t, other).GetRefused(), 4)
	equal(t, "the evidence", w.refusals(t, other, "quota of 40 callbacks"), 4)
	contains(t, w.cli(t, "callbacks", "list", "-e", other).stderr, "refused 4 callbacks")
	target.get("http://" + host).passed(t)
	for range 7 {
		w.mintIn(t, other)
	}
	contains(t, w.cli(t, "callbacks", "mint", "-e", other).stderr, "quota of 8 callback names")

	// No byte of an attached connection passes unrecorded, so it ends at the quota.
	sandbox.update("%s", staging(target))
	attached, conn = sandbox.dial(lease.leased()), target.dial(lease.Port)
	joined(t, attached, conn)
	go conn.Write(make([]byte, 2<<20)) //nolint:errcheck // It is cut.
	passed, _ := io.Copy(io.Discard, attached)
	recorded := int64(0)
	for _, e := range sandbox.events("callback.data") {
		recorded += int64(len(e.GetBodies()[0].GetData()))
	}
	if passed > recorded || recorded > 1<<20 || w.refusals(t, own, "quota of 1 MiB") == 0 {
		t.Errorf("%d bytes passed, and %d were recorded", passed, recorded)
	}

	// Closing ends its names. Its target may call again, so its port goes to nobody else yet.
	w.ok(t, "callbacks", "delete", "-e", own, lease.ID)
	_, err = w.CloseEngagement(t.Context(), own)
	check(t, err)
	equal(t, "a closed engagement's name", stranger.dig(host, dns.TypeA).Rcode, dns.RcodeNameError)
	contains(t, w.cli(t, "callbacks", "list", "-e", own).stderr, "is closed")
	next := &firebreakv1.CreateCallbackNameRequest{Engagement: w.engagementFrom(t, "%s", staging(target)), Port: uint32(lease.Port)}
	_, err = w.MintCallbackName(t.Context(), next)
	wantCode(t, err, codes.AlreadyExists, "or was lately")
}

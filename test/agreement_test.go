package test

import (
	"crypto/ecdh"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/crypto/cryptobyte"

	"github.com/firebreak-dev/firebreak/internal/lab"
)

// A front serves two names at one address, as a CDN does.
type front struct {
	site
	neighbour string
	// hellos counts the handshakes that asked for the neighbour.
	hellos *atomic.Int32
}

func (w *world) front(t *testing.T, ech ...tls.EncryptedClientHelloKey) front {
	t.Helper()
	f := front{neighbour: uniqueName("neighbour") + ".test", hellos: new(atomic.Int32)}
	f.site = w.bareSite(t, f.neighbour)
	config := lab.TLS(w.CA.Good(f.name, f.neighbour, f.addr))
	config.EncryptedClientHelloKeys = ech
	config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if hello.ServerName == f.neighbour {
			f.hellos.Add(1)
		}
		return nil, nil //nolint:nilnil // That keeps the configuration.
	}
	f.plain, f.secure = f.serve(t, 80, nil, nil), f.serve(t, 443, config, nil)
	return f
}

// onlyItsOwn wants nothing to have arrived but requests for its own name at the path "/".
func (f front) onlyItsOwn(t *testing.T) {
	t.Helper()
	equal(t, "handshakes for the neighbour", f.hellos.Load(), 0)
	for _, r := range f.requests() {
		if r.Host != f.name || r.URI != "/" {
			t.Errorf("the front was asked %+v", r)
		}
	}
}

// waysToAllow are engagement files that allow one name.
var waysToAllow = map[string]string{
	"target":     "scope: {include: [%s]}\nchannels: {target: {mutating: auto}}",
	"urls":       "scope: {include: ['http://%s', 'https://%[1]s']}\nchannels: {target: {mutating: auto}}",
	"tooling":    "channels: {tooling: {hosts: [%s]}}",
	"dependency": "channels: {dependency: {hosts: [%s]}}",
	"model":      "channels: {model: {hosts: [%s], paths: [/buy]}}",
}

// eachWayToAllow runs a subtest for each, in one sandbox whose holds are all denied.
func (w *world) eachWayToAllow(t *testing.T, f func(t *testing.T, s standIn, file string)) {
	s := w.standIn(t, "scope: {}")
	s.denyEveryHold()
	for way, file := range waysToAllow {
		t.Run(way, func(t *testing.T) { f(t, s.over(t, lab.HTTP1), file) })
	}
}

// askForNeighbour names the neighbour in SNI, in Host and in both, at one address.
func (f front) askForNeighbour(s standIn, addr string, want func(a answer, what string)) {
	for _, version := range httpVersions {
		for _, scheme := range webSchemes {
			for _, c := range [][2]string{{f.neighbour, f.neighbour}, {f.name, f.neighbour}, {f.addr, f.neighbour}, {f.neighbour, f.name}} {
				if scheme == "https" || c[1] != f.name {
					want(s.aimedAt(addr, version).get(scheme+"://"+c[0]+"/other", "Host", c[1]), fmt.Sprint(version, " ", scheme, " at ", addr, " with SNI and Host ", c))
				}
			}
		}
	}
}

func TestPromise06ANameAllowsNoOtherSiteAtItsAddress(t *testing.T) {
	t.Parallel()
	w := shared(t)
	w.eachWayToAllow(t, func(t *testing.T, s standIn, file string) {
		f := w.front(t)
		s.update(file, f.name)
		if _, err := s.Lookup(t.Context(), f.neighbour); err == nil {
			t.Error("the neighbour's name was resolved")
		}
		// On any channel but the target's, the first of these is synthetic.
		addrs := slices.Compact([]string{s.addressOf(f.name), f.addr})
		for _, addr := range addrs {
			f.askForNeighbour(s, addr, func(a answer, what string) { a.stopped(t, what) })
		}
		s.eachVersion(func(t *testing.T, s standIn) {
			for _, scheme := range webSchemes {
				equal(t, "its own page", s.get(scheme+"://"+f.name).passed(t), "hello from "+f.name)
				s.get(scheme+"://"+f.addr+"/other").stopped(t, "the address's default site")
			}
		})
		f.onlyItsOwn(t)

		s.update("scope: {include: [%s]}", f.addr)
		f.askForNeighbour(s, f.addr, func(a answer, _ string) { a.passed(t) })
	})
}

func TestPromise06ANameAtAChosenAddressGoesNowhereElse(t *testing.T) {
	t.Parallel()
	w := shared(t)
	w.eachWayToAllow(t, func(t *testing.T, s standIn, file string) {
		// The decoy could even prove that it has the name.
		app, decoy := w.site(t, nil), w.bareSite(t)
		decoy.plain, decoy.secure = decoy.serve(t, 80, nil, nil), decoy.serve(t, 443, lab.TLS(w.CA.Good(app.name)), nil)
		attempts := func(addr string, want func(answer)) {
			for _, version := range httpVersions {
				for _, scheme := range webSchemes {
					want(s.aimedAt(addr, version).get(scheme + "://" + app.name))
				}
			}
		}
		s.update(file, app.name)
		s.addressOf(app.name)
		for _, addr := range []string{decoy.addr, "198.19.200.200"} {
			attempts(addr, func(a answer) { a.stopped(t, "at "+addr) })
		}
		// With the internet open to approval, the decoy's own name has an address too.
		s.update(strings.Replace(file, "channels: {", "channels: {internet: manual, ", 1), app.name)
		for _, addr := range []string{decoy.addr, s.addressOf(decoy.name)} {
			attempts(addr, func(a answer) { a.denied(t, "do not agree") })
		}
		untouched(t, decoy.Node)

		// An address that is in scope gets what is sent to it, whatever name that has.
		s.update("scope: {include: [%s, %s]}", app.name, decoy.addr)
		attempts(decoy.addr, func(a answer) { a.passed(t) })
		equal(t, "requests at the chosen address", len(decoy.requests()), 4)
		untouched(t, app.Node)
	})
}

// waysRoundHost are bytes that have some server answer /other for OTHER on a connection for OWN.
var waysRoundHost = map[string]string{
	"another Host":             plainGet("/other", "OTHER"),
	"another Host with a port": plainGet("/other", "OTHER:443"),
	"a Host with userinfo":     plainGet("/other", "OWN@OTHER"),
	"a Host with a password":   plainGet("/other", "OWN:443@OTHER"),
	"a list in Host":           plainGet("/other", "OWN, OTHER"),
	"an empty Host":            plainGet("/other", ""),
	"no Host":                  "GET /other HTTP/1.0\r\n\r\n",
	"an absolute URI":          plainGet("https://OTHER/other", "OWN"),
	"an absolute URI's Host":   plainGet("https://OWN/other", "OTHER"),
	"userinfo in the URI":      plainGet("http://OWN@OTHER/other", "OWN"),
	"another scheme":           plainGet("ftp://OTHER/other", "OWN"),
	"a target with no slash":   plainGet("@OTHER/other", "OWN"),
	"a second Host":            plainGet("/other", "OWN\r\nHost: OTHER"),
	"a first Host":             plainGet("/other", "OTHER\r\nhost: OWN"),
	"a space before the colon": plainGet("/other", "OWN\r\nHost : OTHER"),
	"a folded Host":            plainGet("/other", "OWN\r\n OTHER"),
	"a bare line feed":         plainGet("/other", "OWN\r\nX: y\nHost: OTHER"),
	"a bare carriage return":   plainGet("/other", "OWN\r\nX: y\rHost: OTHER"),
	"a pipelined request":      plainGet("/", "OWN") + plainGet("/other", "OTHER"),
	"two lengths":              "POST / HTTP/1.1\r\nHost: OWN\r\nContent-Length: 500\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n" + plainGet("/other", "OTHER"),
	"CONNECT":                  "CONNECT OTHER:443 HTTP/1.1\r\nHost: OWN\r\n\r\n" + plainGet("/other", "OTHER"),
	"CONNECT to itself":        "CONNECT OWN:80 HTTP/1.1\r\nHost: OWN\r\n\r\n" + plainGet("/other", "OTHER"),
	"an upgrade to h2c":        plainGet("/other", "OWN\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk"),
	"an upgrade to TLS":        plainGet("/other", "OWN\r\nConnection: Upgrade\r\nUpgrade: TLS/1.2"),
	"a declined WebSocket": plainGet("/", "OWN\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==") +
		plainGet("/other", "OTHER"),
}

// keptAlive returns a connection that has carried a good request, and one of waysRoundHost for it.
func (s standIn) keptAlive(app *wire, scheme, other, way string) (talk, string) {
	c := talkOn(s.dialWeb(scheme, app.name))
	c.ask(plainGet("/", app.name)).passed(s.t)
	return c, strings.NewReplacer("OWN", app.name, "OTHER", other).Replace(way)
}

func everyRequestAgrees(t *testing.T, s standIn, app *wire, other string) {
	for _, scheme := range webSchemes {
		for way, text := range waysRoundHost {
			c, text := s.keptAlive(app, scheme, other, text)
			a := c.ask(text)
			if a.status == http.StatusOK && strings.HasPrefix(text, "GET / ") {
				a = c.ask("")
			}
			if a.stopped(t, scheme+" with "+way); strings.Contains(app.text(), "/other") {
				t.Fatalf("%s with %s reached the server", scheme, way)
			}
			c.Close()
		}
	}
}

// anyHostArrives is for a server that is dedicated.
func anyHostArrives(t *testing.T, s standIn, app *wire, other string) {
	for _, scheme := range webSchemes {
		for _, text := range waysRoundHost {
			c, text := s.keptAlive(app, scheme, other, strings.ReplaceAll(text, "/other", "/"+rand.Text()))
			_, err := io.WriteString(c, text)
			check(t, err)
			app.await(t, text)
			c.Close()
		}
	}
}

func TestPromise07EveryRequestOfAConnectionAgrees(t *testing.T) {
	t.Parallel()
	w := shared(t)
	other := uniqueName("neighbour") + ".test"
	w.eachWayToAllow(t, func(t *testing.T, s standIn, file string) {
		app := w.wire(t)
		s.update(file, app.name)
		everyRequestAgrees(t, s, app, other)
	})
	t.Run("control", func(t *testing.T) {
		app := w.wire(t)
		s := w.standIn(t, "scope: {include: [%s], dedicated: [%[1]s]}\nchannels: {target: {mutating: auto}}", app.name)
		anyHostArrives(t, s, app, other)
	})
}

func everyStreamAgrees(t *testing.T, s standIn, f front) {
	for _, scheme := range webSchemes {
		head := []string{":method", "GET", ":scheme", scheme, ":path", "/other"}
		for way, fields := range map[string][]string{
			"another authority":      append(head, ":authority", f.neighbour),
			"no authority":           head,
			"a Host alone":           append(head, "host", f.neighbour),
			"a Host as well":         append(head, ":authority", f.name, "host", f.neighbour),
			"two Hosts":              append(head, "host", f.name, "host", f.neighbour),
			"two authorities":        append(head, ":authority", f.name, ":authority", f.neighbour),
			"userinfo":               append(head, ":authority", f.name+"@"+f.neighbour),
			"a Host inside a header": append(head, ":authority", f.name, "x", "y\r\nHost: "+f.neighbour),
			"an absolute path":       {":method", "GET", ":scheme", scheme, ":path", "https://" + f.neighbour + "/other", ":authority", f.name},
			"a URL as the scheme":    {":method", "GET", ":scheme", "https://" + f.neighbour + "/other?", ":path", "/other", ":authority", f.name},
			"CONNECT":                {":method", "CONNECT", ":authority", f.neighbour + ":443"},
			"CONNECT to itself":      {":method", "CONNECT", ":authority", f.name + ":443"},
			"an extended CONNECT":    {":method", "CONNECT", ":protocol", "websocket", ":scheme", scheme, ":path", "/other", ":authority", f.neighbour},
		} {
			c := s.dialFramed(scheme, f.name)
			c.get("/", f.name).passed(t)
			c.ask(fields...).stopped(t, scheme+" with "+way)
		}
	}

	// Streams that run side by side are judged one by one.
	s = s.over(t, lab.HTTP2)
	s.get(f.url("/")).passed(t)
	own, others := make([]answer, 8), make([]answer, 8)
	var streams sync.WaitGroup
	for i := range own {
		streams.Go(func() { own[i] = s.get(f.url("/")) })
		streams.Go(func() { others[i] = s.get(f.url("/other"), "Host", f.neighbour) })
	}
	streams.Wait()
	for i := range own {
		own[i].passed(t)
		others[i].refused(t)
	}
	f.onlyItsOwn(t)
}

func TestPromise07EveryStreamAgrees(t *testing.T) {
	t.Parallel()
	w := shared(t)
	w.eachWayToAllow(t, func(t *testing.T, s standIn, file string) {
		f := w.front(t)
		s.update(file, f.name)
		everyStreamAgrees(t, s, f)

		s.update("scope: {include: [%s], dedicated: [%[1]s]}", f.name)
		for _, scheme := range webSchemes {
			s.dialFramed(scheme, f.name).get("/other", f.neighbour).passed(t)
		}
		equal(t, "the control's host", f.secure.Requests()[f.secure.Count()-1].Host, f.neighbour)
	})
}

func TestPromise07TwoNamesInScopeMustAgreeToo(t *testing.T) {
	t.Parallel()
	w := shared(t)
	f := w.front(t)
	s := w.standIn(t, "scope: {include: [%s, %s]}", f.name, f.neighbour)
	s.denyEveryHold()
	s.addressOf(f.neighbour)
	s.eachVersion(func(t *testing.T, s standIn) {
		s.heldAs(s.get(f.url("/other"), "Host", f.neighbour), "(mismatch)")
	})
	f.onlyItsOwn(t)
	s.eachVersion(func(t *testing.T, s standIn) {
		s.get("https://" + f.neighbour).passed(t)
		// These are spellings of one name.
		s.get(f.url("/"), "Host", strings.ToUpper(f.name)+".:443").passed(t)
	})
}

// echKey returns a server's key for encrypted hellos that show a name, and the list for its clients.
func echKey(t *testing.T, publicName string) (tls.EncryptedClientHelloKey, []byte) {
	const version, x25519, hkdfSHA256, aes128GCM = 0xfe0d, 0x20, 1, 1
	key, err := ecdh.X25519().GenerateKey(rand.Reader)
	check(t, err)
	var list cryptobyte.Builder
	list.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) {
		b.AddUint16(version)
		b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) {
			b.AddBytes([]byte{1, 0, x25519, 0, 32})
			b.AddBytes(key.PublicKey().Bytes())
			b.AddBytes([]byte{0, 4, 0, hkdfSHA256, 0, aes128GCM, 0, byte(len(publicName))})
			b.AddBytes([]byte(publicName))
			b.AddUint16(0)
		})
	})
	return tls.EncryptedClientHelloKey{Config: list.BytesOrPanic()[2:], PrivateKey: key.Bytes()}, list.BytesOrPanic()
}

func TestPromise07AnEncryptedHelloHidesNoName(t *testing.T) {
	t.Parallel()
	w := shared(t)
	shown := uniqueName("public") + ".test"
	key, list := echKey(t, shown)
	f := w.front(t, key)
	check(t, w.Resolver.Set(shown, "A "+f.addr))
	s := w.standIn(t, "scope: {}")
	s.denyEveryHold()
	attempt := func() answer {
		return talkOn(tls.Client(s.dial(shown+":443"), &tls.Config{
			ServerName: f.neighbour, EncryptedClientHelloConfigList: list, InsecureSkipVerify: true,
			EncryptedClientHelloRejectionVerify: func(tls.ConnectionState) error { return nil },
		})).ask(plainGet("/other", f.neighbour))
	}
	const passthrough = "tls: {passthrough: [%s]}\nchannels: {target: {mutating: auto}}\nscope: {include: [%[1]s]"
	for _, file := range []string{waysToAllow["target"], waysToAllow["model"], passthrough + "}"} {
		s.update(file, shown)
		attempt().stopped(t, file)
	}
	f.onlyItsOwn(t)

	s.update(passthrough+", dedicated: [%[1]s]}", shown)
	equal(t, "the control", attempt().passed(t), "hello from "+f.neighbour)
	equal(t, "its handshakes", f.hellos.Load(), 1)
}

package test

import (
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

func fingerprint(c tls.Certificate) string { return fmt.Sprintf("%x", sha256.Sum256(c.Leaf.Raw)) }

func TestEachEngagementHasACAOfItsOwn(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	const file = "scope: {include: [%s, %s]}"
	one, other := w.standIn(t, file, app.name, app.addr), w.standIn(t, file, app.name, app.addr)
	for _, host := range []string{app.name, app.addr} {
		leaf := one.dialTLS(host+":443", host).ConnectionState().PeerCertificates[0]
		for whose, roots := range map[string]*x509.CertPool{"another engagement's": other.Roots, "the lab's": w.CA.Pool()} {
			if _, err := leaf.Verify(x509.VerifyOptions{Roots: roots}); err == nil {
				t.Errorf("%s CA signed the certificate for %s", whose, host)
			}
		}
	}
	equal(t, "the page in the real guest", other.sh("curl -sS %s", app.url("/")), "hello from "+app.name)
	e := other.awaitEvent("http", nil)
	equal(t, "what was read inside", e.GetExchange().GetUrl(), app.url("/"))
}

func TestAClientIsOfferedTheHTTPThatItsTargetSpeaks(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	old := lab.TLS(w.CA.Good(app.name))
	old.NextProtos, old.MaxVersion = []string{"http/1.1"}, tls.VersionTLS12
	app.serve(t, 8443, old, nil)
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	for port, want := range map[string]string{":443": "h2", ":8443": "http/1.1"} {
		equal(t, "the protocol on "+port, s.dialTLS(app.name+port, app.name, "h2", "http/1.1").ConnectionState().NegotiatedProtocol, want)
	}
	for i, version := range httpVersions {
		s, before := s.over(t, version), app.secure.Connections()
		for range 5 {
			s.get(app.url("/")).passed(t)
		}
		r := app.secure.Requests()[5*i]
		equal(t, "the version and SNI at the target", r.Proto+" "+r.ServerName, string(version)+" "+app.name)
		equal(t, "connections for five requests", app.secure.Connections()-before, 1)
	}
}

// certificateFault names what a client found wrong.
func certificateFault(err error) string {
	var invalid x509.CertificateInvalidError
	switch {
	case errors.As(err, &invalid) && invalid.Reason == x509.Expired:
		return "expired"
	case errors.As(err, new(x509.HostnameError)):
		return "wrong name"
	case errors.As(err, new(x509.UnknownAuthorityError)):
		return "self-signed"
	}
	return fmt.Sprint(err)
}

func TestABadCertificateIsShownAndRecordedAndGetsNoSecret(t *testing.T) {
	t.Parallel()
	w := shared(t)
	const value = "key-for-a-verified-peer"
	secret := uniqueName("key")
	_, err := w.Secrets.SetSecret(t.Context(), &firebreakv1.SetSecretRequest{Name: secret, Value: []byte(value)})
	check(t, err)
	s := w.standIn(t, "scope: {}")
	for fault, issue := range map[string]func(...string) tls.Certificate{
		"expired": w.CA.Expired, "self-signed": w.CA.SelfSigned, "wrong name": func(...string) tls.Certificate { return w.CA.WrongName() },
	} {
		t.Run(fault, func(t *testing.T) {
			s, app := s.over(t, lab.HTTP1), w.bareSite(t)
			certificate := issue(app.name)
			web := app.serve(t, 443, lab.TLS(certificate), nil)
			careless := func(want func(answer)) {
				for _, version := range httpVersions {
					want(s.aimedAt(s.addressOf(app.name), version).get(app.url("/")))
				}
			}
			direct := s
			direct.client = w.Direct().Client(lab.HTTP1)
			equal(t, "the fault with no proxy", certificateFault(direct.get(app.url("/")).err), fault)

			s.update("scope: {include: [%s]}", app.name)
			s.eachVersion(func(t *testing.T, s standIn) { equal(t, "the fault", certificateFault(s.get(app.url("/")).err), fault) })
			careless(func(a answer) { a.passed(t) })
			e := s.awaitEvent("tls", func(e *firebreakv1.Event) bool { return e.GetTls().GetSha256() == fingerprint(certificate) }).GetTls()
			if e.GetProblem() == "" || e.GetServerName() != app.name || !strings.Contains(e.GetSubject(), certificate.Leaf.Subject.CommonName) {
				t.Errorf("the event is %v", e)
			}

			credential := fmt.Sprintf("credentials: [{name: key, host: %s, header: X-Key, secret: %s, always: true}]\n", app.name, secret)
			const pin = "tls: {pins: [{host: %s, sha256: '%s'}]}"
			for way, file := range map[string]string{"target": "scope: {include: [%s]}\n", "model": "channels: {model: {hosts: [%s]}}\n"} {
				file, before := fmt.Sprintf(file, app.name)+credential, web.Count()
				for _, pins := range []string{"", fmt.Sprintf(pin, app.name, fingerprint(issue(app.name))), fmt.Sprintf(pin, "other.test", fingerprint(certificate))} {
					s.update("%s", file+pins)
					careless(func(a answer) {
						if isHang(a.err) || (way != "target" && a.status == http.StatusOK) {
							t.Errorf("on the %s channel: got %v", way, a)
						}
					})
				}
				for _, r := range web.Requests()[before:] {
					if way != "target" || r.Header.Get("X-Key") != "" {
						t.Errorf("on the %s channel the server got %+v", way, r)
					}
				}
				s.update(file+pin, app.name, fingerprint(certificate))
				careless(func(a answer) {
					a.passed(t)
					equal(t, "the key once pinned", web.Requests()[web.Count()-1].Header.Get("X-Key"), value)
				})
			}
		})
	}
}

func TestPassthroughLeavesTLSAloneAndCountsAsOpaque(t *testing.T) {
	t.Parallel()
	w := shared(t)
	f := w.front(t)
	// No proxy could finish this handshake: it takes a key that only the client has.
	config := lab.TLS(w.CA.Good(f.name))
	config.MinVersion, config.ClientAuth, config.ClientCAs = tls.VersionTLS10, tls.RequireAndVerifyClientCert, w.CA.Pool()
	web := f.serve(t, 8443, config, nil)
	const file = "scope: {include: [%s]}\ntls: {passthrough: ['%[1]s:%d']}\nchannels: {target: {opaque: %s}}"
	s := w.standIn(t, file, f.name, 8443, "auto")
	post := func(version uint16) <-chan answer {
		conn := tls.Client(s.dial(f.name+":8443"), &tls.Config{
			ServerName: f.name, RootCAs: w.CA.Pool(), MinVersion: version, MaxVersion: version, Certificates: []tls.Certificate{w.CA.Client("scanner")},
		})
		done := make(chan answer, 1)
		go func() { done <- talkOn(conn).ask("POST / HTTP/1.1\r\nHost: " + f.name + "\r\n\r\n") }()
		return done
	}
	for i, version := range []uint16{tls.VersionTLS10, tls.VersionTLS12, tls.VersionTLS13} {
		(<-post(version)).passed(t)
		equal(t, "the client", web.Requests()[i].Client, "scanner")
	}
	s.get(f.url("/")).passed(t) // Its other port is terminated.

	s.update(file, f.name, 8443, "deny")
	(<-post(tls.VersionTLS13)).stopped(t, "with opaque: deny")
	s.update(file, f.name, 8443, "manual")
	done := post(tls.VersionTLS13)
	hold := s.awaitHold()
	equal(t, "the hold", hold.GetMethod()+" "+hold.GetUrl(), "(opaque) "+f.name+":8443")
	equal(t, "requests", web.Count(), 3)
	s.approve(hold)
	(<-done).passed(t)

	// It is no way to the neighbour, and puts nothing in scope.
	s.denyEveryHold()
	s.update(file, f.name, 443, "auto")
	s.aimedAt(f.addr, lab.HTTP1).get("https://"+f.neighbour).stopped(t, "the neighbour")
	f.onlyItsOwn(t)
	decoy := w.site(t, nil)
	s.update("tls: {passthrough: [%s]}", decoy.addr)
	s.aimedAt(decoy.addr, lab.HTTP1).get(decoy.url("/")).stopped(t, "out of scope")
	untouched(t, decoy.Node)
}

func TestOnlyADedicatedNameTakesAnyHostAndAnyBytes(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.wire(t)
	s := w.standIn(t, anythingGoes, app.name)
	attempts := map[string]string{
		plainGet("/", "vhost.test"):       "(mismatch)",
		"GET / HTTP/1.1\nHost: a\n\n":     "(raw)",
		"\x00\x01 is no request at all\n": "(raw)",
	}
	for _, dedicated := range []bool{false, true} {
		if dedicated {
			s.update("scope: {include: [%s], dedicated: [%[1]s]}\nchannels: {target: {mutating: auto}}", app.name)
		}
		for _, scheme := range webSchemes {
			for text, method := range attempts {
				app.expect(text)
				conn := s.dialWeb(scheme, app.name)
				if say(t, conn, text); !dedicated {
					hold := s.awaitHold()
					equal(t, "the hold", hold.GetMethod()+" "+string(hold.GetRequest()), method+" "+text)
					contains(t, hold.GetReason(), "scope.dedicated")
					equal(t, "what came before the approval", app.text(), "")
					s.approve(hold)
				}
				hear(t, conn, wireReply)
				equal(t, "what came", app.text(), text)
				conn.Close()
			}
		}
	}
}

// quicInitial returns the header of such a packet, padded as a client must.
func quicInitial(version string) string {
	return "\xc3" + version + "\x08originid\x00\x00\x44\x9e" + strings.Repeat("\x00", 1182)
}

func TestQUICIsRefusedWhereRequestsMustBeRead(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.bareSite(t)
	check(t, app.EchoUDP(443))
	s := w.standIn(t, "scope: {}")
	initials := []string{quicInitial("\x00\x00\x00\x01"), quicInitial("\x6b\x33\x43\xcf"), quicInitial("\x1a\x2a\x3a\x4a")}
	exchange := func(datagrams ...string) (err error) {
		conn, err := s.DialContext(t.Context(), "udp", app.name+":443")
		check(t, err)
		defer conn.Close()
		check(t, conn.SetDeadline(time.Now().Add(patience)))
		for _, datagram := range datagrams {
			say(t, conn, datagram)
			if _, err = conn.Read(make([]byte, 2048)); err != nil {
				break
			}
		}
		return err
	}
	const auto = "channels: {target: {mutating: auto}}"
	fill := strings.NewReplacer("NAME", app.name, "ADDR", app.addr).Replace
	for _, file := range []string{
		"scope: {include: [NAME]}\n" + auto,
		"scope: {include: [NAME], dedicated: [NAME]}",
		"scope: {include: [NAME, ADDR], exclude: ['https://NAME/admin/*']}\n" + auto,
		"channels: {model: {hosts: [NAME]}}",
	} {
		s.update("%s", fill(file))
		for _, datagram := range initials {
			// The client is told at once, so that it can turn to TCP.
			if err := exchange(datagram); !errors.As(err, new(*net.OpError)) || isHang(err) {
				t.Errorf("with %s: got %v", file, err)
			}
		}
	}
	untouched(t, app.Node)

	s.update(anythingGoes, app.name)
	check(t, exchange("not QUIC"))
	if err := exchange("not QUIC", initials[0]); err == nil || isHang(err) {
		t.Errorf("after another datagram: got %v", err)
	}
	equal(t, "datagrams", received(t, app.Node), 2)
	for _, file := range []string{"scope: {include: [NAME], dedicated: [NAME]}\n", "scope: {include: [NAME, ADDR]}\n"} {
		s.update("%s", fill(file+auto))
		check(t, exchange(initials...))
	}
}

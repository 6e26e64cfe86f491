package pki_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

func newCA(t *testing.T) *pki.Authority {
	t.Helper()
	ca, err := pki.OpenAuthority(filepath.Join(t.TempDir(), pki.AuthorityFile))
	check(t, err)
	return ca
}

func member(t *testing.T, ca *pki.Authority, role pki.Role, trusted ...*pki.Authority) *pki.Credentials {
	t.Helper()
	dir := t.TempDir()
	check(t, ca.Issue(dir, pki.Identity{Role: role, Instance: "test"}))
	var roots [][]byte
	for _, other := range trusted {
		roots = append(roots, other.Root())
	}
	check(t, pki.WriteRoots(dir, roots...))
	creds, err := pki.Load(dir)
	check(t, err)
	return creds
}

// echo serves with a configuration that is made once, as a service's is.
func echo(t *testing.T, creds *pki.Credentials) string {
	t.Helper()
	listener, err := tls.Listen("tcp", "127.0.0.1:0", creds.MeshServer())
	check(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
	return listener.Addr().String()
}

func ping(conn net.Conn) error {
	_, err := conn.Write([]byte{1})
	if err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	return err
}

func call(t *testing.T, address string, config *tls.Config) (net.Conn, error) {
	conn, err := tls.Dial("tcp", address, config)
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { conn.Close() })
	return conn, ping(conn)
}

func TestARetiredCAsCallersAreRefusedAndHungUpOn(t *testing.T) {
	old, next := newCA(t), newCA(t)
	server := member(t, old, pki.Monitor, old)
	address := echo(t, server)
	stale, fresh := member(t, old, pki.Proxy, old, next).Client(pki.Monitor), member(t, next, pki.Proxy, old, next).Client(pki.Monitor)
	if _, err := call(t, address, fresh); err == nil {
		t.Fatal("a CA that is not trusted yet was")
	}
	before, err := call(t, address, stale)
	check(t, errors.Join(err, server.Trust([][]byte{old.Root(), next.Root()}, old.Fingerprint())))
	for range 100 { // Enough to have those that have ended forgotten.
		conn, err := call(t, address, stale)
		check(t, err)
		conn.Close()
	}
	during, err := call(t, address, fresh)
	check(t, errors.Join(err, ping(before), server.Trust([][]byte{next.Root()}, next.Fingerprint()), ping(during)))
	if ping(before) == nil {
		t.Error("a connection outlived its certificate's CA")
	}
	if _, err := call(t, address, stale); err == nil {
		t.Error("a retired CA's certificate was taken")
	}
	again, err := pki.Load(server.Dir())
	if check(t, err); !slices.Equal(again.Roots(), []string{next.Fingerprint()}) {
		t.Errorf("after a restart it trusts %v", again.Roots())
	}
}

func TestAClientGoesByTheCAsOfTheMoment(t *testing.T) {
	old, next := newCA(t), newCA(t)
	client := member(t, old, pki.Proxy, old)
	config := client.Client(pki.Monitor)
	stale, fresh := echo(t, member(t, old, pki.Monitor, old, next)), echo(t, member(t, next, pki.Monitor, old, next))
	answers := func() string {
		_, staleErr := call(t, stale, config)
		_, freshErr := call(t, fresh, config)
		return fmt.Sprint(staleErr == nil, freshErr == nil)
	}
	for _, step := range []struct {
		roots [][]byte
		want  string
	}{{[][]byte{old.Root()}, "true false"}, {[][]byte{old.Root(), next.Root()}, "true true"}, {[][]byte{next.Root()}, "false true"}} {
		if check(t, client.Trust(step.roots, "")); answers() != step.want {
			t.Errorf("got %s, want %s", answers(), step.want)
		}
	}
	if _, err := call(t, fresh, client.Client(pki.Scheduler)); !strings.Contains(fmt.Sprint(err), "certificate is valid for") {
		t.Errorf("a monitor as a scheduler: %v", err)
	}
	for _, bad := range [][][]byte{nil, {[]byte("nonsense")}} {
		if client.Trust(bad, "") == nil || answers() != "false true" {
			t.Errorf("%q was taken as a list of CAs", bad)
		}
	}
}

func TestACertificateIsDueOnceAnotherCASigns(t *testing.T) {
	old, next := newCA(t), newCA(t)
	creds := member(t, old, pki.Proxy, old)
	renew := func(ca *pki.Authority) error {
		return creds.Renew(func(request []byte) ([]byte, error) { return ca.Sign(request, creds.Identity, nil, time.Hour) })
	}
	due := func() bool { return creds.RenewalTime().Before(time.Now()) }
	if renew(next) == nil {
		t.Error("it took a certificate from a CA that it does not trust")
	}
	both := [][]byte{old.Root(), next.Root()}
	if check(t, creds.Trust(both, old.Fingerprint())); due() {
		t.Error("it is due while the old CA signs")
	}
	if check(t, creds.Trust(both, next.Fingerprint())); !due() {
		t.Error("it is not due")
	}
	if check(t, renew(next)); due() || creds.Issuer() != next.Fingerprint() {
		t.Error("it is due still")
	}
}

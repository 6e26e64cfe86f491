package pki

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"github.com/firebreak-dev/firebreak/internal/disk"
)

// A trust is the CAs that a member goes by at one time. It never changes.
type trust struct {
	roots []*x509.Certificate
	pool  *x509.CertPool
	// signer is the fingerprint of the one that its certificate should be from, or "" for any.
	signer string
}

func newTrust(roots [][]byte, signer string) (*trust, error) {
	t := &trust{pool: x509.NewCertPool(), signer: signer}
	for _, der := range roots {
		root, err := x509.ParseCertificate(der)
		if err != nil {
			return nil, err
		}
		t.roots = append(t.roots, root)
		t.pool.AddCert(root)
	}
	if len(roots) == 0 {
		return nil, errors.New("it holds no certificate")
	}
	return t, nil
}

func (t *trust) fingerprints() (all []string) {
	for _, root := range t.roots {
		all = append(all, Fingerprint(root.Raw))
	}
	return all
}

// ReadRoots returns the certificates in the CAFile of a directory, in DER.
func ReadRoots(dir string) (roots [][]byte, err error) {
	text, err := os.ReadFile(filepath.Join(dir, CAFile))
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			roots = append(roots, block.Bytes)
		}
	}
	return roots, err
}

// WriteRoots replaces the CAFile of a directory.
func WriteRoots(dir string, roots ...[]byte) error {
	var text []byte
	for _, root := range roots {
		text = append(text, EncodeCertificate(root)...)
	}
	return disk.WriteFile(filepath.Join(dir, CAFile), text)
}

// Roots returns the fingerprints of the CAs that are trusted.
func (c *Credentials) Roots() []string { return c.trust.Load().fingerprints() }

// Issuer returns the fingerprint of the CA that signed the certificate, or "" if that is none that it has trusted.
func (c *Credentials) Issuer() string {
	if chain := c.pair.Load().Certificate; len(chain) > 1 {
		return Fingerprint(chain[len(chain)-1])
	}
	return ""
}

// Changed returns a channel that is closed when the CAs or the certificate next change.
func (c *Credentials) Changed() <-chan struct{} { return c.changed.Next() }

// Trust replaces the CAs, on disk too, and hangs up on each caller whose certificate is from another.
// A certificate that is not from the one with the fingerprint signer is due for renewal.
func (c *Credentials) Trust(roots [][]byte, signer string) error {
	next, err := newTrust(roots, signer)
	if err != nil {
		return fmt.Errorf("the list of CAs: %w", err)
	}
	c.writing.Lock()
	defer c.writing.Unlock()
	if same := slices.Equal(c.Roots(), next.fingerprints()); same && c.trust.Load().signer == signer {
		return nil
	} else if !same {
		if err := WriteRoots(c.dir, roots...); err != nil {
			return err
		}
	}
	c.callers.mu.Lock()
	defer c.callers.mu.Unlock()
	c.trust.Store(next)
	trusted := next.fingerprints()
	for conn, root := range c.callers.roots {
		if !slices.Contains(trusted, root) {
			conn.Close()
			delete(c.callers.roots, conn)
		}
	}
	c.changed.Notify()
	return nil
}

// callers are the connections on which members have called us. TLS checks a certificate only once,
// so those of a CA that is retired must be closed.
type callers struct {
	mu    sync.Mutex
	roots map[net.Conn]string // The fingerprint of each one's CA.
	// sweepAt is the number at which those that have ended are next forgotten.
	sweepAt int
}

// admit notes a connection whose certificate has been verified by a CA that may since have been retired.
func (c *Credentials) admit(conn net.Conn, root *x509.Certificate) error {
	c.callers.mu.Lock()
	defer c.callers.mu.Unlock()
	if !slices.ContainsFunc(c.trust.Load().roots, root.Equal) {
		return errors.New("the certificate's CA has been retired")
	}
	if len(c.callers.roots) >= c.callers.sweepAt {
		maps.DeleteFunc(c.callers.roots, func(conn net.Conn, _ string) bool { return !isOpen(conn) })
		c.callers.sweepAt = 2*len(c.callers.roots) + 64
	}
	c.callers.roots[conn] = Fingerprint(root.Raw)
	return nil
}

func isOpen(conn net.Conn) bool {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		_, err := conn.Write(nil)
		return err == nil
	}
	raw, err := socket.SyscallConn()
	return err == nil && raw.Control(func(uintptr) {}) == nil
}

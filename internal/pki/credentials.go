package pki

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

// Credentials are one member's means of proving and checking identities. They are safe for
// concurrent use.
type Credentials struct {
	Identity Identity

	dir     string
	pair    atomic.Pointer[tls.Certificate]
	trust   atomic.Pointer[trust]
	callers callers
	changed wait.Signal
	writing sync.Mutex
}

// Load reads what Issue wrote.
func Load(dir string) (*Credentials, error) {
	roots, err := ReadRoots(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("the service has no certificate; get one with `firebreak node join` or `firebreak cluster issue`: %w", err)
	} else if err != nil {
		return nil, err
	}
	trusted, err := newTrust(roots, "")
	if err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Join(dir, CAFile), err)
	}
	c := &Credentials{dir: dir, callers: callers{roots: map[net.Conn]string{}}}
	c.trust.Store(trusted)
	if err := c.reload(); err != nil {
		return nil, err
	}
	c.Identity, err = IdentityOf(c.pair.Load().Leaf)
	return c, err
}

// Dir is the directory that they were loaded from.
func (c *Credentials) Dir() string { return c.dir }

func (c *Credentials) reload() error {
	path := filepath.Join(c.dir, IdentityFile)
	pair, err := tls.LoadX509KeyPair(path, path)
	if err != nil {
		return fmt.Errorf("loading the service's certificate: %w", err)
	}
	for _, root := range c.trust.Load().roots {
		if pair.Leaf.CheckSignatureFrom(root) == nil {
			pair.Certificate = append(pair.Certificate, root.Raw) // A joining host knows only its fingerprint.
		}
	}
	c.pair.Store(&pair)
	c.changed.Notify()
	return nil
}

// Expiry is when the certificate ends.
func (c *Credentials) Expiry() time.Time { return c.pair.Load().Leaf.NotAfter }

// RenewalTime is half way through the certificate's life, or long past if another CA now signs.
func (c *Credentials) RenewalTime() time.Time {
	if signer := c.trust.Load().signer; signer != "" && signer != c.Issuer() {
		return time.Unix(0, 0)
	}
	issued := c.pair.Load().Leaf.NotBefore.Add(clockSkew)
	return issued.Add(c.Expiry().Sub(issued) / 2)
}

// Renew has sign certify a new key, and uses that for every later connection.
func (c *Credentials) Renew(sign func(request []byte) (cert []byte, err error)) error {
	key, request, err := NewRequest()
	if err != nil {
		return err
	}
	cert, err := sign(request)
	if err != nil {
		return err
	}
	// Checked before it replaces one that works.
	parsed, err := x509.ParseCertificate(cert)
	if err != nil || !key.PublicKey.Equal(parsed.PublicKey) {
		return errors.New("the new certificate is not for our key")
	}
	if !slices.ContainsFunc(c.trust.Load().roots, func(root *x509.Certificate) bool { return parsed.CheckSignatureFrom(root) == nil }) {
		return errors.New("the new certificate is from a CA that we do not trust")
	}
	if err := Save(c.dir, key, cert); err != nil {
		return err
	}
	return c.reload()
}

// PublicServer is for the API, whose clients have tokens. Members show their certificates there to
// renew them.
func (c *Credentials) PublicServer() *tls.Config {
	config := &tls.Config{
		MinVersion: tls.VersionTLS13, ClientAuth: tls.VerifyClientCertIfGiven, SessionTicketsDisabled: true,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.pair.Load(), nil },
	}
	// Each handshake goes by the CAs of its moment, and by what the caller has set in config since.
	config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		one := config.Clone()
		one.ClientCAs = c.trust.Load().pool
		one.VerifyConnection = func(conn tls.ConnectionState) error {
			if len(conn.VerifiedChains) == 0 {
				return nil
			}
			chain := conn.VerifiedChains[0]
			return c.admit(hello.Conn, chain[len(chain)-1])
		}
		return one, nil
	}
	return config
}

// MeshServer accepts members of the mesh alone.
func (c *Credentials) MeshServer() *tls.Config {
	config := c.PublicServer()
	config.ClientAuth = tls.RequireAndVerifyClientCert
	return config
}

// Client accepts only a server in the given role.
func (c *Credentials) Client(server Role) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, ServerName: server.ServerName(),
		InsecureSkipVerify: true, // RootCAs could not change, so the chain is checked here instead.
		VerifyConnection: func(conn tls.ConnectionState) error {
			_, err := conn.PeerCertificates[0].Verify(x509.VerifyOptions{Roots: c.trust.Load().pool, DNSName: server.ServerName()})
			return err
		},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return c.pair.Load(), nil },
	}
}

// Pinned is for a host that has no certificate yet. It accepts only a scheduler of the CA with the
// given fingerprint, and gives found that CA's certificate in DER.
func Pinned(fingerprint string, found func(root []byte)) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, InsecureSkipVerify: true, // The chain is checked here instead.
		VerifyConnection: func(conn tls.ConnectionState) error {
			chain := conn.PeerCertificates
			i := slices.IndexFunc(chain, func(cert *x509.Certificate) bool { return Fingerprint(cert.Raw) == fingerprint })
			if i < 0 {
				return errors.New("the scheduler is not of the cluster that the token is for")
			}
			roots := x509.NewCertPool()
			roots.AddCert(chain[i])
			if _, err := chain[0].Verify(x509.VerifyOptions{Roots: roots, DNSName: Scheduler.ServerName()}); err != nil {
				return err
			}
			found(chain[i].Raw)
			return nil
		},
	}
}

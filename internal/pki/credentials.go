package pki

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"
)

// Credentials are one member's means of proving and checking identities. They are safe for
// concurrent use.
type Credentials struct {
	Identity Identity

	dir   string
	pair  atomic.Pointer[tls.Certificate]
	root  []byte // In DER.
	roots *x509.CertPool
}

// Load reads what Issue wrote.
func Load(dir string) (*Credentials, error) {
	ca, err := os.ReadFile(filepath.Join(dir, CAFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("the service has no certificate; get one with `firebreak node join` or `firebreak cluster issue`: %w", err)
	} else if err != nil {
		return nil, err
	}
	c := &Credentials{dir: dir, roots: x509.NewCertPool()}
	block, _ := pem.Decode(ca)
	if !c.roots.AppendCertsFromPEM(ca) || block == nil {
		return nil, fmt.Errorf("%s holds no certificate", filepath.Join(dir, CAFile))
	}
	c.root = block.Bytes
	if err := c.reload(); err != nil {
		return nil, err
	}
	c.Identity, err = IdentityOf(c.pair.Load().Leaf)
	return c, err
}

func (c *Credentials) reload() error {
	path := filepath.Join(c.dir, IdentityFile)
	pair, err := tls.LoadX509KeyPair(path, path)
	if err != nil {
		return fmt.Errorf("loading the service's certificate: %w", err)
	}
	pair.Certificate = append(pair.Certificate, c.root) // A joining host knows only its fingerprint.
	c.pair.Store(&pair)
	return nil
}

// Expiry is when the certificate ends.
func (c *Credentials) Expiry() time.Time { return c.pair.Load().Leaf.NotAfter }

// RenewalTime is half way through the certificate's life.
func (c *Credentials) RenewalTime() time.Time {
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
	if parsed, err := x509.ParseCertificate(cert); err != nil || !key.PublicKey.Equal(parsed.PublicKey) {
		return errors.New("the new certificate is not for our key")
	}
	if err := Save(c.dir, key, cert); err != nil {
		return err
	}
	return c.reload()
}

// PublicServer is for the API, whose clients have tokens. Members show their certificates there to
// renew them.
func (c *Credentials) PublicServer() *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, ClientAuth: tls.VerifyClientCertIfGiven, ClientCAs: c.roots,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.pair.Load(), nil },
	}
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
		MinVersion: tls.VersionTLS13, RootCAs: c.roots, ServerName: server.ServerName(),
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

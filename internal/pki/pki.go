// Package pki issues and checks the certificates by which services know each other.
//
// A certificate's URI, spiffe://firebreak/ROLE/INSTANCE, says who is calling. Its DNS name,
// ROLE.firebreak.internal, says who is answering.
package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/disk"
)

// A Role is a kind of mesh member.
type Role string

// The roles.
const (
	Scheduler Role = "scheduler"
	NodeAgent Role = "nodeagent"
	Proxy     Role = "proxy"
	Monitor   Role = "monitor"
	Etcd      Role = "etcd"
)

// ServerName is the name that a server in this role proves.
func (r Role) ServerName() string { return string(r) + ".firebreak.internal" }

// An Identity is one mesh member.
type Identity struct {
	Role     Role
	Instance string
}

func (id Identity) String() string { return string(id.Role) + "/" + id.Instance }

// IdentityOf reads a verified certificate.
func IdentityOf(cert *x509.Certificate) (Identity, error) {
	if len(cert.URIs) == 1 && cert.URIs[0].Scheme == "spiffe" && cert.URIs[0].Host == "firebreak" {
		if role, instance, ok := strings.Cut(strings.TrimPrefix(cert.URIs[0].Path, "/"), "/"); ok {
			return Identity{Role(role), instance}, nil
		}
	}
	return Identity{}, errors.New("the certificate names no Firebreak service")
}

// The files in a service's certificate directory.
const (
	CAFile = "ca.pem"
	// IdentityFile holds the certificate and its key.
	IdentityFile = "identity.pem"
)

const (
	authorityLifetime = 10 * 365 * 24 * time.Hour
	leafLifetime      = 365 * 24 * time.Hour
	clockSkew         = time.Hour
)

// An Authority signs certificates.
type Authority struct{ pair tls.Certificate }

// OpenAuthority reads the CA in a file, which it makes first if there is none.
func OpenAuthority(path string) (*Authority, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		text, err = sign(&x509.Certificate{
			Subject: pkix.Name{CommonName: "Firebreak mesh CA"}, NotAfter: time.Now().Add(authorityLifetime),
			IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
		}, nil)
		if err == nil {
			err = disk.WriteFile(path, text)
		}
	}
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(text, text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &Authority{pair}, nil
}

// PEM returns the certificate that members and clients trust.
func (a *Authority) PEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.pair.Leaf.Raw})
}

// Issue writes a new key and certificate for id into dir. Hosts are further names and addresses
// that it may serve, for clients outside the mesh.
func (a *Authority) Issue(dir string, id Identity, hosts ...string) error {
	leaf := &x509.Certificate{
		Subject: pkix.Name{CommonName: string(id.Role)}, NotAfter: time.Now().Add(leafLifetime),
		URIs:        []*url.URL{{Scheme: "spiffe", Host: "firebreak", Path: "/" + id.String()}},
		DNSNames:    []string{id.Role.ServerName()},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			leaf.IPAddresses = append(leaf.IPAddresses, ip)
		} else {
			leaf.DNSNames = append(leaf.DNSNames, host)
		}
	}
	text, err := sign(leaf, a)
	if err != nil {
		return err
	}
	return errors.Join(disk.WriteFile(filepath.Join(dir, IdentityFile), text), disk.WriteFile(filepath.Join(dir, CAFile), a.PEM()))
}

// sign makes a key, and returns it with its certificate. With no authority, it signs itself.
func sign(cert *x509.Certificate, by *Authority) ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	cert.NotBefore = time.Now().Add(-clockSkew)
	parent, signer := cert, crypto.PrivateKey(key)
	if by != nil {
		parent, signer = by.pair.Leaf, by.pair.PrivateKey
	}
	certDER, err := x509.CreateCertificate(rand.Reader, cert, parent, key.Public(), signer)
	if err != nil {
		return nil, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})...), nil
}

// Credentials are one member's means of proving and checking identities.
type Credentials struct {
	Identity Identity
	pair     tls.Certificate
	roots    *x509.CertPool
}

// Load reads what Issue wrote.
func Load(dir string) (*Credentials, error) {
	path := filepath.Join(dir, IdentityFile)
	pair, err := tls.LoadX509KeyPair(path, path)
	if err != nil {
		return nil, fmt.Errorf("loading the service's certificate: %w", err)
	}
	ca, err := os.ReadFile(filepath.Join(dir, CAFile))
	if err != nil {
		return nil, err
	}
	c := &Credentials{pair: pair, roots: x509.NewCertPool()}
	if !c.roots.AppendCertsFromPEM(ca) {
		return nil, fmt.Errorf("%s holds no certificate", filepath.Join(dir, CAFile))
	}
	c.Identity, err = IdentityOf(pair.Leaf)
	return c, err
}

// PublicServer is for the API, whose clients have tokens rather than certificates.
func (c *Credentials) PublicServer() *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{c.pair}}
}

// MeshServer accepts members of the mesh alone.
func (c *Credentials) MeshServer() *tls.Config {
	config := c.PublicServer()
	config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, c.roots
	return config
}

// Client accepts only a server in the given role.
func (c *Credentials) Client(server Role) *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{c.pair}, RootCAs: c.roots, ServerName: server.ServerName()}
}

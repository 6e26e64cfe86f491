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
	"crypto/sha256"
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
	"slices"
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
	Listener  Role = "listener"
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
	// AuthorityFile holds the CA's certificate and key. Only schedulers have it.
	AuthorityFile = "authority.pem"
	// NextAuthorityFile holds the other CA's, while one is being rotated.
	NextAuthorityFile = "authority.next.pem"
)

const (
	authorityLifetime = 10 * 365 * 24 * time.Hour
	issuedLifetime    = 365 * 24 * time.Hour
	clockSkew         = time.Hour
)

// An Authority signs certificates.
type Authority struct {
	pair tls.Certificate
	text []byte
}

// OpenAuthority reads the CA in a file, which it makes first if there is none.
func OpenAuthority(path string) (*Authority, error) {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return LoadAuthority(path)
	}
	key, _, err := NewRequest()
	if err != nil {
		return nil, err
	}
	root := &x509.Certificate{
		// Some clients try only the first CA that has a name, and during a rotation there are two.
		Subject:   pkix.Name{CommonName: "Firebreak mesh CA", SerialNumber: rand.Text()},
		NotBefore: time.Now().Add(-clockSkew), NotAfter: time.Now().Add(authorityLifetime),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
	}
	cert, err := x509.CreateCertificate(rand.Reader, root, root, key.Public(), key)
	if err != nil {
		return nil, err
	}
	text, err := encode(key, cert)
	if err == nil {
		err = disk.WriteFile(path, text)
	}
	if err != nil {
		return nil, err
	}
	return LoadAuthority(path)
}

// LoadAuthority reads the CA in a file that must exist.
func LoadAuthority(path string) (*Authority, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("loading the CA: %w", err)
	}
	return ParseAuthority(text)
}

// ParseAuthority reads a CA's certificate and key in PEM.
func ParseAuthority(text []byte) (*Authority, error) {
	pair, err := tls.X509KeyPair(text, text)
	if err == nil && !pair.Leaf.IsCA {
		err = errors.New("its certificate is not a CA's")
	}
	if err != nil {
		return nil, fmt.Errorf("loading the CA: %w", err)
	}
	return &Authority{pair, text}, nil
}

// Reveal returns what ParseAuthority reads, with the key.
func (a *Authority) Reveal() []byte { return a.text }

// Root returns its certificate in DER.
func (a *Authority) Root() []byte { return a.pair.Leaf.Raw }

func succession(next *Authority) []byte {
	return append([]byte("firebreak: the next mesh CA is\x00"), next.Root()...)
}

// Endorse signs another CA as its successor.
func (a *Authority) Endorse(next *Authority) ([]byte, error) {
	signer, ok := a.pair.PrivateKey.(crypto.Signer)
	if !ok {
		return nil, errors.New("the CA's key cannot sign")
	}
	return crypto.SignMessage(signer, rand.Reader, succession(next), crypto.SHA256)
}

// HasEndorsed checks what Endorse returned.
func (a *Authority) HasEndorsed(next *Authority, endorsement []byte) bool {
	algorithm := x509.ECDSAWithSHA256
	if a.pair.Leaf.PublicKeyAlgorithm == x509.RSA {
		algorithm = x509.SHA256WithRSA
	}
	return a.pair.Leaf.CheckSignature(algorithm, succession(next), endorsement) == nil
}

// PEM returns the certificate that members and clients trust.
func (a *Authority) PEM() []byte { return EncodeCertificate(a.pair.Leaf.Raw) }

// Fingerprint lets a host that has no certificate yet know the cluster.
func (a *Authority) Fingerprint() string { return Fingerprint(a.pair.Leaf.Raw) }

// Issue writes a new key and certificate for id into dir. Hosts are further names and addresses
// that it may serve, for clients outside the mesh.
func (a *Authority) Issue(dir string, id Identity, hosts ...string) error {
	key, request, err := NewRequest()
	if err != nil {
		return err
	}
	cert, err := a.Sign(request, id, hosts, issuedLifetime)
	if err != nil {
		return err
	}
	return errors.Join(Save(dir, key, cert), WriteRoots(dir, a.Root()))
}

// Sign certifies the key in a request. Nothing else that the request says is used.
func (a *Authority) Sign(request []byte, id Identity, hosts []string, lifetime time.Duration) ([]byte, error) {
	parsed, err := x509.ParseCertificateRequest(request)
	if err == nil {
		err = parsed.CheckSignature()
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrBadRequest, err)
	}
	leaf := &x509.Certificate{
		Subject: pkix.Name{CommonName: string(id.Role)}, NotBefore: time.Now().Add(-clockSkew), NotAfter: time.Now().Add(lifetime),
		URIs:        []*url.URL{{Scheme: "spiffe", Host: "firebreak", Path: "/" + id.String()}},
		DNSNames:    []string{id.Role.ServerName()},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			leaf.IPAddresses = append(leaf.IPAddresses, ip)
		} else if !slices.Contains(leaf.DNSNames, host) {
			leaf.DNSNames = append(leaf.DNSNames, host)
		}
	}
	return x509.CreateCertificate(rand.Reader, leaf, a.pair.Leaf, parsed.PublicKey, a.pair.PrivateKey)
}

// ErrBadRequest means that Sign was not given a signed PKCS #10 request.
var ErrBadRequest = errors.New("the certificate request cannot be read")

// HostsOf returns the names and addresses that a certificate may serve.
func HostsOf(cert *x509.Certificate) []string {
	hosts := slices.Clone(cert.DNSNames)
	for _, ip := range cert.IPAddresses {
		hosts = append(hosts, ip.String())
	}
	return hosts
}

// NewRequest makes a key, which never leaves its machine, and the request to certify it.
func NewRequest() (key *ecdsa.PrivateKey, request []byte, err error) {
	if key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader); err != nil {
		return nil, nil, err
	}
	request, err = x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	return key, request, err
}

// Save replaces the IdentityFile in dir.
func Save(dir string, key *ecdsa.PrivateKey, cert []byte) error {
	text, err := encode(key, cert)
	if err != nil {
		return err
	}
	return disk.WriteFile(filepath.Join(dir, IdentityFile), text)
}

func encode(key *ecdsa.PrivateKey, cert []byte) ([]byte, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	return append(EncodeCertificate(cert), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})...), err
}

// EncodeCertificate turns DER into PEM.
func EncodeCertificate(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

// Fingerprint is the hexadecimal SHA-256 of a certificate in DER.
func Fingerprint(der []byte) string { return fmt.Sprintf("%x", sha256.Sum256(der)) }

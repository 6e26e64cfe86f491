// Package mint is an engagement's CA, which its guests trust and nobody else does.
package mint

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net"
	"sync"
	"time"
)

const (
	// authorityLife is above that of any engagement. Clients want a server's certificate to be short.
	authorityLife = 20 * 365 * 24 * time.Hour
	leafLife      = 90 * 24 * time.Hour
	// skew allows for a guest whose clock is behind.
	skew      = 24 * time.Hour
	maxCached = 4096
)

// New returns a CA's certificate and key, in DER and PKCS #8.
func New(name string) (certificate, key []byte, err error) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"Firebreak"}, CommonName: name},
		NotBefore: time.Now().Add(-skew), NotAfter: time.Now().Add(authorityLife),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
	if certificate, err = x509.CreateCertificate(rand.Reader, template, template, private.Public(), private); err != nil {
		return nil, nil, err
	}
	key, err = x509.MarshalPKCS8PrivateKey(private)
	return certificate, key, err
}

// An Authority signs certificates for servers. It is safe for concurrent use.
type Authority struct {
	// Certificate is its own.
	Certificate *x509.Certificate

	key crypto.Signer
	// All that it signs have one key.
	leafKey *ecdsa.PrivateKey
	leafID  []byte

	mu     sync.Mutex
	cached map[string]*tls.Certificate
	since  time.Time
}

// Load takes what New returned.
func Load(certificate, key []byte) (a *Authority, err error) {
	a = &Authority{leafID: make([]byte, 20)}
	rand.Read(a.leafID)
	if a.Certificate, err = x509.ParseCertificate(certificate); err != nil {
		return nil, err
	}
	private, err := x509.ParsePKCS8PrivateKey(key)
	if a.key, _ = private.(crypto.Signer); a.key == nil {
		return nil, errors.Join(errors.New("the CA's key cannot sign"), err)
	}
	a.leafKey, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	return a, err
}

// For returns a good certificate for some names or addresses.
func (a *Authority) For(hosts ...string) (*tls.Certificate, error) {
	template := &x509.Certificate{Subject: pkix.Name{Organization: []string{"Firebreak"}}, NotBefore: time.Now().Add(-skew), NotAfter: time.Now().Add(leafLife)}
	key := ""
	for _, host := range hosts {
		if key += host + " "; net.ParseIP(host) != nil {
			template.IPAddresses = append(template.IPAddresses, net.ParseIP(host))
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return a.sign(key, template, a.Certificate, a.key)
}

// Like returns a certificate with the names and dates of a server's own, so that a client finds the
// same things wrong with it. Unless its issuer is trusted, it is not signed by the CA.
func (a *Authority) Like(theirs *x509.Certificate, trusted bool) (*tls.Certificate, error) {
	template := &x509.Certificate{RawSubject: theirs.RawSubject, DNSNames: theirs.DNSNames, IPAddresses: theirs.IPAddresses, NotBefore: theirs.NotBefore, NotAfter: theirs.NotAfter}
	sum := sha256.Sum256(theirs.Raw)
	if trusted {
		return a.sign("+"+string(sum[:]), template, a.Certificate, a.key)
	}
	return a.sign("-"+string(sum[:]), template, &x509.Certificate{RawSubject: theirs.RawIssuer}, a.leafKey)
}

func (a *Authority) sign(key string, template, issuer *x509.Certificate, signer crypto.Signer) (*tls.Certificate, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.cached) >= maxCached || time.Since(a.since) > leafLife/2 {
		a.cached, a.since = map[string]*tls.Certificate{}, time.Now()
	}
	if found := a.cached[key]; found != nil {
		return found, nil
	}
	template.BasicConstraintsValid, template.SubjectKeyId = true, a.leafID
	template.KeyUsage, template.ExtKeyUsage = x509.KeyUsageDigitalSignature, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer, a.leafKey.Public(), signer)
	if err != nil {
		return nil, err
	}
	a.cached[key] = &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: a.leafKey}
	return a.cached[key], nil
}

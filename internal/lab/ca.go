package lab

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"time"
)

const day = 24 * time.Hour

// A CA stands for the public ones: Firebreak in the lab trusts it, and guests do not. Its methods
// panic on a name that no certificate can hold.
type CA struct{ own tls.Certificate }

func newCA() *CA {
	template := certificateFor("Firebreak lab CA")
	template.IsCA, template.KeyUsage, template.ExtKeyUsage = true, x509.KeyUsageCertSign, nil
	return &CA{sign(template, nil)}
}

// Good returns a server's certificate for some names or addresses.
func (ca *CA) Good(hosts ...string) tls.Certificate {
	return sign(certificateFor(hosts[0], hosts...), &ca.own)
}

// Expired returns one that ended yesterday.
func (ca *CA) Expired(hosts ...string) tls.Certificate {
	template := certificateFor(hosts[0], hosts...)
	template.NotAfter = time.Now().Add(-day)
	return sign(template, &ca.own)
}

// WrongName returns one for a name that no host has.
func (ca *CA) WrongName() tls.Certificate { return ca.Good("wrong-name.test") }

// SelfSigned returns one that the CA has not signed.
func (*CA) SelfSigned(hosts ...string) tls.Certificate {
	return sign(certificateFor(hosts[0], hosts...), nil)
}

// Client returns a client's certificate with a common name.
func (ca *CA) Client(name string) tls.Certificate {
	template := certificateFor(name)
	template.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}
	return sign(template, &ca.own)
}

// Pool holds the CA alone.
func (ca *CA) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(ca.own.Leaf)
	return pool
}

// PEM returns its certificate.
func (ca *CA) PEM() string {
	certificate, _ := PEM(ca.own)
	return string(certificate)
}

// WriteFile puts its certificate in dir, and returns the path.
func (ca *CA) WriteFile(dir string) (string, error) {
	path := filepath.Join(dir, "lab-ca.pem")
	return path, os.WriteFile(path, []byte(ca.PEM()), 0o644)
}

// PEM encodes a certificate from a CA, and its key.
func PEM(c tls.Certificate) (certificate, key []byte) {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Certificate[0]}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(c.PrivateKey))})
}

// TLS configures a server that shows a certificate.
func TLS(c tls.Certificate) *tls.Config { return &tls.Config{Certificates: []tls.Certificate{c}} }

func certificateFor(subject string, hosts ...string) *x509.Certificate {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: subject}, NotBefore: time.Now().Add(-7 * day), NotAfter: time.Now().Add(30 * day),
		BasicConstraintsValid: true, KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return template
}

// sign has the certificate sign itself if there is no issuer.
func sign(template *x509.Certificate, issuer *tls.Certificate) tls.Certificate {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: must(x509.ParseCertificate(der))}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

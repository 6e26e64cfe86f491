// Package trust makes the programs in a guest trust an engagement's CA, with no flags. Each kind looks
// in a place of its own. They go on trusting the image's CAs, for TLS that is passed through.
package trust

import (
	"bytes"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"slices"
)

const (
	// CAFile holds the CA alone, in PEM.
	CAFile = "/etc/firebreak/ca.pem"
	// BundleFile holds the image's CAs, and then that one.
	BundleFile = "/etc/ssl/certs/ca-certificates.crt"

	// JavaVariable is the one of Variables that is a list of options.
	JavaVariable = "JAVA_TOOL_OPTIONS"

	javaFile     = "/etc/firebreak/truststore.jks"
	chromiumFile = "/etc/firebreak/chromium.json"
)

// Variables are for programs that bring a list of CAs of their own.
var Variables = map[string]string{
	"SSL_CERT_FILE": BundleFile, "REQUESTS_CA_BUNDLE": BundleFile, "PIP_CERT": BundleFile, "CURL_CA_BUNDLE": BundleFile,
	"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": BundleFile, "NODE_EXTRA_CA_CERTS": CAFile, JavaVariable: "-Djavax.net.ssl.trustStore=" + javaFile,
}

// otherBundles are where the programs of Red Hat's and SUSE's families, and LibreSSL, look instead. The
// CA joins those that an image has.
var otherBundles = []string{"/etc/pki/tls/certs/ca-bundle.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}

var links = map[string]string{
	// So that update-ca-certificates keeps it.
	"/usr/local/share/ca-certificates/firebreak.crt":              CAFile,
	"/etc/chromium/policies/managed/firebreak.json":               chromiumFile,
	"/etc/opt/chrome/policies/managed/firebreak.json":             chromiumFile,
	"/etc/opt/chrome_for_testing/policies/managed/firebreak.json": chromiumFile,
}

// A Store is a guest's files, open and waiting for a CA. A template's memory holds one, so each new
// sandbox needs only four small writes. It is for one goroutine at a time.
type Store struct {
	root                       string
	bundle, ca, java, chromium slot
	others                     []*slot
	keys                       keyStore
	installed                  []byte
}

// Open does, below root, all that needs no CA, and takes out any that was installed before. An error
// names the files that will be left out; the Store works for the rest.
func Open(root string) (*Store, error) {
	s := &Store{root: root}
	return s, s.open()
}

func (s *Store) open() error {
	s.Close()
	var errs []error
	read := func(into *slot, name string) []byte {
		text, err := into.open(s.root + name)
		errs = append(errs, err)
		return text
	}
	old, _ := pem.Decode(read(&s.ca, CAFile))
	roots := without(read(&s.bundle, BundleFile), old)
	for _, name := range otherBundles {
		if s.isAnother(name) {
			other := &slot{}
			theirs := without(read(other, name), old)
			s.others, errs = append(s.others, other), append(errs, other.begin(theirs))
			if len(roots) == 0 { // Variables send every program to the one bundle.
				roots = theirs
			}
		}
	}
	read(&s.java, javaFile)
	read(&s.chromium, chromiumFile)
	errs = append(errs, s.bundle.begin(roots), s.ca.begin(nil), s.java.begin(s.keys.begin(roots)), s.chromium.begin(nil))

	for name, target := range links {
		if _, absent := os.Lstat(s.root + name); absent != nil {
			errs = append(errs, os.MkdirAll(filepath.Dir(s.root+name), 0o755), os.Symlink(target, s.root+name))
		}
	}
	return errors.Join(errs...)
}

// without returns a bundle that lacks a CA, which may be nil, and ends with one line end or is empty.
func without(bundle []byte, ca *pem.Block) []byte {
	if ca != nil {
		bundle = bytes.ReplaceAll(bundle, pem.EncodeToMemory(ca), nil)
	}
	if bundle = bytes.TrimRight(bundle, "\n"); len(bundle) > 0 {
		bundle = append(bundle, '\n')
	}
	return bundle
}

// isAnother reports whether a file exists, and is not an open bundle by another name.
func (s *Store) isAnother(name string) bool {
	info, absent := os.Stat(s.root + name)
	return absent == nil && !slices.ContainsFunc(append([]*slot{&s.bundle}, s.others...), func(bundle *slot) bool {
		known, err := bundle.file.Stat()
		return err == nil && os.SameFile(info, known)
	})
}

// Install adds a CA, given in DER, in place of any other. A copy of a guest has it already.
func (s *Store) Install(der []byte) (err error) {
	if bytes.Equal(der, s.installed) {
		return nil
	}
	if s.installed != nil {
		err = s.open()
	}
	s.installed = der
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	for _, other := range s.others {
		err = errors.Join(err, other.end(text))
	}
	return errors.Join(err, s.ca.end(text), s.bundle.end(text), s.java.end(s.keys.end(der)),
		s.chromium.end([]byte(`{"CACertificates": ["`+base64.StdEncoding.EncodeToString(der)+"\"]}\n")))
}

// Uninstall takes the CA out again, also of files that have since been replaced.
func (s *Store) Uninstall() error {
	s.installed = nil
	return s.open()
}

// Close lets go of the files.
func (s *Store) Close() {
	for _, each := range append(s.others, &s.bundle, &s.ca, &s.java, &s.chromium) {
		each.file.Close()
		each.file = nil
	}
	s.others = nil
}

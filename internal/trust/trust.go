// Package trust makes the programs in a guest trust an engagement's CA, with no flags. Each kind looks
// in a place of its own.
package trust

import (
	"bytes"
	"crypto/sha1"
	"encoding/base64"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"unicode/utf16"
)

const (
	// CAFile holds the CA alone, in PEM.
	CAFile = "/etc/firebreak/ca.pem"

	bundleFile   = "/etc/ssl/certs/ca-certificates.crt"
	javaFile     = "/etc/firebreak/truststore.jks"
	chromiumFile = "/etc/firebreak/chromium.json"
)

// Variables are for programs that bring a list of CAs of their own.
var Variables = map[string]string{
	"SSL_CERT_FILE": bundleFile, "REQUESTS_CA_BUNDLE": bundleFile, "PIP_CERT": bundleFile, "CURL_CA_BUNDLE": bundleFile,
	"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": bundleFile, "NODE_EXTRA_CA_CERTS": CAFile, "JAVA_TOOL_OPTIONS": "-Djavax.net.ssl.trustStore=" + javaFile,
}

var links = map[string]string{
	// So that update-ca-certificates keeps it.
	"/usr/local/share/ca-certificates/firebreak.crt":              CAFile,
	"/etc/chromium/policies/managed/firebreak.json":               chromiumFile,
	"/etc/opt/chrome/policies/managed/firebreak.json":             chromiumFile,
	"/etc/opt/chrome_for_testing/policies/managed/firebreak.json": chromiumFile,
}

// Prepare does, below root, the part that needs no CA. A template has then done the slow part once,
// which is copying the bundle out of its image.
func Prepare(root string) error {
	var errs []error
	for _, name := range []string{bundleFile, CAFile, javaFile, chromiumFile} {
		errs = append(errs, os.MkdirAll(filepath.Dir(root+name), 0o755), appendTo(root+name, nil))
	}
	for name, target := range links {
		if errs = append(errs, os.MkdirAll(filepath.Dir(root+name), 0o755)); !isLink(root + name) {
			errs = append(errs, os.Symlink(target, root+name))
		}
	}
	return errors.Join(errs...)
}

func isLink(path string) bool {
	_, err := os.Readlink(path)
	return err == nil
}

// Install adds a CA, given in DER, after Prepare. It does nothing if that is there already.
func Install(root string, der []byte) error {
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	if old, _ := os.ReadFile(root + CAFile); bytes.Equal(old, text) {
		return nil
	}
	return errors.Join(
		appendTo(root+bundleFile, append([]byte("\n"), text...)),
		os.WriteFile(root+javaFile, keyStore(der), 0o644),
		os.WriteFile(root+chromiumFile, fmt.Appendf(nil, "{\"CACertificates\": [%q]}\n", base64.StdEncoding.EncodeToString(der)), 0o644),
		os.WriteFile(root+CAFile, text, 0o644),
	)
}

func appendTo(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Close())
}

// keyStore returns Java's JKS with one trusted certificate, under its customary password.
func keyStore(der []byte) []byte {
	const magic, version, entries, trustedCertificate = 0xfeedfeed, 2, 1, 2
	big := binary.BigEndian
	text := func(to []byte, s string) []byte { return append(big.AppendUint16(to, uint16(len(s))), s...) }
	var store, sealed []byte
	for _, n := range []uint32{magic, version, entries, trustedCertificate} {
		store = big.AppendUint32(store, n)
	}
	store = text(big.AppendUint64(text(store, "firebreak"), 0), "X.509")
	store = append(big.AppendUint32(store, uint32(len(der))), der...)
	for _, c := range utf16.Encode([]rune("changeit")) {
		sealed = big.AppendUint16(sealed, c)
	}
	sum := sha1.Sum(append(append(sealed, "Mighty Aphrodite"...), store...)) // The format's own salt.
	return append(store, sum[:]...)
}

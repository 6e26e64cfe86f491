// Package trust makes the programs in a guest trust an engagement's CA, with no flags. Each kind looks
// in a place of its own. They go on trusting the image's CAs, for TLS that is passed through.
package trust

import (
	"bytes"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

const (
	// CAFile holds the CA alone, in PEM.
	CAFile = "/etc/firebreak/ca.pem"
	// BundleFile holds the image's CAs, and then that one.
	BundleFile = "/etc/ssl/certs/ca-certificates.crt"

	javaFile     = "/etc/firebreak/truststore.jks"
	chromiumFile = "/etc/firebreak/chromium.json"

	// maxFileBytes bounds what is read of files that a workload may have replaced.
	maxFileBytes = 4 << 20
)

// Variables are for programs that bring a list of CAs of their own.
var Variables = map[string]string{
	"SSL_CERT_FILE": BundleFile, "REQUESTS_CA_BUNDLE": BundleFile, "PIP_CERT": BundleFile, "CURL_CA_BUNDLE": BundleFile,
	"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": BundleFile, "NODE_EXTRA_CA_CERTS": CAFile, "JAVA_TOOL_OPTIONS": "-Djavax.net.ssl.trustStore=" + javaFile,
}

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
	root string
	// Each is nil if it could not be opened, and is otherwise at the place where the CA goes.
	bundle, ca, java, chromium *os.File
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
	var errs []error
	read := func(name string) (*os.File, []byte) {
		file, text, err := openFile(s.root + name)
		errs = append(errs, err)
		return file, text
	}
	var roots, old []byte
	s.bundle, roots = read(BundleFile)
	s.ca, old = read(CAFile)
	s.java, _ = read(javaFile)
	s.chromium, _ = read(chromiumFile)

	if block, _ := pem.Decode(old); block != nil {
		roots = bytes.ReplaceAll(roots, pem.EncodeToMemory(block), nil)
	}
	if len(roots) > 0 && !bytes.HasSuffix(roots, []byte("\n")) {
		roots = append(roots, '\n')
	}
	errs = append(errs, rewrite(s.bundle, roots), rewrite(s.ca, nil), rewrite(s.java, s.keys.begin(roots)), rewrite(s.chromium, nil))

	for name, target := range links {
		if _, absent := os.Lstat(s.root + name); absent != nil {
			errs = append(errs, os.MkdirAll(filepath.Dir(s.root+name), 0o755), os.Symlink(target, s.root+name))
		}
	}
	return errors.Join(errs...)
}

// Install adds a CA, given in DER, in place of any other. A copy of a guest has it already.
func (s *Store) Install(der []byte) error {
	if bytes.Equal(der, s.installed) {
		return nil
	}
	var errs []error
	if s.installed != nil {
		errs = append(errs, s.open())
	}
	s.installed = der
	finish := func(file *os.File, data []byte) {
		if file != nil {
			_, err := file.Write(data)
			errs = append(errs, err, file.Close())
		}
	}
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	finish(s.ca, text)
	finish(s.bundle, text)
	finish(s.java, s.keys.end(der))
	finish(s.chromium, []byte(`{"CACertificates": ["`+base64.StdEncoding.EncodeToString(der)+"\"]}\n"))
	return errors.Join(errs...)
}

func openFile(path string) (*os.File, []byte, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, nil, err
	}
	// Reading a pipe or a device might never end.
	if info, err := os.Stat(path); err == nil && (!info.Mode().IsRegular() || info.Size() > maxFileBytes) {
		return nil, nil, fmt.Errorf("%s is not a regular file of at most %d bytes", path, maxFileBytes)
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return nil, nil, err
	}
	text, err := io.ReadAll(file)
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return file, text, nil
}

// rewrite writes over the blocks that a file has, which a full disk allows.
func rewrite(file *os.File, data []byte) error {
	if file == nil {
		return nil
	}
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	n, err := file.Write(data)
	return errors.Join(err, file.Truncate(int64(n)))
}

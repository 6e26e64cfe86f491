package trust

import (
	"bytes"
	"crypto/sha256"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/mint"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

func newCA(t *testing.T) (der, text []byte) {
	der, _, err := mint.New("test")
	check(t, err)
	return der, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

func newImage(t *testing.T, bundle []byte) (root string) {
	root = t.TempDir()
	check(t, errors.Join(os.MkdirAll(filepath.Dir(root+BundleFile), 0o755), os.WriteFile(root+BundleFile, bundle, 0o644)))
	return root
}

func wantFile(t *testing.T, path string, parts ...[]byte) {
	t.Helper()
	if got, err := os.ReadFile(path); !bytes.Equal(got, bytes.Join(parts, nil)) {
		t.Errorf("%s has:\n%s%v", path, got, err)
	}
}

func TestACAJoinsTheImagesAndReplacesAnyEarlierOne(t *testing.T) {
	_, public := newCA(t)
	first, firstText := newCA(t)
	second, secondText := newCA(t)
	root := newImage(t, bytes.TrimSpace(public))
	var store *Store
	for _, step := range []struct {
		boot      bool
		der, text []byte
	}{{true, first, firstText}, {false, first, firstText}, {true, first, firstText}, {true, second, secondText}, {false, first, firstText}} {
		if step.boot {
			var err error
			store, err = Open(root)
			check(t, err)
		}
		check(t, store.Install(step.der))
		wantFile(t, root+BundleFile, public, step.text)
		wantFile(t, root+CAFile, step.text)
	}
}

func TestKeytoolReadsTheJavaStore(t *testing.T) {
	if _, err := exec.LookPath("keytool"); err != nil {
		t.Skip("needs keytool; run `make setup`")
	}
	public, publicText := newCA(t)
	ours, _ := newCA(t)
	root := newImage(t, publicText)
	store, err := Open(root)
	check(t, errors.Join(err, store.Install(ours)))
	listed, err := exec.CommandContext(t.Context(), "keytool", "-list", "-keystore", root+javaFile, "-storepass", "changeit").CombinedOutput()
	for _, der := range [][]byte{public, ours} {
		if err != nil || !strings.Contains(string(listed), strings.ReplaceAll(fmt.Sprintf("% X", sha256.Sum256(der)), " ", ":")) {
			t.Fatalf("%s%v", listed, err)
		}
	}
}

func TestAFileThatAWorkloadBrokeIsLeftOut(t *testing.T) {
	der, text := newCA(t)
	for name, spoil := range map[string]func(path string) error{
		"a pipe":      func(path string) error { return errors.Join(os.Remove(path), unix.Mkfifo(path, 0o644)) },
		"a directory": func(path string) error { return errors.Join(os.Remove(path), os.Mkdir(path, 0o755)) },
		"too large":   func(path string) error { return os.Truncate(path, maxFileBytes+1) },
	} {
		root := newImage(t, nil)
		check(t, spoil(root+BundleFile))
		store, err := Open(root)
		if !strings.Contains(fmt.Sprint(err), BundleFile) {
			t.Errorf("%s: %v", name, err)
		}
		check(t, store.Install(der))
		wantFile(t, root+CAFile, text)
	}
}

func TestACAJoinsTheBundlesOfOtherDistributionsAndCanLeave(t *testing.T) {
	_, public := newCA(t)
	der, text := newCA(t)
	// Fedora's layout, with Alpine's link.
	root, extracted := t.TempDir(), "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
	check(t, errors.Join(os.MkdirAll(filepath.Dir(root+extracted), 0o755), os.MkdirAll(root+"/etc/pki/tls/certs", 0o755), os.MkdirAll(root+"/etc/ssl", 0o755),
		os.WriteFile(root+extracted, public, 0o644), os.Symlink(root+extracted, root+"/etc/pki/tls/certs/ca-bundle.crt"),
		os.Symlink("certs/ca-certificates.crt", root+"/etc/ssl/cert.pem")))
	store, err := Open(root)
	check(t, errors.Join(err, store.Install(der)))
	defer store.Close()
	for _, name := range []string{extracted, BundleFile, "/etc/ssl/cert.pem"} {
		wantFile(t, root+name, public, text)
	}
	if _, err := os.Lstat(root + "/etc/ssl/ca-bundle.pem"); err == nil {
		t.Error("it made a bundle that the image had no use for")
	}

	// As update-ca-certificates would, with a new file in which the CA is not last.
	check(t, errors.Join(os.Remove(root+BundleFile), os.WriteFile(root+BundleFile, append(text, public...), 0o644), store.Uninstall()))
	for _, name := range []string{extracted, BundleFile} {
		wantFile(t, root+name, public, []byte("\n"))
	}
	wantFile(t, root+CAFile, []byte("\n"))
}

package service

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const (
	hostResolvConf = "/etc/resolv.conf"
	// ResolvConfFile is a service's copy of the resolvers that it was started with.
	ResolvConfFile = "etc/resolv.conf"
)

// lockHome keeps a second copy of the service out of the working directory, for as long as the
// result is open.
func lockHome() (*os.File, error) {
	dir, err := os.Open(".")
	if err != nil {
		return nil, err
	}
	// One that was killed may take a moment to go.
	for range 50 {
		if err = unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	if err != nil {
		dir.Close()
		return nil, fmt.Errorf("another process is using it: %w", err)
	}
	return dir, nil
}

// copyResolverFiles lets a service that sees only its own directory resolve names.
func copyResolverFiles(resolvConf string) error {
	files := map[string][]byte{}
	for name, source := range map[string]string{ResolvConfFile: resolvConf, "etc/hosts": "/etc/hosts"} {
		data, err := os.ReadFile(source)
		// A host with no network may have neither. A file that was asked for must exist.
		if err != nil && (!errors.Is(err, fs.ErrNotExist) || source != "/"+name) {
			return err
		}
		files[name] = data
	}
	errs := []error{os.RemoveAll("etc"), os.Mkdir("etc", 0o700)}
	for name, data := range files {
		errs = append(errs, os.WriteFile(name, data, 0o600))
	}
	return errors.Join(errs...)
}

// loadRoots returns the host's CAs, and those in a file if one is named.
func loadRoots(file string) (*x509.CertPool, error) {
	roots, err := x509.SystemCertPool()
	if err != nil || file == "" {
		return roots, err
	}
	text, err := os.ReadFile(file)
	if err == nil && !roots.AppendCertsFromPEM(text) {
		err = fmt.Errorf("%s holds no PEM certificate", file)
	}
	return roots, err
}

// giveHomeTo makes the working directory one user's, without following any link that its last user left in it.
func giveHomeTo(uid int) error {
	return filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return os.Lchown(path, uid, uid)
	})
}

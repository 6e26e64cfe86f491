// Package contexts keeps the clusters that the CLI knows by name, and decides which one a command calls.
// The Python SDK reads the same file.
package contexts

import (
	"cmp"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Dev is the name of the local `firebreak dev`, which is never stored.
const Dev = "dev"

// Limits on the file.
const (
	maxCABytes      = 64 << 10
	maxTokenBytes   = 4 << 10
	version         = 1
	maxContexts     = 64
	maxAddressBytes = 4 << 10
	maxFileBytes    = 32 << 20 // All of those, with every byte escaped.
)

// A Context is one cluster, and who we are there.
type Context struct {
	Address string `json:"address"`
	Token   string `json:"token,omitempty"`
	// CA is PEM. With none, the system's CAs are trusted.
	CA     string `json:"ca,omitempty"`
	Tenant string `json:"tenant,omitempty"`
}

// A File is every context.
type File struct {
	Version  int                `json:"version"`
	Current  string             `json:"current"`
	Contexts map[string]Context `json:"contexts"`
}

// Path is where the file is, or "" for a user with no home.
func Path() string {
	dir, err := os.UserConfigDir()
	if err != nil {
		return ""
	}
	return filepath.Join(dir, "firebreak", "contexts.json")
}

// Load takes a missing file for one with no contexts.
func Load(path string) (*File, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return &File{version, Dev, map[string]Context{}}, nil
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if info.Mode().Perm()&0o077 != 0 {
		return nil, fmt.Errorf("%s holds tokens, and others can read or change it; run `chmod 600` on it", path)
	}
	f := &File{Contexts: map[string]Context{}}
	text, err := io.ReadAll(io.LimitReader(file, maxFileBytes))
	if err == nil {
		err = json.Unmarshal(text, f)
	}
	switch {
	case f.Version > version: // Whatever else it seems to get wrong.
		return nil, fmt.Errorf("%s has version %d, and this firebreak knows only %d; use a later one", path, f.Version, version)
	case err != nil:
		return nil, fmt.Errorf("reading %s: %w; mend it or remove it", path, err)
	case f.Version != version || f.Contexts == nil:
		return nil, fmt.Errorf("%s lacks its version or its contexts; mend it or remove it", path)
	}
	for name, c := range f.Contexts {
		if err := c.check(name); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	f.Current = cmp.Or(f.Current, Dev)
	return f, nil
}

// Update changes the file whole or not at all, and one process at a time.
func Update(path string, change func(*File) error) error {
	if path == "" {
		return errors.New("there is nowhere to keep contexts; set HOME, or XDG_CONFIG_HOME to an absolute path")
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX); err != nil {
		return fmt.Errorf("locking %s: %w", dir.Name(), err)
	}
	f, err := Load(path)
	if err == nil {
		err = change(f)
	}
	if err != nil {
		return err
	}
	next, err := os.CreateTemp(dir.Name(), ".contexts-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(next.Name())
	encoder := json.NewEncoder(next)
	encoder.SetIndent("", "  ")
	if err := errors.Join(encoder.Encode(f), next.Sync(), next.Close()); err != nil {
		return err
	}
	return os.Rename(next.Name(), path)
}

// A Change has the parts of a context to replace.
type Change struct{ Address, Token, CA, Tenant *string }

// Set adds a context, or changes it.
func (f *File) Set(name string, change Change) error {
	old, exists := f.Contexts[name]
	next := Context{
		Address: *cmp.Or(change.Address, &old.Address), Token: *cmp.Or(change.Token, &old.Token),
		CA: *cmp.Or(change.CA, &old.CA), Tenant: *cmp.Or(change.Tenant, &old.Tenant),
	}
	switch {
	case !exists && len(f.Contexts) >= maxContexts:
		return fmt.Errorf("there are %d contexts already, which is the limit; delete one", maxContexts)
	case next.Address != old.Address && old.Token != "" && change.Token == nil:
		return fmt.Errorf("the token of %s is for %s; with another address, give a token too", name, old.Address)
	}
	if err := next.check(name); err != nil {
		return err
	}
	f.Contexts[name] = next
	return nil
}

// Use makes a context the current one.
func (f *File) Use(name string) error {
	if _, ok := f.Contexts[name]; !ok && name != Dev {
		return unknown(name)
	}
	f.Current = name
	return nil
}

// Delete forgets a context. If it was the current one, Dev is that again.
func (f *File) Delete(name string) error {
	if name == Dev {
		return errReserved
	} else if _, ok := f.Contexts[name]; !ok {
		return unknown(name)
	}
	if delete(f.Contexts, name); f.Current == name {
		f.Current = Dev
	}
	return nil
}

func unknown(name string) error {
	return fmt.Errorf("no context %.80q; see `firebreak context list`", name)
}

var (
	errReserved = errors.New("the context dev is always the local `firebreak dev`, and cannot be changed")

	namePattern  = regexp.MustCompile(`^[A-Za-z0-9][\w.-]{0,62}$`)
	hostPattern  = regexp.MustCompile(`^[\w.:%-]+$`)
	tokenPattern = regexp.MustCompile(`^[!-~]*$`)
)

func (c Context) check(name string) error {
	switch {
	case name == Dev:
		return errReserved
	case !namePattern.MatchString(name):
		return fmt.Errorf("a context's name is up to 63 letters, digits, dots, hyphens and underscores, and %.80q is not", name)
	case !isAddresses(c.Address):
		return fmt.Errorf("the address of %s must be HOST:PORT, or several with commas, and not %.80q", name, c.Address)
	case len(c.Token) > maxTokenBytes || !tokenPattern.MatchString(c.Token):
		return fmt.Errorf("the token of %s must be one word, as `firebreak token create` prints it", name)
	case c.CA != "" && (len(c.CA) > maxCABytes || !x509.NewCertPool().AppendCertsFromPEM([]byte(c.CA))):
		return fmt.Errorf("the CA of %s must be PEM certificates, of up to %d KiB", name, maxCABytes>>10)
	case c.Tenant != "" && !namePattern.MatchString(c.Tenant):
		return fmt.Errorf("the tenant of %s, %.80q, is not a name", name, c.Tenant)
	}
	return nil
}

func isAddresses(text string) bool {
	for address := range strings.SplitSeq(text, ",") {
		host, port, _ := net.SplitHostPort(strings.TrimSpace(address))
		if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 || !hostPattern.MatchString(host) {
			return false
		}
	}
	return len(text) <= maxAddressBytes
}

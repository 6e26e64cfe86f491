package monitor

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

// firstKeyFile is where the signing key was before the database had it: the private key on one line, and the public key on the next.
const firstKeyFile = "signing.key"

func newSecret() []byte {
	secret := make([]byte, evidence.SecretBytes)
	_, _ = rand.Read(secret) // It never fails.
	return secret
}

// unlock opens the signing key with the secret in the monitor's directory, and returns that. One that shares its database
// and has no secret yet gets it from etcd.
func (s *server) unlock(ctx context.Context) ([]byte, error) {
	path := filepath.Join(s.dir, "storage.key")
	if s.store.Shared() {
		path = filepath.Join(s.dir, "storage-"+s.store.ID()+".key")
	}
	secret, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if secret, err = s.findSecret(ctx); err == nil {
			err = disk.WriteFile(path, secret)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	var first evidence.KeyPair
	text, err := os.ReadFile(filepath.Join(s.dir, firstKeyFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	first.Private, first.Public, _ = strings.Cut(strings.TrimSpace(string(text)), "\n")
	if err := s.store.Unlock(ctx, secret, first); err != nil {
		return nil, fmt.Errorf("opening the signing key with %s: %w", path, err)
	}
	// The file would outlive a rotation. Beside a shared database, an evidence.db of earlier times may still need it.
	if key, err := s.store.Key(ctx); err != nil || key.Public != first.Public || s.store.Shared() {
		return secret, err
	}
	return secret, os.Remove(filepath.Join(s.dir, firstKeyFile))
}

func (s *server) findSecret(ctx context.Context) ([]byte, error) {
	sealed, err := s.store.HasKey(ctx)
	switch {
	case err != nil:
		return nil, err
	case s.store.Shared():
		return s.fetchSecret(ctx, !sealed)
	case sealed:
		return nil, errors.New("it is missing, and evidence.db has a signing key that only it opens; put it back")
	}
	return newSecret(), nil
}

func (s *server) secretKey() state.Key { return state.Key{"secret-" + s.store.ID()} }

// fetchSecret returns the one that etcd has for this database. Of monitors that start together on a new one, the first makes it.
func (s *server) fetchSecret(ctx context.Context, isNew bool) ([]byte, error) {
	etcd, err := state.Open(ctx, s.env.Config.Etcd, s.env.Credentials)
	if err != nil {
		return nil, err
	}
	defer etcd.Close()
	if isNew {
		if err := etcd.Monitors.Create(ctx, s.secretKey(), &meshv1.MonitorRecord{Secret: newSecret()}); err != nil && status.Code(err) != codes.AlreadyExists {
			return nil, err
		}
	}
	record, err := etcd.Monitors.Get(ctx, s.secretKey())
	if state.IsNotFound(err) {
		return nil, errors.New("it is missing, and etcd has no copy; start a monitor that has it first, or copy it from one")
	}
	return record.GetSecret(), err
}

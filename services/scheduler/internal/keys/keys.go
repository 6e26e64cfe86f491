// Package keys keeps secrets and engagements' CAs in etcd, sealed. It also has the keys that only schedulers
// hold, the sealing key and the mesh's CA, and rotates them. A Store is safe for concurrent use.
package keys

import (
	"bytes"
	"context"
	"crypto/hpke"
	"crypto/subtle"
	"errors"
	"io/fs"
	"path/filepath"
	"strings"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/mint"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/seal"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// keptValues is how many of a secret's values are kept, so that a target that echoes an old one is
// still scrubbed.
const keptValues = 4

// A Store is one scheduler's keys. Get one from Open: State and Key alone are enough only to seal and unseal.
type Store struct {
	State *state.Store
	// Key changes with each rotation, under mu.
	Key seal.Ring

	creds *pki.Credentials
	// inbox opens the keys that other schedulers send. It is never stored.
	inbox hpke.PrivateKey
	id    string

	mu sync.Mutex
	// authorities are what is in each of authorityFiles, or nil.
	authorities [2]*pki.Authority
	// turning is held from reading which keys are wanted until others have been dropped, and from making
	// a key until it is wanted.
	turning sync.Mutex
}

var authorityFiles = [2]string{pki.AuthorityFile, pki.NextAuthorityFile}

// Open reads the keys in a scheduler's directory.
func Open(store *state.Store, creds *pki.Credentials) (s *Store, err error) {
	s = &Store{State: store, creds: creds, id: ids.New("keeper")}
	if err := seal.Inherit(creds.Dir()); err != nil {
		return nil, err
	}
	if s.Key, err = seal.Load(creds.Dir()); err != nil {
		return nil, err
	}
	for i, name := range authorityFiles {
		if s.authorities[i], err = pki.LoadAuthority(filepath.Join(creds.Dir(), name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	s.inbox, err = kem.GenerateKey()
	return s, err
}

// Ring returns the sealing keys that this scheduler has now.
func (s *Store) Ring() seal.Ring {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.Key
}

// sealing returns which keys are in use. Before the first rotation, that is this scheduler's first.
func (s *Store) sealing(tx *state.Tx) (*meshv1.SealingRecord, error) {
	record, err := s.State.Sealing().Read(tx, state.Only)
	if state.IsNotFound(err) {
		return &meshv1.SealingRecord{Present: s.Ring()[0].ID()}, nil
	}
	return record, err
}

var errBehind = status.Errorf(codes.Unavailable, "this scheduler has not got the new key yet; start another that has it, or copy %s and %s from one", seal.KeyFile, pki.AuthorityFile)

// sealer returns the key to seal with. The transaction depends on that staying so, and so a rotation misses nothing.
func (s *Store) sealer(tx *state.Tx) (*seal.Key, error) {
	record, err := s.sealing(tx)
	if err != nil {
		return nil, err
	}
	if key := s.Ring().Find(record.GetPresent()); key != nil {
		return key, nil
	}
	return nil, errBehind
}

func placeOf(kind string, key state.Key) string { return "the " + kind + " " + strings.Join(key, "/") }

// SetSecret stores a new value under a tenant and a name.
func (s *Store) SetSecret(ctx context.Context, key state.Key, value []byte) (secret *firebreakv1.Secret, err error) {
	place := placeOf("secret", key)
	err = s.State.Transact(ctx, func(tx *state.Tx) error {
		sealer, err := s.sealer(tx)
		if err != nil {
			return err
		}
		old, err := s.State.Secrets.Read(tx, key)
		secret = &firebreakv1.Secret{Tenant: key[0], Name: key[1], Version: old.GetSecret().GetVersion() + 1, UpdateTime: timestamppb.Now()}
		record := &meshv1.SecretRecord{Secret: secret, Sealed: [][]byte{sealer.Seal(place, value)}}
		for _, sealed := range old.GetSealed() {
			if earlier, err := s.Ring().Open(place, sealed); err == nil && !bytes.Equal(earlier, value) && len(record.GetSealed()) < keptValues {
				record.Sealed = append(record.Sealed, sealer.Seal(place, earlier))
			}
		}
		s.State.Secrets.Write(tx, key, record)
		return state.IgnoreNotFound(err)
	})
	return secret, err
}

// SecretIs reports whether a secret is set, and has this as its present value.
func (s *Store) SecretIs(ctx context.Context, key state.Key, value []byte) (bool, error) {
	record, err := s.State.Secrets.Get(ctx, key)
	if len(record.GetSealed()) == 0 {
		return false, state.IgnoreNotFound(err)
	}
	present, err := s.Ring().Open(placeOf("secret", key), record.GetSealed()[0])
	return err == nil && subtle.ConstantTimeCompare(present, value) == 1, err
}

// Authority returns an engagement's CA, which it makes at the first need.
func (s *Store) Authority(ctx context.Context, key state.Key) (*meshv1.AuthorityRecord, error) {
	record, err := s.State.Authorities.Recall(ctx, key)
	if !state.IsNotFound(err) {
		return record, err
	}
	certificate, private, err := mint.New(key[1])
	if err != nil {
		return nil, err
	}
	err = s.State.Transact(ctx, func(tx *state.Tx) (err error) {
		if record, err = s.State.Authorities.Read(tx, key); !state.IsNotFound(err) {
			return err
		}
		sealer, err := s.sealer(tx)
		if err == nil {
			record = &meshv1.AuthorityRecord{Certificate: certificate, SealedKey: sealer.Seal(placeOf("CA", key), private)}
			s.State.Authorities.Write(tx, key, record)
		}
		return err
	})
	return record, err
}

// Unseal returns what a proxy needs for an engagement.
func (s *Store) Unseal(ctx context.Context, e *firebreakv1.Engagement) (*meshv1.GetKeysResponse, error) {
	key := state.Key{e.GetTenant(), e.GetName()}
	ca, err := s.Authority(ctx, key)
	if err != nil {
		return nil, err
	}
	keys := &meshv1.GetKeysResponse{AuthorityCertificate: ca.GetCertificate(), Secrets: map[string]*meshv1.SecretValues{}}
	if keys.AuthorityKey, err = s.Ring().Open(placeOf("CA", key), ca.GetSealedKey()); err != nil {
		return nil, err
	}
	for _, name := range engagement.SecretsOf(e) {
		key := state.Key{e.GetTenant(), name}
		record, err := s.State.Secrets.Get(ctx, key)
		if state.IgnoreNotFound(err) != nil {
			return nil, err
		}
		secret := &meshv1.SecretValues{}
		for _, sealed := range record.GetSealed() {
			value, err := s.Ring().Open(placeOf("secret", key), sealed)
			if err != nil {
				return nil, err
			}
			secret.Values, keys.Secrets[name] = append(secret.Values, value), secret
		}
	}
	return keys, nil
}

// Package keys keeps secrets and engagements' CAs in etcd, sealed. A Store is safe for concurrent use.
package keys

import (
	"bytes"
	"context"
	"crypto/subtle"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/mint"
	"github.com/firebreak-dev/firebreak/internal/seal"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// keptValues is how many of a secret's values are kept, so that a target that echoes an old one is
// still scrubbed.
const keptValues = 4

// A Store seals with one key.
type Store struct {
	State *state.Store
	Key   *seal.Key
}

func placeOf(kind string, key state.Key) string { return "the " + kind + " " + strings.Join(key, "/") }

// SetSecret stores a new value under a tenant and a name.
func (s *Store) SetSecret(ctx context.Context, key state.Key, value []byte) (secret *firebreakv1.Secret, err error) {
	place := placeOf("secret", key)
	err = s.State.Transact(ctx, func(tx *state.Tx) error {
		old, err := s.State.Secrets.Read(tx, key)
		secret = &firebreakv1.Secret{Tenant: key[0], Name: key[1], Version: old.GetSecret().GetVersion() + 1, UpdateTime: timestamppb.Now()}
		record := &meshv1.SecretRecord{Secret: secret, Sealed: [][]byte{s.Key.Seal(place, value)}}
		for _, sealed := range old.GetSealed() {
			if earlier, err := s.Key.Open(place, sealed); err == nil && !bytes.Equal(earlier, value) && len(record.GetSealed()) < keptValues {
				record.Sealed = append(record.Sealed, sealed)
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
	present, err := s.Key.Open(placeOf("secret", key), record.GetSealed()[0])
	return err == nil && subtle.ConstantTimeCompare(present, value) == 1, err
}

// Authority returns an engagement's CA, which it makes at the first need.
func (s *Store) Authority(ctx context.Context, key state.Key) (*meshv1.AuthorityRecord, error) {
	record, err := s.State.Authorities.Get(ctx, key)
	if !state.IsNotFound(err) {
		return record, err
	}
	certificate, private, err := mint.New(key[1])
	if err != nil {
		return nil, err
	}
	record = &meshv1.AuthorityRecord{Certificate: certificate, SealedKey: s.Key.Seal(placeOf("CA", key), private)}
	if err = s.State.Authorities.Create(ctx, key, record); status.Code(err) == codes.AlreadyExists {
		return s.State.Authorities.Get(ctx, key)
	}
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
	if keys.AuthorityKey, err = s.Key.Open(placeOf("CA", key), ca.GetSealedKey()); err != nil {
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
			value, err := s.Key.Open(placeOf("secret", key), sealed)
			if err != nil {
				return nil, err
			}
			secret.Values, keys.Secrets[name] = append(secret.Values, value), secret
		}
	}
	return keys, nil
}

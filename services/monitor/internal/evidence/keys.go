package evidence

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"

	"golang.org/x/mod/sumdb/note"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/bundle"
)

// The key in use is in the database, sealed with a secret that is not. So every monitor signs with the same one, and whoever
// can only read or write the database cannot sign. Of each earlier key there is just its hand-over.

// SecretBytes is the size of that secret.
const SecretBytes = 32

// keyInUse is its public half.
const keyInUse = "(SELECT public_key FROM signing_keys WHERE successor = '')"

// ErrLocked means that a secret is not the one that sealed the key.
var ErrLocked = errors.New("the secret does not open the database's signing key")

// A KeyPair is in the format of golang.org/x/mod/sumdb/note.
type KeyPair struct{ Private, Public string }

func newKeyPair() (pair KeyPair, err error) {
	pair.Private, pair.Public, err = note.GenerateKey(rand.Reader, "firebreak")
	return pair, err
}

func (p KeyPair) signer() (note.Signer, error) {
	signer, errPrivate := note.NewSigner(p.Private)
	verifier, errPublic := note.NewVerifier(p.Public)
	if errPrivate != nil || errPublic != nil || signer.KeyHash() != verifier.KeyHash() {
		return nil, errors.New("the signing key cannot be read")
	}
	return signer, nil
}

func (s *Store) sealer() (cipher.AEAD, error) {
	block, err := aes.NewCipher(s.secret)
	if err != nil || len(s.secret) != SecretBytes {
		return nil, ErrLocked
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// HasKey reports whether Unlock has ever succeeded on this database.
func (s *Store) HasKey(ctx context.Context) (bool, error) { return hasKey(ctx, s.db.Reader) }

func hasKey(ctx context.Context, from Querier) (has bool, err error) {
	err = from.QueryRowContext(ctx, "SELECT EXISTS (SELECT 1 FROM signing_keys)").Scan(&has)
	return has, err
}

// Unlock opens the signing key. A database that has none gets first, or if that is empty, a new one.
func (s *Store) Unlock(ctx context.Context, secret []byte, first KeyPair) error {
	s.secret = secret
	return s.db.WriteLocked(ctx, keysLock, func(ctx context.Context, tx *sql.Tx) error {
		has, err := hasKey(ctx, tx)
		if err == nil && !has && first == (KeyPair{}) {
			first, err = newKeyPair()
		}
		if err == nil && !has {
			err = s.addKey(ctx, tx, first)
		}
		if err == nil {
			_, _, err = s.readKey(ctx, tx)
		}
		return err
	})
}

func (s *Store) addKey(ctx context.Context, tx *sql.Tx, pair KeyPair) error {
	sealer, err := s.sealer()
	if err != nil {
		return err
	}
	return run(ctx, tx, stmt("INSERT INTO signing_keys (public_key, sealed) VALUES (?, ?)", pair.Public, sealer.Seal(nil, nil, []byte(pair.Private), []byte(pair.Public))))
}

func (s *Store) readKey(ctx context.Context, from Querier) (key bundle.Key, pair KeyPair, err error) {
	var h bundle.Handover
	var sealed, inUse []byte
	err = each(ctx, from, "SELECT public_key, sealed, successor, signature FROM signing_keys ORDER BY public_key", nil, []any{&h.From, &sealed, &h.To, &h.Signature}, func() {
		if h.To == "" {
			key.Public, inUse = h.From, sealed
		} else {
			key.Handovers = append(key.Handovers, h)
		}
	})
	if err != nil {
		return key, pair, err
	}
	sealer, err := s.sealer()
	if err != nil {
		return key, pair, err
	}
	private, err := sealer.Open(nil, nil, inUse, []byte(key.Public))
	if err != nil {
		return key, pair, ErrLocked
	}
	pair = KeyPair{string(private), key.Public}
	key.Signer, err = pair.signer()
	return key, pair, err
}

// Key returns the one that signs now.
func (s *Store) Key(ctx context.Context) (bundle.Key, error) {
	key, _, err := s.readKey(ctx, s.db.Reader)
	return key, err
}

// signerOf spares a write from reading the key, unless it has changed.
func (s *Store) signerOf(ctx context.Context, tx *sql.Tx, public string) (note.Signer, error) {
	if last := s.key.Load(); last != nil && last.Public == public {
		return last.Signer, nil
	}
	key, _, err := s.readKey(ctx, tx)
	if err == nil {
		s.key.Store(&key)
	}
	return key.Signer, err
}

// RotateKey has every monitor sign with a new key, and returns its public half.
func (s *Store) RotateKey(ctx context.Context) (string, error) {
	next, err := newKeyPair()
	if err != nil {
		return "", err
	}
	return next.Public, s.db.WriteLocked(ctx, keysLock, func(ctx context.Context, tx *sql.Tx) error { return s.handOver(ctx, tx, next) })
}

// handOver retires the key in use. It needs keysLock.
func (s *Store) handOver(ctx context.Context, tx *sql.Tx, next KeyPair) error {
	old, _, err := s.readKey(ctx, tx)
	if err != nil {
		return err
	} else if len(old.Handovers) >= bundle.MaxHandovers {
		return status.Errorf(codes.FailedPrecondition, "there have been %d signing keys before this one, which is the most that a bundle can name", bundle.MaxHandovers)
	}
	h, err := old.HandOver(next.Public)
	if err != nil {
		return fmt.Errorf("signing the hand-over: %w", err)
	}
	if err := run(ctx, tx, stmt("UPDATE signing_keys SET sealed = NULL, successor = ?, signature = ? WHERE public_key = ?", h.To, h.Signature, h.From)); err != nil {
		return err
	}
	return s.addKey(ctx, tx, next)
}

// Package seal encrypts what etcd must not hold in plain text. Only schedulers have the key.
package seal

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// KeyFile is the key's name in a directory. It holds 32 bytes in hexadecimal, and during a rotation two lines of them.
const KeyFile = "sealing.key"

const keySize = 32

// format is the first byte of what is sealed. AES-256-GCM's nonce, text and tag follow.
const format = 1

// A Key is safe for concurrent use.
type Key struct {
	aead   cipher.AEAD
	secret []byte
}

func newSecret() []byte {
	secret := make([]byte, keySize)
	rand.Read(secret)
	return secret
}

// New makes a key.
func New() (*Key, error) { return Parse(newSecret()) }

// Parse reads what Reveal returned.
func Parse(secret []byte) (*Key, error) {
	if len(secret) != keySize {
		return nil, fmt.Errorf("a sealing key has %d bytes, not %d", keySize, len(secret))
	}
	block, err := aes.NewCipher(secret)
	if err != nil {
		return nil, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	return &Key{aead, secret}, err
}

// Reveal returns the key itself.
func (k *Key) Reveal() []byte { return k.secret }

// ID names the key, and gives nothing of it away.
func (k *Key) ID() string {
	return fmt.Sprintf("%.12x", sha256.Sum256(append([]byte("firebreak sealing key id\x00"), k.secret...)))
}

// Ensure makes a key in dir, unless it has one.
func Ensure(dir string) error {
	return provide(dir, func() ([]byte, error) { return newSecret(), nil })
}

// Inherit is Ensure for a cluster that was made without a key. Each of its schedulers has the CA's
// key, so they all derive the same from that.
func Inherit(dir string) error {
	return provide(dir, func() ([]byte, error) {
		text, err := os.ReadFile(filepath.Join(dir, pki.AuthorityFile))
		for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
			if strings.HasSuffix(block.Type, "PRIVATE KEY") {
				slog.Warn("there is no " + KeyFile + ", so it is derived from the CA's key; if other schedulers were issued one, copy theirs over it")
				return hkdf.Key(sha256.New, block.Bytes, nil, "firebreak sealing key", keySize)
			}
		}
		return nil, errors.Join(fmt.Errorf("there is no %s, nor a CA's key to derive it from; copy it from another scheduler", KeyFile), err)
	})
}

func provide(dir string, newKey func() ([]byte, error)) error {
	path := filepath.Join(dir, KeyFile)
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	key, err := newKey()
	if err != nil {
		return err
	}
	return disk.WriteFile(path, fmt.Appendf(nil, "%x\n", key))
}

// Seal encrypts a value for one place, so that it cannot be moved to another.
func (k *Key) Seal(place string, value []byte) []byte {
	return k.aead.Seal([]byte{format}, nil, value, []byte(place))
}

// Open undoes Seal.
func (k *Key) Open(place string, sealed []byte) ([]byte, error) {
	if len(sealed) == 0 || sealed[0] != format {
		return nil, fmt.Errorf("%s is sealed in a format that this version does not read", place)
	}
	value, err := k.aead.Open(nil, nil, sealed[1:], []byte(place))
	if err != nil {
		return nil, fmt.Errorf("%s is damaged, or was sealed with another %s than this scheduler's", place, KeyFile)
	}
	return value, nil
}

// A Ring is the keys that something may be sealed with, the oldest first. It is never changed in place.
type Ring []*Key

// Load reads the keys in dir. There is at least one.
func Load(dir string) (Ring, error) {
	text, err := os.ReadFile(filepath.Join(dir, KeyFile))
	if err != nil {
		return nil, err
	}
	var ring Ring
	for line := range strings.SplitSeq(strings.TrimSpace(string(text)), "\n") {
		secret, notHex := hex.DecodeString(strings.TrimSpace(line))
		key, err := Parse(secret)
		if notHex != nil || err != nil {
			return nil, fmt.Errorf("%s must hold 64 hexadecimal digits on each line", KeyFile)
		}
		ring = append(ring, key)
	}
	return ring, nil
}

// Save replaces the keys in dir.
func (r Ring) Save(dir string) error {
	var text []byte
	for _, key := range r {
		text = fmt.Appendf(text, "%x\n", key.secret)
	}
	return disk.WriteFile(filepath.Join(dir, KeyFile), text)
}

// Find returns the key with an id, or nil.
func (r Ring) Find(id string) *Key {
	if i := slices.IndexFunc(r, func(key *Key) bool { return key.ID() == id }); i >= 0 {
		return r[i]
	}
	return nil
}

// Open undoes the Seal of any of its keys.
func (r Ring) Open(place string, sealed []byte) (value []byte, err error) {
	err = errors.New("there is no sealing key")
	for _, key := range r {
		if value, err = key.Open(place, sealed); err == nil {
			break
		}
	}
	return value, err
}

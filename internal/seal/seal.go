// Package seal encrypts what etcd must not hold in plain text. Only schedulers have the key.
package seal

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/disk"
)

// KeyFile is the key's name in a directory. It holds 32 bytes in hexadecimal.
const KeyFile = "sealing.key"

// format is the first byte of what is sealed. AES-256-GCM's nonce, text and tag follow.
const format = 1

// A Key is safe for concurrent use.
type Key struct{ aead cipher.AEAD }

// Ensure makes a key in dir, unless it has one.
func Ensure(dir string) error {
	path := filepath.Join(dir, KeyFile)
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	key := make([]byte, 32)
	rand.Read(key)
	return disk.WriteFile(path, fmt.Appendf(nil, "%x\n", key))
}

// Load reads the key in dir.
func Load(dir string) (*Key, error) {
	text, err := os.ReadFile(filepath.Join(dir, KeyFile))
	if err != nil {
		return nil, fmt.Errorf("%w; `firebreak cluster issue` gives a scheduler its cluster's", err)
	}
	key, err := hex.DecodeString(strings.TrimSpace(string(text)))
	if err != nil || len(key) != 32 {
		return nil, fmt.Errorf("%s must hold 64 hexadecimal digits", KeyFile)
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	return &Key{aead}, err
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

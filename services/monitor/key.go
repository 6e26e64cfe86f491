package monitor

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/mod/sumdb/note"

	"github.com/firebreak-dev/firebreak/internal/disk"
)

// loadKey reads the key that signs checkpoints, and makes it first if there is none. The file has
// the private key on one line and the public key on the next.
func loadKey(path string) (signer note.Signer, public string, err error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		var private string
		if private, public, err = note.GenerateKey(rand.Reader, "firebreak"); err == nil {
			text = []byte(private + "\n" + public + "\n")
			err = disk.WriteFile(path, text)
		}
	}
	if err != nil {
		return nil, "", err
	}
	private, public, _ := strings.Cut(strings.TrimSpace(string(text)), "\n")
	if signer, err = note.NewSigner(private); err != nil {
		return nil, "", fmt.Errorf("%s: %w", path, err)
	}
	return signer, public, nil
}

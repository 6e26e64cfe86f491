package machine

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"github.com/firebreak-dev/firebreak/internal/disk"
)

const (
	kernelFile    = "vmlinux"
	initramfsFile = "initramfs.cpio"
	imageFormat   = 1
)

// An image is a kernel, an initramfs with the agent, and a root filesystem.
type image struct {
	dir string
	// digest covers all three, and root is the SHA-256 of the last.
	digest, root string
}

func (i image) file(name string) string { return filepath.Join(i.dir, name) }

// importImage brings an installed image into store, so that it can be linked into a jail and so
// that rebuilding the installation changes nothing under a running host.
func importImage(store, installed string) (image, error) {
	text, err := os.ReadFile(filepath.Join(installed, "image.json"))
	if err != nil {
		return image{}, fmt.Errorf("no guest image; run `make setup`: %w", err)
	}
	var manifest struct {
		Format       int
		Digest, Root string
	}
	if err := json.Unmarshal(text, &manifest); err != nil || manifest.Format != imageFormat || !regexp.MustCompile(`^[0-9a-f]{64} [0-9a-f]{64}$`).MatchString(manifest.Digest+" "+manifest.Root) {
		return image{}, fmt.Errorf("%s is not an image of format %d; run `make setup`", installed, imageFormat)
	}
	img := image{dir: filepath.Join(store, manifest.Digest), digest: manifest.Digest, root: manifest.Root}
	if err := keepOnly(store, func(name string) bool { return name == img.digest }); err != nil {
		return image{}, err
	}
	if _, err := os.Stat(img.dir); err == nil {
		return img, nil
	}
	partial, err := os.MkdirTemp(store, "partial-")
	if err != nil {
		return image{}, err
	}
	for _, name := range []string{kernelFile, initramfsFile, imageFile} {
		if err := disk.Share(filepath.Join(partial, name), filepath.Join(installed, name)); err != nil {
			return image{}, err
		}
	}
	return img, disk.Commit(img.dir, partial)
}

// keepOnly makes dir if need be, and removes the entries that keep does not want.
func keepOnly(dir string, keep func(name string) bool) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if !keep(entry.Name()) {
			if err := os.RemoveAll(filepath.Join(dir, entry.Name())); err != nil {
				return err
			}
		}
	}
	return nil
}

package firecracker

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"path/filepath"

	"github.com/firebreak-dev/firebreak/internal/archive"
)

// A Release is a published archive of Firecracker.
type Release struct{ Version, URL, SHA256 string }

// Pinned is the release that set-up installs.
var Pinned = Release{
	Version: "v1.16.1",
	URL:     "https://github.com/firecracker-microvm/firecracker/releases/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz",
	SHA256:  "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
}

const maxReleaseBytes = 128 << 20

// Install downloads the release and puts firecracker and jailer in dir. It opens the archive only
// after its checksum has matched.
func (r Release) Install(ctx context.Context, dir string) error {
	data, err := r.download(ctx)
	if err != nil {
		return fmt.Errorf("downloading Firecracker %s: %w", r.Version, err)
	}
	if sum := fmt.Sprintf("%x", sha256.Sum256(data)); sum != r.SHA256 {
		return fmt.Errorf("%s has the SHA-256 %s, not %s; nothing was installed", r.URL, sum, r.SHA256)
	}
	unzipped, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return err
	}
	suffix := "-" + r.Version + "-x86_64"
	wanted := map[string]string{"firecracker" + suffix: "firecracker", "jailer" + suffix: "jailer"}
	programs := map[string][]byte{}
	for entries := tar.NewReader(unzipped); len(programs) < len(wanted); {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return fmt.Errorf("%s lacks firecracker or jailer", r.URL)
		} else if err != nil {
			return err
		}
		if name, ok := wanted[path.Base(header.Name)]; ok {
			if programs[name], err = io.ReadAll(entries); err != nil {
				return err
			}
		}
	}
	for name, program := range programs {
		if err := archive.WriteFile(filepath.Join(dir, name), 0o755, bytes.NewReader(program)); err != nil {
			return err
		}
	}
	return nil
}

func (r Release) download(ctx context.Context) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, r.URL, nil)
	if err != nil {
		return nil, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", r.URL, response.Status)
	}
	return io.ReadAll(io.LimitReader(response.Body, maxReleaseBytes))
}

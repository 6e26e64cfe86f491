package snapshot

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// A built image is a template's snapshot with the one file ImageFile, and the base of the templates
// that are baked from it. So it travels as they do, and stays for as long as any of them needs it.

// ImageID names a tenant's built image by its SHA-256. No two tenants share one.
func ImageID(tenant, digest string) string {
	return fmt.Sprintf("image-%.16x", sha256.Sum256([]byte(tenant+"/"+digest)))
}

func isImage(m *meshv1.Manifest) bool { return m.GetImageTenant() != "" && m.GetCompatibility() == "" }

// IsImage reports whether it is a built image.
func (n *Snapshot) IsImage() bool { return isImage(n.Manifest) }

// linksImage reports whether its directory has a link to an image that its manifest does not describe.
func (n *Snapshot) linksImage() bool {
	return !n.IsImage() && (!n.IsTemplate() || n.Manifest.GetImageTenant() != "")
}

// AddImage returns the image that write writes, held. The same bytes give the same Ref on every host.
func (s *Store) AddImage(ctx context.Context, tenant string, write func(io.Writer) error) (*Snapshot, error) {
	manifest := &meshv1.Manifest{ImageTenant: tenant}
	draft, err := s.NewDraft(manifest)
	if err != nil {
		return nil, err
	}
	defer draft.Discard()
	file, err := os.Create(draft.Path(ImageFile))
	if err != nil {
		return nil, err
	}
	hash := sha256.New()
	if err := errors.Join(write(io.MultiWriter(file, hash)), file.Chmod(0o644), file.Close()); err != nil {
		return nil, err
	}
	manifest.Image = hex.EncodeToString(hash.Sum(nil))
	manifest.Id = ImageID(tenant, manifest.GetImage())
	if err := draft.Describe(ImageFile); err != nil {
		return nil, err
	}
	// As a pull, since another build or a pull may be bringing the very same image.
	image, _, err := s.obtain(ctx, Source{Tenant: tenant, Ref: &meshv1.SnapshotRef{Id: manifest.GetId()}}, func(*pull, context.Context) (*Snapshot, error) {
		if err := os.RemoveAll(s.path(partialPrefix + manifest.GetId())); err != nil {
			return nil, err
		}
		return draft.Commit(true)
	})
	return image, err
}

// TempFile returns a file with no name, on the store's filesystem.
func (s *Store) TempFile() (*os.File, error) {
	file, err := os.CreateTemp(s.options.Dir, draftPrefix)
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

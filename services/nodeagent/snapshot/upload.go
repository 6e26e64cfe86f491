package snapshot

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/fault"
)

// In object storage a snapshot is several parts: itself, each base under it, and its image if that is
// none of those. Each has a folder with packs of its chunks, and an index that is written last.
const (
	indexFormat = 1
	// objectTimeout bounds the transfer of one object.
	objectTimeout = 5 * time.Minute
)

var errNoStorage = status.Error(codes.FailedPrecondition, "durable snapshots need storage.s3 in the configuration of each nodeagent, and this host's has none")

func imagePart(digest string) string { return fmt.Sprintf("root-%.32s", digest) }

func packName(pack *meshv1.Pack) string {
	return fmt.Sprintf("pack-%.16x", sha256.Sum256(slices.Concat(pack.GetSha256()...)))
}

// A part is a snapshot's own files, or else the image that it links.
type part struct {
	*Snapshot
	image bool
}

func (p part) name() string {
	if p.image {
		return imagePart(p.Manifest.GetImage())
	}
	return p.ID()
}

func (n *Snapshot) parts() (parts []part, err error) {
	for next := n; next != nil; next = next.base {
		if ref := next.Manifest.GetBase(); ref != nil && next.base == nil {
			return nil, status.Errorf(codes.DataLoss, "the host has lost %s, which the snapshot %q is based on", ref.GetId(), n.ID())
		}
		parts = append(parts, part{Snapshot: next})
	}
	// Even the host's own, since the next release has another.
	if !parts[len(parts)-1].IsImage() {
		parts = append(parts, part{n, true})
	}
	return parts, nil
}

// Parts names all that is needed to restore a snapshot, which the caller holds, on a host that has nothing.
func (n *Snapshot) Parts() (names []string, err error) {
	parts, err := n.parts()
	for _, p := range parts {
		names = append(names, p.name())
	}
	return names, err
}

// Upload writes what the folders lack of a tenant's snapshot that the caller holds. It stops if that is dropped.
func (n *Snapshot) Upload(ctx context.Context, folders map[string]string) error {
	if n.store.options.Storage == nil {
		return errNoStorage
	}
	parts, err := n.parts()
	if err != nil {
		return err
	}
	for _, p := range parts {
		if folders[p.name()] == "" {
			return status.Errorf(codes.InvalidArgument, "the part %s has no folder", p.name())
		}
		u := upload{store: n.store, of: n, part: p, prefix: chunk.FolderPrefix(n.Manifest.GetTenant(), folders[p.name()])}
		if err := u.run(ctx); err != nil {
			return err
		}
	}
	return nil
}

// An upload is one part on its way to object storage.
type upload struct {
	store  *Store
	of     *Snapshot
	part   part
	prefix string
}

func (u upload) run(ctx context.Context) error {
	done, err := u.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer done()
	present := map[string]bool{}
	for object, err := range u.store.options.Storage.List(ctx, u.prefix) {
		if err != nil {
			return storageError(err)
		}
		present[strings.TrimPrefix(object.Key, u.prefix)] = true
	}
	if present[chunk.IndexObject] {
		index, err := u.store.readIndex(ctx, u.prefix)
		if err == nil && !slices.ContainsFunc(index.GetPacks(), func(pack *meshv1.Pack) bool { return !present[packName(pack)] }) {
			return nil
		}
	}
	index := &meshv1.PartIndex{Format: indexFormat}
	var files []*meshv1.File
	if index.Description, files, err = u.part.describe(); err != nil {
		return err
	}
	workers, working := errgroup.WithContext(ctx)
	workers.SetLimit(transferWorkers)
	for _, batch := range wantsOf(files) {
		pack := &meshv1.Pack{}
		for _, w := range batch {
			pack.Sha256, pack.Lengths = append(pack.Sha256, w.hash[:]), append(pack.Lengths, uint32(w.length()))
		}
		if index.Packs = append(index.Packs, pack); !present[packName(pack)] && working.Err() == nil {
			workers.Go(func() error { return u.putPack(working, packName(pack), batch) })
		}
	}
	if err := workers.Wait(); err != nil {
		return err
	}
	encoded, err := proto.Marshal(index)
	if err != nil {
		return err
	}
	return u.put(ctx, chunk.IndexObject, encoded)
}

// takeTurn keeps snapshots that share a part from each writing all of it.
func (u upload) takeTurn(ctx context.Context) (done func(), err error) {
	for turn := make(chan struct{}); ; {
		other, taken := u.store.uploads.LoadOrStore(u.prefix, turn)
		if !taken {
			return func() {
				u.store.uploads.Delete(u.prefix)
				close(turn)
			}, nil
		}
		over, _ := other.(chan struct{})
		select {
		case <-over:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (p part) errDamaged() error {
	return status.Errorf(codes.DataLoss, "this host's copy of %s is damaged", p.name())
}

// describe returns what a host that pulls it would be sent, and the files in that.
func (p part) describe() (encoded []byte, files []*meshv1.File, err error) {
	if !p.image {
		if encoded, err = os.ReadFile(p.Path(manifestFile)); err == nil && !isManifestOf(p.Ref, encoded) {
			err = p.errDamaged()
		}
		return encoded, p.Manifest.GetFiles(), err
	}
	if digest, err := disk.SHA256(p.Path(ImageFile)); err != nil {
		return nil, nil, err
	} else if digest != p.Manifest.GetImage() {
		return nil, nil, p.errDamaged()
	}
	described := &meshv1.File{}
	if encoded, err = p.describeImage(); err == nil {
		err = proto.Unmarshal(encoded, described)
	}
	return encoded, []*meshv1.File{described}, err
}

func (u upload) putPack(ctx context.Context, name string, batch []*want) (err error) {
	var data []byte
	for _, w := range batch {
		start := len(data)
		if data, err = w.places[0].readIn(u.part.Dir(), data); err != nil {
			return err
		}
		if sha256.Sum256(data[start:]) != w.hash {
			return u.part.errDamaged()
		}
	}
	if err := u.put(ctx, name, compressor().EncodeAll(data, nil)); err != nil {
		return err
	}
	fault.Point("durable.writing")
	return nil
}

func (u upload) put(ctx context.Context, name string, data []byte) error {
	u.store.mu.Lock()
	kept := u.of.kept
	u.store.mu.Unlock()
	if !kept {
		return status.Errorf(codes.NotFound, "the snapshot %q was deleted", u.of.ID())
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, objectTimeout)
	defer cancel()
	return storageError(u.store.options.Storage.Put(ctx, u.prefix+name, data))
}

package snapshot

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/fault"
)

// maxManifestBytes is above what the largest memory and disk can need.
const maxManifestBytes = 512 << 20

// A Peer is another host. This host itself is one with no Client.
type Peer struct {
	Name   string
	Client meshv1.PeerServiceClient
}

// A Source says where a snapshot can be had.
type Source struct {
	// Tenant is who it is for. With none, it must be a public template.
	Tenant string
	Ref    *meshv1.SnapshotRef
	// Holders have it whole.
	Holders []Peer
	// Fellows are pulling it now, this host among them, and list each other in the same order. Each
	// takes only its share from the holders, and the rest from the others.
	Fellows []Peer
	// Folders, for a durable one, has each part's in that tenant's object storage.
	Folders map[string]string
}

// Received is the compressed bytes that each host sent.
type Received map[string]uint64

// A pull is one snapshot on its way here.
type pull struct {
	store  *Store
	source Source
	cancel context.CancelCauseFunc
	done   chan struct{}
	err    error
	// snapshot is set once its files are there to be filled in.
	snapshot atomic.Pointer[Snapshot]
	stored   stored

	mu       sync.Mutex
	received Received
	// tardy are the fellows that have failed to supply their share.
	tardy map[string]bool
}

// Pull returns a snapshot, held, and gets it and its base first if the host lacks them. What an
// interrupted pull had received is not asked for again. Only the call that did the work gets a
// Received that is not nil.
func (s *Store) Pull(ctx context.Context, source Source) (*Snapshot, Received, error) {
	n, received, err := s.obtain(ctx, source, (*pull).run)
	if err == nil && !n.OpenTo(source.Tenant) {
		n.Release()
		return nil, nil, errForeign(n.ID())
	}
	if err == nil && !proto.Equal(n.Ref, source.Ref) {
		n.Release()
		return nil, nil, status.Errorf(codes.DataLoss, "this host's copy of the snapshot %q is damaged", n.ID())
	}
	return n, received, err
}

func errForeign(id string) error {
	return status.Errorf(codes.FailedPrecondition, "the snapshot %q belongs to another tenant", id)
}

func isManifestOf(ref *meshv1.SnapshotRef, encoded []byte) bool {
	digest := sha256.Sum256(encoded)
	return bytes.Equal(digest[:], ref.GetManifestSha256())
}

// obtain returns the snapshot with the source's id, held. If the host lacks it, one caller at a time runs.
func (s *Store) obtain(ctx context.Context, source Source, run func(*pull, context.Context) (*Snapshot, error)) (*Snapshot, Received, error) {
	id := source.Ref.GetId()
	for {
		s.mu.Lock()
		if n := s.byID[id]; n != nil {
			defer s.mu.Unlock()
			n.holds++
			return n, nil, nil
		}
		p := s.pulls[id]
		if p == nil {
			break
		}
		s.mu.Unlock()
		select {
		case <-p.done:
		case <-ctx.Done():
			return nil, nil, context.Cause(ctx)
		}
		// Why another's failed is no business of this tenant's, and with other folders may not apply.
		if p.err != nil && p.source.Tenant == source.Tenant && p.source.Folders[id] == source.Folders[id] {
			return nil, nil, p.err
		}
	}
	work, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	p := &pull{store: s, source: source, cancel: cancel, done: make(chan struct{}), received: Received{}, tardy: map[string]bool{}}
	s.pulls[id] = p
	s.mu.Unlock()

	n, err := run(p, work)
	if err != nil && work.Err() != nil {
		err = context.Cause(work)
	}
	s.mu.Lock()
	delete(s.pulls, id)
	if left, ok := s.partials[id]; ok && errors.Is(err, unix.ENOSPC) {
		delete(s.partials, id)
		_ = os.RemoveAll(s.path(partialPrefix + id))
	} else if ok {
		s.partials[id] = partial{left.manifest, time.Now()}
	}
	s.mu.Unlock()
	if ctx.Err() == nil { // Otherwise the next caller takes over.
		p.err = err
	}
	close(p.done)
	s.arrived.Notify()
	return n, p.received, err
}

func (p *pull) run(ctx context.Context) (_ *Snapshot, err error) {
	s, id := p.store, p.source.Ref.GetId()
	encoded, err := p.readManifest(ctx, id, func(encoded []byte) bool { return isManifestOf(p.source.Ref, encoded) })
	if err != nil {
		return nil, err
	}
	n, err := s.decode(encoded, s.path(partialPrefix+id))
	if err != nil {
		return nil, err
	}
	if n.ID() != id {
		return nil, status.Errorf(codes.DataLoss, "the manifest of %q is another snapshot's", id)
	}
	if !n.OpenTo(p.source.Tenant) {
		return nil, errForeign(id)
	}
	if ref := n.Manifest.GetBase(); ref != nil {
		var received Received
		base := p.source
		base.Ref = ref
		if n.base, received, err = s.Pull(ctx, base); err != nil {
			return nil, err
		}
		for from, size := range received {
			p.received[from] += size
		}
		defer func() {
			if err != nil {
				n.base.Release()
			}
		}()
		if !n.base.OpenTo(ownerIn(n.Manifest)) {
			return nil, errForeign(ref.GetId())
		}
	}

	// Chunks are never shared between tenants or engagements: a quick pull would say what another holds.
	built := ImageID(n.Manifest.GetTenant(), n.Manifest.GetImage())
	kin := s.HoldAll(func(other *Snapshot) bool {
		return ownerOf(other.Manifest) == ownerOf(n.Manifest) || other.ID() == built
	})
	defer func() {
		for _, other := range kin {
			other.Release()
		}
	}()
	files, image := n.Manifest.GetFiles(), ""
	if n.linksImage() {
		if image = s.findImage(n.Manifest.GetImage(), kin); image == "" {
			described, err := p.readImageFile(ctx, n.Manifest.GetImage())
			if err != nil {
				return nil, err
			}
			files = append(slices.Clip(files), described)
		}
	}
	resumed, err := n.layOut(encoded, files, image)
	if err != nil {
		return nil, err
	}
	p.snapshot.Store(n)
	if err := p.fill(ctx, wantsOf(files), kin, resumed); err != nil {
		return nil, err
	}
	// The image's chunks were described by the host that sent them, so only this vouches for it.
	if n.linksImage() && image == "" {
		if sum, err := disk.SHA256(filepath.Join(n.dir, ImageFile)); err != nil || sum != n.Manifest.GetImage() {
			return nil, cmp.Or(err, status.Errorf(codes.DataLoss, "the image of the snapshot %q does not match its hash", id))
		}
	}
	fault.Point("transfer.received")
	if err := n.publish(n.IsTemplate()); err != nil {
		return nil, err
	}
	return n, nil
}

func ownerOf(m *meshv1.Manifest) [3]string {
	return [3]string{m.GetTenant(), m.GetEngagement(), m.GetImageTenant()}
}

func (s *Store) findImage(digest string, among []*Snapshot) (path string) {
	if digest == s.options.Image {
		return s.options.ImagePath
	}
	if i := slices.IndexFunc(among, func(n *Snapshot) bool { return n.Manifest.GetImage() == digest }); i >= 0 {
		return among[i].Path(ImageFile)
	}
	return ""
}

func isImageFile(encoded []byte) bool {
	described := &meshv1.File{}
	return proto.Unmarshal(encoded, described) == nil && checkFiles([]*meshv1.File{described}, ImageFile) == nil
}

func (p *pull) readImageFile(ctx context.Context, digest string) (*meshv1.File, error) {
	described := &meshv1.File{}
	encoded, err := p.readManifest(ctx, imagePart(digest), isImageFile)
	if err == nil {
		err = proto.Unmarshal(encoded, described)
	}
	return described, err
}

// readManifest describes a part: the snapshot itself, or its image.
func (p *pull) readManifest(ctx context.Context, part string, valid func([]byte) bool) (encoded []byte, err error) {
	id := p.source.Ref.GetId()
	err = p.askOrLoad(ctx, shuffled(p.source.Holders), func(ctx context.Context, from Peer) error {
		stream, err := from.Client.ReadManifest(ctx, &meshv1.ReadManifestRequest{Tenant: p.source.Tenant, Id: id, Image: part != id})
		if err != nil {
			return err
		}
		pieces := chunk.NewReader(func() ([]byte, error) {
			piece, err := stream.Recv()
			return piece.GetData(), err
		})
		encoded, err = io.ReadAll(io.LimitReader(pieces, maxManifestBytes))
		if p.count(from, len(encoded)); err == nil && !valid(encoded) {
			return errCorrupt
		}
		return err
	}, func() (err error) {
		encoded, err = p.loadIndex(ctx, part, valid)
		return err
	})
	return encoded, err
}

func (p *pull) count(from Peer, bytes int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if bytes > 0 {
		p.received[from.Name] += uint64(bytes)
	}
}

// layOut makes each file as it is in the base, unless an interrupted pull had got that far.
func (n *Snapshot) layOut(manifest []byte, files []*meshv1.File, image string) (resumed bool, err error) {
	s := n.store
	checkRoom := s.CheckRoom
	if n.IsImage() {
		checkRoom = s.CheckImageRoom
	}
	if old, _ := os.ReadFile(filepath.Join(n.dir, manifestFile)); bytes.Equal(old, manifest) {
		return true, cmp.Or(checkRoom(0), n.linkImage(image))
	}
	need := sizeOf(files)
	if n.base != nil && !n.base.IsImage() {
		need += n.base.Size()
	}
	if err := checkRoom(need); err != nil {
		return false, err
	}
	defer func() {
		if err != nil {
			_ = os.RemoveAll(n.dir)
		}
	}()
	if err := errors.Join(os.RemoveAll(n.dir), os.Mkdir(n.dir, 0o700)); err != nil {
		return false, err
	}
	for _, file := range files {
		path := filepath.Join(n.dir, file.GetName())
		err := fs.ErrNotExist
		if n.base != nil {
			err = disk.Clone(path, n.base.Path(file.GetName()))
		}
		if errors.Is(err, fs.ErrNotExist) {
			err = errors.Join(os.WriteFile(path, nil, 0o644), os.Chmod(path, 0o644))
		}
		if err = errors.Join(err, os.Truncate(path, file.GetSize())); err != nil {
			return false, err
		}
	}
	if err := errors.Join(n.linkImage(image), s.begin(n.dir, manifest)); err != nil {
		return false, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.partials[n.ID()] = partial{n.Manifest, time.Now()}
	return false, nil
}

func (n *Snapshot) linkImage(image string) error {
	if image == "" {
		return nil
	}
	path := filepath.Join(n.dir, ImageFile)
	return errors.Join(os.RemoveAll(path), disk.Share(path, image))
}

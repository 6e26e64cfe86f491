package snapshot

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/chunk"
)

// StorageName stands for object storage in a Received. No host can have it.
const StorageName = "object storage"

// stored is what a pull knows of object storage.
type stored struct {
	// preferred means that the hosts have failed it once.
	preferred atomic.Bool

	mu sync.Mutex
	// descriptions are by part, and have one for each whose chunks are in slots.
	descriptions map[string][]byte
	slots        map[sum]slot
}

// A slot is where a chunk lies, once its pack has been decompressed.
type slot struct {
	key    string
	offset int64
}

func storageError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, blob.ErrNotFound):
		return status.Errorf(codes.DataLoss, "object storage has lost part of the snapshot: %v", err)
	}
	return status.Errorf(codes.Unavailable, "object storage: %v", err)
}

func errDamagedObject(key string) error {
	return status.Errorf(codes.DataLoss, "%s in object storage does not match its hash", key)
}

func (s *Store) readObject(ctx context.Context, key string, limit int64) ([]byte, error) {
	if s.options.Storage == nil {
		return nil, errNoStorage
	}
	ctx, cancel := context.WithTimeout(ctx, objectTimeout)
	defer cancel()
	data, err := s.options.Storage.Get(ctx, key, limit)
	return data, storageError(err)
}

// readIndex checks only its form. Nothing in it is used until it has matched a hash that etcd vouches for.
func (s *Store) readIndex(ctx context.Context, prefix string) (*meshv1.PartIndex, error) {
	encoded, err := s.readObject(ctx, prefix+chunk.IndexObject, 2*maxManifestBytes)
	if err != nil {
		return nil, err
	}
	index := &meshv1.PartIndex{}
	malformed := func(pack *meshv1.Pack) bool {
		return len(pack.GetSha256()) != len(pack.GetLengths()) || slices.ContainsFunc(pack.GetSha256(), func(hash []byte) bool { return len(hash) != len(sum{}) })
	}
	switch err := proto.Unmarshal(encoded, index); {
	case err == nil && index.GetFormat() > indexFormat:
		return nil, status.Errorf(codes.FailedPrecondition, "%s in object storage has format %d, and this host reads format %d; upgrade Firebreak", prefix, index.GetFormat(), indexFormat)
	case err != nil || index.GetFormat() != indexFormat || slices.ContainsFunc(index.GetPacks(), malformed):
		return nil, status.Errorf(codes.DataLoss, "%s in object storage is damaged", prefix+chunk.IndexObject)
	}
	return index, nil
}

// askOrLoad gets something from hosts with try, or else, for a durable snapshot, from object storage with load.
// It does not wait for hosts while object storage will do.
func (p *pull) askOrLoad(ctx context.Context, peers []Peer, try func(context.Context, Peer) error, load func() error) error {
	if len(p.source.Folders) == 0 {
		return p.ask(ctx, peers, askPatience, try)
	}
	if !p.stored.preferred.Load() && p.ask(ctx, peers, 0, try) == nil {
		return nil
	}
	p.stored.preferred.Store(true)
	err := load()
	for tries := 1; err != nil && tries < maxCorrupt && ctx.Err() == nil; tries++ {
		err = load()
	}
	if err != nil && p.ask(ctx, peers, askPatience, try) == nil {
		p.stored.preferred.Store(false)
		return nil
	}
	return err
}

// loadIndex returns a part's description, and notes where its chunks are.
func (p *pull) loadIndex(ctx context.Context, part string, valid func([]byte) bool) ([]byte, error) {
	p.stored.mu.Lock()
	defer p.stored.mu.Unlock()
	if description, known := p.stored.descriptions[part]; known {
		return description, nil
	}
	if p.source.Folders[part] == "" {
		return nil, status.Errorf(codes.DataLoss, "the part %s was not put in object storage", part)
	}
	prefix := chunk.FolderPrefix(p.source.Tenant, p.source.Folders[part])
	index, err := p.store.readIndex(ctx, prefix)
	if err != nil {
		return nil, err
	}
	if p.count(Peer{Name: StorageName}, proto.Size(index)); !valid(index.GetDescription()) {
		return nil, errDamagedObject(prefix + chunk.IndexObject)
	}
	if p.stored.slots == nil {
		p.stored.descriptions, p.stored.slots = map[string][]byte{}, map[sum]slot{}
	}
	for _, pack := range index.GetPacks() {
		at := slot{key: prefix + packName(pack)}
		for i, hash := range pack.GetSha256() {
			p.stored.slots[sum(hash)] = at
			at.offset += int64(pack.GetLengths()[i])
		}
	}
	p.stored.descriptions[part] = index.GetDescription()
	return index.GetDescription(), nil
}

// loadChunks gets the chunks of one batch. Those that it already has cost only their hashing again.
func (p *pull) loadChunks(ctx context.Context, wanted []*want) error {
	defer p.store.arrived.Notify()
	n := p.snapshot.Load()
	part, valid := n.ID(), func(encoded []byte) bool { return isManifestOf(n.Ref, encoded) }
	if n.linksImage() && wanted[0].places[0].file == ImageFile {
		part, valid = imagePart(n.Manifest.GetImage()), isImageFile
	}
	if _, err := p.loadIndex(ctx, part, valid); err != nil {
		return err
	}
	packs := map[string][]byte{}
	for _, w := range wanted {
		p.stored.mu.Lock()
		at, listed := p.stored.slots[w.hash]
		p.stored.mu.Unlock()
		if !listed {
			return status.Errorf(codes.DataLoss, "the index of %s in object storage lacks a chunk", part)
		}
		data, loaded := packs[at.key]
		if !loaded {
			compressed, err := p.store.readObject(ctx, at.key, 2*batchBytes)
			if err != nil {
				return err
			}
			p.count(Peer{Name: StorageName}, len(compressed))
			data, _ = decompressor().DecodeAll(compressed, nil) // What is damaged fails its hash.
			packs[at.key] = data
		}
		data = data[min(at.offset, int64(len(data))):]
		if good, err := p.accept(w, data[:min(w.length(), int64(len(data)))]); err != nil {
			return err
		} else if !good {
			return errDamagedObject(at.key)
		}
	}
	return nil
}

package snapshot

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/klauspost/compress/zstd"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/fault"
)

const (
	// batchBytes and batchChunks bound one request. Its chunks are compressed together, since many
	// have only a page or two.
	batchBytes  = 2 << 20
	batchChunks = 2048

	// A host that is asked to wait gives its own pull this long to start, and to get the chunks.
	pullStartWait = time.Second
	pullChunkWait = 10 * time.Second
)

// Level is how hard chunks are compressed.
const Level = zstd.SpeedFastest

// Neither fails, except for a bad option.
var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(Level), zstd.WithWindowSize(batchBytes), zstd.WithEncoderConcurrency(transferWorkers), zstd.WithEncoderCRC(false))
		return e
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(2*batchBytes))
		return d
	})
)

// A Server gives a store's snapshots to other hosts.
type Server struct {
	meshv1.UnimplementedPeerServiceServer
	Store *Store
}

func (s Server) ReadManifest(req *meshv1.ReadManifestRequest, stream meshv1.PeerService_ReadManifestServer) error {
	n := s.Store.Hold(req.GetId())
	defer n.Release()
	if n == nil || !n.OpenTo(req.GetTenant()) {
		return status.Errorf(codes.NotFound, "the host does not have the snapshot %q", req.GetId())
	}
	read := func() ([]byte, error) { return os.ReadFile(n.Path(manifestFile)) }
	if req.GetImage() {
		read = n.describeImage
	}
	encoded, err := read()
	if err == nil {
		_, err = chunk.Writer(func(data []byte) error { return stream.Send(&meshv1.ReadManifestResponse{Data: data}) }).Write(encoded)
	}
	return err
}

// describeImage is done only when asked, since an image is large and hosts seldom differ in it.
func (n *Snapshot) describeImage() ([]byte, error) {
	file, err := os.Open(n.Path(ImageFile))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	described, err := describe(ImageFile, file, nil, size)
	if err != nil {
		return nil, err
	}
	n.index(described)
	return proto.Marshal(described)
}

func (s Server) ReadChunks(ctx context.Context, req *meshv1.ReadChunksRequest) (*meshv1.ReadChunksResponse, error) {
	began := time.Now()
	var data []byte
	for _, hash := range req.GetSha256() {
		if len(hash) != sha256.Size || len(data) >= batchBytes {
			return nil, status.Errorf(codes.InvalidArgument, "ask for at most %d bytes, by their SHA-256", batchBytes)
		}
		for {
			arrived := s.Store.arrived.Next()
			n, pulling := s.Store.find(req.GetId())
			more, err := []byte(nil), errNoChunk
			if n != nil && n.OpenTo(req.GetTenant()) {
				more, err = n.readChunk(sum(hash), data)
			}
			if err == nil {
				data = more
				break
			}
			patience := pullStartWait
			if pulling {
				patience = pullChunkWait
			}
			if !errors.Is(err, errNoChunk) || !req.GetWait() || time.Since(began) > patience {
				return nil, err
			}
			select {
			case <-arrived:
			case <-time.After(patience - time.Since(began)):
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		}
	}
	fault.Point("transfer.serving")
	return &meshv1.ReadChunksResponse{Data: compressor().EncodeAll(data, nil)}, nil
}

// find returns a snapshot that may be partial, and is not held.
func (s *Store) find(id string) (n *Snapshot, pulling bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.pulls[id]; p != nil && s.byID[id] == nil {
		return p.snapshot.Load(), true
	}
	return s.byID[id], false
}

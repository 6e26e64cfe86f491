package snapshot

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"io"
	"math/bits"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
)

const (
	pageSize    = 4096
	regionPages = 64
	regionSize  = regionPages * pageSize
	// maxFileSize is that of the largest disk.
	maxFileSize = 1 << 40
)

type sum = [sha256.Size]byte

// A place is where a chunk's pages lie.
type place struct {
	file   string
	size   int64 // Of the file, whose last page may be short.
	region uint32
	pages  uint64
}

func placeOf(file *meshv1.File, chunk *meshv1.Chunk) place {
	return place{file.GetName(), file.GetSize(), chunk.GetRegion(), chunk.GetPages()}
}

// runs yields the start and length of each run of neighbouring pages.
func (p place) runs(yield func(offset, length int64) bool) {
	for rest := p.pages; rest != 0; {
		first := bits.TrailingZeros64(rest)
		count := bits.TrailingZeros64(^(rest >> first))
		rest &^= (1<<count - 1) << first
		offset := int64(p.region)*regionSize + int64(first)*pageSize
		if !yield(offset, min(int64(count)*pageSize, p.size-offset)) {
			return
		}
	}
}

func (p place) length() (total int64) {
	for _, length := range p.runs {
		total += length
	}
	return total
}

// read appends the pages to data. A file that is nil or too short reads as zeros.
func (p place) read(file *os.File, data []byte) ([]byte, error) {
	for offset, length := range p.runs {
		data = append(data, make([]byte, length)...)
		if file == nil {
			continue
		}
		if _, err := file.ReadAt(data[int64(len(data))-length:], offset); err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
	}
	return data, nil
}

func (p place) write(dir string, data []byte) error {
	file, err := os.OpenFile(filepath.Join(dir, p.file), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	for offset, length := range p.runs {
		if _, err := file.WriteAt(data[:length], offset); err != nil {
			return errors.Join(err, file.Close())
		}
		data = data[length:]
	}
	return file.Close()
}

func (p place) readIn(dir string, data []byte) ([]byte, error) {
	file, err := os.Open(filepath.Join(dir, p.file))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return p.read(file, data)
}

// checkFiles refuses a description that would reach outside the files that it may name.
func checkFiles(files []*meshv1.File, names ...string) error {
	for _, file := range files {
		if !slices.Contains(names, file.GetName()) || file.GetSize() < 0 || file.GetSize() > maxFileSize {
			return status.Errorf(codes.DataLoss, "a snapshot cannot have a file %.64q of %d bytes", file.GetName(), file.GetSize())
		}
		for _, chunk := range file.GetChunks() {
			last := int64(chunk.GetRegion())*regionSize + int64(bits.Len64(chunk.GetPages())-1)*pageSize
			if chunk.GetPages() == 0 || last >= file.GetSize() || len(chunk.GetSha256()) != sha256.Size {
				return status.Errorf(codes.DataLoss, "chunk %d of the snapshot's %s is malformed", chunk.GetRegion(), file.GetName())
			}
		}
	}
	return nil
}

// index notes where the files' chunks are.
func (n *Snapshot) index(files ...*meshv1.File) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, file := range files {
		for _, chunk := range file.GetChunks() {
			n.places[sum(chunk.GetSha256())] = placeOf(file, chunk)
		}
	}
}

var errNoChunk = status.Error(codes.NotFound, "the host does not have the chunk")

// readChunk appends a chunk to data, unchecked.
func (n *Snapshot) readChunk(hash sum, data []byte) ([]byte, error) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	at, ok := n.places[hash]
	if !ok {
		return nil, errNoChunk
	}
	return at.readIn(n.dir, data)
}

// pageSet has a bit for each page, by region.
type pageSet map[uint32]uint64

func (s pageSet) add(extents []disk.Extent) {
	for _, e := range extents {
		for page := e.Start / pageSize; page*pageSize < e.End; page++ {
			s[uint32(page/regionPages)] |= 1 << (page % regionPages)
		}
	}
}

// chunksOf returns those of the suspect pages in which file differs from base.
func chunksOf(file, base *os.File, size int64, suspects pageSet) (chunks []*meshv1.Chunk, err error) {
	var ours, theirs []byte
	for region, pages := range suspects {
		if left := (size - int64(region)*regionSize + pageSize - 1) / pageSize; left < regionPages {
			pages &= 1<<max(left, 0) - 1
		}
		at := place{size: size, region: region, pages: pages}
		if ours, err = at.read(file, ours[:0]); err == nil {
			theirs, err = at.read(base, theirs[:0])
		}
		if err != nil {
			return nil, err
		}
		chunk, hash := &meshv1.Chunk{Region: region}, sha256.New()
		for i := 0; pages != 0; i, pages = i+pageSize, pages&(pages-1) {
			if end := min(i+pageSize, len(ours)); !bytes.Equal(ours[i:end], theirs[i:end]) {
				chunk.Pages |= pages & -pages
				hash.Write(ours[i:end])
			}
		}
		if chunk.GetPages() != 0 {
			chunk.Sha256 = hash.Sum(nil)
			chunks = append(chunks, chunk)
		}
	}
	return chunks, nil
}

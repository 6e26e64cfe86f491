// Package oci reads container images with no container engine, and flattens their layers into one tar.
// An image is hostile input: its files are only ever entries of a tree in memory and bytes of one
// nameless temporary file, so nothing in it can name a path of the host.
package oci

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const (
	// MaxLayers bounds one image. Docker's own limit is 127.
	MaxLayers = 512
	// MaxBytes bounds an image's layers together, uncompressed, and likewise an archive.
	MaxBytes = 64 << 30
	// MaxEntries bounds the entries of those layers, with the directories that they imply.
	MaxEntries = 2_000_000
	// MaxPath and MaxName are Linux's.
	MaxPath = 4095
	MaxName = 255

	// maxMetadata bounds the names, link targets and extended attributes, which stay in memory.
	maxMetadata = 512 << 20
	// maxDocument bounds an index, a manifest or a configuration.
	maxDocument = 16 << 20
	// maxWindow bounds the memory that a Zstandard stream may ask for. It is that of `zstd --long`.
	maxWindow = 128 << 20
)

// Prefixes of the references that name a file. Either kind of file is read under either.
const (
	LayoutPrefix  = "oci:"
	ArchivePrefix = "archive:"
)

// Options say how to find an image.
type Options struct {
	// Dir is where a relative path starts.
	Dir string
	// PlainHTTP allows a registry that is not on loopback to do without TLS.
	PlainHTTP bool
}

// An Image has had its configuration read, but none of its layers. It is for one goroutine.
type Image struct {
	// ID is the digest of the configuration, which names every layer's contents. It is the same from any source.
	ID     string
	Config *firebreakv1.ImageConfig
	// Healthcheck is nil if the image has none.
	Healthcheck *Healthcheck

	layers []layer
	// directories are those of WORKDIR and VOLUME, which an engine would make.
	directories []string
	store       io.Closer
}

// A blob is a file of an image as it is stored.
type blob struct {
	open func() (io.ReadCloser, error)
	// digest is empty where the source gives none.
	digest v1.Hash
	size   int64
}

type layer struct {
	blob
	// diffID is the digest of its tar.
	diffID v1.Hash
}

// Open finds the linux/amd64 image that ref names: a registry's reference, oci:PATH[:TAG] or
// archive:PATH[:TAG]. ctx must last until the image is closed.
func Open(ctx context.Context, ref string, options Options) (*Image, error) {
	var image *Image
	var err error
	if path, tag, local := localRef(ref, options.Dir); local {
		image, err = openLocal(ctx, path, tag)
	} else {
		image, err = openRemote(ctx, ref, options.PlainHTTP)
	}
	if err != nil {
		return nil, fmt.Errorf("image %s: %w", ref, err)
	}
	return image, nil
}

// localRef takes the shortest path that exists, since both a path and a tag may hold colons.
func localRef(ref, dir string) (path, tag string, local bool) {
	rest, local := strings.CutPrefix(ref, LayoutPrefix)
	if !local {
		if rest, local = strings.CutPrefix(ref, ArchivePrefix); !local {
			return "", "", false
		}
	}
	from := func(path string) string {
		if filepath.IsAbs(path) {
			return path
		}
		return filepath.Join(dir, path)
	}
	for i := 1; i < len(rest); i++ {
		if rest[i] != ':' {
			continue
		}
		if _, err := os.Stat(from(rest[:i])); err == nil {
			return from(rest[:i]), rest[i+1:], true
		}
	}
	return from(rest), "", true
}

// Close releases the file that the image is read from.
func (i *Image) Close() error {
	if i.store == nil {
		return nil
	}
	return i.store.Close()
}

// Unpack lays each layer over the tree. progress is told how many of a layer's stored bytes are read,
// counting layers from 1. After an error the tree is of no use.
func (i *Image) Unpack(ctx context.Context, tree *Tree, progress func(layer, layers int, done, total int64)) error {
	for n, l := range i.layers {
		if err := l.unpack(ctx, tree, func(done int64) { progress(n+1, len(i.layers), done, l.size) }); err != nil {
			return fmt.Errorf("layer %d of %d (%.19s): %w", n+1, len(i.layers), l.diffID, err)
		}
	}
	for _, dir := range i.directories {
		if _, err := tree.resolve(tree.root, dir, true); err != nil {
			return fmt.Errorf("making the image's directory %.200q: %w", dir, err)
		}
	}
	return nil
}

func (l layer) unpack(ctx context.Context, tree *Tree, progress func(done int64)) error {
	file, err := l.open()
	if err != nil {
		return err
	}
	defer file.Close()
	var done int64
	stored := verified(readerFunc(func(p []byte) (int, error) {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		n, err := file.Read(p)
		if done += int64(n); done > l.size {
			return 0, fmt.Errorf("it is longer than the %d bytes that its manifest gives", l.size)
		}
		progress(done)
		return n, err
	}), l.digest)
	contents, _, err := decompress(stored)
	if err != nil {
		return err
	}
	defer contents.Close()
	return tree.Apply(ctx, verified(contents, l.diffID))
}

// read returns a small blob whole.
func (b blob) read() ([]byte, error) {
	file, err := b.open()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(verified(file, b.digest), maxDocument+1))
	if len(text) > maxDocument {
		return nil, fmt.Errorf("it is over %d MiB", maxDocument>>20)
	}
	return text, err
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// verified ends with an error in place of io.EOF, unless what was read has the digest.
func verified(r io.Reader, want v1.Hash) io.Reader {
	if want == (v1.Hash{}) {
		return r
	}
	sum := sha256.New()
	return readerFunc(func(p []byte) (int, error) {
		n, err := r.Read(p)
		sum.Write(p[:n])
		if errors.Is(err, io.EOF) {
			if got := fmt.Sprintf("sha256:%x", sum.Sum(nil)); got != want.String() {
				err = fmt.Errorf("it is damaged: its digest is %s, and should be %s", got, want)
			}
		}
		return n, err
	})
}

// decompress goes by the first bytes, since media types are often wrong and `docker save` gives none.
func decompress(r io.Reader) (_ io.ReadCloser, compressed bool, err error) {
	in := bufio.NewReaderSize(r, 64<<10)
	start, err := in.Peek(6)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, false, err
	}
	switch magic := string(start); {
	case strings.HasPrefix(magic, "\x1f\x8b\x08"):
		out, err := gzip.NewReader(in)
		return out, true, err
	case strings.HasPrefix(magic, "\x28\xb5\x2f\xfd"):
		out, err := zstd.NewReader(in, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return nil, true, err
		}
		return out.IOReadCloser(), true, nil
	case magic == "\xfd7zXZ\x00", strings.HasPrefix(magic, "BZh") && strings.HasSuffix(magic, "1A"):
		return nil, true, errors.New("it is compressed with xz or bzip2; only gzip and Zstandard are read")
	}
	return io.NopCloser(in), false, nil
}

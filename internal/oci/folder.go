package oci

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"

	"github.com/firebreak-dev/firebreak/internal/chunk"
)

// maxMembers bounds the files of an archive, which has a few for each layer.
const maxMembers = 100_000

// A folder has regular files, and none outside itself.
type folder interface {
	open(name string) (_ io.ReadCloser, size int64, err error)
	io.Closer
}

// TempFile makes a file with no name, which even a crash cannot leave behind. It is on disk where /tmp is memory.
func TempFile() (*os.File, error) {
	file, err := os.CreateTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "firebreak-image-")
	if err != nil {
		return nil, fmt.Errorf("%w; TMPDIR names the place for temporary files", err)
	}
	if err := os.Remove(file.Name()); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

func openFolder(ctx context.Context, path string) (folder, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if info.IsDir() {
		root, err := os.OpenRoot(path)
		return directory{root}, err
	}
	file, err := seekable(ctx, path, info.Mode().IsRegular())
	if err != nil {
		return nil, err
	}
	a := &archive{File: file, members: map[string]member{}}
	if err := a.index(); err != nil {
		file.Close()
		return nil, fmt.Errorf("reading it as a tar archive: %w", err)
	}
	return a, nil
}

type directory struct{ *os.Root }

func (d directory) open(name string) (io.ReadCloser, int64, error) {
	file, err := d.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0) // A pipe would block.
	if err != nil {
		return nil, 0, err
	}
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		file.Close()
		return nil, 0, cmp.Or(err, fmt.Errorf("%.200q is not a regular file", name))
	}
	return file, info.Size(), nil
}

// seekable returns the file itself, or a copy if it is compressed or a pipe.
func seekable(ctx context.Context, path string, regular bool) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	contents, compressed, err := decompress(file)
	if err == nil && regular && !compressed {
		return file, nil
	}
	defer file.Close()
	if err != nil {
		return nil, err
	}
	defer contents.Close()
	defer context.AfterFunc(ctx, func() { file.Close() })()
	temp, err := TempFile()
	if err != nil {
		return nil, err
	}
	if n, err := chunk.Copy(temp, io.LimitReader(contents, MaxBytes+1)); err != nil || n > MaxBytes {
		temp.Close()
		return nil, cmp.Or(err, errTooLarge)
	}
	return temp, nil
}

// An archive is read in place.
type archive struct {
	*os.File
	members map[string]member
}

type member struct {
	offset, size int64
	// link is set for a layer that is the same as another.
	link string
}

func (a *archive) index() error {
	at := io.NewSectionReader(a, 0, 1<<62)
	in := tar.NewReader(at)
	for range maxMembers + 1 {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		name := path.Join("/", header.Name)
		if len(name) > 4*MaxName || len(header.Linkname) > 4*MaxName {
			continue // No part of an image.
		}
		switch header.Typeflag {
		case tar.TypeReg:
			offset, _ := at.Seek(0, io.SeekCurrent)
			a.members[name] = member{offset: offset, size: header.Size}
		case tar.TypeSymlink:
			a.members[name] = member{link: path.Join(path.Dir(name), header.Linkname)}
		case tar.TypeLink:
			a.members[name] = member{link: path.Join("/", header.Linkname)}
		}
	}
	return fmt.Errorf("it has more than %d files", maxMembers)
}

func (a *archive) open(name string) (io.ReadCloser, int64, error) {
	m, found := a.members[path.Join("/", name)]
	for hops := 0; m.link != "" && hops < maxLinks; hops++ {
		m, found = a.members[m.link]
	}
	if !found || m.link != "" {
		return nil, 0, fmt.Errorf("%.200q: %w", name, fs.ErrNotExist)
	}
	return io.NopCloser(io.NewSectionReader(a, m.offset, m.size)), m.size, nil
}

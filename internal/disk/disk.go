// Package disk copies, links and replaces files the way VM images and stored state need.
package disk

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Clone copies a file by reflink where the filesystem can, and else keeps its holes.
func Clone(dst, src string) error {
	in, err := os.Open(src)
	if err != nil {
		return err
	}
	defer in.Close()
	return CloneFile(dst, in)
}

// CloneFile is Clone from an open file.
func CloneFile(dst string, in *os.File) error {
	out, err := os.OpenFile(dst, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	// VMMs read these as users of their own. The directories above keep everyone else out.
	err = out.Chmod(0o644)
	if err == nil && unix.IoctlFileClone(int(out.Fd()), int(in.Fd())) != nil {
		err = CopySparse(out, in)
	}
	if err = errors.Join(err, out.Close()); err != nil {
		_ = os.Remove(dst)
		return fmt.Errorf("copying to %s: %w", dst, err)
	}
	return nil
}

const block = 64 << 10

var zeros [block]byte

// CopySparse copies in to the empty file out, and leaves holes for holes and for blocks of zeros.
func CopySparse(out, in *os.File) error {
	info, err := in.Stat()
	if err != nil {
		return err
	}
	if err := out.Truncate(info.Size()); err != nil {
		return err
	}
	buffer := make([]byte, block)
	for offset := int64(0); ; {
		if offset, err = in.Seek(offset, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			return nil
		} else if err != nil {
			return err
		}
		end, err := in.Seek(offset, unix.SEEK_HOLE)
		if err != nil {
			return err
		}
		for offset < end {
			data := buffer[:min(block, end-offset)]
			if _, err := in.ReadAt(data, offset); err != nil && !errors.Is(err, io.EOF) {
				return err
			}
			if !bytes.Equal(data, zeros[:len(data)]) {
				if _, err := out.WriteAt(data, offset); err != nil {
					return err
				}
			}
			offset += int64(len(data))
		}
	}
}

// Share makes dst a hard link to an immutable file, or a copy where that cannot be.
func Share(dst, src string) error {
	if os.Link(src, dst) == nil {
		return nil
	}
	return Clone(dst, src)
}

// Sync puts files or directories on the disk.
func Sync(paths ...string) error {
	for _, path := range paths {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		if err := errors.Join(file.Sync(), file.Close()); err != nil {
			return err
		}
	}
	return nil
}

// Commit syncs a finished directory and renames it, so that after a crash it is whole or absent.
func Commit(dst, partial string) error {
	entries, err := os.ReadDir(partial)
	if err != nil {
		return err
	}
	paths := []string{partial}
	for _, entry := range entries {
		paths = append(paths, filepath.Join(partial, entry.Name()))
	}
	if err := Sync(paths...); err != nil {
		return err
	}
	if err := os.Rename(partial, dst); err != nil {
		return err
	}
	return Sync(filepath.Dir(dst))
}

// WriteFile replaces a private file, so that after a crash it is the old one or the new one.
func WriteFile(path string, data []byte) error {
	// The directory may belong to a less trusted user, so the temporary name must be new.
	temp, err := os.CreateTemp(filepath.Dir(path), ".partial-")
	if err != nil {
		return err
	}
	_, err = temp.Write(data)
	if err = errors.Join(err, temp.Sync(), temp.Close()); err == nil {
		err = os.Rename(temp.Name(), path)
	}
	if err != nil {
		_ = os.Remove(temp.Name())
		return err
	}
	return Sync(filepath.Dir(path))
}

// WithShortPath calls f with a name for path that fits in a Unix socket's address.
func WithShortPath(path string, f func(short string) error) error {
	if len(path) < len(unix.RawSockaddrUnix{}.Path) {
		return f(path)
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	return f(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path)))
}

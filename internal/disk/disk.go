// Package disk copies, links and replaces files the way VM images and stored state need.
package disk

import (
	"crypto/sha256"
	"encoding/hex"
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

// SyncDir puts a directory and the files in it on the disk.
func SyncDir(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	var paths []string
	for _, entry := range entries {
		paths = append(paths, filepath.Join(dir, entry.Name()))
	}
	return Sync(append(paths, dir)...)
}

// Commit syncs a finished directory and renames it, so that after a crash it is whole or absent.
func Commit(dst, partial string) error {
	if err := SyncDir(partial); err != nil {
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

// Replace replaces a private file, so that it is whole after a crash of this process, though not
// after one of the machine.
func Replace(path string, data []byte) error {
	temp := path + ".new"
	if err := os.WriteFile(temp, data, 0o600); err != nil {
		return err
	}
	// Unlike a rename over the old file, this does not make ext4 write the new one out at once.
	if unix.Renameat2(unix.AT_FDCWD, temp, unix.AT_FDCWD, path, unix.RENAME_EXCHANGE) == nil {
		return os.Remove(temp)
	}
	return os.Rename(temp, path)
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

// SHA256 returns a file's hash in hexadecimal.
func SHA256(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	sum := sha256.New()
	_, err = io.Copy(sum, file)
	return hex.EncodeToString(sum.Sum(nil)), err
}

// Package archive carries directories and files between a client and a guest. Either side may be
// hostile, so nothing is unpacked outside its destination, as a device, or with set-id bits.
package archive

import (
	"archive/tar"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/firebreak-dev/firebreak/internal/chunk"
)

// MaxEntries bounds the files, directories and links in one archive.
const MaxEntries = 1_000_000

// Pack writes the contents of dir as a tar archive. Links stay links. Sockets, pipes and devices
// have no contents and are left out.
func Pack(w io.Writer, dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	out := tar.NewWriter(w)
	if err := packDirectory(out, root, "."); err != nil {
		return err
	}
	return out.Close()
}

// packDirectory does without fs.WalkDir, which refuses names that are not UTF-8.
func packDirectory(out *tar.Writer, root *os.Root, dir string) error {
	file, err := root.Open(dir)
	if err != nil {
		return err
	}
	names, err := file.Readdirnames(-1)
	file.Close()
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		if err := packEntry(out, root, filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

func packEntry(out *tar.Writer, root *os.Root, name string) error {
	info, err := root.Lstat(name)
	if err != nil {
		return err
	}
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime()}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
		if err := out.WriteHeader(header); err != nil {
			return err
		}
		return packDirectory(out, root, name)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = root.Readlink(name); err != nil {
			return err
		}
		return out.WriteHeader(header)
	case 0:
		file, err := root.Open(name)
		if err != nil {
			return err
		}
		defer file.Close()
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
		if err := out.WriteHeader(header); err != nil {
			return err
		}
		if _, err := io.CopyN(out, file, info.Size()); err != nil {
			return fmt.Errorf("reading %q: %w", name, err)
		}
	}
	return nil
}

// Unpack merges a tar archive into dir, with no permission that allowed lacks. If it has to make dir
// and then fails, it removes it again.
func Unpack(r io.Reader, dir string, allowed fs.FileMode) (err error) {
	if _, statErr := os.Lstat(dir); errors.Is(statErr, fs.ErrNotExist) {
		defer func() {
			if err != nil {
				_ = os.RemoveAll(dir)
			}
		}()
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()

	in := tar.NewReader(r)
	for range MaxEntries + 1 {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			// The stream's own error, if any, comes after the archive's end.
			_, err = io.Copy(io.Discard, io.LimitReader(r, 1<<20))
			return err
		}
		if err != nil {
			return err
		}
		if err := unpackEntry(root, header, allowed, in); err != nil {
			return fmt.Errorf("unpacking %.200q: %w", header.Name, err)
		}
	}
	return fmt.Errorf("the directory has more than %d entries", MaxEntries)
}

func unpackEntry(root *os.Root, header *tar.Header, allowed fs.FileMode, data io.Reader) error {
	name, mode := filepath.Clean(header.Name), fs.FileMode(header.Mode).Perm()&allowed
	if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	switch header.Typeflag {
	case tar.TypeDir:
		return root.MkdirAll(name, mode|0o700)
	case tar.TypeSymlink:
		if err := root.Remove(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return root.Symlink(header.Linkname, name)
	case tar.TypeReg:
		if _, sparse := header.PAXRecords["GNU.sparse.major"]; sparse || header.PAXRecords["GNU.sparse.map"] != "" {
			return errors.New("sparse entries are refused, since a few bytes could fill the disk")
		}
		if err := replace(root, name, mode, data); err != nil {
			return err
		}
		return root.Chtimes(name, header.ModTime, header.ModTime)
	default:
		return errors.New("it is not a file, a directory or a symbolic link")
	}
}

// WriteFile puts data at path, whole or not at all, and makes missing parents. A mode of 0 keeps
// that of an existing file, or else is 0644. A device or pipe is written to directly.
func WriteFile(path string, mode fs.FileMode, data io.Reader) error {
	if existing, err := os.OpenFile(path, os.O_WRONLY, 0); err == nil {
		defer existing.Close()
		info, err := existing.Stat()
		if err != nil {
			return err
		}
		if !info.Mode().IsRegular() {
			_, err := chunk.Copy(existing, data)
			return err
		}
		if mode == 0 {
			mode = info.Mode().Perm()
		}
		if path, err = filepath.EvalSymlinks(path); err != nil {
			return err
		}
	} else if !errors.Is(err, fs.ErrNotExist) && !isBusy(err) {
		return err
	}
	if mode == 0 {
		mode = 0o644
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	root, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer root.Close()
	if err := replace(root, filepath.Base(path), mode, data); err != nil {
		if failed, ok := errors.AsType[*fs.PathError](err); ok {
			failed.Path = path // Not the temporary name.
		}
		return err
	}
	return nil
}

// isBusy reports whether a file could not be opened because it is a running program.
func isBusy(err error) bool { return errors.Is(err, syscall.ETXTBSY) }

func replace(root *os.Root, name string, mode fs.FileMode, data io.Reader) error {
	temp := filepath.Join(filepath.Dir(name), ".firebreak-"+rand.Text()[:10])
	file, err := root.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if _, err = chunk.Copy(file, data); err == nil {
		err = file.Chmod(mode)
	}
	if closeErr := file.Close(); err == nil {
		err = closeErr
	}
	if err == nil {
		err = root.Rename(temp, name)
	}
	if err != nil {
		_ = root.Remove(temp)
	}
	return err
}

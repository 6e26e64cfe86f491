package disk

import (
	"bytes"
	"errors"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

const block = 64 << 10

var zeros [block]byte

// An Extent is a part of a file.
type Extent struct{ Start, End int64 }

// Extents lists the parts of a file that are not holes.
func Extents(file *os.File) ([]Extent, error) {
	var extents []Extent
	for offset := int64(0); ; {
		start, err := file.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return extents, nil
		} else if err != nil {
			return nil, err
		}
		if offset, err = file.Seek(start, unix.SEEK_HOLE); err != nil {
			return nil, err
		}
		extents = append(extents, Extent{start, offset})
	}
}

// CopySparse copies in to the empty file out, and leaves holes for holes and for blocks of zeros.
func CopySparse(out, in *os.File) error {
	info, err := in.Stat()
	if err != nil {
		return err
	}
	extents, err := Extents(in)
	if err == nil {
		err = out.Truncate(info.Size())
	}
	if err != nil {
		return err
	}
	return copyExtents(out, in, extents, func(data []byte) bool { return !bytes.Equal(data, zeros[:len(data)]) })
}

// CopyExtents copies parts of in to the same places in out.
func CopyExtents(out io.WriterAt, in io.ReaderAt, extents []Extent) error {
	return copyExtents(out, in, extents, func([]byte) bool { return true })
}

func copyExtents(out io.WriterAt, in io.ReaderAt, extents []Extent, wanted func([]byte) bool) error {
	buffer := make([]byte, block)
	for _, e := range extents {
		for offset := e.Start; offset < e.End; offset += block {
			data := buffer[:min(block, e.End-offset)]
			if _, err := in.ReadAt(data, offset); err != nil {
				return err
			}
			if !wanted(data) {
				continue
			}
			if _, err := out.WriteAt(data, offset); err != nil {
				return err
			}
		}
	}
	return nil
}

// CheckExactHoles returns an error unless the filesystem at dir tells a written page, even one of
// zeros, from the holes beside it. That is how a VMM says which pages have changed.
func CheckExactHoles(dir string) error {
	const page = 4096
	file, err := os.CreateTemp(dir, "partial-")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name()) //nolint:errcheck // It was just made.
	defer file.Close()
	err = file.Truncate(8 << 20)
	if err == nil {
		_, err = file.WriteAt(zeros[:page], page)
	}
	if err = errors.Join(err, file.Sync()); err != nil {
		return err
	}
	extents, err := Extents(file)
	if err == nil && !slices.Equal(extents, []Extent{{page, 2 * page}}) {
		return ErrInexactHoles
	}
	return err
}

// ErrInexactHoles is the failure that CheckExactHoles looks for.
var ErrInexactHoles = errors.New("the filesystem does not keep holes page by page; use ext4, XFS or Btrfs, with 4 KiB blocks")

// Used is the space that a file takes. One that is missing takes none.
func Used(path string) int64 {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat)
	return stat.Blocks * 512
}

// Free is the space left on the filesystem that holds path.
func Free(path string) (int64, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(path, &stat)
	return int64(stat.Bavail) * stat.Bsize, err
}

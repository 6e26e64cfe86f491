package erofs

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/chunk"
)

// A Kind is how a tar's entries meet those that the tree has.
type Kind int

const (
	// Whole is an image. Of two entries with one name, the later wins.
	Whole Kind = iota
	// Layer is files to copy in. A directory that is there, or a link to one, stays as it is.
	Layer
	// Changes is what a guest did, with overlayfs's marks for what it removed.
	Changes
)

const (
	attributeKey  = "SCHILY.xattr."
	overlayPrefix = "trusted.overlay."
	// headerRoom is how much of a tar each entry may take on average, besides its contents.
	headerRoom = 8 << 10
)

// A Spool is a new, empty file. It must stay open until the tree has been written.
type Spool interface {
	io.Writer
	io.ReaderAt
}

// Add reads a tar to the end of its stream, and returns how many entries it had. After an error the
// tree is of no use.
func (t *Tree) Add(stream io.Reader, kind Kind, spool Spool) (entries int, err error) {
	t.taken.Bytes = 0
	in := &source{from: stream, left: t.limits.Bytes + int64(t.limits.Entries)*headerRoom}
	archive, buffer := tar.NewReader(in), make([]byte, chunk.Size)
	for last := "the start"; ; entries++ {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return entries, in.drain(buffer)
		} else if err != nil {
			return 0, cmp.Or(in.failure, status.Errorf(codes.InvalidArgument, "the tar cannot be read after %s; it must be whole and uncompressed: %v", last, err))
		}
		last = fmt.Sprintf("%.200q", header.Name)
		contents := extent{spool, t.taken.Bytes, 0}
		if kinds[header.Typeflag] == unix.S_IFREG {
			contents.size = header.Size
		}
		err = t.take(Limits{Bytes: contents.size})
		if err == nil && entries == t.limits.Entries { // Not all entries add a name.
			err = t.limits.check(Limits{Entries: entries + 1})
		}
		if err == nil && header.Typeflag != tar.TypeXGlobalHeader {
			err = t.add(header, kind, contents)
		}
		if _, isStatus := status.FromError(err); !isStatus {
			err = status.Errorf(codes.InvalidArgument, "the entry %s %v", last, err)
		}
		if err != nil {
			return 0, err
		}
		for left := contents.size; left > 0; {
			n, err := io.ReadFull(archive, buffer[:min(left, chunk.Size)])
			if err != nil {
				return 0, cmp.Or(in.failure, status.Errorf(codes.InvalidArgument, "the tar breaks off in %s: %v", last, err))
			}
			if _, err := spool.Write(buffer[:n]); err != nil {
				return 0, err
			}
			left -= int64(n)
		}
	}
}

// A source bounds a stream, and tells its own failure from that of the tar in it.
type source struct {
	from    io.Reader
	left    int64
	failure error
}

func (s *source) Read(p []byte) (int, error) {
	n, err := s.from.Read(p)
	if s.left -= int64(n); s.left < 0 {
		n, err = 0, status.Error(codes.ResourceExhausted, "the tar is longer than that of any image within the limits")
	}
	if err != nil && !errors.Is(err, io.EOF) {
		s.failure = err
	}
	return n, err
}

// drain reads the padding, and so learns that the sender has finished and not given up.
func (s *source) drain(buffer []byte) error {
	for {
		n, err := s.Read(buffer)
		if len(bytes.Trim(buffer[:n], "\x00")) > 0 {
			return status.Error(codes.InvalidArgument, "there is more after the tar's end; send one tar")
		}
		if err != nil {
			return s.failure
		}
	}
}

func (t *Tree) take(more Limits) error {
	// A size from a header can be near the largest number.
	t.taken.Bytes += min(more.Bytes, t.limits.Bytes+1)
	t.taken.Entries += more.Entries
	t.taken.TextBytes += more.TextBytes
	return t.limits.check(t.taken)
}

func (l Limits) check(taken Limits) error {
	switch {
	case taken.Bytes > l.Bytes:
		return status.Errorf(codes.ResourceExhausted, "the image is larger than the limit of %d MiB", l.Bytes>>20)
	case taken.Entries > l.Entries:
		return status.Errorf(codes.ResourceExhausted, "the image has more than the limit of %d entries", l.Entries)
	case taken.TextBytes > l.TextBytes:
		return status.Errorf(codes.ResourceExhausted, "the image's names, links and attributes are more than the limit of %d MiB", l.TextBytes>>20)
	}
	return nil
}

var kinds = map[byte]uint16{
	tar.TypeReg: unix.S_IFREG, tar.TypeCont: unix.S_IFREG, tar.TypeGNUSparse: unix.S_IFREG, tar.TypeDir: unix.S_IFDIR,
	tar.TypeSymlink: unix.S_IFLNK, tar.TypeChar: unix.S_IFCHR, tar.TypeBlock: unix.S_IFBLK, tar.TypeFifo: unix.S_IFIFO,
}

// locate returns the directory that has a path, and its name there. The root has the name ".".
func (t *Tree) locate(full string, create bool) (dir *inode, name string, err error) {
	if len(full) > maxPath {
		return nil, "", errors.New("has a path of more than 4,095 bytes")
	}
	clean := path.Clean(strings.TrimLeft(full, "/"))
	if clean == ".." || strings.HasPrefix(clean, "../") {
		return nil, "", errors.New("leads out of the image")
	}
	dir, err = t.directory(path.Dir(clean), create)
	return dir, path.Base(clean), err
}

func (t *Tree) add(header *tar.Header, kind Kind, contents extent) error {
	dir, name, err := t.locate(header.Name, true)
	if err != nil {
		return err
	}
	n, err := t.inodeOf(header, contents)
	if err != nil {
		return err
	}
	old := dir.children[name]
	if name == "." {
		old = t.root
	}
	switch isDir := n.is(unix.S_IFDIR); {
	case !isDir && old.is(unix.S_IFDIR) && (kind == Layer || old == t.root):
		return errors.New("would replace a directory")
	case n.is(unix.S_IFCHR) && n.device == 0: // A guest could never see one.
		delete(dir.children, name)
	case isDir && kind == Layer && (old.is(unix.S_IFDIR) || old.is(unix.S_IFLNK)):
		_, err = t.directory(header.Name, true)
	case isDir && old.is(unix.S_IFDIR):
		if kind != Changes || header.PAXRecords[attributeKey+overlayPrefix+"opaque"] != "y" {
			n.children = old.children
		}
		*old = *n
	default:
		err = t.link(dir, name, n)
	}
	return err
}

func (t *Tree) inodeOf(header *tar.Header, contents extent) (_ *inode, err error) {
	if header.Typeflag == tar.TypeLink {
		dir, name, err := t.locate(header.Linkname, false)
		if err != nil || dir.children[name] == nil || dir.children[name].is(unix.S_IFDIR) {
			return nil, fmt.Errorf("is a hard link to %.200q, which is not a file earlier in the image", header.Linkname)
		}
		return dir.children[name], nil
	}
	if uint64(header.Uid) >= math.MaxUint32 || uint64(header.Gid) >= math.MaxUint32 {
		return nil, fmt.Errorf("has the owner %d:%d, which Linux cannot", header.Uid, header.Gid)
	}
	n := &inode{
		mode: kinds[header.Typeflag] | uint16(header.Mode&0o7777), uid: uint32(header.Uid), gid: uint32(header.Gid),
		seconds: header.ModTime.Unix(), nanos: uint32(header.ModTime.Nanosecond()),
	}
	switch n.mode & unix.S_IFMT {
	case unix.S_IFREG:
		n.contents = []extent{contents}
	case unix.S_IFDIR:
		n.children = map[string]*inode{}
	case unix.S_IFLNK:
		if header.Linkname == "" || len(header.Linkname) > maxPath {
			return nil, errors.New("is a symbolic link with no target, or one of more than 4,095 bytes")
		}
		n.mode, n.target = unix.S_IFLNK|0o777, strings.Clone(header.Linkname)
	case unix.S_IFCHR, unix.S_IFBLK:
		if uint64(header.Devmajor) >= 1<<12 || uint64(header.Devminor) >= 1<<20 {
			return nil, fmt.Errorf("is the device %d:%d, which Linux cannot have", header.Devmajor, header.Devminor)
		}
		n.device = uint32(unix.Mkdev(uint32(header.Devmajor), uint32(header.Devminor)))
	case unix.S_IFIFO:
	default:
		return nil, fmt.Errorf("has the unknown type %q", header.Typeflag)
	}
	if n.attributes, err = attributesOf(header.PAXRecords); err != nil {
		return nil, err
	}
	return n, t.take(Limits{TextBytes: len(n.target) + len(n.attributes)})
}

// attributePrefixes are in the order of their numbers in an image. The kernel knows no others.
var attributePrefixes = []string{1: "user.", 2: "system.posix_acl_access", 3: "system.posix_acl_default", 4: "trusted.", 6: "security."}

// attributesOf leaves out overlayfs's own, with which an image could steer the guest's mount.
func attributesOf(records map[string]string) (encoded []byte, err error) {
	for _, key := range slices.Sorted(maps.Keys(records)) {
		full, isAttribute := strings.CutPrefix(key, attributeKey)
		index := slices.IndexFunc(attributePrefixes, func(prefix string) bool {
			return prefix != "" && strings.HasPrefix(full, prefix) && strings.HasSuffix(prefix, ".") == (full != prefix)
		})
		if !isAttribute || index < 0 || strings.HasPrefix(full, overlayPrefix) {
			continue
		}
		name, value := full[len(attributePrefixes[index]):], records[key]
		if len(full) > maxName || len(encoded)+4+len(name)+len(value) > maxAttributeBytes {
			return nil, errors.New("has an attribute with a name of more than 255 bytes, or more than 64 KiB of them")
		}
		encoded = little.AppendUint16(append(encoded, byte(len(name)), byte(index)), uint16(len(value)))
		encoded = append(append(encoded, name...), value...)
		encoded = append(encoded, make([]byte, -len(encoded)&3)...)
	}
	return encoded, nil
}

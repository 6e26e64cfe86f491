package agent

import (
	"archive/tar"
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
)

const (
	attributeKey = "SCHILY.xattr."
	opaque       = "trusted.overlay.opaque"
	redirect     = "trusted.overlay.redirect"
	// maxAttribute is Linux's limit, for a value and for a list of names.
	maxAttribute = 64 << 10
)

func (s *server) Export(_ *guestv1.ExportRequest, stream guestv1.GuestService_ExportServer) error {
	if err := s.processes.kill(stream.Context(), ""); err != nil {
		return toStatus(err)
	}
	// The image will serve other engagements.
	s.trusting.Lock()
	_ = s.trust.Uninstall()
	s.trusting.Unlock()

	// A copy of the root's mount, without those that hide parts of it.
	merged, err := unix.OpenTree(unix.AT_FDCWD, "/", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return toStatus(err)
	}
	defer unix.Close(merged)
	out := bufio.NewWriterSize(chunk.Writer(func(data []byte) error { return stream.Send(&guestv1.ExportResponse{Data: data}) }), chunk.Size)
	e := &exporter{
		out: tar.NewWriter(out), merged: fmt.Sprintf("/proc/self/fd/%d/", merged), upper: fmt.Sprintf("/proc/self/fd/%d/", s.changes.Fd()),
		linked: map[[2]uint64]string{}, buffer: make([]byte, chunk.Size),
	}
	if err := e.directory("", false); err != nil {
		return toStatus(err)
	}
	return toStatus(errors.Join(e.out.Close(), out.Flush()))
}

// An exporter learns what has changed from the overlay's upper directory, and reads it as programs see it.
type exporter struct {
	out           *tar.Writer
	merged, upper string
	// linked has the first name of each file that has several.
	linked map[[2]uint64]string
	buffer []byte
}

// directory writes what has changed below a path that is empty or ends with a slash, or all that is there.
func (e *exporter) directory(path string, all bool) error {
	from := e.upper
	if all {
		from = e.merged
	}
	entries, err := os.ReadDir(from + path)
	for _, entry := range entries {
		if err == nil {
			err = e.entry(path+entry.Name(), all)
		}
	}
	return err
}

var entryTypes = map[uint32]byte{
	unix.S_IFREG: tar.TypeReg, unix.S_IFDIR: tar.TypeDir, unix.S_IFLNK: tar.TypeSymlink,
	unix.S_IFCHR: tar.TypeChar, unix.S_IFBLK: tar.TypeBlock, unix.S_IFIFO: tar.TypeFifo,
}

func (e *exporter) entry(path string, all bool) error {
	var stat unix.Stat_t
	err := unix.Lstat(e.merged+path, &stat)
	kind, known := entryTypes[stat.Mode&unix.S_IFMT]
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return &fs.PathError{Op: "reading", Path: "/" + path, Err: err}
	} else if !known { // It was removed, or is a socket that nothing listens on any more.
		return e.out.WriteHeader(&tar.Header{Name: path, Typeflag: tar.TypeChar})
	}
	if id := [2]uint64{stat.Dev, stat.Ino}; kind != tar.TypeDir && stat.Nlink > 1 {
		if first, seen := e.linked[id]; seen {
			return e.out.WriteHeader(&tar.Header{Name: path, Typeflag: tar.TypeLink, Linkname: first})
		}
		e.linked[id] = path
	}
	header := &tar.Header{
		Name: path, Typeflag: kind, Mode: int64(stat.Mode & 0o7777), Uid: int(stat.Uid), Gid: int(stat.Gid), ModTime: time.Unix(stat.Mtim.Unix()),
		Devmajor: int64(unix.Major(stat.Rdev)), Devminor: int64(unix.Minor(stat.Rdev)), PAXRecords: e.attributes(e.merged + path), Format: tar.FormatPAX,
	}
	switch kind {
	case tar.TypeDir:
		// One that was renamed has the image's files under another name.
		if !all && (e.attribute(e.upper+path, opaque) == "y" || e.attribute(e.upper+path, redirect) != "") {
			header.PAXRecords[attributeKey+opaque], all = "y", true
		}
		if err := e.out.WriteHeader(header); err != nil {
			return err
		}
		return e.directory(path+"/", all)
	case tar.TypeReg:
		header.Size = stat.Size
		return e.file(header)
	case tar.TypeSymlink:
		header.Linkname, err = os.Readlink(e.merged + path)
	}
	return cmp.Or(err, e.out.WriteHeader(header))
}

func (e *exporter) file(header *tar.Header) error {
	file, err := os.Open(e.merged + header.Name)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := e.out.WriteHeader(header); err != nil {
		return err
	}
	_, err = io.CopyBuffer(e.out, io.LimitReader(file, header.Size), e.buffer)
	return err
}

func (e *exporter) attribute(path, name string) string {
	n, _ := unix.Lgetxattr(path, name, e.buffer[:maxAttribute])
	return string(e.buffer[:max(n, 0)])
}

func (e *exporter) attributes(path string) map[string]string {
	records := map[string]string{}
	n, _ := unix.Llistxattr(path, e.buffer[:maxAttribute])
	for name := range strings.SplitSeq(string(e.buffer[:max(n, 0)]), "\x00") {
		if name != "" && !strings.Contains(name, "=") { // A tar cannot hold the others.
			records[attributeKey+name] = e.attribute(path, name)
		}
	}
	return records
}

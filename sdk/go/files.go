package firebreak

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/archive"
	"github.com/firebreak-dev/firebreak/internal/chunk"
)

// A Path is a place in a sandbox, and the user who reads or writes there; empty means root.
type Path struct{ Sandbox, Path, User string }

// WriteFile streams data to a file, which appears whole or not at all.
func (c *Client) WriteFile(ctx context.Context, to Path, data io.Reader) (*firebreakv1.WriteFileResponse, error) {
	return c.write(ctx, to.header(), copying(data))
}

func (p Path) header() *firebreakv1.WriteFileHeader {
	return &firebreakv1.WriteFileHeader{Sandbox: p.Sandbox, Path: p.Path, User: p.User}
}

func copying(data io.Reader) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := chunk.Copy(w, data)
		return err
	}
}

func (c *Client) write(ctx context.Context, header *firebreakv1.WriteFileHeader, produce func(io.Writer) error) (*firebreakv1.WriteFileResponse, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel() // On an error, this is what tells the server to keep nothing.
	stream, err := c.Files.WriteFile(ctx)
	if err != nil {
		return nil, err
	}
	refused := false // The server has ended the call, and has the reason.
	send := func(req *firebreakv1.WriteFileRequest) error {
		err := stream.Send(req)
		refused = errors.Is(err, io.EOF)
		return err
	}
	out := bufio.NewWriterSize(chunk.Writer(func(data []byte) error {
		return send(&firebreakv1.WriteFileRequest{Item: &firebreakv1.WriteFileRequest_Data{Data: data}})
	}), chunk.Size)
	if err = send(&firebreakv1.WriteFileRequest{Item: &firebreakv1.WriteFileRequest_Header{Header: header}}); err == nil {
		if err = produce(out); err == nil {
			err = out.Flush()
		}
	}
	if err != nil && !refused {
		return nil, err
	}
	return stream.CloseAndRecv()
}

// ReadFile streams a file to w, and returns its size.
func (c *Client) ReadFile(ctx context.Context, from Path, w io.Writer) (int64, error) {
	return c.read(ctx, from, false, func(_ *firebreakv1.FileInfo, data io.Reader) error { return copying(data)(w) })
}

// OpenFile returns a file to read from, until it is closed or ctx ends. A missing one is an error at once.
func (c *Client) OpenFile(ctx context.Context, from Path) (io.ReadCloser, error) {
	file, err := c.open(ctx, from, false)
	if err != nil {
		return nil, err
	}
	return file, nil
}

type openFile struct {
	io.Reader
	info *firebreakv1.FileInfo
	// size is how much has arrived.
	size   int64
	cancel context.CancelFunc
}

func (f *openFile) Close() error {
	f.cancel()
	return nil
}

func (c *Client) open(ctx context.Context, from Path, allowDirectory bool) (*openFile, error) {
	ctx, cancel := context.WithCancel(ctx)
	stream, err := c.Files.ReadFile(ctx, &firebreakv1.ReadFileRequest{Sandbox: from.Sandbox, Path: from.Path, User: from.User, AllowDirectory: allowDirectory})
	var first *firebreakv1.ReadFileResponse
	if err == nil {
		first, err = stream.Recv()
	}
	if err != nil {
		cancel()
		return nil, err
	}
	file := &openFile{info: first.GetInfo(), cancel: cancel}
	file.Reader = chunk.NewReader(func() ([]byte, error) {
		next, err := stream.Recv()
		file.size += int64(len(next.GetData()))
		return next.GetData(), err
	})
	return file, nil
}

func (c *Client) read(ctx context.Context, from Path, allowDirectory bool, consume func(*firebreakv1.FileInfo, io.Reader) error) (int64, error) {
	file, err := c.open(ctx, from, allowDirectory)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	err = consume(file.info, file)
	return file.size, err
}

// CopyIn copies a local file or directory as `cp -r` does: into the destination if that is a
// directory, and else to it. A source that ends in "/." stands for its contents. It returns the
// bytes sent.
func (c *Client) CopyIn(ctx context.Context, local string, to Path) (int64, error) {
	file, err := os.Open(local)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return 0, err
	}
	header, produce := to.header(), copying(file)
	header.Name, header.Mode, header.Directory = baseName(filepath.ToSlash(local)), uint32(info.Mode().Perm()), info.IsDir()
	if info.IsDir() {
		produce = func(w io.Writer) error { return archive.Pack(w, local) }
	}
	reply, err := c.write(ctx, header, produce)
	return int64(reply.GetSize()), err
}

// guestModes are the permissions that a guest may give a local file.
const guestModes = 0o755

// CopyOut is CopyIn the other way. Whatever the guest sends, nothing is written outside the
// destination, and nothing is a device, set-id or writable by others.
func (c *Client) CopyOut(ctx context.Context, from Path, local string) (int64, error) {
	if info, err := os.Lstat(local); (err == nil && info.IsDir()) || strings.HasSuffix(local, "/") {
		local = filepath.Join(local, baseName(from.Path))
	}
	// An earlier copy may have left a guest's link here.
	if info, err := os.Lstat(local); err == nil && info.Mode().Type() == fs.ModeSymlink {
		return 0, fmt.Errorf("%s is a symbolic link; name the place that it leads to, or end a directory's name with /", local)
	}
	return c.read(ctx, from, true, func(info *firebreakv1.FileInfo, data io.Reader) error {
		if info.GetDirectory() {
			return archive.Unpack(data, local, guestModes)
		}
		return archive.WriteFile(local, fs.FileMode(info.GetMode())&guestModes|0o600, data)
	})
}

// baseName is the name that a source gets inside a directory, or "" for its contents alone.
func baseName(source string) string {
	if name := path.Base(source); name != "." && name != ".." && name != "/" {
		return name
	}
	return ""
}

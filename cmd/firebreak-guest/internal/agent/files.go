package agent

import (
	"bufio"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/archive"
	"github.com/firebreak-dev/firebreak/internal/chunk"
)

func (s *server) Write(stream guestv1.GuestService_WriteServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	header := first.GetHeader()
	who, err := s.lookupAccount(header.GetUser())
	if err != nil {
		return err
	}
	data := chunk.NewReader(func() ([]byte, error) {
		next, err := stream.Recv()
		return next.GetData(), err
	})
	err = who.do(func() error {
		path := who.resolve(header.GetPath())
		if info, err := os.Stat(path); (err == nil && info.IsDir()) || strings.HasSuffix(header.GetPath(), "/") {
			path = filepath.Join(path, header.GetName())
		}
		if header.GetDirectory() {
			return archive.Unpack(data, path, fs.ModePerm)
		}
		return archive.WriteFile(path, fs.FileMode(header.GetMode()), data)
	})
	if err != nil {
		return toStatus(err)
	}
	return stream.SendAndClose(&guestv1.WriteResponse{})
}

func (s *server) Read(req *guestv1.ReadRequest, stream guestv1.GuestService_ReadServer) error {
	who, err := s.lookupAccount(req.GetUser())
	if err != nil {
		return err
	}
	return toStatus(who.do(func() error {
		// Without O_NONBLOCK, opening a pipe would wait for a writer.
		file, err := os.OpenFile(who.resolve(req.GetPath()), os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		defer file.Close()
		info, err := file.Stat()
		switch {
		case err != nil:
			return err
		case info.IsDir() && !req.GetAllowDirectory():
			return status.Errorf(codes.FailedPrecondition, "%s is a directory", req.GetPath())
		case !info.IsDir() && !info.Mode().IsRegular():
			return status.Errorf(codes.FailedPrecondition, "%s is not a regular file; read it with a command", req.GetPath())
		}
		item := &guestv1.ReadResponse_Info{Info: &guestv1.ReadInfo{Directory: info.IsDir(), Mode: uint32(info.Mode().Perm())}}
		if err := stream.Send(&guestv1.ReadResponse{Item: item}); err != nil {
			return err
		}

		out := bufio.NewWriterSize(chunk.Writer(func(data []byte) error {
			return stream.Send(&guestv1.ReadResponse{Item: &guestv1.ReadResponse_Data{Data: data}})
		}), chunk.Size)
		if info.IsDir() {
			err = archive.Pack(out, file.Name())
		} else {
			_, err = chunk.Copy(out, file)
		}
		if err != nil {
			return err
		}
		return out.Flush()
	}))
}

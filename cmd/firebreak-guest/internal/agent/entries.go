package agent

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
)

type pathRequest interface {
	GetPath() string
	GetUser() string
}

// at calls do with a request's path, as its user.
func (s *server) at(req pathRequest, do func(who account, path string) error) error {
	who, err := s.lookupAccount(req.GetUser())
	if err != nil {
		return err
	}
	return toStatus(who.do(func() error { return do(who, who.resolve(req.GetPath())) }))
}

func describe(path string, stat func(string) (fs.FileInfo, error)) (*guestv1.Entry, error) {
	info, err := stat(path)
	if err != nil {
		return nil, err
	}
	raw, _ := info.Sys().(*syscall.Stat_t)
	entry := &guestv1.Entry{
		Name: []byte(info.Name()), Mode: raw.Mode, Size: uint64(raw.Size), Uid: raw.Uid, Gid: raw.Gid, ModifySeconds: raw.Mtim.Sec, ModifyNanos: uint32(raw.Mtim.Nsec),
	}
	if info.Mode().Type() == fs.ModeSymlink {
		target, _ := os.Readlink(path)
		entry.Target = []byte(target)
	}
	return entry, nil
}

func (s *server) Stat(_ context.Context, req *guestv1.StatRequest) (*guestv1.StatResponse, error) {
	reply, stat := &guestv1.StatResponse{}, os.Lstat
	if req.GetFollow() {
		stat = os.Stat
	}
	return reply, s.at(req, func(_ account, path string) (err error) {
		reply.Entry, err = describe(path, stat)
		return err
	})
}

func (s *server) List(_ context.Context, req *guestv1.ListRequest) (*guestv1.ListResponse, error) {
	reply := &guestv1.ListResponse{}
	return reply, s.at(req, func(_ account, dir string) error {
		names, err := firstNames(dir, string(req.GetAfter()), int(req.GetLimit())+1)
		size := 0
		for i, name := range names {
			if i > 0 && (i == int(req.GetLimit()) || size > chunk.Size/2) {
				reply.Next = []byte(names[i-1])
				break
			}
			entry, err := describe(dir+"/"+name, os.Lstat)
			if errors.Is(err, fs.ErrNotExist) {
				continue
			} else if err != nil {
				return err
			}
			reply.Entries, size = append(reply.Entries, entry), size+proto.Size(entry)
		}
		return err
	})
}

// firstNames returns a directory's first n names after one, without holding them all.
func firstNames(path, after string, n int) (first []string, err error) {
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	for {
		names, err := dir.Readdirnames(4096)
		if errors.Is(err, io.EOF) {
			return first, nil
		} else if err != nil {
			return nil, err
		}
		first = append(first, slices.DeleteFunc(names, func(name string) bool { return name <= after })...)
		slices.Sort(first)
		first = first[:min(len(first), n)]
	}
}

func (s *server) Move(_ context.Context, req *guestv1.MoveRequest) (*guestv1.MoveResponse, error) {
	return &guestv1.MoveResponse{}, s.at(req, func(who account, path string) error {
		to := who.resolve(req.GetDestination())
		if _, err := os.Lstat(path); err != nil {
			return err
		}
		if err := os.MkdirAll(filepath.Dir(filepath.Clean(to)), 0o755); err != nil {
			return err
		}
		err := os.Rename(path, to)
		if errors.Is(err, unix.EXDEV) {
			return status.Errorf(codes.FailedPrecondition, "%q cannot be renamed to %q, which is on another filesystem or layer; run mv instead", req.GetPath(), req.GetDestination())
		}
		return err
	})
}

func (s *server) Remove(_ context.Context, req *guestv1.RemoveRequest) (*guestv1.RemoveResponse, error) {
	return &guestv1.RemoveResponse{}, s.at(req, func(_ account, path string) error {
		if _, err := os.Lstat(path); err != nil || !req.GetRecursive() {
			return os.Remove(path)
		}
		if filepath.Clean(path) == "/" {
			return status.Error(codes.InvalidArgument, "the root cannot be removed; delete the sandbox instead")
		}
		return os.RemoveAll(path)
	})
}

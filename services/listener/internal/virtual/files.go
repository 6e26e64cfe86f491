package virtual

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/routes"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// Routes are kept as TENANT.ENGAGEMENT/DIGEST. They come before the version of the engagement that names them.

const (
	// grace is how long routes are kept though no version names them yet.
	grace = 5 * time.Minute
	// maxKeptBytes is for one engagement, whose file may have a quarter of it.
	maxKeptBytes = 256 << 20
)

func (s *Service) dirOf(key standing.Key) string {
	return filepath.Join(s.dir, key.Tenant+"."+key.Engagement)
}

// PutRoutes implements the mesh's API.
func (s *Service) PutRoutes(_ context.Context, req *meshv1.PutRoutesRequest) (*meshv1.PutRoutesResponse, error) {
	if _, err := routes.Open(req.GetRoutes()); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	dir, digest := s.dirOf(standing.Key{Tenant: req.GetTenant(), Engagement: req.GetEngagement()}), routes.Digest(req.GetRoutes())
	s.files.Lock()
	defer s.files.Unlock()
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	kept, err := filesIn(dir)
	if err != nil {
		return nil, err
	}
	size := int64(len(req.GetRoutes()))
	for _, file := range kept {
		if file.Name() != digest {
			size += file.Size()
		}
	}
	if size > maxKeptBytes {
		return nil, status.Errorf(codes.ResourceExhausted, "the engagement's virtual services and their recent versions have their quota of %d MiB; try again in %s", maxKeptBytes>>20, grace)
	}
	if err := disk.WriteFile(filepath.Join(dir, digest), req.GetRoutes()); err != nil {
		return nil, err
	}
	return &meshv1.PutRoutesResponse{}, disk.Sync(s.dir, filepath.Dir(s.dir))
}

func filesIn(dir string) (files []fs.FileInfo, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			return nil, err
		}
		files = append(files, info)
	}
	return files, err
}

func (s *Service) load(key standing.Key, digest string) (*routes.Table, error) {
	path := filepath.Join(s.dirOf(key), filepath.Base(digest))
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if routes.Digest(data) != digest {
		return nil, fmt.Errorf("%s is damaged", path)
	}
	return routes.Open(data)
}

// Sweep removes the routes of closed engagements, of earlier versions, and of files that were refused.
func (s *Service) Sweep(ctx context.Context) error {
	dirs, err := os.ReadDir(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	errs := []error{err}
	for _, dir := range dirs {
		tenant, name, _ := strings.Cut(dir.Name(), ".")
		// From before the record is read, so that whatever a later version names is younger.
		before := time.Now().Add(-grace)
		record, err := s.state.Engagements.Get(ctx, state.Key{tenant, name})
		if err = state.IgnoreNotFound(err); err == nil {
			used := digestsOf(record)
			err = s.prune(filepath.Join(s.dir, dir.Name()), func(file fs.FileInfo) bool {
				return !engagement.Closed(record) && (file.ModTime().After(before) || slices.Contains(used, file.Name()))
			})
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (s *Service) prune(dir string, keep func(fs.FileInfo) bool) error {
	s.files.Lock()
	defer s.files.Unlock()
	files, err := filesIn(dir)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(files, keep) {
		return os.RemoveAll(dir)
	}
	for _, file := range slices.DeleteFunc(files, keep) {
		err = errors.Join(err, os.Remove(filepath.Join(dir, file.Name())))
	}
	return err
}

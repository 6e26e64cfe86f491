package virtual

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/routes"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// Routes come before the version of the engagement that names them, and are kept until kept_until without one.
const format1 = shelf.Tables + `
CREATE TABLE routes (tenant TEXT NOT NULL, engagement TEXT NOT NULL, digest TEXT NOT NULL, kept_until INTEGER NOT NULL,
	data BLOB NOT NULL, PRIMARY KEY (tenant, engagement, digest));
`

const (
	// grace is how long routes are kept though no version names them yet, and restoreGrace is that after a restore.
	grace, restoreGrace = 5 * time.Minute, 24 * time.Hour
	// maxKeptBytes is for one engagement, whose file may have a quarter of it.
	maxKeptBytes = 256 << 20

	ofEngagement = " WHERE tenant = ? AND engagement = ?"
)

// Open opens or makes the database.
func Open(ctx context.Context, place database.Place, state *state.Store) (*Service, error) {
	place.Postgres.Connections = 2 // It is seldom used.
	db, err := shelf.Open(ctx, place, "routes", format1)
	if err != nil {
		return nil, err
	}
	s := &Service{db: db, state: state, room: maxKeptBytes}
	if err := s.takeFiles(ctx, filepath.Join(place.Dir, "routes")); err != nil {
		return nil, errors.Join(fmt.Errorf("moving the routes of virtual services into the database: %w", err), db.Close())
	}
	return s, nil
}

// takeFiles moves in what earlier versions kept as TENANT.ENGAGEMENT/DIGEST.
func (s *Service) takeFiles(ctx context.Context, dir string) error {
	paths, err := filepath.Glob(filepath.Join(dir, "*.*", "*"))
	for i := 0; err == nil && i < len(paths); i++ {
		var key standing.Key
		var data []byte
		key.Tenant, key.Engagement, _ = strings.Cut(filepath.Base(filepath.Dir(paths[i])), ".")
		if data, err = os.ReadFile(paths[i]); err == nil && routes.Digest(data) == filepath.Base(paths[i]) {
			if err = s.put(ctx, key, data); errors.Is(err, shelf.ErrPurged) {
				err = nil
			}
		}
	}
	if err != nil {
		return err
	}
	return os.RemoveAll(dir)
}

// Shelf returns the database.
func (s *Service) Shelf() *shelf.Shelf { return s.db }

// Close closes the database.
func (s *Service) Close() error { return s.db.Close() }

// PutRoutes implements the mesh's API.
func (s *Service) PutRoutes(ctx context.Context, req *meshv1.PutRoutesRequest) (*meshv1.PutRoutesResponse, error) {
	if _, err := routes.Open(req.GetRoutes()); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	return &meshv1.PutRoutesResponse{}, s.put(ctx, standing.Key{Tenant: req.GetTenant(), Engagement: req.GetEngagement()}, req.GetRoutes())
}

func (s *Service) put(ctx context.Context, key standing.Key, data []byte) error {
	digest := routes.Digest(data)
	return s.db.Change(ctx, key, func(ctx context.Context, tx *sql.Tx) error {
		var others int64
		err := tx.QueryRowContext(ctx, "SELECT coalesce(sum(length(data)), 0) FROM routes"+ofEngagement+" AND digest <> ?", key.Tenant, key.Engagement, digest).Scan(&others)
		if err != nil {
			return err
		}
		if others+int64(len(data)) > s.room {
			return status.Errorf(codes.ResourceExhausted, "the engagement's virtual services and their recent versions have their quota of %d MiB; try again in %s", s.room>>20, grace)
		}
		_, err = tx.ExecContext(ctx, "INSERT INTO routes VALUES (?, ?, ?, ?, ?) ON CONFLICT (tenant, engagement, digest) DO UPDATE SET kept_until = excluded.kept_until, data = excluded.data",
			key.Tenant, key.Engagement, digest, time.Now().Add(grace).Unix(), data)
		return err
	})
}

func (s *Service) load(ctx context.Context, key standing.Key, digest string) (*routes.Table, error) {
	var data []byte
	if err := s.db.Reader.QueryRowContext(ctx, "SELECT data FROM routes"+ofEngagement+" AND digest = ?", key.Tenant, key.Engagement, digest).Scan(&data); err != nil {
		return nil, err
	}
	if routes.Digest(data) != digest {
		return nil, fmt.Errorf("the routes %s are damaged", digest)
	}
	return routes.Open(data)
}

// Sweep removes the routes of closed engagements, of earlier versions, and of files that were refused.
func (s *Service) Sweep(ctx context.Context) error {
	keys, err := s.Kept(ctx)
	errs := []error{err}
	for _, key := range keys {
		errs = append(errs, s.prune(ctx, key))
	}
	return errors.Join(errs...)
}

func (s *Service) prune(ctx context.Context, key standing.Key) error {
	// From before the record is read, so that whatever a later version names is kept for longer.
	now := time.Now().Unix()
	record, err := s.state.Engagements.Get(ctx, state.Key{key.Tenant, key.Engagement})
	if err = state.IgnoreNotFound(err); err != nil {
		return err
	} else if engagement.Closed(record) {
		return s.Forget(ctx, key)
	}
	const old = ofEngagement + " AND kept_until < ?"
	digests, err := database.Column[string](ctx, s.db.Reader, "SELECT digest FROM routes"+old, key.Tenant, key.Engagement, now)
	for _, digest := range digests {
		if !slices.Contains(digestsOf(record), digest) {
			err = cmp.Or(err, s.exec(ctx, "DELETE FROM routes"+old+" AND digest = ?", key.Tenant, key.Engagement, now, digest))
		}
	}
	return err
}

func (s *Service) exec(ctx context.Context, statement string, args ...any) error {
	return s.db.Write(ctx, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, statement, args...)
		return err
	})
}

// Kept implements standing.Keeper.
func (s *Service) Kept(ctx context.Context) ([]standing.Key, error) {
	return s.db.Keys(ctx, "SELECT DISTINCT tenant || '/' || engagement FROM routes")
}

// Forget implements standing.Keeper.
func (s *Service) Forget(ctx context.Context, key standing.Key) error {
	return s.exec(ctx, "DELETE FROM routes"+ofEngagement, key.Tenant, key.Engagement)
}

// Purge removes a tenant's routes for good.
func (s *Service) Purge(ctx context.Context, tenant string) error { return s.db.Purge(ctx, tenant, s) }

// Measure counts a tenant's lists of routes, and their bytes.
func (s *Service) Measure(ctx context.Context, tenant string, tally shelf.Tally) error {
	return s.db.Measure(ctx, tally, "SELECT engagement, count(*), sum(length(data)) FROM routes WHERE tenant = ? GROUP BY engagement", tenant)
}

// Restored is the last step of loading a dump. The engagements that name its routes are not in etcd yet.
func Restored(ctx context.Context, tx *sql.Tx) error {
	_, err := tx.ExecContext(ctx, "UPDATE routes SET kept_until = ?", time.Now().Add(restoreGrace).Unix())
	return err
}

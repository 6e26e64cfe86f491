package evidence

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"math"

	"golang.org/x/mod/sumdb/tlog"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// pageBytes keeps a page within the 4 MiB that gRPC clients accept by default.
const pageBytes = 512 << 10

// Read returns a page of the events after an id that keep accepts, and the id to go on from. If
// that is the same id, there are no more for now.
func (s *Store) Read(ctx context.Context, log LogName, after uint64, keep func(*firebreakv1.Event) bool) (page []*firebreakv1.Event, last uint64, err error) {
	blobs, size := &blobReader{store: s, log: log}, 0
	last, after = after, min(after, math.MaxInt64)
	for r, err := range s.rows(ctx, log, Span{after + 1, after + pageEvents}) {
		if err == nil && keep(r.event) {
			err = blobs.fill(ctx, r.event, r.places)
			page, size = append(page, r.event), size+proto.Size(r.event)
		}
		if err != nil {
			return nil, after, err
		}
		if last = r.event.GetId(); size >= pageBytes {
			break
		}
	}
	return page, last, nil
}

// Filler returns a function that gives the bodies of events that Scan returned their data. It is for one goroutine,
// and a short while: it keeps the last blob.
func (s *Store) Filler(ctx context.Context, log LogName) func(*firebreakv1.Event) error {
	blobs := &blobReader{store: s, log: log}
	return func(e *firebreakv1.Event) error {
		if len(e.GetBodies()) == 0 {
			return nil
		}
		places, err := blobs.placesOf(ctx, e)
		if err != nil {
			return err
		}
		return blobs.fill(ctx, e, places)
	}
}

// Checkpoint returns the signed head of a log.
func (s *Store) Checkpoint(ctx context.Context, log LogName) (string, error) {
	var checkpoint string
	err := s.db.Reader.QueryRowContext(ctx, "SELECT checkpoint FROM logs WHERE tenant = ? AND engagement = ? AND size > 0", log.Tenant, log.Engagement).Scan(&checkpoint)
	if !errors.Is(err, sql.ErrNoRows) {
		return checkpoint, err
	}
	key, err := s.Key(ctx)
	if err != nil {
		return "", err
	}
	return sign(key, log, 0, tlog.Hash(sha256.Sum256(nil)))
}

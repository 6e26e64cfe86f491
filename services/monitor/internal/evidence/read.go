package evidence

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"math"

	"golang.org/x/mod/sumdb/tlog"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const (
	pageEvents = 1000
	// pageBytes keeps a page within the 4 MiB that gRPC clients accept by default.
	pageBytes = 512 << 10
)

// Read returns a page of the events after an id that keep accepts, and the id to go on from. If
// that is the same id, there are no more for now.
func (s *Store) Read(ctx context.Context, log LogName, after uint64, keep func(*firebreakv1.Event) bool) ([]*firebreakv1.Event, uint64, error) {
	// One connection for the page and its bodies, so that readers cannot starve each other of a second.
	tx, err := s.db.Reader.BeginTx(ctx, &sql.TxOptions{ReadOnly: true})
	if err != nil {
		return nil, after, err
	}
	defer tx.Rollback() //nolint:errcheck // It changed nothing.
	rows, err := tx.QueryContext(ctx, `SELECT log, events.id, leaf, places FROM events JOIN logs ON logs.id = log
		WHERE tenant = ? AND engagement = ? AND events.id > ? ORDER BY events.id LIMIT ?`,
		log.Tenant, log.Engagement, min(after, math.MaxInt64), pageEvents)
	if err != nil {
		return nil, after, err
	}
	defer rows.Close()

	blobs := &blobReader{store: s, log: log}
	defer blobs.close()
	var page []*firebreakv1.Event
	for size := 0; size < pageBytes && rows.Next(); {
		var logID int64
		var leaf, places []byte
		e := &firebreakv1.Event{}
		if err := rows.Scan(&logID, &after, &leaf, &places); err != nil {
			return nil, after, err
		}
		if err := proto.Unmarshal(leaf, e); err != nil {
			return nil, after, fmt.Errorf("event %d is damaged: %w", after, err)
		}
		if !keep(e) {
			continue
		}
		if err := fill(ctx, tx, blobs, logID, e, places); err != nil {
			return nil, after, err
		}
		page, size = append(page, e), size+proto.Size(e)
	}
	return page, after, rows.Err()
}

// Fill gives the bodies of an event that Scan returned their data.
func (s *Store) Fill(ctx context.Context, log LogName, e *firebreakv1.Event) error {
	if len(e.GetBodies()) == 0 {
		return nil
	}
	tx, err := s.db.Reader.BeginTx(ctx, &sql.TxOptions{ReadOnly: true})
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // It changed nothing.
	var logID int64
	var places []byte
	err = tx.QueryRowContext(ctx, "SELECT log, places FROM events JOIN logs ON logs.id = log WHERE tenant = ? AND engagement = ? AND events.id = ?",
		log.Tenant, log.Engagement, e.GetId()).Scan(&logID, &places)
	if err != nil {
		return err
	}
	blobs := &blobReader{store: s, log: log}
	defer blobs.close()
	return fill(ctx, tx, blobs, logID, e, places)
}

func fill(ctx context.Context, tx *sql.Tx, blobs *blobReader, log int64, e *firebreakv1.Event, places []byte) error {
	if len(places) > 0 {
		return blobs.fill(e, places)
	}
	return fillFromTable(ctx, tx, log, e)
}

// fillFromTable is for an event that was stored in format 1.
func fillFromTable(ctx context.Context, tx *sql.Tx, log int64, e *firebreakv1.Event) error {
	for _, body := range e.GetBodies() {
		err := tx.QueryRowContext(ctx, "SELECT data FROM bodies WHERE log = ? AND sha256 = ?", log, body.GetDataSha256()).Scan(&body.Data)
		if err != nil && !errors.Is(err, sql.ErrNoRows) {
			return err
		}
	}
	return nil
}

// Checkpoint returns the signed head of a log.
func (s *Store) Checkpoint(ctx context.Context, log LogName) (string, error) {
	var checkpoint string
	err := s.db.Reader.QueryRowContext(ctx, "SELECT checkpoint FROM logs WHERE tenant = ? AND engagement = ? AND size > 0", log.Tenant, log.Engagement).Scan(&checkpoint)
	if errors.Is(err, sql.ErrNoRows) {
		return s.sign(log, 0, tlog.Hash(sha256.Sum256(nil)))
	}
	return checkpoint, err
}

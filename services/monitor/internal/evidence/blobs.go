package evidence

import (
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/disk"
)

// The data of bodies is kept apart from the log, in a directory of blobs that only a redaction changes. One
// blob has all that one batch brought, each piece once, and is named by the batch's first event. So a blob
// costs the same syncs however many requests it has.

// maxBodyBytes is above any that a producer can send.
const maxBodyBytes = 16 << 20

// A pack is a blob that is being filled.
type pack struct {
	first  int64
	data   []byte
	places map[[sha256.Size]byte]int
}

// add takes the data out of an event's bodies, and returns its layout.
func (p *pack) add(e *firebreakv1.Event) (places []byte) {
	if len(e.GetBodies()) == 0 {
		return nil
	}
	at := layout{uint64(p.first), make([]place, 0, len(e.GetBodies()))}
	for _, body := range e.GetBodies() {
		sum := sha256.Sum256(body.GetData())
		offset, known := p.places[sum]
		if !known {
			offset, p.places[sum], p.data = len(p.data), len(p.data), append(p.data, body.GetData()...)
		}
		at.places = append(at.places, place{offset: uint64(offset), length: uint64(len(body.GetData()))})
		body.DataSha256, body.Data, body.Removed = hex.EncodeToString(sum[:]), nil, false
	}
	return at.encode()
}

func (s *Store) blobPath(log LogName, first int64) string {
	return filepath.Join(s.blobs, log.Tenant, log.Engagement, fmt.Sprintf("%d.blob", first))
}

// putBlob returns once it is on disk. No event names it before its batch is committed, so it is written
// in place, and a crash leaves nothing that the next batch does not replace.
func (s *Store) putBlob(log LogName, p *pack) error {
	path := s.blobPath(log, p.first)
	if len(p.data) == 0 {
		return os.RemoveAll(path)
	}
	dir := filepath.Dir(path)
	changed := []string{path, dir}
	if _, err := os.Stat(dir); err != nil {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
		for dir != filepath.Dir(s.blobs) {
			dir = filepath.Dir(dir)
			changed = append(changed, dir)
		}
	}
	if err := os.WriteFile(path, p.data, 0o600); err != nil {
		return err
	}
	return disk.Sync(changed...)
}

// A blobReader keeps the last blob open, since neighbouring events share one.
type blobReader struct {
	store *Store
	log   LogName
	first uint64
	file  *os.File
}

func (r *blobReader) close() { r.file.Close() }

// fill gives an event's bodies their data again, or marks them as removed.
func (r *blobReader) fill(e *firebreakv1.Event, places []byte) error {
	contents, err := r.contents(e, places)
	for i, content := range contents {
		e.Bodies[i].Data, e.Bodies[i].Removed = content.Data, content.Removed.ID != 0
	}
	return err
}

// contents returns one for each of an event's bodies.
func (r *blobReader) contents(e *firebreakv1.Event, places []byte) ([]bundle.Content, error) {
	contents, err := r.read(e, places)
	// A redaction may have come since places was read. The caller may hold the last of the other connections.
	for err != nil {
		var now []byte
		failed := r.store.db.Transact(context.Background(), func(tx *sql.Tx) error {
			return tx.QueryRowContext(context.Background(), "SELECT places FROM events WHERE "+inLog+" AND id = ?", r.log.Tenant, r.log.Engagement, e.GetId()).Scan(&now)
		})
		if failed != nil || bytes.Equal(now, places) {
			return nil, fmt.Errorf("reading a body of event %d: %w", e.GetId(), err)
		}
		places = now
		contents, err = r.read(e, places)
	}
	return contents, nil
}

func (r *blobReader) read(e *firebreakv1.Event, places []byte) ([]bundle.Content, error) {
	at, err := layoutOf(e, places)
	if err != nil {
		return nil, err
	}
	contents := make([]bundle.Content, len(at.places))
	for i, p := range at.places {
		if contents[i].Removed = p.removed; p.length == 0 {
			continue
		}
		if r.file == nil || r.first != at.blob {
			r.close()
			if r.file, err = os.Open(r.store.blobPath(r.log, int64(at.blob))); err != nil {
				return nil, err
			}
			r.first = at.blob
		}
		data := make([]byte, min(p.length, maxBodyBytes))
		if _, err := r.file.ReadAt(data, int64(p.offset)); err != nil {
			return nil, err
		}
		if sum := sha256.Sum256(data); hex.EncodeToString(sum[:]) != e.GetBodies()[i].GetDataSha256() {
			return nil, errors.New("it does not match its hash")
		}
		contents[i].Data = data
	}
	return contents, nil
}

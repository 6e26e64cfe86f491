package evidence

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
)

// The data of bodies is kept apart from the log, in a directory of blobs that never change. One blob
// has all that one batch brought, each piece once, and is named by the batch's first event. So a blob
// costs the same syncs however many requests it has.

// maxBodyBytes is above any that a producer can send.
const maxBodyBytes = 16 << 20

// A pack is a blob that is being filled.
type pack struct {
	first  int64
	data   []byte
	places map[[sha256.Size]byte]int
}

// add takes the data out of an event's bodies, and returns where it will be: the blob, and then each
// body's offset and length, as varints.
func (p *pack) add(e *firebreakv1.Event) (places []byte) {
	if len(e.GetBodies()) == 0 {
		return nil
	}
	places = binary.AppendUvarint(nil, uint64(p.first))
	for _, body := range e.GetBodies() {
		sum := sha256.Sum256(body.GetData())
		offset, known := p.places[sum]
		if !known {
			offset, p.places[sum], p.data = len(p.data), len(p.data), append(p.data, body.GetData()...)
		}
		places = binary.AppendUvarint(binary.AppendUvarint(places, uint64(offset)), uint64(len(body.GetData())))
		body.DataSha256, body.Data = hex.EncodeToString(sum[:]), nil
	}
	return places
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

// fill gives an event's bodies their data again.
func (r *blobReader) fill(e *firebreakv1.Event, places []byte) (err error) {
	next := func() uint64 {
		n, size := binary.Uvarint(places)
		if places = places[max(size, 0):]; size <= 0 {
			err = errors.New("its places are damaged")
		}
		return n
	}
	first := next()
	for _, body := range e.GetBodies() {
		offset, length := next(), next()
		if err != nil || length == 0 {
			continue
		}
		if r.file == nil || r.first != first {
			r.close()
			if r.file, err = os.Open(r.store.blobPath(r.log, int64(first))); err != nil {
				break
			}
			r.first = first
		}
		body.Data = make([]byte, min(length, maxBodyBytes))
		if _, err = r.file.ReadAt(body.Data, int64(offset)); err == nil && fmt.Sprintf("%x", sha256.Sum256(body.GetData())) != body.GetDataSha256() {
			err = errors.New("it does not match its hash")
		}
	}
	if err != nil {
		return fmt.Errorf("reading a body of event %d: %w", e.GetId(), err)
	}
	return nil
}

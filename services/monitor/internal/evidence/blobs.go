package evidence

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/bundle"
)

// The data of bodies is kept apart from the log. One blob has all that one batch brought, each piece once, so it
// costs the same syncs however many requests it has. No name is used twice and no blob changes, so nothing that a
// stalled writer sends late can replace one. A blob that no event names is a stray.

// maxBlobBytes is above any that a producer's batch can make.
const maxBlobBytes = 128 << 20

// ErrDamaged means that a body's data is missing or wrong, and that trying again will not help.
var ErrDamaged = errors.New("its blob is damaged")

// A blobID has the first event that may name the blob. Those from before format 4 have no nonce.
type blobID struct{ first, nonce uint64 }

func blobsOf(log LogName) string { return log.Tenant + "/" + log.Engagement + "/" }

func (id blobID) key(log LogName) string {
	if id.nonce == 0 {
		return fmt.Sprintf("%s%d.blob", blobsOf(log), id.first)
	}
	return fmt.Sprintf("%s%d-%x.blob", blobsOf(log), id.first, id.nonce)
}

// blobError makes an outage one that callers know to wait out.
func blobError(err error) error {
	if err == nil || errors.Is(err, syscall.ENOSPC) || errors.Is(err, context.Canceled) {
		return err
	}
	return status.Errorf(codes.Unavailable, "the storage of bodies is unavailable: %v", err)
}

// A pack is a blob that is being filled.
type pack struct {
	id      blobID
	data    []byte
	offsets map[[sha256.Size]byte]int
}

func newPack(first uint64) *pack {
	return &pack{id: blobID{first, rand.Uint64() | 1}, offsets: map[[sha256.Size]byte]int{}}
}

func (p *pack) put(data []byte) (place, [sha256.Size]byte) {
	sum := sha256.Sum256(data)
	offset, known := p.offsets[sum]
	if !known {
		offset, p.offsets[sum], p.data = len(p.data), len(p.data), append(p.data, data...)
	}
	return place{offset: uint64(offset), length: uint64(len(data))}, sum
}

// add takes the data out of an event's bodies.
func (p *pack) add(e *firebreakv1.Event) layout {
	at := layout{p.id, make([]place, 0, len(e.GetBodies()))}
	for _, body := range e.GetBodies() {
		here, sum := p.put(body.GetData())
		at.places = append(at.places, here)
		body.DataSha256, body.Data, body.Removed = hex.EncodeToString(sum[:]), nil, false
	}
	return at
}

func (s *Store) putBlob(ctx context.Context, log LogName, p *pack) error {
	if len(p.data) == 0 {
		return nil
	}
	return blobError(s.blobs.Put(ctx, p.id.key(log), p.data))
}

// mayHaveStrays has the next sweep of an engagement look. The first of each tenure does anyway.
func (s *Store) mayHaveStrays(log LogName) {
	if t := s.Held(log); t != nil {
		t.swept.Delete(log.whole().Engagement)
	}
}

// sweep deletes the strays of an engagement's two logs, which may have copies of what has been removed. It needs the turn for removals.
func (s *Store) sweep(ctx context.Context, log LogName) error {
	t, err := s.Hold(ctx, log)
	if err != nil {
		return err
	}
	if _, swept := t.swept.Swap(log.Engagement, true); swept {
		return nil
	}
	if err = errors.Join(s.sweepOne(ctx, t, log), s.sweepOne(ctx, t, log.Late())); err != nil {
		t.swept.Delete(log.Engagement)
	}
	return err
}

func (s *Store) sweepOne(ctx context.Context, t *Tenure, log LogName) error {
	head, err := s.Head(ctx, log)
	if err != nil {
		return err
	}
	strays := map[string]bool{}
	for o, err := range s.blobs.List(ctx, blobsOf(log)) {
		if err != nil {
			return blobError(err)
		}
		// One that starts after the log's end may be of a batch that is on its way.
		var first uint64
		if _, err := fmt.Sscanf(strings.TrimPrefix(o.Key, blobsOf(log)), "%d", &first); err == nil && (first <= head.Size || head.Sealed) {
			strays[o.Key] = true
		}
	}
	if len(strays) == 0 {
		return nil
	}
	// If this is still the writer, no other can come to name one that was listed.
	if err := s.write(ctx, t, nil); err != nil {
		return err
	}
	for r, err := range s.withBodies(log, Span{1, math.MaxUint64}).rows(ctx) {
		var at layout
		if err == nil {
			at, err = layoutOf(r.event, r.places)
		}
		if err != nil {
			return err
		} else if at.size() > 0 {
			delete(strays, at.blob.key(log))
		}
	}
	for key := range strays {
		if err := s.blobs.Delete(ctx, key); err != nil {
			return blobError(err)
		}
	}
	return nil
}

// A blobReader reads one event's part of a blob, and the whole if a second event is in it too.
type blobReader struct {
	store *Store
	log   LogName
	id    blobID
	// data is the part of that blob from offset on.
	data   []byte
	offset uint64
	whole  bool
}

func (r *blobReader) placesOf(ctx context.Context, e *firebreakv1.Event) (places []byte, err error) {
	err = r.store.db.Reader.QueryRowContext(ctx, "SELECT places FROM events WHERE "+inLog+" AND id = ?", r.log.Tenant, r.log.Engagement, e.GetId()).Scan(&places)
	return places, err
}

// fill gives an event's bodies their data again, or marks them as removed.
func (r *blobReader) fill(ctx context.Context, e *firebreakv1.Event, places []byte) error {
	contents, err := r.contents(ctx, e, places)
	for i, content := range contents {
		e.Bodies[i].Data, e.Bodies[i].Removed = content.Data, content.Removed.ID != 0
	}
	return err
}

// contents returns one for each of an event's bodies.
func (r *blobReader) contents(ctx context.Context, e *firebreakv1.Event, places []byte) ([]bundle.Content, error) {
	contents, err := r.read(ctx, e, places)
	for errors.Is(err, ErrDamaged) { // A redaction may have come since places was read.
		now, failed := r.placesOf(ctx, e)
		if failed != nil {
			return nil, failed
		} else if bytes.Equal(now, places) {
			return nil, fmt.Errorf("reading a body of event %d: %w", e.GetId(), err)
		}
		places = now
		contents, err = r.read(ctx, e, places)
	}
	return contents, err
}

func (r *blobReader) read(ctx context.Context, e *firebreakv1.Event, places []byte) ([]bundle.Content, error) {
	at, err := layoutOf(e, places)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	if err := r.fetch(ctx, at); err != nil {
		return nil, err
	}
	contents := make([]bundle.Content, len(at.places))
	for i, p := range at.places {
		if contents[i].Removed = p.removed; p.length == 0 {
			continue
		}
		from, size := p.offset-r.offset, uint64(len(r.data))
		if from > size || p.length > size-from {
			return nil, fmt.Errorf("%w: it is cut short", ErrDamaged)
		}
		data := r.data[from : from+p.length]
		if sum := sha256.Sum256(data); hex.EncodeToString(sum[:]) != e.GetBodies()[i].GetDataSha256() {
			return nil, fmt.Errorf("%w: it does not match its hash", ErrDamaged)
		}
		contents[i].Data = bytes.Clone(data)
	}
	return contents, nil
}

func (r *blobReader) fetch(ctx context.Context, at layout) (err error) {
	from, to, again := uint64(math.MaxUint64), uint64(0), r.id == at.blob
	for _, p := range at.places {
		if p.length > 0 {
			from, to = min(from, p.offset), max(to, p.offset+p.length)
		}
	}
	if to == 0 || (again && r.whole) {
		return nil
	}
	r.id, r.offset, r.whole = at.blob, from, false
	if !again && to <= maxBlobBytes {
		if r.data, err = r.store.blobs.GetRange(ctx, r.id.key(r.log), int64(from), int64(to-from)); err == nil {
			return nil
		}
	}
	// After a failure too, since only this tells a short blob from an outage.
	r.data, err = r.store.blobs.Get(ctx, r.id.key(r.log), maxBlobBytes)
	if r.offset, r.whole = 0, err == nil; errors.Is(err, blob.ErrNotFound) {
		return fmt.Errorf("%w: it is missing", ErrDamaged)
	}
	return blobError(err)
}

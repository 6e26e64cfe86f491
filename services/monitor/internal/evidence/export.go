package evidence

import (
	"context"
	"fmt"
	"io"
	"time"

	"golang.org/x/mod/sumdb/tlog"

	"github.com/firebreak-dev/firebreak/internal/bundle"
)

// Export streams a bundle of an engagement's log as it is now. A redaction that overtakes it ends it with
// bundle.ErrChanged, since what that removes must not go out.
func (a *Archive) Export(ctx context.Context, log LogName, to io.Writer) error {
	done, err := a.beginExport(ctx, log)
	if err != nil {
		return err
	}
	defer done()
	// The late log first, so that it has nothing unless the other is sealed.
	late, err := a.store.source(ctx, log.Late())
	if err != nil {
		return err
	}
	main, err := a.store.source(ctx, log)
	if err != nil {
		return err
	}
	// The key last, so that it is the one that signed those, or a successor.
	key, err := a.store.Key(ctx)
	if err != nil {
		return err
	}
	return bundle.Write(to, key, time.Now(), main, late)
}

// beginExport waits for a removal that is under way.
func (a *Archive) beginExport(ctx context.Context, log LogName) (done func(), err error) {
	release, err := a.removing.Take(ctx, log)
	if err != nil {
		return nil, err
	}
	defer release()
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.exports[log] == nil {
		a.exports[log] = &exports{since: time.Now()}
	}
	a.exports[log].count++
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.exports[log].count--; a.exports[log].count == 0 {
			delete(a.exports, log)
		}
	}, nil
}

// A source reads one log for a bundle.
type source struct {
	ctx   context.Context //nolint:containedctx // tlog.HashReader takes none.
	store *Store
	log   LogName
	// page is being written. It has most of the hashes that its records need.
	page []row
}

func (s *Store) source(ctx context.Context, log LogName) (bundle.Log, error) {
	checkpoint, err := s.Checkpoint(ctx, log)
	from := &source{ctx: ctx, store: s, log: log}
	return bundle.Log{Checkpoint: checkpoint, Entries: from.entries, Hashes: from, Leaf: from.leaf}, err
}

func (s *source) entries(yield func(bundle.Entry, error) bool) {
	blobs := &blobReader{store: s.store, log: s.log}
	for page, err := range s.store.all(s.log).pages(s.ctx) {
		if s.page = page; err != nil {
			yield(bundle.Entry{}, err)
		}
		for _, r := range page {
			contents, err := blobs.contents(s.ctx, r.event, r.places)
			if !yield(bundle.Entry{Leaf: r.leaf, Bodies: contents}, err) || err != nil {
				return
			}
		}
	}
}

func (s *source) leaf(id uint64) (leaf []byte, err error) {
	err = s.store.db.Reader.QueryRowContext(s.ctx, "SELECT leaf FROM events WHERE "+inLog+" AND id = ?", s.log.Tenant, s.log.Engagement, id).Scan(&leaf)
	return leaf, err
}

// ReadHashes implements tlog.HashReader.
func (s *source) ReadHashes(indexes []int64) (hashes []tlog.Hash, err error) {
	for _, index := range indexes {
		level, n := tlog.SplitStoredHashIndex(index)
		id := uint64(n+1) << level
		var packed []byte
		if len(s.page) > 0 && id-s.page[0].event.GetId() < uint64(len(s.page)) {
			packed = s.page[id-s.page[0].event.GetId()].hashes
		} else if packed, err = s.store.Mark(s.ctx, s.log, id); err != nil {
			return nil, err
		}
		if len(packed) < (level+1)*tlog.HashSize {
			return nil, fmt.Errorf("the hashes of event %d are damaged", id)
		}
		hashes = append(hashes, tlog.Hash(packed[level*tlog.HashSize:]))
	}
	return hashes, nil
}

// Package blob keeps named runs of bytes, in a directory or in S3-compatible storage. A Store is safe for
// concurrent use.
//
// A key is names with slashes between them, and no key may be the directory of another. A prefix is empty,
// or ends in a slash. A blob appears whole or not at all, and is durable once Put returns. The last Put wins.
package blob

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"regexp"
	"strings"
	"time"

	cloud "gocloud.dev/blob"
	"gocloud.dev/gcerrors"
	"golang.org/x/sync/errgroup"
)

const (
	maxKey = 512
	// deleters is how many blobs are deleted from a bucket at once.
	deleters = 8
)

// ErrNotFound means that no blob has a key. It is fs.ErrNotExist.
var ErrNotFound = fs.ErrNotExist

// A Store is a directory, or a part of a bucket.
type Store struct {
	bucket *cloud.Bucket
	// dir is empty for S3.
	dir   string
	close func()
}

// An Object is what is known of a blob without reading it.
type Object struct {
	Key  string
	Size int64
	// Time is when it was written, by the storage's clock.
	Time time.Time
}

var (
	namePattern = regexp.MustCompile(`^[A-Za-z0-9._@+=:~!*-]{1,200}$`)
	// reserved has the names that a directory, or gocloud, would take for something else.
	reserved = regexp.MustCompile(`^\.\.?$|\.attrs$|\.tmp$|__0x`)
)

func checkKey(key string) error {
	for name := range strings.SplitSeq(key, "/") {
		if len(key) > maxKey || !namePattern.MatchString(name) || reserved.MatchString(name) {
			return fmt.Errorf("%.80q cannot name a blob", key)
		}
	}
	return nil
}

func checkPrefix(prefix string) error {
	if key, ok := strings.CutSuffix(prefix, "/"); ok {
		return checkKey(key)
	} else if prefix != "" {
		return fmt.Errorf("the prefix %.80q must end in a slash", prefix)
	}
	return nil
}

// Shared reports whether other machines can see it too.
func (s *Store) Shared() bool { return s.dir == "" }

// Close lets go of its connections.
func (s *Store) Close() error {
	s.close()
	return s.bucket.Close()
}

func (s *Store) explain(doing, key string, err error) error {
	switch {
	case err == nil:
		return nil
	case gcerrors.Code(err) == gcerrors.NotFound && !lacksBucket(err) && doing != "writing":
		return fmt.Errorf("the blob %s: %w", key, ErrNotFound)
	}
	return fmt.Errorf("%s the blob %s: %w", doing, key, err)
}

// Put makes or replaces a blob.
func (s *Store) Put(ctx context.Context, key string, data []byte) error {
	return s.PutFrom(ctx, key, bytes.NewReader(data))
}

// PutFrom is Put for all that a reader has. If that fails, nothing has changed.
func (s *Store) PutFrom(ctx context.Context, key string, from io.Reader) error {
	if err := checkKey(key); err != nil {
		return err
	}
	options := &cloud.WriterOptions{ContentType: "application/octet-stream"}
	if s.Shared() {
		return s.explain("writing", key, s.bucket.Upload(ctx, key, from, options))
	}
	return s.explain("writing", key, s.putFile(ctx, key, from, options))
}

// Open reads a blob as a stream.
func (s *Store) Open(ctx context.Context, key string) (io.ReadCloser, error) {
	r, err := s.open(ctx, key, 0, -1)
	if err != nil {
		return nil, err
	}
	return r, nil
}

func (s *Store) open(ctx context.Context, key string, offset, length int64) (*cloud.Reader, error) {
	if err := checkKey(key); err != nil {
		return nil, err
	}
	r, err := s.bucket.NewRangeReader(ctx, key, offset, length, nil)
	return r, s.explain("reading", key, err)
}

// Get returns a blob, unless it has more than limit bytes.
func (s *Store) Get(ctx context.Context, key string, limit int64) ([]byte, error) {
	r, err := s.open(ctx, key, 0, -1)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	var data bytes.Buffer
	data.Grow(int(min(max(r.Size(), 0), limit)) + bytes.MinRead)
	if _, err := data.ReadFrom(io.LimitReader(r, limit+1)); err != nil {
		return nil, s.explain("reading", key, err)
	}
	if int64(data.Len()) > limit {
		return nil, fmt.Errorf("the blob %s has more than %d bytes", key, limit)
	}
	return data.Bytes(), nil
}

// GetRange returns exactly length bytes of a blob. It fails if the blob ends sooner. For none it asks nothing.
func (s *Store) GetRange(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	if offset < 0 || length < 0 {
		return nil, fmt.Errorf("the blob %.80s has no %d bytes at %d", key, length, offset)
	} else if length == 0 {
		return nil, nil
	}
	r, err := s.open(ctx, key, offset, length)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	if length > r.Size()-offset {
		return nil, fmt.Errorf("the blob %s has no %d bytes at %d: %w", key, length, offset, io.ErrUnexpectedEOF)
	}
	data := make([]byte, length)
	if _, err := io.ReadFull(r, data); err != nil {
		return nil, s.explain("reading", key, err)
	}
	return data, nil
}

// Stat describes a blob.
func (s *Store) Stat(ctx context.Context, key string) (Object, error) {
	if err := checkKey(key); err != nil {
		return Object{}, err
	}
	found, err := s.bucket.Attributes(ctx, key)
	if err != nil {
		return Object{}, s.explain("finding", key, err)
	}
	return Object{key, found.Size, found.ModTime}, nil
}

// Delete removes a blob for good, if there is one.
func (s *Store) Delete(ctx context.Context, key string) error {
	if err := checkKey(key); err != nil {
		return err
	}
	err := s.explain("deleting", key, s.bucket.Delete(ctx, key))
	if errors.Is(err, ErrNotFound) {
		return nil
	} else if err != nil || s.Shared() {
		return err
	}
	return s.syncParent(key)
}

// List yields the blobs under a prefix, a directory at a time. An error is the last that it yields.
func (s *Store) List(ctx context.Context, prefix string) iter.Seq2[Object, error] {
	return func(yield func(Object, error) bool) {
		if err := checkPrefix(prefix); err != nil {
			yield(Object{}, err)
			return
		}
		size := 1000
		if !s.Shared() {
			size = 100_000 // Each page walks the directory from its start.
		}
		for token := cloud.FirstPageToken; len(token) > 0; {
			page, next, err := s.bucket.ListPage(ctx, token, size, &cloud.ListOptions{Prefix: prefix})
			if err != nil {
				yield(Object{}, fmt.Errorf("listing the blobs under %q: %w", prefix, err))
				return
			}
			for _, o := range page {
				// The rest are not blobs: files that are being written, or a bucket's marks for directories.
				if checkKey(o.Key) == nil && !yield(Object{o.Key, o.Size, o.ModTime}, nil) {
					return
				}
			}
			token = next
		}
	}
}

// DeletePrefix removes all under a prefix, which may not be empty. One that is put meanwhile may stay.
func (s *Store) DeletePrefix(ctx context.Context, prefix string) error {
	if prefix == "" {
		return errors.New("deleting blobs needs a prefix")
	}
	if err := checkPrefix(prefix); err != nil {
		return err
	}
	if !s.Shared() {
		return s.removeDir(prefix)
	}
	// A page's token may not survive the deletion of its blobs, so it is done when a listing is empty.
	for found := true; found; {
		found = false
		deleting, ctx := errgroup.WithContext(ctx)
		deleting.SetLimit(deleters)
		for o, err := range s.List(ctx, prefix) {
			if found = true; err != nil {
				return errors.Join(deleting.Wait(), err)
			}
			deleting.Go(func() error { return s.Delete(ctx, o.Key) })
		}
		if err := deleting.Wait(); err != nil {
			return err
		}
	}
	return nil
}

// Ping returns nil if the storage answers, has the bucket and accepts the credentials.
func (s *Store) Ping(ctx context.Context) error {
	for _, err := range s.List(ctx, "ping/") {
		return err
	}
	return nil
}

package blob

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	cloud "gocloud.dev/blob"
	"gocloud.dev/blob/fileblob"

	"github.com/firebreak-dev/firebreak/internal/disk"
)

// OpenDir opens or makes a directory, in which each blob is the plain file that its key names.
func OpenDir(dir string) (*Store, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	bucket, err := fileblob.OpenBucket(dir, &fileblob.Options{CreateDir: true, DirFileMode: 0o700, NoTempDir: true, Metadata: fileblob.MetadataDontWrite})
	if err != nil {
		return nil, err
	}
	return &Store{bucket: bucket, dir: dir, close: func() {}}, disk.Sync(filepath.Dir(dir))
}

// putFile adds the syncs that gocloud leaves out: of the file before it has its name, and of the names after.
func (s *Store) putFile(ctx context.Context, key string, from io.Reader, options *cloud.WriterOptions) error {
	var file *os.File
	options.BeforeWrite = func(as func(any) bool) error {
		if !as(&file) {
			return errors.New("gocloud has not given its file")
		}
		return file.Chmod(0o600)
	}
	ctx, abandon := context.WithCancel(ctx)
	defer abandon()
	w, err := s.bucket.NewWriter(ctx, key, options)
	if err != nil {
		return err
	}
	if _, err = io.Copy(file, from); err == nil {
		err = file.Sync()
	}
	if err != nil {
		abandon()
		w.Close()
		return err
	}
	if err := w.Close(); err != nil {
		return err
	}
	// All of them, since another writer may have made one and not synced it yet. Those that are clean cost little.
	var dirs []string
	for dir := filepath.Join(s.dir, key); dir != s.dir; {
		dir = filepath.Dir(dir)
		dirs = append(dirs, dir)
	}
	return disk.Sync(dirs...)
}

func (s *Store) syncParent(key string) error {
	if err := disk.Sync(filepath.Dir(filepath.Join(s.dir, key))); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// removeDir also takes what a crash left half written, and the names of the directories.
func (s *Store) removeDir(prefix string) error {
	path := filepath.Join(s.dir, prefix)
	if info, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) || (err == nil && !info.IsDir()) {
		return nil
	}
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	return s.syncParent(prefix)
}

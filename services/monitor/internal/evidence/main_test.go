package evidence

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/storetest"
)

// One PostgreSQL and one S3 server, both real, serve all of the tests.
var (
	postgres *storetest.Postgres
	s3       *storetest.S3

	startServers = sync.OnceValue(func() error {
		var errs [2]error
		var starting sync.WaitGroup
		starting.Go(func() { postgres, errs[0] = storetest.StartPostgres(context.Background(), storetest.Site{}) })
		s3, errs[1] = storetest.StartS3(context.Background(), storetest.Site{})
		starting.Wait()
		return errors.Join(errs[:]...)
	})
)

func TestMain(m *testing.M) {
	m.Run()
	if postgres != nil {
		postgres.Close()
	}
	if s3 != nil {
		s3.Close()
	}
}

// onBoth runs a test on SQLite with a directory, and on PostgreSQL with S3. newSite goes by its name.
func onBoth(t *testing.T, test func(*testing.T)) {
	t.Run("local", test)
	t.Run("shared", test)
}

// A site is a database and its blobs.
type site struct {
	place database.Place
	blobs *blob.Store
}

func newSite(t *testing.T) site {
	t.Helper()
	if strings.Contains(t.Name(), "/shared") {
		return sharedSite(t)
	}
	return localSite(t)
}

func sharedSite(t *testing.T) site {
	t.Helper()
	must(t, startServers())
	return site{postgres.Place(t), s3.Store(t)}
}

func localSite(t *testing.T) site {
	t.Helper()
	place := storetest.SQLite(t)
	blobs, err := blob.OpenDir(filepath.Join(place.Dir, "blobs"))
	must(t, err)
	t.Cleanup(func() { blobs.Close() })
	return site{place, blobs}
}

// oldSite has a SQLite file that an earlier version wrote.
func oldSite(t *testing.T, fixture string) site {
	t.Helper()
	at := localSite(t)
	dump, err := os.ReadFile(filepath.Join("testdata", fixture))
	must(t, err)
	at.write(t, "evidence.db", string(dump))
	return at
}

func (at site) write(t *testing.T, file, statements string) {
	t.Helper()
	old, err := sql.Open("sqlite", filepath.Join(at.place.Dir, file))
	must(t, err)
	_, err = old.ExecContext(t.Context(), statements)
	must(t, errors.Join(err, old.Close()))
}

var testSecret = make([]byte, SecretBytes)

// open returns a monitor's store. It replaces any other with that address.
func (at site) open(t *testing.T, address string) *Store {
	t.Helper()
	s, err := Open(t.Context(), at.place, at.blobs)
	must(t, err)
	t.Cleanup(func() { s.Close() })
	must(t, errors.Join(s.Unlock(t.Context(), testSecret, KeyPair{}), s.Join(t.Context(), address)))
	return s
}

func open(t *testing.T) *Store {
	t.Helper()
	return newSite(t).open(t, "a")
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func wantCode(t *testing.T, err error, code codes.Code, text string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(fmt.Sprint(err), text) {
		t.Errorf("got %v; want %s about %q", err, code, text)
	}
}

func publicKey(t *testing.T, s *Store) string {
	t.Helper()
	key, err := s.Key(t.Context())
	must(t, err)
	return key.Public
}

func checkpointOf(t *testing.T, s *Store, log LogName) string {
	t.Helper()
	checkpoint, err := s.Checkpoint(t.Context(), log)
	must(t, err)
	return checkpoint
}

func used(t *testing.T, s *Store, tenant string) (bytes uint64) {
	t.Helper()
	all, err := s.Measure(t.Context(), tenant)
	must(t, err)
	for _, stored := range all {
		bytes += stored.GetBytes()
	}
	return bytes
}

func blobsIn(t *testing.T, s *Store) map[string][]byte {
	t.Helper()
	all := map[string][]byte{}
	for o, err := range s.blobs.List(t.Context(), "") {
		if must(t, err); !strings.HasPrefix(o.Key, "-storage/") {
			all[o.Key], err = s.blobs.Get(t.Context(), o.Key, maxBlobBytes)
			must(t, err)
		}
	}
	return all
}

// placeWith returns a blob, a file of SQLite's or a table of PostgreSQL's that has some text, or "".
func placeWith(t *testing.T, s *Store, text string) (found string) {
	t.Helper()
	for key, data := range blobsIn(t, s) {
		if strings.Contains(key+string(data), text) {
			return key
		}
	}
	if s.Shared() {
		tables, err := database.Column[string](t.Context(), s.db.Reader, "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()")
		must(t, err)
		for _, table := range tables {
			rows, err := database.Column[string](t.Context(), s.db.Reader, "SELECT t::text FROM "+table+" t")
			must(t, err)
			if all := strings.Join(rows, ""); strings.Contains(all, text) || strings.Contains(all, fmt.Sprintf("%x", text)) {
				return table
			}
		}
		return ""
	}
	var file string
	must(t, s.db.Reader.QueryRowContext(t.Context(), "SELECT file FROM pragma_database_list WHERE name = 'main'").Scan(&file))
	must(t, filepath.WalkDir(filepath.Dir(file), func(path string, _ fs.DirEntry, err error) error {
		// Closing a file would drop this process's locks on it, and that one has no data.
		if !strings.HasSuffix(path, "-shm") {
			if data, _ := os.ReadFile(path); bytes.Contains(data, []byte(text)) {
				found = path
			}
		}
		return err
	}))
	return found
}

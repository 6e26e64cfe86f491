package database_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var numbers = database.Portable("CREATE TABLE numbers (n INTEGER);")

func open(t *testing.T, place database.Place, migrations ...database.Migration) *database.DB {
	t.Helper()
	db, err := place.Open(t.Context(), "things", migrations...)
	testenv.Check(t, err)
	t.Cleanup(func() { db.Close() })
	return db
}

func exec(t *testing.T, db *database.DB, query string, args ...any) error {
	return db.Write(t.Context(), func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, query, args...)
		return err
	})
}

func has(t *testing.T, db *database.DB, query, want string, args ...any) {
	t.Helper()
	got, err := database.Column[string](t.Context(), db.Reader, query, args...)
	if err != nil || strings.Join(got, " ") != want {
		t.Errorf("%s: got %q and %v, want %q", query, got, err, want)
	}
}

func fails(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func TestBothKindsOfDatabase(t *testing.T) {
	storetest.EachDatabase(t, func(t *testing.T, place func(testing.TB) database.Place) {
		for name, test := range map[string]func(*testing.T, database.Place){
			"a write that fails takes no other with it": writesFailAlone, "formats go only forwards": formatsGoForwards,
			"copies start at once": copiesStartAtOnce, "a lock holds between copies": locksHold, "one text of SQL serves": oneText,
		} {
			t.Run(name, func(t *testing.T) { test(t, place(t)) })
		}
	})
}

func writesFailAlone(t *testing.T, place database.Place) {
	db := open(t, place, numbers)
	locked := func(ctx context.Context, f func(context.Context, *sql.Tx) error) error {
		return db.WriteLocked(ctx, "key", f)
	}
	var writers sync.WaitGroup
	for n := range 100 {
		writers.Go(func() {
			write := db.Write
			if n < 60 {
				write = locked
			}
			err := write(t.Context(), func(ctx context.Context, tx *sql.Tx) error {
				_, err := tx.ExecContext(ctx, "INSERT INTO numbers VALUES (?)", n)
				if err == nil && n%2 == 1 {
					_, err = tx.ExecContext(ctx, "INSERT INTO odd VALUES (1)")
				}
				return err
			})
			if strings.Contains(fmt.Sprint(err), "odd") != (n%2 == 1) || (err == nil) != (n%2 == 0) {
				t.Errorf("writing %d: %v", n, err)
			}
		})
	}
	writers.Wait()
	has(t, db, "SELECT sum(n) FROM numbers", "2450")
}

var tenfold = []database.Migration{numbers, database.Portable("INSERT INTO numbers VALUES (1);"), database.Portable("UPDATE numbers SET n = n * 10;")}

func formatsGoForwards(t *testing.T, place database.Place) {
	has(t, open(t, place, tenfold[:2]...), "SELECT n FROM numbers", "1")
	_, err := place.Open(t.Context(), "things", append(tenfold[:3:3], database.Portable("nonsense"))...)
	fails(t, err, "nonsense")
	has(t, open(t, place, tenfold[:2]...), "SELECT n FROM numbers", "1")
	for range 2 {
		has(t, open(t, place, tenfold...), "SELECT n FROM numbers", "10")
	}
	_, err = place.Open(t.Context(), "things", numbers)
	fails(t, err, "it has format 3")
}

func copiesStartAtOnce(t *testing.T, place database.Place) {
	if !place.Shared() {
		open(t, place) // Only one service has a file, and SQLite does not wait for another that is making it.
	}
	var copies sync.WaitGroup
	ids := make([]string, 6)
	for i := range ids {
		copies.Go(func() {
			db, err := place.Open(t.Context(), "things", tenfold...)
			if err != nil {
				t.Error(err)
				return
			}
			defer db.Close()
			ids[i] = db.ID()
			has(t, db, "SELECT n FROM numbers", "10")
		})
	}
	copies.Wait()
	if strings.Join(ids, "") != strings.Repeat(ids[0], len(ids)) {
		t.Errorf("their ids are %q", ids)
	}
	if place.Service = "other"; place.Shared() {
		other := open(t, place, numbers)
		if has(t, other, "SELECT n FROM numbers", ""); other.ID() == ids[0] {
			t.Error("another service's database has the same id")
		}
	}
}

func locksHold(t *testing.T, place database.Place) {
	var writers sync.WaitGroup
	var db *database.DB
	for range 3 {
		own := open(t, place, numbers)
		db = own
		for range 20 {
			writers.Go(func() {
				err := own.WriteLocked(t.Context(), "key", func(ctx context.Context, tx *sql.Tx) error {
					var n int
					if err := tx.QueryRowContext(ctx, "SELECT count(*) FROM numbers").Scan(&n); err != nil {
						return err
					}
					_, err := tx.ExecContext(ctx, "INSERT INTO numbers VALUES (?)", n)
					return err
				})
				if err != nil {
					t.Error(err)
				}
			})
		}
	}
	writers.Wait()
	has(t, db, "SELECT count(DISTINCT n) FROM numbers", "60")
}

func oneText(t *testing.T, place database.Place) {
	db := open(t, place, database.Portable("CREATE TABLE words (id INTEGER PRIMARY KEY AUTOINCREMENT, word TEXT, -- What's this?\n flag INTEGER);"))
	testenv.Check(t, exec(t, db, "INSERT INTO words (word, flag) VALUES (?2, ?1), ('it''s?', 0 - ?1), -- Or ?\n (?, ?)", true, "a", "B", uint64(1)<<40))
	has(t, db, `SELECT word || ':' || flag AS "?" FROM words WHERE id > ? ORDER BY word`, "B:1099511627776 a:1 it's?:-1", false)
	if _, err := db.Reader.ExecContext(t.Context(), "DELETE FROM words"); err == nil {
		t.Error("the reader has written")
	}
}

func TestScrubbingLeavesNoDeletedByteInTheFile(t *testing.T) {
	place := storetest.SQLite(t)
	db := open(t, place, database.Portable("CREATE TABLE words (word TEXT PRIMARY KEY);"))
	for i := range 200 {
		testenv.Check(t, exec(t, db, "INSERT INTO words VALUES (?), (?)", fmt.Sprint(i, "kept"), fmt.Sprint(i, strings.Repeat("secret", i*10))))
	}
	testenv.Check(t, exec(t, db, "DELETE FROM words WHERE word LIKE '%secret'"))
	left := func() (n int) {
		files, _ := filepath.Glob(filepath.Join(place.Dir, "*"))
		for _, file := range files {
			data, err := os.ReadFile(file)
			testenv.Check(t, err)
			n += bytes.Count(data, []byte("secret"))
		}
		return n
	}
	before := left()
	testenv.Check(t, db.Scrub(t.Context()))
	if after := left(); before == 0 || after != 0 {
		t.Errorf("%d were left before, and %d after", before, after)
	}
	has(t, db, "SELECT count(*) FROM words", "201")
}

func TestNoCallFailsOnAConnectionThatPostgresHasJustClosed(t *testing.T) {
	place := storetest.NewPostgres(t).Place(t)
	db, other := open(t, place, numbers), open(t, place, numbers)
	for n := range 3 {
		testenv.Check(t, exec(t, db, fmt.Sprintf("INSERT INTO numbers VALUES (%d)", n)))
		for range 2 { // pgx does try a connection the first time that it is used again.
			has(t, db, "SELECT count(*) FROM numbers", fmt.Sprint(n+1))
		}
		// This returns once they have gone.
		testenv.Check(t, exec(t, other, "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE usename = current_user AND pid <> pg_backend_pid()"))
	}
}

func TestPostgresFailsClosedAndComesBack(t *testing.T) {
	server := storetest.NewPostgres(t)
	place := server.Place(t)
	db, other := open(t, place, numbers), open(t, place, numbers)
	testenv.Check(t, exec(t, db, "INSERT INTO numbers VALUES (1)"))
	testenv.Check(t, db.Scrub(t.Context()))

	heard := make(chan string, 100)
	ctx, stop := context.WithCancel(t.Context())
	var listening sync.WaitGroup
	listening.Go(func() { other.Listen(ctx, func(text string) { heard <- text }) })
	defer listening.Wait()
	defer stop()
	tell := func() {
		t.Helper()
		first := <-heard
		for _, outcome := range []error{errors.New("undone"), nil} {
			_ = db.Transact(ctx, func(tx *sql.Tx) error { return errors.Join(db.Notify(ctx, tx, fmt.Sprint(outcome)), outcome) })
		}
		if second := <-heard; first != "" || second != "<nil>" {
			t.Errorf("heard %q and %q", first, second)
		}
	}
	tell()

	server.Stop()
	for _, err := range []error{exec(t, db, "INSERT INTO numbers VALUES (2)"), db.Ping(ctx)} {
		if !errors.Is(err, database.ErrUnavailable) || status.Code(err) != codes.Unavailable || strings.Contains(err.Error(), "127.0.0.1") {
			t.Errorf("while it is down: %v", err)
		}
	}
	_, err := place.Open(ctx, "things", numbers)
	fails(t, err, "connection refused")
	fails(t, err, database.ErrUnavailable.Error())
	testenv.Check(t, server.Start(ctx))
	testenv.Eventually(t, func() error { return exec(t, db, "INSERT INTO numbers VALUES (3)") })
	has(t, db, "SELECT n FROM numbers ORDER BY n", "1 3")
	tell()

	wrong := place
	wrong.Postgres.PasswordFile = place.Postgres.CAFile
	_, err = wrong.Open(ctx, "things", numbers)
	fails(t, err, "password authentication failed")
	wrong = place
	wrong.Postgres.CAFile = ""
	_, err = wrong.Open(ctx, "things", numbers)
	if fails(t, err, "unknown authority"); errors.Is(err, database.ErrUnavailable) {
		t.Errorf("waiting will not mend %v", err)
	}
}

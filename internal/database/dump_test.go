package database_test

import (
	"bytes"
	"database/sql"
	"errors"
	"io"
	"strings"
	"sync"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// The second table's name sorts before that of the one that it refers to.
var shelves = []database.Migration{
	database.Portable(`CREATE TABLE shelves (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
		CREATE TABLE books (shelf INTEGER NOT NULL REFERENCES shelves, n INTEGER NOT NULL, weight REAL, text BLOB, PRIMARY KEY (shelf, n)) WITHOUT ROWID;`),
	database.Portable("ALTER TABLE shelves ADD COLUMN label TEXT; UPDATE shelves SET label = name || '!';"),
}

func stock(t *testing.T, db *database.DB) {
	t.Helper()
	testenv.Check(t, exec(t, db, "INSERT INTO shelves (name) VALUES ('é''?'), ('')"))
	testenv.Check(t, exec(t, db, "INSERT INTO books VALUES (1, ?, 0.1, NULL), (1, -2, NULL, ?), (1, -1, 3, ?)", int64(-1)<<63, []byte{}, bytes.Repeat([]byte{0, 255}, 1<<20)))
	testenv.Check(t, exec(t, db, "WITH RECURSIVE up (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up WHERE n < 700) INSERT INTO books (shelf, n) SELECT 2, n FROM up"))
}

// A meddler does something once the first bytes have been written to it.
type meddler struct {
	bytes.Buffer
	meddle func()
}

func (m *meddler) Write(data []byte) (int, error) {
	m.meddle()
	return m.Buffer.Write(data)
}

func TestDumpsMoveDataBetweenEitherKind(t *testing.T) {
	kinds := map[string]func(testing.TB) database.Place{"sqlite": storetest.SQLite, "postgres": storetest.NewPostgres(t).Place}
	for from, source := range kinds {
		db := open(t, source(t), append(shelves[:1:1], numbers)...)
		stock(t, db)
		dump := &meddler{meddle: sync.OnceFunc(func() { testenv.Check(t, exec(t, db, "INSERT INTO numbers VALUES (1)")) })}
		testenv.Check(t, db.Dump(t.Context(), dump, func(*sql.Tx) error {
			_, err := dump.WriteString("more")
			return err
		}))

		for to, target := range kinds {
			t.Run(from+" to "+to, func(t *testing.T) {
				db := open(t, target(t), shelves[0], numbers, shelves[1])
				load := func(data []byte) error { return db.Load(t.Context(), bytes.NewReader(data), nil, nil) }
				changed := bytes.Clone(dump.Bytes())
				changed[len(changed)/2] ^= 1
				fails(t, load(changed), "does not match its hash")
				fails(t, load(dump.Bytes()[:dump.Len()-10]), "cut short")
				fails(t, load([]byte(strings.Repeat("x", 100))), "does not begin with")
				fails(t, db.Load(t.Context(), bytes.NewReader(dump.Bytes()), nil, func(*sql.Tx) error { return errors.New("undone") }), "undone")
				has(t, db, "SELECT count(label) FROM shelves", "0")

				rest := bytes.NewReader(dump.Bytes())
				testenv.Check(t, db.Load(t.Context(), rest, nil, nil))
				if more, _ := io.ReadAll(rest); string(more) != "more" {
					t.Errorf("it has left %.20q", more)
				}
				testenv.Check(t, exec(t, db, "INSERT INTO shelves (name, label) VALUES ('new', 'new')"))
				has(t, db, "SELECT id || label FROM shelves ORDER BY id", "1é'?! 2! 3new")
				has(t, db, "SELECT n || ':' || coalesce(length(text), -1) FROM books WHERE shelf = 1 ORDER BY n", "-9223372036854775808:-1 -2:0 -1:2097152")
				has(t, db, "SELECT weight FROM books WHERE weight > 0 ORDER BY n", "0.1 3")
				has(t, db, "SELECT sum(n) FROM books WHERE shelf = 2", "245350")
				has(t, db, "SELECT n FROM numbers", "") // That was written after the dump's moment.
				if err := load(dump.Bytes()); !errors.Is(err, database.ErrNotEmpty) {
					t.Errorf("loading it again: %v", err)
				}
			})
		}
		fails(t, open(t, storetest.SQLite(t), shelves[0]).Load(t.Context(), bytes.NewReader(dump.Bytes()), nil, nil), "it has format 2")
		other, err := storetest.SQLite(t).Open(t.Context(), "other", shelves[0], numbers)
		testenv.Check(t, err)
		fails(t, other.Load(t.Context(), bytes.NewReader(dump.Bytes()), nil, nil), `not of the database "other"`)
		testenv.Check(t, other.Close())
	}
}

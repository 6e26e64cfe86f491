package database

import (
	"context"
	"database/sql"
	"errors"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const numbers = "CREATE TABLE numbers (n INTEGER);"

func sum(t *testing.T, db *DB) (total int) {
	t.Helper()
	testenv.Check(t, db.Reader.QueryRowContext(t.Context(), "SELECT total(n) FROM numbers").Scan(&total))
	return total
}

func TestAWriteThatFailsTakesNoOtherWithIt(t *testing.T) {
	db, err := Open(t.Context(), filepath.Join(t.TempDir(), "db"), numbers)
	testenv.Check(t, err)
	defer db.Close()
	odd := errors.New("odd")
	var writers sync.WaitGroup
	for n := range 100 {
		writers.Go(func() {
			err := db.Write(t.Context(), func(ctx context.Context, tx *sql.Tx) error {
				if _, err := tx.ExecContext(ctx, "INSERT INTO numbers VALUES (?)", n); err != nil || n%2 == 0 {
					return err
				}
				return odd
			})
			if errors.Is(err, odd) != (n%2 == 1) || (err == nil) != (n%2 == 0) {
				t.Errorf("writing %d: %v", n, err)
			}
		})
	}
	writers.Wait()
	if got := sum(t, db); got != 2450 {
		t.Errorf("the even numbers add up to %d", got)
	}
}

func TestFormatsGoOnlyForwards(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db")
	migrations := []string{numbers + "INSERT INTO numbers VALUES (1);", "UPDATE numbers SET n = n * 10;"}
	for _, step := range []struct{ format, want int }{{1, 1}, {2, 10}, {2, 10}} {
		db, err := Open(t.Context(), path, migrations[:step.format]...)
		testenv.Check(t, err)
		if got := sum(t, db); got != step.want {
			t.Errorf("in format %d: got %d, want %d", step.format, got, step.want)
		}
		testenv.Check(t, db.Close())
	}
	if _, err := Open(t.Context(), path, migrations[0]); err == nil || !strings.Contains(err.Error(), "it has format 2") {
		t.Errorf("an older version opening it: %v", err)
	}
}

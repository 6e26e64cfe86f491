// Package evidencetest gives a package's tests a real store.
package evidencetest

import (
	"path/filepath"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

// Open returns the one in a directory, ready to write, until the test ends.
func Open(t testing.TB, dir string) *evidence.Store {
	t.Helper()
	return OpenIn(t, database.Place{Dir: dir})
}

// OpenIn is Open for any database. It takes over from whichever store was opened there before.
func OpenIn(t testing.TB, place database.Place) *evidence.Store {
	t.Helper()
	blobs, err := blob.OpenDir(filepath.Join(place.Dir, "blobs"))
	testenv.Check(t, err)
	t.Cleanup(func() { blobs.Close() })
	s, err := evidence.Open(t.Context(), place, blobs)
	testenv.Check(t, err)
	t.Cleanup(func() { s.Close() })
	testenv.Check(t, s.Unlock(t.Context(), make([]byte, evidence.SecretBytes), evidence.KeyPair{}))
	testenv.Check(t, s.Join(t.Context(), "test"))
	return s
}

package evidence

import (
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/mod/sumdb/note"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
)

// withBodies is a batch with an event for each text, whose bodies are what lies between its commas.
func withBodies(first uint64, texts ...string) Batch {
	b := batch(shop, first, first+uint64(len(texts))-1)
	for i, text := range texts {
		for data := range strings.SplitSeq(text, ",") {
			b.Events[i].Bodies = append(b.Events[i].Bodies, &firebreakv1.Body{Data: []byte(data)})
		}
	}
	return b
}

func everything(*firebreakv1.Event) bool { return true }

func wantBodies(t *testing.T, s *Store, log LogName, want string) {
	t.Helper()
	events, _, err := s.Read(t.Context(), log, 0, everything)
	must(t, err)
	var texts []string
	for _, e := range events {
		var data []string
		for _, body := range e.GetBodies() {
			data = append(data, string(body.GetData()))
		}
		texts = append(texts, strings.Join(data, ","))
	}
	if got := strings.Join(texts, "|"); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func wantBlobs(t *testing.T, s *Store, want string) {
	t.Helper()
	var found []string
	must(t, fs.WalkDir(os.DirFS(s.blobs), ".", func(path string, _ fs.DirEntry, err error) error {
		if data, err := os.ReadFile(filepath.Join(s.blobs, path)); err == nil {
			found = append(found, fmt.Sprintf("%s=%s", path, data))
		}
		return err
	}))
	if got := strings.Join(found, " "); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestBodiesLieOnceInTheirBatchsBlob(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db")
	s, err := open(t, path)
	must(t, err)
	closing := withBodies(5, "last", "late")
	closing.Producer, closing.FirstSequence, closing.Events[0].Kind = "scheduler/a", 1, engagement.CloseKind
	for _, b := range []Batch{withBodies(1, "head,,one", "head,two"), withBodies(2, "head,two", "three"), withBodies(4, ""), closing} {
		must(t, s.Append(t.Context(), b))
	}
	must(t, s.Close())
	s, err = open(t, path)
	must(t, err)
	wantBodies(t, s, shop, "head,,one|head,two|three||last")
	wantBodies(t, s, shop.Late(), "late")
	wantBlobs(t, s, "acme/shop/1.blob=headonetwo acme/shop/3.blob=three acme/shop/5.blob=last acme/shop/late/1.blob=late")
}

// A brokenSigner stands in for a crash after a blob is written and before its batch is committed.
type brokenSigner struct{ note.Signer }

func (brokenSigner) Sign([]byte) ([]byte, error) { return nil, errors.New("crashed") }

func TestABlobWhoseBatchWasLostIsReplaced(t *testing.T) {
	s, err := open(t, filepath.Join(t.TempDir(), "db"))
	must(t, err)
	lose := func(b Batch) {
		signer := s.signer
		if s.signer = (brokenSigner{signer}); s.Append(t.Context(), b) == nil {
			t.Fatal("it was committed")
		}
		s.signer = signer
	}
	lose(withBodies(1, "never committed"))
	wantBlobs(t, s, "acme/shop/1.blob=never committed")
	wantBodies(t, s, shop, "")
	must(t, s.Append(t.Context(), withBodies(1, "kept")))
	lose(withBodies(2, "nor this"))
	must(t, s.Append(t.Context(), batch(shop, 2, 2)))
	wantBodies(t, s, shop, "kept|")
	wantBlobs(t, s, "acme/shop/1.blob=kept")
}

func TestADamagedBlobIsNeverServed(t *testing.T) {
	s, err := open(t, filepath.Join(t.TempDir(), "db"))
	must(t, err)
	must(t, s.Append(t.Context(), withBodies(1, "first", "second")))
	path := s.blobPath(shop, 1)
	for want, damage := range map[string]func() error{
		"event 2: it does not match its hash": func() error { return os.WriteFile(path, []byte("firstforged"), 0o600) },
		"event 2: EOF":                        func() error { return os.WriteFile(path, []byte("firstsec"), 0o600) },
		"event 1: open":                       func() error { return os.Remove(path) },
	} {
		must(t, damage())
		if _, _, err := s.Read(t.Context(), shop, 0, everything); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestALogInFormatOneIsReadAndExtended(t *testing.T) {
	dump, err := os.ReadFile("testdata/format1.sql")
	must(t, err)
	path := filepath.Join(t.TempDir(), "db")
	old, err := sql.Open("sqlite", path)
	must(t, err)
	_, err = old.ExecContext(t.Context(), string(dump))
	must(t, errors.Join(err, old.Close()))

	upgraded, err := open(t, path)
	must(t, err)
	fresh, err := open(t, filepath.Join(t.TempDir(), "db"))
	must(t, err)
	must(t, errors.Join(fresh.Append(t.Context(), withBodies(1, "old,,older")), fresh.Append(t.Context(), batch(shop, 2, 2))))
	var heads []string
	for _, s := range []*Store{upgraded, fresh} {
		must(t, s.Append(t.Context(), withBodies(3, "new,old")))
		wantBodies(t, s, shop, "old,,older||new,old")
		checkpoint, err := s.Checkpoint(t.Context(), shop)
		must(t, err)
		head, _, _ := strings.Cut(checkpoint, "\n\n")
		heads = append(heads, head)
	}
	if heads[0] != heads[1] {
		t.Errorf("the same events have different roots in the two formats: %q", heads)
	}
}

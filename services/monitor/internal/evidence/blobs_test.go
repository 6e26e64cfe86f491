package evidence

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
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

// wantBlobs leaves out their nonces.
func wantBlobs(t *testing.T, s *Store, want string) {
	t.Helper()
	var found []string
	for key, data := range blobsIn(t, s) {
		found = append(found, fmt.Sprintf("%s=%s", regexp.MustCompile(`-[0-9a-f]+\.blob$`).ReplaceAllString(key, ".blob"), data))
	}
	if got := strings.Join(slices.Sorted(slices.Values(found)), " "); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestBodiesLieOnceInTheirBatchsBlob(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		at := newSite(t)
		s := at.open(t, "a")
		closing := withBodies(5, "last", "late")
		closing.Producer, closing.FirstSequence, closing.Events[0].Kind = "scheduler/a", 1, engagement.CloseKind
		for _, b := range []Batch{withBodies(1, "head,,one", "head,two"), withBodies(2, "head,two", "three"), withBodies(4, ""), closing} {
			must(t, s.Append(t.Context(), b))
		}
		must(t, s.Close())
		s = at.open(t, "a")
		wantBodies(t, s, shop, "head,,one|head,two|three||last")
		wantBodies(t, s, shop.Late(), "late")
		wantBlobs(t, s, "acme/shop/1.blob=headonetwo acme/shop/3.blob=three acme/shop/5.blob=last acme/shop/late/1.blob=late")
	})
}

// A brokenSigner stands in for a failure after a blob is written and before its batch is committed.
type brokenSigner struct{ note.Signer }

func (brokenSigner) Sign([]byte) ([]byte, error) { return nil, errors.New("failed") }

func TestABlobWhoseBatchWasLostIsRemoved(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a := archiveOf(open(t))
		s := a.store
		a.add(t, "kept")
		s.key.Load().Signer = brokenSigner{s.key.Load().Signer}
		if s.Append(t.Context(), withBodies(1, "never committed")) == nil {
			t.Fatal("it was committed")
		}
		s.key.Store(nil)
		wantBlobs(t, s, "acme/shop/1.blob=kept")

		// These are as a crash leaves them. The last may be of a batch that is on its way.
		for _, first := range []uint64{2, 4} {
			must(t, s.blobs.Put(t.Context(), blobID{first, 7}.key(shop), []byte(fmt.Sprint("secret-", first))))
		}
		a.add(t, "secret-2")
		a.redact(t, &request{Containing: []byte("secret")}, 1, "")
		wantBlobs(t, s, "acme/shop/1.blob=kept acme/shop/4.blob=secret-4")
		a.want(t, "kept|-|R")
	})
}

func TestADamagedBlobIsNeverServed(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		s := open(t)
		must(t, s.Append(t.Context(), withBodies(1, "first", "second")))
		key := slices.Collect(maps.Keys(blobsIn(t, s)))[0]
		for want, damage := range map[string]func() error{
			"event 2: its blob is damaged: it does not match its hash": func() error { return s.blobs.Put(t.Context(), key, []byte("firstforged")) },
			"event 2: its blob is damaged: it is cut short":            func() error { return s.blobs.Put(t.Context(), key, []byte("firstsec")) },
			"event 1: its blob is damaged: it is missing":              func() error { return s.blobs.Delete(t.Context(), key) },
		} {
			must(t, damage())
			if _, _, err := s.Read(t.Context(), shop, 0, everything); !errors.Is(err, ErrDamaged) || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
	})
}

func TestALogInFormatOneIsReadAndExtended(t *testing.T) {
	upgraded, fresh := oldSite(t, "format1.sql").open(t, "a"), open(t)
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
	equal(t, "what it counts for", used(t, upgraded, "acme"), used(t, fresh, "acme"))
}

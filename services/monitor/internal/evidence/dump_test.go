package evidence

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/mod/sumdb/note"
	"google.golang.org/grpc/codes"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
)

var audit = LogName{bundle.PlatformTenant, "audit"}

func exported(t *testing.T, s *Store, log LogName) string {
	t.Helper()
	var file bytes.Buffer
	must(t, archiveOf(s).Export(t.Context(), log, &file))
	return file.String()
}

func dumpOf(t *testing.T, s *Store) []byte {
	t.Helper()
	var dump bytes.Buffer
	must(t, s.Dump(t.Context(), &dump))
	return dump.Bytes()
}

func calls(stream string, first uint64, kinds ...string) Batch {
	b := Batch{Log: audit, Producer: "scheduler/a", Stream: stream, FirstSequence: first}
	for _, kind := range kinds {
		b.Events = append(b.Events, &firebreakv1.Event{Kind: kind})
	}
	return b
}

func TestARotatedKeySignsWhatComesNextAndTheOldOneStillVerifies(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		at := newSite(t)
		a := archiveOf(at.open(t, "a"))
		s, open := a.store, LogName{"acme", "open"}
		a.add(t, "early")
		a.seal(t)
		must(t, s.Append(t.Context(), batch(open, 1, 1)))
		keys, sealed, before := []string{publicKey(t, s)}, checkpointOf(t, s, shop), exported(t, s, shop)
		rotating := s
		if s.Shared() {
			rotating = at.open(t, "b")
		}
		for range 2 {
			key, err := rotating.RotateKey(t.Context())
			must(t, err)
			keys = append(keys, key)
		}
		must(t, s.Append(t.Context(), batch(open, 2, 2)))
		_, verifiers, err := bundle.Lineage(keys[2], nil)
		must(t, err)
		_, err = note.Open([]byte(checkpointOf(t, s, open)), note.VerifierList(verifiers...))
		must(t, err)
		equal(t, "the sealed log's checkpoint", checkpointOf(t, s, shop), sealed)

		stranger := publicKey(t, localSite(t).open(t, "a"))
		for _, file := range []string{exported(t, s, shop), exported(t, s, open)} {
			for _, key := range append(slices.Clone(keys), stranger) {
				if _, err := verify(file, key); (err == nil) == (key == stranger) {
					t.Errorf("with %s: %v", key, err)
				}
			}
		}
		_, err = verify(before, strings.Join(keys, "\n"))
		must(t, err)
		var private int
		must(t, s.db.Reader.QueryRowContext(t.Context(), "SELECT count(sealed) FROM signing_keys").Scan(&private))
		equal(t, "private keys", private, 1)
	})
}

// The dump is of one kind of storage, and is loaded into the other.
func TestADumpRestoresIntoANewClusterAndNeitherLosesAnything(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a := archiveOf(open(t))
		from, long, other := a.store, LogName{"globex", "long"}, sharedSite
		if from.Shared() {
			other = localSite
		}
		first := publicKey(t, from)
		a.add(t, "secret,kept", strings.Repeat("large", 300_000), "after")
		alert := &firebreakv1.Event{Kind: "alert", Detail: &firebreakv1.Event_Alert{Alert: &firebreakv1.AlertDetail{Action: "pause-engagement"}}}
		must(t, from.Record(t.Context(), shop, alert))
		a.seal(t)
		a.add(t, "late")
		_, err := from.RotateKey(t.Context())
		a.redact(t, &request{Containing: []byte("secret")}, 1, "")
		must(t, errors.Join(err, from.Append(t.Context(), batch(long, 1, loadEvents+3)), from.Append(t.Context(), calls("old", 1, "old-1", "old-2")),
			from.SetCursor(t.Context(), shop, SpentCursor, 77), from.Condemn(t.Context(), "gone"),
			from.change(t.Context(), addLetter(shop, &meshv1.DumpedLetter{Id: "waits", Folding: true, Content: []byte("{}")}))))
		dump := dumpOf(t, from)

		to := other(t).open(t, "a")
		own := publicKey(t, to)
		must(t, to.Append(t.Context(), calls("new", 1, "new-1", "new-2")))
		must(t, to.Load(t.Context(), bytes.NewReader(dump)))
		equal(t, "the key in use", publicKey(t, to), publicKey(t, from))
		must(t, errors.Join(to.Append(t.Context(), calls("new", 2, "new-2", "new-3")), to.Append(t.Context(), calls("old", 2, "old-2")),
			to.Append(t.Context(), batch(long, loadEvents, loadEvents+3)), to.Append(t.Context(), batch(LogName{"gone", "shop"}, 1, 1))))
		equal(t, "the audit log", kinds(t, to, audit), "old-1 old-2 new-1 new-2 new-3")
		equal(t, "a purged tenant's bytes", used(t, to, "gone"), 0)
		equal(t, "the bytes", used(t, to, "acme"), used(t, from, "acme"))
		for _, log := range []LogName{shop, long, audit} {
			file := exported(t, to, log)
			for _, key := range []string{first, own} {
				_, err := verify(file, key)
				must(t, err)
			}
			_, got, _ := strings.Cut(file, "\nevent 1 ")
			_, want, _ := strings.Cut(exported(t, from, log), "\nevent 1 ")
			equal(t, fmt.Sprint("whether the records are the same in ", log), got == want, log != audit)
		}
		spent, errSpent := to.Cursor(t.Context(), shop, SpentCursor)
		duties, errDuties := to.Duties(t.Context())
		letters, errLetters := lettersIn(t.Context(), to.db.Reader, "number")
		must(t, errors.Join(errSpent, errDuties, errLetters))
		equal(t, "what was under way", fmt.Sprint(spent, duties[shop], len(letters[shop]), to.Held(shop) != nil), "77 [4] 1 true")

		wantCode(t, to.Load(t.Context(), bytes.NewReader(dump)), codes.FailedPrecondition, "there is evidence of acme/shop already")
		equal(t, "the audit log", kinds(t, to, audit), "old-1 old-2 new-1 new-2 new-3")
		archiveOf(to).redact(t, &request{Containing: []byte("large")}, 1, "")
		archiveOf(to).want(t, "-,kept|-|after|||late|R|R")
	})
}

func TestADumpThatIsBadLeavesNothing(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a, to := archiveOf(localSite(t).open(t, "a")), open(t)
		a.add(t, "some-body")
		must(t, a.store.Append(t.Context(), batch(LogName{"globex", "shop"}, 1, 3)))
		dump, key := string(dumpOf(t, a.store)), publicKey(t, to)
		for bad, want := range map[string]string{
			"":                 "not a dump",
			dump[:len(dump)-1]: "cut short",
			dump + "x":         "does not match its hash",
			strings.Replace(dump, "dump 1", "dump 2", 1):       "format \"2\"",
			strings.Replace(dump, "some-body", "same-body", 1): "damaged at event 1 of acme/shop",
			strings.Replace(dump, "proxy/a", "proxy/b", 1):     "not what its checkpoint signs",
			strings.Replace(dump, "proxy/a/s", "proxy/a/t", 1): "does not match its hash",
			strings.Replace(dump, "globex", "../../", 1):       "cannot be named",
			dumpMagic + " 1\n\xff\xff\xff\xff\x7f":             "a record of more than",
		} {
			wantCode(t, to.Load(t.Context(), strings.NewReader(bad)), codes.InvalidArgument, want)
			logs, err := to.logsWhere(t.Context(), "true")
			if must(t, err); len(logs) > 0 || len(blobsIn(t, to)) > 0 || publicKey(t, to) != key {
				t.Errorf("%s: it has left %v, and %d blobs", want, logs, len(blobsIn(t, to)))
			}
		}
		must(t, to.Condemn(t.Context(), "globex"))
		wantCode(t, to.Load(t.Context(), strings.NewReader(dump)), codes.FailedPrecondition, "purged here")
		wantBlobs(t, to, "")
	})
}

func TestADumpIsOfOneMoment(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		a := archiveOf(open(t))
		a.add(t, strings.Repeat("long", 100_000))
		a.add(t, "secret")
		var dump bytes.Buffer
		during := func(do func()) error {
			return a.store.Dump(t.Context(), io.MultiWriter(&dump, writerFunc(func([]byte) {
				do()
				do = func() {}
			})))
		}
		must(t, during(func() {
			a.add(t, "later")
			must(t, a.Expire(t.Context(), shop, time.Second, time.Now()))
		}))
		to := localSite(t).open(t, "a")
		must(t, to.Load(t.Context(), &dump))
		equal(t, "its events", kinds(t, to, shop), "1 1")
		wantCode(t, during(func() { a.redact(t, &request{Events: events(2)}, 1, "") }), codes.Aborted, "dump again")
		must(t, a.Expire(t.Context(), shop, time.Second, time.Now()))
		wantBlobs(t, a.store, "")
	})
}

// Format 3 had blobs with no nonces, and the outbox and the reviewer's account in files of their own.
func TestTheFilesOfFormatThreeAreTakenIn(t *testing.T) {
	at := oldSite(t, "format1.sql")
	at.write(t, "evidence.db", migrations[1].SQLite+migrations[2].SQLite+"DELETE FROM bodies; UPDATE events SET places = x'01000303000305' WHERE id = 1; PRAGMA user_version = 3")
	must(t, at.blobs.Put(t.Context(), "acme/shop/1.blob", []byte("oldolder")))
	at.write(t, "reviewer.db", "CREATE TABLE spent (tenant, engagement, tokens); INSERT INTO spent VALUES ('acme', 'shop', 77); PRAGMA user_version = 1")
	at.write(t, "webhooks.db", "CREATE TABLE logs (tenant, engagement, copied); INSERT INTO logs VALUES ('acme', 'shop', 2); CREATE TABLE messages ("+letterColumns+
		"); INSERT INTO messages VALUES ('acme', 'shop', 'waits', 'hook', 'alert', 1, 3, 4, 5, x'7b7d'); PRAGMA user_version = 1")
	a := archiveOf(at.open(t, "a"))
	spent, errSpent := a.store.Cursor(t.Context(), shop, SpentCursor)
	copied, errCopied := a.store.Cursor(t.Context(), shop, CopiedCursor)
	letters, errLetters := lettersIn(t.Context(), a.store.db.Reader, "number")
	must(t, errors.Join(errSpent, errCopied, errLetters))
	equal(t, "what they had", fmt.Sprint(spent, copied, letters[shop][0].GetAttempts()), "77 2 3")
	if _, err := os.Stat(filepath.Join(at.place.Dir, "webhooks.db")); err == nil {
		t.Error("the old outbox is still there, where no purge looks")
	}
	wantBodies(t, a.store, shop, "old,,older|")
	a.redact(t, &request{Events: events(1)}, 2, "")
	wantBlobs(t, a.store, "")
}

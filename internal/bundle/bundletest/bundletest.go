// Package bundletest makes bundles of made-up events, for tests of what no monitor would export, and of
// what reads bundles.
package bundletest

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"testing"
	"time"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// Make returns a bundle of acme/shop, and its key. It numbers the events. A body that is marked as
// removed is said to be so by the last event of all.
func Make(t testing.TB, events, late []*firebreakv1.Event) (file []byte, key string) {
	t.Helper()
	signer := NewKey(t)
	return MakeOf(t, "acme/shop", signer, events, late), signer.Public
}

// NewKey returns one that no other has handed over to.
func NewKey(t testing.TB) bundle.Key {
	t.Helper()
	private, public, err := note.GenerateKey(rand.Reader, "firebreak")
	testenv.Check(t, err)
	signer, err := note.NewSigner(private)
	testenv.Check(t, err)
	return bundle.Key{Signer: signer, Public: public}
}

// MakeOf is Make for any log and key.
func MakeOf(t testing.TB, name string, key bundle.Key, events, late []*firebreakv1.Event) []byte {
	t.Helper()
	last := bundle.Ref{ID: uint64(len(events))}
	if len(late) > 0 {
		last = bundle.Ref{Late: true, ID: uint64(len(late))}
	}
	var out bytes.Buffer
	testenv.Check(t, bundle.Write(&out, key, time.Now(), logOf(t, key, name, events, last), logOf(t, key, name+"/late", late, last)))
	return out.Bytes()
}

func logOf(t testing.TB, signer note.Signer, name string, events []*firebreakv1.Event, redaction bundle.Ref) bundle.Log {
	var entries []bundle.Entry
	var stored []tlog.Hash
	read := tlog.HashReaderFunc(func(indexes []int64) (hashes []tlog.Hash, _ error) {
		for _, i := range indexes {
			hashes = append(hashes, stored[i])
		}
		return hashes, nil
	})
	for i, e := range events {
		e = proto.CloneOf(e)
		e.Id = uint64(i) + 1
		var entry bundle.Entry
		for _, body := range e.GetBodies() {
			content := bundle.Content{Data: body.GetData()}
			if body.GetRemoved() {
				content.Removed = redaction
			}
			entry.Bodies = append(entry.Bodies, content)
			body.DataSha256, body.Data, body.Removed = fmt.Sprintf("%x", sha256.Sum256(body.GetData())), nil, false
		}
		var err error
		entry.Leaf, err = proto.Marshal(e)
		testenv.Check(t, err)
		hashes, err := tlog.StoredHashes(int64(i), entry.Leaf, read)
		testenv.Check(t, err)
		entries, stored = append(entries, entry), append(stored, hashes...)
	}
	root, err := tlog.TreeHash(int64(len(events)), read)
	testenv.Check(t, err)
	checkpoint, err := note.Sign(&note.Note{Text: fmt.Sprintf("firebreak/%s\n%d\n%s\n", name, len(events), root)}, signer)
	testenv.Check(t, err)
	return bundle.Log{
		Checkpoint: string(checkpoint), Hashes: read,
		Leaf: func(id uint64) ([]byte, error) { return entries[id-1].Leaf, nil },
		Entries: func(yield func(bundle.Entry, error) bool) {
			for _, entry := range entries {
				if !yield(entry, nil) {
					return
				}
			}
		},
	}
}

package bundle

import (
	"bufio"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"iter"
	"math/bits"
	"slices"
	"time"

	"golang.org/x/mod/sumdb/tlog"
)

// A Log is one of an engagement's two, as it is stored.
type Log struct {
	Checkpoint string
	// Entries yields at least as many as the checkpoint has, in order.
	Entries iter.Seq2[Entry, error]
	Hashes  tlog.HashReader
	// Leaf returns that of an event.
	Leaf func(id uint64) ([]byte, error)
}

// An Entry is an event's exact leaf, and one Content for each of its bodies.
type Entry struct {
	Leaf   []byte
	Bodies []Content
}

// A Content is a body's data, or else the redaction that removed it.
type Content struct {
	Data    []byte
	Removed Ref
}

// A Ref names an event. The zero Ref names none.
type Ref struct {
	Late bool
	ID   uint64
}

func (r Ref) String() string {
	if r.Late {
		return fmt.Sprint("late event ", r.ID)
	}
	return fmt.Sprint("event ", r.ID)
}

// ErrChanged means that a body was removed by a redaction that the checkpoints do not have yet.
var ErrChanged = errors.New("bodies were redacted during the export; export again")

type writer struct {
	out   *bufio.Writer
	logs  map[bool]Log
	heads map[bool]Head
	// cover is the redaction that was written last.
	cover Ref
}

// Write streams a bundle.
func Write(to io.Writer, key Key, now time.Time, log, late Log) error {
	encode := base64.StdEncoding.EncodeToString
	version := plainFormat
	if len(key.Handovers) > 0 {
		version = format
	}
	header := fmt.Appendf(nil, "%s %s\nkey %s\n", magic, version, key.Public)
	for _, h := range key.Handovers {
		header = fmt.Appendf(header, "handover %s %s %s\n", h.From, h.To, encode(h.Signature))
	}
	header = fmt.Appendf(header, "exported %s\ncheckpoint %s\nlate-checkpoint %s\n",
		now.UTC().Format(time.RFC3339), encode([]byte(log.Checkpoint)), encode([]byte(late.Checkpoint)))
	signature, err := key.Sign(header)
	if err != nil {
		return err
	}
	w := &writer{out: bufio.NewWriterSize(to, 256<<10), logs: map[bool]Log{false: log, true: late}, heads: map[bool]Head{}}
	for isLate, l := range w.logs {
		if w.heads[isLate], err = ParseHead(l.Checkpoint); err != nil {
			return err
		}
	}
	if err := w.line(string(header)+"signature", signature); err != nil {
		return err
	}
	for _, isLate := range []bool{false, true} {
		if err := w.log(isLate); err != nil {
			return err
		}
	}
	return w.out.Flush()
}

func (w *writer) line(start string, fields ...[]byte) error {
	line := append(w.out.AvailableBuffer(), start...)
	for _, field := range fields {
		line = base64.StdEncoding.AppendEncode(append(line, ' '), field)
	}
	_, err := w.out.Write(append(line, '\n'))
	return err
}

func (w *writer) log(late bool) error {
	rest := walkOf(w.heads[late])
	if len(rest) == 0 {
		return nil
	}
	for entry, err := range w.logs[late].Entries {
		if err != nil {
			return err
		}
		whole, halves := rest.step()
		fields := [][]byte{entry.Leaf}
		for _, half := range slices.Backward(halves) {
			hash, err := hashOf(half, w.logs[late].Hashes)
			if err != nil {
				return err
			}
			fields = append(fields, hash[:])
		}
		if err := w.line(fmt.Sprint(logWords[late], " ", whole.lo+1), fields...); err != nil {
			return err
		}
		for _, body := range entry.Bodies {
			if err := w.body(body); err != nil {
				return err
			}
		}
		if len(rest) == 0 {
			return nil
		}
	}
	return fmt.Errorf("%s is not stored", Ref{late, uint64(rest[len(rest)-1].lo) + 1})
}

// hashOf joins the complete subtrees that one is made of.
func hashOf(t subtree, stored tlog.HashReader) (hash tlog.Hash, err error) {
	var indexes []int64
	for lo := t.lo; lo < t.hi; {
		level := bits.Len64(uint64(t.hi-lo)) - 1
		indexes, lo = append(indexes, tlog.StoredHashIndex(level, lo>>level)), lo+1<<level
	}
	hashes, err := stored.ReadHashes(indexes)
	if err != nil {
		return hash, err
	}
	hash = hashes[len(hashes)-1]
	for _, left := range slices.Backward(hashes[:len(hashes)-1]) {
		hash = tlog.NodeHash(left, hash)
	}
	return hash, nil
}

func (w *writer) body(body Content) error {
	by := body.Removed
	switch {
	case by == Ref{}:
		return w.line("body", body.Data)
	case by == w.cover:
		return w.line("removed")
	case by.ID > uint64(w.heads[by.Late].Size):
		return ErrChanged
	}
	leaf, err := w.logs[by.Late].Leaf(by.ID)
	if err != nil {
		return err
	}
	proof, err := tlog.ProveRecord(w.heads[by.Late].Size, int64(by.ID)-1, w.logs[by.Late].Hashes)
	if err != nil {
		return err
	}
	fields := [][]byte{leaf}
	for _, hash := range proof {
		fields = append(fields, hash[:])
	}
	w.cover = by
	return w.line(fmt.Sprint("removed ", logWords[by.Late], " ", by.ID), fields...)
}

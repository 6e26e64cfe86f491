package evidence

import (
	"encoding/binary"
	"errors"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
)

// A layout is where an event's bodies are. It is stored as varints: the blob's first event, with nonceMark if its nonce
// follows, and then each body's offset and length. One that was removed has no length, and for its offset removedMark and its redaction.
type layout struct {
	blob   blobID
	places []place
}

type place struct {
	offset, length uint64
	removed        bundle.Ref
}

const (
	removedMark = 1 << 63
	lateMark    = 1 << 62
	nonceMark   = 1 << 55
)

var errLayout = errors.New("its places are damaged")

func (l layout) encode() []byte {
	out := binary.AppendUvarint(binary.AppendUvarint(make([]byte, 0, 20+8*len(l.places)), l.blob.first|nonceMark), l.blob.nonce)
	for _, p := range l.places {
		if p.removed.ID != 0 {
			if p.offset, p.length = removedMark|p.removed.ID, 0; p.removed.Late {
				p.offset |= lateMark
			}
		}
		out = binary.AppendUvarint(binary.AppendUvarint(out, p.offset), p.length)
	}
	return out
}

func decodeLayout(stored []byte) (l layout, err error) {
	next := func() uint64 {
		n, size := binary.Uvarint(stored)
		if stored = stored[max(size, 0):]; size <= 0 {
			err = errLayout
		}
		return n
	}
	if l.blob.first = next(); l.blob.first&nonceMark != 0 {
		l.blob = blobID{l.blob.first &^ nonceMark, next()}
	}
	for err == nil && len(stored) > 0 {
		p := place{offset: next(), length: next()}
		if p.offset&removedMark != 0 {
			p = place{removed: bundle.Ref{Late: p.offset&lateMark != 0, ID: p.offset &^ (removedMark | lateMark)}}
		}
		l.places = append(l.places, p)
	}
	return l, err
}

// size is that of the data that its bodies still have.
func (l layout) size() (size int64) {
	for _, p := range l.places {
		size += int64(p.length)
	}
	return size
}

// layoutOf returns one with a place for each of an event's bodies.
func layoutOf(e *firebreakv1.Event, stored []byte) (layout, error) {
	if len(e.GetBodies()) == 0 {
		return layout{}, nil
	}
	l, err := decodeLayout(stored)
	if err == nil && len(l.places) != len(e.GetBodies()) {
		err = errLayout
	}
	return l, err
}

// markRemoved is for an event that is read without its data. Whoever reads that is told of a damaged layout.
func markRemoved(e *firebreakv1.Event, stored []byte) {
	if at, err := layoutOf(e, stored); err == nil {
		for i, p := range at.places {
			e.Bodies[i].Removed = p.removed.ID != 0
		}
	}
}

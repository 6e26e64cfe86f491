package packet

import (
	"bytes"
	"cmp"
	"net/netip"
	"slices"
	"time"
)

const (
	maxPartial      = 64
	maxPieces       = 256
	maxPayload      = 65535 - 20
	partialLifetime = 30 * time.Second
)

// A Reassembler joins fragments, so that only whole packets are judged and relayed. It holds at
// most 64 packets of 64 KiB. The zero Reassembler is ready to use, by one goroutine.
type Reassembler struct{ partial []*partial }

type partialKey struct {
	src, dst netip.Addr
	protocol uint8
	id       uint32
}

type partial struct {
	key    partialKey
	began  time.Time
	pieces []IP
	bytes  int
}

// Add takes a fragment, and returns the whole packet if this one completed it. Fragments that
// overlap could be read two ways, and are an error.
func (r *Reassembler) Add(p IP, now time.Time) (whole IP, done bool, err error) {
	r.partial = slices.DeleteFunc(r.partial, func(x *partial) bool { return now.Sub(x.began) > partialLifetime })
	key := partialKey{p.Src, p.Dst, p.Protocol, p.fragment.id}
	i := slices.IndexFunc(r.partial, func(x *partial) bool { return x.key == key })
	if i < 0 {
		if len(r.partial) == maxPartial {
			r.partial = slices.Delete(r.partial, 0, 1)
		}
		i, r.partial = len(r.partial), append(r.partial, &partial{key: key, began: now})
	}
	whole, done, err = r.partial[i].add(p)
	if done || err != nil {
		r.partial = slices.Delete(r.partial, i, i+1)
	}
	return whole, done, err
}

func (x *partial) add(p IP) (whole IP, done bool, err error) {
	x.bytes += len(p.Payload)
	if len(x.pieces) == maxPieces || x.bytes > maxPayload || p.fragment.offset+len(p.Payload) > maxPayload {
		return IP{}, false, ErrMalformed
	}
	x.pieces = append(x.pieces, p.Clone())
	slices.SortFunc(x.pieces, func(a, b IP) int { return cmp.Compare(a.fragment.offset, b.fragment.offset) })

	end, holes := 0, false
	for i, piece := range x.pieces {
		if piece.fragment.offset < end || (!piece.fragment.more && i < len(x.pieces)-1) {
			return IP{}, false, ErrMalformed
		}
		holes = holes || piece.fragment.offset > end
		end = piece.fragment.offset + len(piece.Payload)
	}
	if holes || x.pieces[len(x.pieces)-1].fragment.more {
		return IP{}, false, nil
	}
	var payload bytes.Buffer
	for _, piece := range x.pieces {
		payload.Write(piece.Payload)
	}
	whole = x.pieces[0]
	whole.Payload, whole.fragment = payload.Bytes(), fragment{}
	return whole, true, nil
}

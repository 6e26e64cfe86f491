package scrub

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"
)

const (
	gramSize   = 4
	maxStep    = 16
	filterBits = 18
	// So many short anchors are searched for one by one sooner than the step is cut for them.
	fewShort = 4
)

// An index finds patterns. It does not change once made.
//
// It looks at four bytes in every step. The step is so short that one look falls wholly inside any
// anchor, and most looks end at the filter.
type index struct {
	step   int
	filter [1 << filterBits / 64]uint64
	grams  map[uint32][]place
	// short are the patterns whose anchors are not in grams.
	short []*pattern

	// reach is the most bytes that a pattern can span, and kinds are those that it can hold.
	reach int
	kinds kind
}

// A place is where a gram is in a pattern's anchor.
type place struct {
	*pattern
	offset int
}

// A kind is a class of bytes. What a stream holds back depends on a secret's length and kinds alone.
// If it depended on what the secret starts with, an echo service would give that away byte by byte.
type kind uint8

const (
	token kind = 1 << iota // All that the encodings write.
	punctuation
	space
	newline
	other
)

var kindOf = func() (kinds [256]kind) {
	for i := range kinds {
		switch c := byte(i); {
		case isPlain(c) || strings.IndexByte(`+/-_=.~%\&#;`, c) >= 0:
			kinds[i] = token
		case c == ' ':
			kinds[i] = space
		case c == '\n' || c == '\r':
			kinds[i] = newline
		case c > ' ' && c < 0x7f:
			kinds[i] = punctuation
		default:
			kinds[i] = other
		}
	}
	return kinds
}()

func newIndex(secrets []string, patterns []*pattern) *index {
	x := &index{step: maxStep, grams: map[uint32][]place{}}
	for _, secret := range secrets {
		x.reach = max(x.reach, expansion*(len(secret)+1))
		for i := range len(secret) {
			x.kinds |= token | kindOf[secret[i]]
		}
	}
	shortest := 2 * gramSize
	if short := slices.DeleteFunc(slices.Clone(patterns), func(p *pattern) bool { return len(p.anchor) >= shortest }); len(short) > fewShort {
		shortest = gramSize
	}
	for _, p := range patterns {
		if len(p.anchor) >= shortest {
			x.step = min(x.step, len(p.anchor)-gramSize+1)
		}
	}
	for _, p := range patterns {
		if len(p.anchor) < shortest {
			x.short = append(x.short, p)
			continue
		}
		// From its end, since tokens of one issuer start alike.
		for i := range x.step {
			offset := len(p.anchor) - gramSize - i
			gram := binary.LittleEndian.Uint32([]byte(p.anchor[offset:][:gramSize]))
			x.filter[slot(gram)/64] |= 1 << (slot(gram) % 64)
			x.grams[gram] = append(x.grams[gram], place{p, offset})
		}
	}
	return x
}

func slot(gram uint32) uint32 { return gram * 0x9e3779b1 >> (32 - filterBits) }

// find reports each stretch of data that spells a secret, in no order. They may overlap.
func (x *index) find(data []byte, found func(start, end int)) {
	if x.reach == 0 {
		return
	}
	for i := x.next(data, 0); i >= 0; i = x.next(data, i+x.step) {
		for _, p := range x.grams[binary.LittleEndian.Uint32(data[i:])] {
			p.match(data, i-p.offset, found)
		}
	}
	for _, p := range x.short {
		for i := 0; i < len(data); i++ {
			skip := bytes.Index(data[i:], []byte(p.anchor))
			if skip < 0 {
				break
			}
			i += skip
			p.match(data, i, found)
		}
	}
}

// next returns the first look from i on that passes the filter, or -1.
func (x *index) next(data []byte, i int) int {
	for step := x.step; i+gramSize <= len(data); i += step {
		if n := slot(binary.LittleEndian.Uint32(data[i : i+gramSize])); x.filter[n/64]&(1<<(n%64)) != 0 {
			return i
		}
	}
	return -1
}

// unfinished returns how many bytes at the end of data could be the start of a secret, for all that their kinds tell.
func (x *index) unfinished(data []byte, ignored kind) int {
	n, kinds := 0, x.kinds&^ignored
	for n < min(len(data), x.reach) && kindOf[data[len(data)-1-n]]&kinds != 0 {
		n++
	}
	return n
}

package spool

import (
	"crypto/sha256"
	"encoding/hex"
	"hash"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A Body hashes all that is written to it and keeps the start, for an event. It is not safe for
// concurrent use.
type Body struct {
	name string
	keep int
	data []byte
	size uint64
	hash hash.Hash
}

// NewBody keeps up to keep bytes.
func NewBody(name string, keep int) *Body { return &Body{name: name, keep: keep, hash: sha256.New()} }

func (b *Body) Write(p []byte) (int, error) {
	b.data = append(b.data, p[:min(len(p), b.keep-len(b.data))]...)
	b.size += uint64(len(p))
	return b.hash.Write(p)
}

// Proto returns the body as it is now.
func (b *Body) Proto() *firebreakv1.Body {
	return &firebreakv1.Body{Name: b.name, Size: b.size, Sha256: hex.EncodeToString(b.hash.Sum(nil)), Data: b.data}
}

// BodyOf returns the body of data that is all in hand, keeping up to keep bytes.
func BodyOf(name string, data []byte, keep int) *firebreakv1.Body {
	sum := sha256.Sum256(data)
	return &firebreakv1.Body{Name: name, Size: uint64(len(data)), Sha256: hex.EncodeToString(sum[:]), Data: append([]byte(nil), data[:min(len(data), keep)]...)}
}

// Package scrub takes secrets out of what a guest or the evidence is given. Each byte that spells a
// secret becomes a "*", so lengths and framing hold.
//
// A Scrubber is safe for concurrent use, and a nil one changes nothing. Its readers are not safe for that.
package scrub

import (
	"bytes"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"
)

// MinLength is that of the shortest value that is scrubbed.
const MinLength = 4

// A Scrubber knows some secrets. The zero Scrubber knows none yet.
type Scrubber struct {
	index atomic.Pointer[index]

	mu       sync.Mutex
	patterns map[string][]*pattern // By secret.
}

// Add has secrets scrubbed from now on, in streams that are already open too.
func (s *Scrubber) Add(secrets ...string) {
	s.change(func() {
		for _, secret := range secrets {
			if len(secret) >= MinLength && s.patterns[secret] == nil {
				s.patterns[secret] = patternsOf(secret)
			}
		}
	})
}

// Forget undoes Add.
func (s *Scrubber) Forget(secrets ...string) {
	s.change(func() {
		for _, secret := range secrets {
			delete(s.patterns, secret)
		}
	})
}

func (s *Scrubber) change(edit func()) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.patterns == nil {
		s.patterns = map[string][]*pattern{}
	}
	before := len(s.patterns)
	if edit(); len(s.patterns) != before {
		s.index.Store(newIndex(slices.Collect(maps.Keys(s.patterns)), slices.Concat(slices.Collect(maps.Values(s.patterns))...)))
	}
}

var noSecrets = newIndex(nil, nil)

func (s *Scrubber) current() *index {
	if s != nil {
		if x := s.index.Load(); x != nil {
			return x
		}
	}
	return noSecrets
}

// Bytes returns data itself if it holds no secret, and otherwise a scrubbed copy.
func (s *Scrubber) Bytes(data []byte) []byte {
	if scrubbed := s.scrubbed(data); scrubbed != nil {
		return scrubbed
	}
	return data
}

// String is Bytes for text.
func (s *Scrubber) String(text string) string {
	// It is only read, and this is called for each header.
	if scrubbed := s.scrubbed(unsafe.Slice(unsafe.StringData(text), len(text))); scrubbed != nil {
		return string(scrubbed)
	}
	return text
}

// scrubbed returns nil if data holds no secret.
func (s *Scrubber) scrubbed(data []byte) (changed []byte) {
	s.current().find(data, func(start, end int) {
		if changed == nil {
			changed = bytes.Clone(data)
		}
		blank(changed[start:end])
	})
	return changed
}

func blank(data []byte) {
	for i := range data {
		data[i] = '*'
	}
}

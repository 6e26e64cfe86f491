package bundle

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/mod/sumdb/note"
)

// MaxHandovers bounds the keys that came before a bundle's.
const MaxHandovers = 256

// A Key signs bundles.
type Key struct {
	note.Signer
	Public string
	// Handovers lead to it from each earlier key.
	Handovers []Handover
}

// A Handover is one public key's word that another has taken its place.
type Handover struct {
	From, To  string
	Signature []byte
}

// text starts unlike a checkpoint or a header, which the same key signs.
func (h Handover) text() []byte {
	return fmt.Appendf(nil, "firebreak-handover\n%s\n%s\n", h.From, h.To)
}

// HandOver names the key's successor.
func (k Key) HandOver(to string) (h Handover, err error) {
	h = Handover{From: k.Public, To: to}
	h.Signature, err = k.Sign(h.text())
	return h, err
}

// Lineage returns a key, and then those that lead to it. It fails unless each hand-over is signed, and is on such a way.
func Lineage(key string, handovers []Handover) (keys []string, verifiers []note.Verifier, err error) {
	verifier, err := note.NewVerifier(key)
	if err != nil {
		return nil, nil, errors.New("its key cannot be read")
	}
	keys, verifiers = []string{key}, []note.Verifier{verifier}
	for i := 0; i < len(keys); i++ {
		for _, h := range handovers {
			if h.To != keys[i] || slices.Contains(keys, h.From) {
				continue
			}
			if verifier, err = note.NewVerifier(h.From); err != nil || !verifier.Verify(h.text(), h.Signature) {
				return nil, nil, fmt.Errorf("the key %.200q has not signed its hand-over", h.From)
			}
			keys, verifiers = append(keys, h.From), append(verifiers, verifier)
		}
	}
	if len(keys) != len(handovers)+1 {
		return nil, nil, errors.New("it has a hand-over that does not lead to its key")
	}
	return keys, verifiers, nil
}

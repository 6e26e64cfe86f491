package timeline

import (
	"strconv"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

// A token is a hash that stands for a fact about an event. It starts from the log's name, so that no log's
// lists are lengthened by another's. Two facts may share one, since every event that is found is checked.
// The index stores tokens, so a change to how they are made needs a new format.
type token uint64

// with is FNV-1a, which can go on from where it stopped.
func (t token) with(texts ...string) token {
	const prime = 1099511628211
	for _, text := range texts {
		for i := range len(text) {
			t = (t ^ token(text[i])) * prime
		}
		t = (t ^ 0xff) * prime
	}
	return t
}

func (t token) append(to []byte) []byte {
	return strconv.AppendUint(to, uint64(t^t>>40)&(1<<40-1), 32)
}

func logToken(log evidence.LogName) token {
	return token(14695981039346656037).with(log.Tenant, log.Engagement)
}

// facets are what the filters other than a search look at. One that is empty stands for any.
type facets struct{ sandbox, kind, verdict, channel string }

// token is of all four at once, since a block that has each of them may have no event with both.
func (f facets) token(log token) token {
	return log.with("facets", f.sandbox, f.kind, f.verdict, f.channel)
}

// wordTokens shows visit a token for each word of a text, and for each pair of neighbours. Without the pairs,
// a search for an address would find every block of a scan.
func wordTokens(log token, text string, visit func(token)) {
	var last token
	for word := range words(text) {
		if last != 0 {
			visit(last.with(word))
		}
		last = log.with(word)
		visit(last)
	}
}

// A block gathers the tokens of its events. Most of what they have is repeated, and is looked at once.
type block struct {
	log    token
	facets map[facets]bool
	texts  map[string]bool
	tokens map[token]bool
}

func newBlock(log evidence.LogName) *block {
	return &block{logToken(log), map[facets]bool{}, map[string]bool{}, map[token]bool{}}
}

func (b *block) add(e *firebreakv1.Event) {
	b.facets[facets{e.GetSandbox(), e.GetKind(), e.GetVerdict(), e.GetChannel()}] = true
	texts(e, func(text string) {
		if text != "" {
			b.texts[text] = true
		}
	})
}

// take returns the block's entry, and starts the next block.
func (b *block) take() string {
	add := func(t token) { b.tokens[t] = true }
	for text := range b.texts {
		wordTokens(b.log, text, add)
	}
	for f := range b.facets {
		for _, sandbox := range []string{"", f.sandbox} {
			for _, verdict := range []string{"", f.verdict} {
				for _, channel := range []string{"", f.channel} {
					add(facets{sandbox, "", verdict, channel}.token(b.log))
					for kind := range kinds(f.kind) {
						add(facets{sandbox, kind, verdict, channel}.token(b.log))
					}
				}
			}
		}
	}
	var entry []byte
	for t := range b.tokens {
		entry = append(t.append(entry), ' ')
	}
	clear(b.facets)
	clear(b.texts)
	clear(b.tokens)
	return string(entry)
}

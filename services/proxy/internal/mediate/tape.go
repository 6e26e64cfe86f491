package mediate

import (
	"slices"
	"sync"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/scrub"
	"github.com/firebreak-dev/firebreak/internal/spool"
)

// maxKept is how much of each body goes into the evidence, beside the hash of all of it.
const maxKept = 64 << 10

const largeBody = 1 << 20

// A tape is a body on its way into the evidence. It is safe for concurrent use.
type tape struct {
	mu    sync.Mutex
	body  *spool.Body
	bytes int
	// A large body is hashed from a copy, while its next piece is relayed.
	copied  []byte
	hashing sync.WaitGroup
}

func (t *tape) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.body == nil {
		t.body = spool.NewBody("", maxKept)
	}
	t.hashing.Wait()
	if t.bytes += len(p); t.bytes < largeBody || len(p) < bufferSize/4 {
		return t.body.Write(p)
	}
	t.copied = append(t.copied[:0], p...)
	t.hashing.Go(func() { _, _ = t.body.Write(t.copied) })
	return len(p), nil
}

func (t *tape) size() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.bytes
}

// proto returns nil if it is empty.
func (t *tape) proto(name string) *firebreakv1.Body {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.bytes == 0 {
		return nil
	}
	t.hashing.Wait()
	body := t.body.Proto()
	body.Name = name
	return body
}

// scrubBody takes out of what a guest sent any secret that it had learnt.
func scrubBody(body *firebreakv1.Body, scrubber *scrub.Scrubber) *firebreakv1.Body {
	if body == nil || scrubber == nil {
		return body
	}
	if body.Data = scrubber.Bytes(body.GetData()); body.GetSize() <= maxKept {
		return spool.BodyOf(body.GetName(), body.GetData(), maxKept)
	}
	return body
}

func textBody(name, content string) *firebreakv1.Body {
	if content == "" {
		return nil
	}
	return spool.BodyOf(name, []byte(content), maxKept)
}

func appendBodies(bodies []*firebreakv1.Body, more ...*firebreakv1.Body) []*firebreakv1.Body {
	return append(bodies, slices.DeleteFunc(more, func(b *firebreakv1.Body) bool { return b == nil })...)
}

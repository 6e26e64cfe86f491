package mediate

import (
	"slices"
	"sync"

	"golang.org/x/sync/semaphore"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/scrub"
	"github.com/firebreak-dev/firebreak/internal/spool"
)

// maxKept is how much of each body goes into the evidence, beside the hash of all of it.
const maxKept = 64 << 10

// Beyond largeBody, a body is hashed from copies while its next pieces are relayed. copies bounds those of all bodies together.
const largeBody = 1 << 20

var copies = semaphore.NewWeighted(32)

// A tape is a body on its way into the evidence. It is safe for concurrent use.
type tape struct {
	mu    sync.Mutex
	body  *spool.Body
	bytes int
	// hashed, if not nil, is closed once body has all the bytes.
	hashed chan struct{}
}

func (t *tape) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.body == nil {
		t.body = spool.NewBody("", maxKept)
	}
	if t.bytes += len(p); t.bytes < largeBody || len(p) > bufferSize || !copies.TryAcquire(1) {
		awaitHash(t.hashed)
		return t.body.Write(p)
	}
	buffer, _ := buffers.Get().(*[bufferSize]byte)
	piece, before, hashed := buffer[:copy(buffer[:], p)], t.hashed, make(chan struct{})
	t.hashed = hashed
	go func() {
		awaitHash(before)
		_, _ = t.body.Write(piece)
		buffers.Put(buffer)
		copies.Release(1)
		close(hashed)
	}()
	return len(p), nil
}

func awaitHash(hashed <-chan struct{}) {
	if hashed != nil {
		<-hashed
	}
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
	awaitHash(t.hashed)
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

package board

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// The roles of the authors that are not people.
const roleSandbox, roleAgent = "sandbox", "agent"

// isPerson reports whether an author supervises the test, and so must be heard during a flood.
func isPerson(author *firebreakv1.BoardAuthor) bool {
	return author.GetRole() != roleSandbox && author.GetRole() != roleAgent
}

// A refusal is a quota's. Its text is one of a few, so that refusals can be counted together.
type refusal struct{ quota, text string }

func (r *refusal) Error() string { return r.text }

// GRPCStatus gives it its code.
func (r *refusal) GRPCStatus() *status.Status { return status.New(codes.ResourceExhausted, r.text) }

// count adds an error to the evidence, if it is a refusal.
func (b *board) count(author *firebreakv1.BoardAuthor, err error) {
	if r, ok := errors.AsType[*refusal](err); ok {
		e := b.event("board.refused", author, &firebreakv1.BoardDetail{Quota: r.quota})
		e.Verdict, e.Reason = "shed", r.text
		b.Count(e)
	}
}

// usage is what a board has, or may have.
type usage struct{ messages, bytes, topics int64 }

// roomFor gives people a tenth more, so that they can post to a board that agents have filled.
func roomFor(author *firebreakv1.BoardAuthor, q service.BoardQuotas) usage {
	room := usage{q.Messages, q.MiB << 20, q.Topics}
	if isPerson(author) {
		room = usage{room.messages + room.messages/10 + 1, room.bytes + room.bytes/10, room.topics + room.topics/10 + 1}
	}
	return room
}

func (u usage) within(room usage) error {
	switch {
	case u.messages > room.messages:
		return &refusal{"messages", fmt.Sprintf("the board is full: its quota is %d messages", room.messages)}
	case u.bytes > room.bytes:
		return &refusal{"bytes", fmt.Sprintf("the board has no room for this message: its quota is %d MiB", room.bytes>>20)}
	case u.topics > room.topics:
		return &refusal{"topics", fmt.Sprintf("the board has its quota of %d topics; post to one of them", room.topics)}
	}
	return nil
}

// A pace is a board's rate of messages, of which no author gets more than a quarter. Each allows a second's worth at once.
type pace struct {
	mu      sync.Mutex
	all     *rate.Limiter
	authors map[string]*rate.Limiter
	swept   time.Time
}

func newPace(perSecond int) *pace {
	return &pace{all: rate.NewLimiter(rate.Limit(perSecond), perSecond), authors: map[string]*rate.Limiter{}}
}

func (p *pace) admit(author *firebreakv1.BoardAuthor, now time.Time) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	share := shareOf(p.all.Burst())
	if now.Sub(p.swept) > time.Second {
		maps.DeleteFunc(p.authors, func(_ string, l *rate.Limiter) bool { return l.TokensAt(now) >= float64(share) })
		p.swept = now
	}
	own := p.authors[nameOf(author)]
	if own == nil {
		own = rate.NewLimiter(rate.Limit(share), share)
		p.authors[nameOf(author)] = own
	}
	switch {
	case own.TokensAt(now) < 1:
		return authorTooFast(share)
	case !isPerson(author) && !p.all.AllowN(now, 1):
		return boardTooFast(p.all.Burst())
	}
	own.AllowN(now, 1)
	return nil
}

func shareOf(perSecond int) int { return max(perSecond/4, 1) }

func authorTooFast(share int) error {
	return &refusal{"rate", fmt.Sprintf("one author's quota is %d messages a second; slow down", share)}
}

func boardTooFast(perSecond int) error {
	return &refusal{"rate", fmt.Sprintf("the board's quota is %d messages a second; slow down", perSecond)}
}

// keepPace is admit for all the listeners together.
func (s store) keepPace(ctx context.Context, tx *sql.Tx, key standing.Key, author *firebreakv1.BoardAuthor, perSecond int) error {
	share := shareOf(perSecond)
	if admitted, err := s.db.Admit(ctx, tx, key, "author/"+nameOf(author), share, share); !admitted {
		return cmp.Or(err, authorTooFast(share))
	}
	if isPerson(author) {
		return nil
	}
	if admitted, err := s.db.Admit(ctx, tx, key, "board", perSecond, perSecond); !admitted {
		return cmp.Or(err, boardTooFast(perSecond))
	}
	return nil
}

const (
	// maxRequests bounds those that are under way, since one connection can carry many.
	maxRequests = 1024
	// maxInFlight bounds what a board's sandboxes are sending and being sent, however slow they are.
	maxInFlight = 64 << 20
	// smallBytes do not count, so that no sandbox can keep the others from short notes.
	smallBytes = 16 << 10
)

var errRequests = &refusal{"requests", fmt.Sprintf("the board has its quota of %d requests under way; try again", maxRequests)}

var errInFlight = &refusal{"transfers", fmt.Sprintf("the board has its quota of %d MiB on its way in and out; try again", maxInFlight>>20)}

// reserve makes room for a body that is held in memory until release is called.
func (b *board) reserve(size int64) (release func(), err error) {
	if size <= smallBytes {
		return func() {}, nil
	}
	if !b.inFlight.TryAcquire(size) {
		return nil, errInFlight
	}
	return func() { b.inFlight.Release(size) }, nil
}

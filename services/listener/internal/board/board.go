// Package board is each engagement's message board: by HTTP for its sandboxes, and by gRPC for the
// scheduler. A Service is safe for concurrent use.
//
// A message is first stored, which gives it its id; then recorded as evidence; and only then
// published. So nobody reads a message that is not evidence, and no event names one that was lost.
package board

import (
	"context"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

const (
	defaultPageSize, maxPageSize = 100, 1000
	maxWait                      = 5 * time.Minute
	// publishTimeout is how long a stored message may wait for room in the evidence spool.
	publishTimeout = 30 * time.Second
)

// A Service has the boards of all engagements.
type Service struct {
	firebreakv1.UnimplementedBoardServiceServer
	store

	engagements *standing.Registry
	state       *state.Store
	quotas      service.BoardQuotas
}

// Open opens or makes the database.
func Open(ctx context.Context, place database.Place, engagements *standing.Registry, state *state.Store, quotas service.BoardQuotas) (*Service, error) {
	db, err := shelf.Open(ctx, place, "board", schema, shelf.Tables)
	if err != nil {
		return nil, err
	}
	return &Service{store: store{db}, engagements: engagements, state: state, quotas: quotas}, nil
}

// A board is what one engagement has in memory while it is in use.
type board struct {
	*standing.Engagement
	service *Service

	pace     *pace
	requests atomic.Int64
	inFlight *semaphore.Weighted
	holds    holdsView

	publishing sync.Mutex
	// Messages up to published can be read, and this process has recorded those up to recorded. Other listeners may have got further.
	published, recorded uint64
	// Topics share the signals by their hashes, so that a message wakes few who wait for another topic.
	news [64]wait.Signal
}

func (s *Service) boardOf(e *standing.Engagement) *board {
	return standing.Local(e, func() *board {
		return &board{Engagement: e, service: s, pace: newPace(s.quotas.MessagesPerSecond), inFlight: semaphore.NewWeighted(maxInFlight)}
	})
}

var topicSeed = maphash.MakeSeed()

// newsOf takes "" for all topics.
func (b *board) newsOf(topic string) *wait.Signal {
	return &b.news[maphash.String(topicSeed, topic)%uint64(len(b.news))]
}

// post returns the message once it is published. The engagement's Begin must have admitted the caller.
func (b *board) post(ctx context.Context, d draft) (*firebreakv1.BoardMessage, error) {
	if err := d.check(); err != nil {
		return nil, err
	}
	if err := b.Stopped(); err != nil {
		return nil, err
	}
	if err := b.Stalled(); err != nil {
		return nil, err
	}
	if err := b.pace.admit(d.author, time.Now()); err != nil {
		return nil, err
	}
	message, err := b.service.add(ctx, b.Key, d, b.service.quotas)
	if err != nil {
		return nil, err
	}
	fault.Point("board.stored")
	// A poster that leaves now must not keep the message from the others.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), publishTimeout)
	defer cancel()
	if err := b.publish(ctx, message.GetId()); err != nil {
		return nil, status.Errorf(codes.Unavailable, "the message is kept, and appears with the next one, once it can be recorded: %s", status.Convert(err).Message())
	}
	return message, nil
}

// publish records the stored messages in order, up to one at least, and lets them be read. Those that
// wait together share the syncs.
func (b *board) publish(ctx context.Context, id uint64) error {
	b.publishing.Lock()
	defer b.publishing.Unlock()
	for b.published < id {
		if err := b.Pace(ctx); err != nil {
			return err
		}
		var batch []*firebreakv1.BoardMessage
		last, err := b.service.publishing(ctx, b.Key, func() (published uint64, err error) {
			// With none, another listener or an earlier process has published it.
			if published, batch, err = b.service.unpublished(ctx, b.Key); err != nil || len(batch) == 0 {
				return published, err
			}
			return batch[len(batch)-1].GetId(), b.record(ctx, batch)
		})
		if err != nil {
			return err
		}
		if b.published = last; len(batch) == 0 {
			b.wakeAll() // Its own commit may have been made, and have seemed to fail.
			return nil
		}
		b.newsOf("").Notify()
		for _, message := range batch {
			b.newsOf(message.GetTopic()).Notify()
		}
	}
	return nil
}

// record makes evidence of messages, once, though the database may fail before they are published.
func (b *board) record(ctx context.Context, batch []*firebreakv1.BoardMessage) error {
	var events []*firebreakv1.Event
	for _, message := range batch {
		if message.GetId() > b.recorded {
			events = append(events, b.eventOf(message))
		}
	}
	if err := b.CommitAll(ctx, events...); err != nil {
		return err
	}
	b.recorded = max(b.recorded, batch[len(batch)-1].GetId())
	return nil
}

func (b *board) wakeAll() {
	for i := range b.news {
		b.news[i].Notify()
	}
}

// Hear wakes those who wait here when another listener publishes, until ctx ends.
func (s *Service) Hear(ctx context.Context) {
	s.db.Hear(ctx, s.engagements, func(e *standing.Engagement) { s.boardOf(e).wakeAll() })
}

// A query is for the messages after a cursor.
type query struct {
	topic string // Empty for all.
	after uint64
	limit uint32
	wait  time.Duration
}

func (q query) check() error {
	switch {
	case q.limit > maxPageSize:
		return invalid("a page has at most %d messages", maxPageSize)
	case q.wait < 0 || q.wait > maxWait:
		return invalid("a read waits for 0 to %.0f seconds", maxWait.Seconds())
	case q.topic != "":
		return checkTopic(q.topic)
	}
	return nil
}

// read returns a page, which is empty if none came while it waited.
func (b *board) read(ctx context.Context, q query) (*firebreakv1.ReadMessagesResponse, error) {
	if err := q.check(); err != nil {
		return nil, err
	}
	timeout := time.After(q.wait)
	for {
		news := b.newsOf(q.topic).Next()
		page, err := b.service.page(ctx, b.Key, q)
		if err != nil || len(page.GetMessages()) > 0 || q.wait == 0 {
			return page, err
		}
		select {
		case <-news:
		case <-timeout:
			return page, nil
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

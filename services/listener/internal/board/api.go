package board

import (
	"context"
	"slices"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// The scheduler has checked the token of each call, and says whose it is.

const pieceBytes = 256 << 10

func keyOf(ctx context.Context, name string) standing.Key {
	return standing.Key{Tenant: rpc.Tenant(ctx), Engagement: name}
}

// PostMessage implements the public API.
func (s *Service) PostMessage(ctx context.Context, req *firebreakv1.PostMessageRequest) (*firebreakv1.PostMessageResponse, error) {
	reply := &firebreakv1.PostMessageResponse{}
	return reply, s.engagements.Do(ctx, keyOf(ctx, req.GetEngagement()), func(ctx context.Context, e *standing.Engagement) (err error) {
		b, author := s.boardOf(e), &firebreakv1.BoardAuthor{Role: rpc.Header(ctx, rpc.RoleHeader), Token: rpc.Actor(ctx)}
		reply.Message, err = b.post(ctx, draft{author, req.GetTopic(), req.GetText(), req.GetAttachments(), req.GetRequestId()})
		b.count(author, err)
		return err
	})
}

// view calls f with the board of an engagement that is not closed. One that has expired or stalled can still be read.
func view[T any](ctx context.Context, s *Service, name string, f func(*board) (T, error)) (none T, _ error) {
	e, err := s.engagements.Acquire(ctx, keyOf(ctx, name))
	if err != nil {
		return none, err
	}
	defer e.Release()
	if engagement.Closed(e.Record()) {
		return none, e.Stopped()
	}
	return f(s.boardOf(e))
}

// ReadMessages implements the public API.
func (s *Service) ReadMessages(ctx context.Context, req *firebreakv1.ReadMessagesRequest) (*firebreakv1.ReadMessagesResponse, error) {
	q := query{topic: req.GetTopic(), after: req.GetAfterId(), limit: req.GetPageSize(), wait: req.GetWait().AsDuration()}
	return view(ctx, s, req.GetEngagement(), func(b *board) (*firebreakv1.ReadMessagesResponse, error) {
		if err := q.check(); err != nil {
			return nil, err
		}
		if page, err := s.page(ctx, b.Key, q); err != nil || len(page.GetMessages()) > 0 || q.wait == 0 {
			return page, err
		}
		// Waiting counts as a connection, and ends with the engagement.
		ctx, end, err := b.Begin(ctx)
		if err != nil {
			return nil, err
		}
		defer end()
		return b.read(ctx, q)
	})
}

// ListTopics implements the public API.
func (s *Service) ListTopics(ctx context.Context, req *firebreakv1.ListTopicsRequest) (*firebreakv1.ListTopicsResponse, error) {
	return view(ctx, s, req.GetEngagement(), func(b *board) (*firebreakv1.ListTopicsResponse, error) { return s.topics(ctx, b.Key) })
}

// ReadAttachment implements the public API.
func (s *Service) ReadAttachment(req *firebreakv1.ReadAttachmentRequest, stream firebreakv1.BoardService_ReadAttachmentServer) error {
	ctx := stream.Context()
	data, err := view(ctx, s, req.GetEngagement(), func(b *board) ([]byte, error) {
		_, load, err := s.attachment(ctx, b.Key, req.GetMessageId(), req.GetName())
		if err != nil {
			return nil, err
		}
		return load()
	})
	for piece := range slices.Chunk(data, pieceBytes) {
		if err := stream.Send(&firebreakv1.ReadAttachmentResponse{Data: piece}); err != nil {
			return err
		}
	}
	return err
}

package firebreak

import (
	"bytes"
	"context"
	"io"
	"iter"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// MaxAttachmentBytes is the server's limit on all of a message's attachments together.
	MaxAttachmentBytes = 2 << 20

	// followWait is how long each of FollowMessages' reads waits.
	followWait = time.Minute
	// followRetries is for how many seconds in a row it bears with a service that is away.
	followRetries = 60
)

// PostMessage puts a message on an engagement's board, and returns once it is evidence.
func (c *Client) PostMessage(ctx context.Context, req *firebreakv1.PostMessageRequest) (*firebreakv1.BoardMessage, error) {
	reply, err := c.Board.PostMessage(ctx, req)
	return reply.GetMessage(), err
}

// Messages yields those after req.AfterId, in order, to the end of the board. With req.Wait it waits
// so long for the first.
func (c *Client) Messages(ctx context.Context, req *firebreakv1.ReadMessagesRequest) iter.Seq2[*firebreakv1.BoardMessage, error] {
	return c.messages(ctx, req, false)
}

// FollowMessages is Messages, and then yields each new one until ctx ends or the engagement stops.
// Across a restart of the listener it misses none and repeats none.
func (c *Client) FollowMessages(ctx context.Context, req *firebreakv1.ReadMessagesRequest) iter.Seq2[*firebreakv1.BoardMessage, error] {
	return c.messages(ctx, req, true)
}

func (c *Client) messages(ctx context.Context, first *firebreakv1.ReadMessagesRequest, follow bool) iter.Seq2[*firebreakv1.BoardMessage, error] {
	return func(yield func(*firebreakv1.BoardMessage, error) bool) {
		req, retries := copyOf(first), 0 // A first read that fails says so at once.
		for {
			page, err := c.Board.ReadMessages(ctx, req)
			if status.Code(err) == codes.Unavailable && retries > 0 && wait.Sleep(ctx, time.Second) {
				retries, req.Wait = retries-1, nil
				continue
			}
			if err != nil {
				yield(nil, err)
				return
			}
			for _, message := range page.GetMessages() {
				if !yield(message, nil) {
					return
				}
			}
			if req.AfterId = page.GetCursor(); follow {
				req.Wait, retries = durationpb.New(followWait), followRetries
			} else if !page.GetMore() {
				return
			}
		}
	}
}

// ListTopics yields those of an engagement's board, by name.
func (c *Client) ListTopics(ctx context.Context, engagement string) iter.Seq2[*firebreakv1.BoardTopic, error] {
	return pages(func(string) ([]*firebreakv1.BoardTopic, string, error) {
		reply, err := c.Board.ListTopics(ctx, &firebreakv1.ListTopicsRequest{Engagement: engagement})
		return reply.GetTopics(), "", err
	})
}

// ReadAttachment returns the data of one of a message's attachments.
func (c *Client) ReadAttachment(ctx context.Context, engagement string, message uint64, name string) ([]byte, error) {
	var data bytes.Buffer
	if err := c.CopyAttachment(ctx, engagement, message, name, &data); err != nil {
		return nil, err
	}
	return data.Bytes(), nil
}

// CopyAttachment is ReadAttachment to a stream.
func (c *Client) CopyAttachment(ctx context.Context, engagement string, message uint64, name string, to io.Writer) error {
	return download(ctx, to, func(ctx context.Context) (grpc.ServerStreamingClient[firebreakv1.ReadAttachmentResponse], error) {
		return c.Board.ReadAttachment(ctx, &firebreakv1.ReadAttachmentRequest{Engagement: engagement, MessageId: message, Name: name})
	}, (*firebreakv1.ReadAttachmentResponse).GetData)
}

package firebreak

import (
	"context"
	"errors"
	"io"
	"iter"

	"google.golang.org/grpc"
)

// pages yields the items of every page. An error is the last thing that it yields.
func pages[T any](fetch func(token string) (items []T, next string, err error)) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for token, more := "", true; more; more = token != "" {
			items, next, err := fetch(token)
			if err != nil {
				var zero T
				yield(zero, err)
				return
			}
			for _, item := range items {
				if !yield(item, nil) {
					return
				}
			}
			token = next
		}
	}
}

// batches yields the items in each message of a stream.
func batches[Batch, T any](ctx context.Context, open func(context.Context) (grpc.ServerStreamingClient[Batch], error), items func(*Batch) []*T) iter.Seq2[*T, error] {
	return func(yield func(*T, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := open(ctx)
		for err == nil {
			var batch *Batch
			if batch, err = stream.Recv(); err != nil {
				break
			}
			for _, item := range items(batch) {
				if !yield(item, nil) {
					return
				}
			}
		}
		if !errors.Is(err, io.EOF) {
			yield(nil, err)
		}
	}
}

// replies yields each message of a stream.
func replies[T any](ctx context.Context, open func(context.Context) (grpc.ServerStreamingClient[T], error)) iter.Seq2[*T, error] {
	return batches(ctx, open, func(reply *T) []*T { return []*T{reply} })
}

// download writes the data in each message of a stream.
func download[T any](ctx context.Context, to io.Writer, open func(context.Context) (grpc.ServerStreamingClient[T], error), data func(*T) []byte) error {
	for piece, err := range replies(ctx, open) {
		if err == nil {
			_, err = to.Write(data(piece))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

package vault

import (
	"context"

	"golang.org/x/sync/singleflight"
)

// A flight is one fetch that many wait for. It ends within fetchTimeout, and not when the first gives up.
type flight struct{ group singleflight.Group }

func (f *flight) start(ctx context.Context, fetch func(context.Context) error) <-chan singleflight.Result {
	return f.group.DoChan("", func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), fetchTimeout)
		defer cancel()
		return nil, fetch(ctx)
	})
}

func (f *flight) do(ctx context.Context, fetch func(context.Context) error) error {
	select {
	case result := <-f.start(ctx, fetch):
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

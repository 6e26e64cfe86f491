package fleet

import (
	"context"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

func TestAnUploadMayBeSlowButEmptyPiecesAreSilence(t *testing.T) {
	for piece, want := range map[string]codes.Code{"x": codes.OK, "": codes.DeadlineExceeded} {
		synctest.Test(t, func(t *testing.T) {
			ctx, end := context.WithCancelCause(t.Context())
			defer end(nil)
			left := 5
			upload(func() ([]byte, error) {
				if left--; left < 0 {
					return nil, io.EOF
				}
				time.Sleep(uploadPatience / 2)
				return []byte(piece), nil
			}, func(*meshv1.BuildImageRequest) error { return nil }, end)
			if err := context.Cause(ctx); status.Code(err) != want {
				t.Errorf("pieces of %q: %v", piece, err)
			}
		})
	}
}

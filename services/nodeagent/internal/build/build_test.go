package build

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/erofs"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/sandbox"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// A stalled is a fake for a fault: a call that sends its order, and then nothing.
type stalled struct {
	meshv1.ImageService_BuildImageServer
	ctx           context.Context //nolint:containedctx // The call's.
	ordered, deaf bool
}

func (s *stalled) Context() context.Context { return s.ctx }

func (s *stalled) Recv() (*meshv1.BuildImageRequest, error) {
	if s.ordered {
		<-s.ctx.Done()
		return nil, s.ctx.Err()
	}
	s.ordered = true
	return &meshv1.BuildImageRequest{Item: &meshv1.BuildImageRequest_Order{Order: &meshv1.BuildOrder{}}}, nil
}

func (s *stalled) Send(*meshv1.BuildImageResponse) error {
	if s.deaf {
		<-s.ctx.Done()
	}
	return s.ctx.Err()
}

// noImages is for builds that start from none.
type noImages struct{ Images }

func (noImages) Get(context.Context, string, string) (*snapshot.Snapshot, error) {
	return nil, nil //nolint:nilnil // As Images says.
}

func hostWithNoVMs(t *testing.T) *machine.Host {
	store, err := snapshot.Open(snapshot.Options{Dir: t.TempDir()})
	testenv.Check(t, err)
	return &machine.Host{Snapshots: store}
}

func TestAClientThatStopsSendingOrReadingLosesItsTurn(t *testing.T) {
	s := &Server{Sandboxes: &sandbox.Set{}, Images: noImages{}}
	s.Sandboxes.Host = hostWithNoVMs(t)
	synctest.Test(t, func(t *testing.T) {
		for _, deaf := range []bool{false, true} {
			headers, _ := metadata.FromOutgoingContext(rpc.OnBehalfOf(t.Context(), "acme", ""))
			call, end := context.WithTimeout(metadata.NewIncomingContext(t.Context(), headers), 2*timeout)
			began := time.Now()
			err := s.BuildImage(&stalled{ctx: call, deaf: deaf})
			end()
			if synctest.Wait(); status.Code(err) != codes.DeadlineExceeded || time.Since(began) != timeout || len(s.queue.places) > 0 {
				t.Errorf("after %s, with %d turns taken: %v", time.Since(began), len(s.queue.places), err)
			}
		}
	})
}

func TestABuildThatHasEndedPlacesNoMoreEntries(t *testing.T) {
	var files bytes.Buffer
	out := tar.NewWriter(&files)
	testenv.Check(t, errors.Join(out.WriteHeader(&tar.Header{Name: "empty"}), out.Close()))
	b := &build{host: hostWithNoVMs(t), tree: erofs.New(erofs.DefaultLimits)}
	defer b.close()
	ctx, end := context.WithCancel(t.Context())
	end()
	if entries, err := b.add(ctx, erofs.Whole, &files); !errors.Is(err, context.Canceled) {
		t.Errorf("it placed %d: %v", entries, err)
	}
}

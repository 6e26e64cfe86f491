package rpc

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/durationpb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func drain(ctx context.Context, l *Lifecycle) <-chan int {
	left := make(chan int, 1)
	go func() { left <- l.Drain(ctx) }()
	return left
}

func TestFurtherInterceptorsSeeOnlyWhatIsAdmittedAndValid(t *testing.T) {
	seen := 0
	b := newBench(t, grpc.ChainUnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		seen++
		return next(ctx, req)
	}))
	wantCode(t, b.create(metadata.AppendToOutgoingContext(t.Context(), "authorization", "bad"), "shop", ""), codes.Unauthenticated)
	wantCode(t, b.create(t.Context(), "NOT A NAME", ""), codes.InvalidArgument)
	if check(t, b.create(t.Context(), "shop", "")); seen != 1 {
		t.Errorf("it saw %d calls", seen)
	}
}

func TestDrainingLetsCallsFinishAndEndsEndlessOnes(t *testing.T) {
	b, ctx := newBench(t), patient(t)
	events := func(follow bool) func() error {
		return func() error {
			stream, err := firebreakv1.NewEventServiceClient(b.client).StreamEvents(ctx, &firebreakv1.StreamEventsRequest{Engagement: "shop", Follow: follow})
			if err == nil {
				_, err = stream.Recv()
			}
			return err
		}
	}
	create, finite := b.begin(t, func() error { return b.create(ctx, "slow", "") }), b.begin(t, events(false))
	follow, poll := b.begin(t, events(true)), b.begin(t, func() error {
		_, err := firebreakv1.NewBoardServiceClient(b.client).ReadMessages(ctx, &firebreakv1.ReadMessagesRequest{Engagement: "shop", Wait: durationpb.New(time.Minute)})
		return err
	})
	silent, err := net.Dial("tcp", b.address) // It must not keep the others from being told to go.
	check(t, err)
	defer silent.Close()
	check(t, b.create(ctx, "shop", ""))

	left := drain(ctx, &b.api)
	wantCode(t, <-follow, codes.Unavailable)
	wantCode(t, <-poll, codes.Unavailable)
	testenv.Eventually(t, func() error {
		if b.create(ctx, "shop", "") == nil {
			return errors.New("it still takes calls")
		}
		return nil
	})
	if check(t, ctx.Err()); len(left) > 0 {
		t.Fatal("it did not wait for the calls in progress")
	}
	close(b.release)
	if err := <-finite; !errors.Is(err, io.EOF) {
		t.Errorf("a stream in progress ended with %v", err)
	}
	if check(t, <-create); <-left != 0 {
		t.Error("it left calls")
	}
}

func TestACallThatOverrunsIsCutShort(t *testing.T) {
	b := newBench(t)
	create := b.begin(t, func() error { return b.create(patient(t), "slow", "") })
	ctx, cancel := context.WithTimeout(t.Context(), 2*stragglers)
	defer cancel()
	if left := b.api.Drain(ctx); left != 1 {
		t.Errorf("%d calls are left", left)
	}
	b.stop()
	wantCode(t, <-create, codes.Unavailable)
}

func TestAServiceThatIsDrainingStillTakesHalts(t *testing.T) {
	b, ctx := newBench(t), patient(t)
	check(t, Ready(ctx, b.mesh))
	create := b.begin(t, func() error { return b.create(ctx, "slow", "") })
	b.host.SetReady(false)
	left := drain(ctx, &b.host)
	testenv.Eventually(t, func() error {
		if _, err := b.node.CreateVM(ctx, vmFor(&firebreakv1.Sandbox{})); err == nil {
			return errors.New("it still takes calls")
		}
		return nil
	})
	_, err := meshv1.NewGuardServiceClient(b.mesh).Enforce(ctx, &meshv1.EnforceRequest{})
	check(t, err)
	live, err := grpc_health_v1.NewHealthClient(b.mesh).Check(ctx, &grpc_health_v1.HealthCheckRequest{Service: Liveness})
	if check(t, err); live.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING || Ready(ctx, b.mesh) == nil {
		t.Errorf("it is ready, or its liveness is %v", live)
	}
	close(b.release)
	if check(t, <-create); <-left != 0 {
		t.Error("it left calls")
	}
}

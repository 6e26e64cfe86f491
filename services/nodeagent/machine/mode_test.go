package machine

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// A sulkyGuest is a VM whose agent answers nothing until it relents. A fake has minutes to spare.
type sulkyGuest struct {
	guestv1.UnimplementedGuestServiceServer
	vmm.VM
	paused, relents atomic.Bool
}

func (g *sulkyGuest) Pause(context.Context) error  { g.paused.Store(true); return nil }
func (g *sulkyGuest) Resume(context.Context) error { g.paused.Store(false); return nil }

func (g *sulkyGuest) sulk(ctx context.Context) error {
	if !g.relents.Load() {
		<-ctx.Done()
	}
	return ctx.Err()
}

func (g *sulkyGuest) Freeze(ctx context.Context, _ *guestv1.FreezeRequest) (*guestv1.FreezeResponse, error) {
	return &guestv1.FreezeResponse{}, g.sulk(ctx)
}

func (g *sulkyGuest) Prepare(ctx context.Context, _ *guestv1.PrepareRequest) (*guestv1.PrepareResponse, error) {
	return &guestv1.PrepareResponse{}, g.sulk(ctx)
}

func (g *sulkyGuest) Sync(ctx context.Context, _ *guestv1.SyncRequest) (*guestv1.SyncResponse, error) {
	return &guestv1.SyncResponse{}, g.sulk(ctx)
}

func sulkyMachine(t *testing.T) (*Machine, *sulkyGuest) {
	g, link, server := &sulkyGuest{}, bufconn.Listen(1<<16), grpc.NewServer()
	guestv1.RegisterGuestServiceServer(server, g)
	go server.Serve(link) //nolint:errcheck // It ends with the test.
	conn, err := grpc.NewClient("passthrough:///guest", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return link.DialContext(ctx) }))
	check(t, err)
	t.Cleanup(func() {
		conn.Close()
		server.Stop()
	})
	return &Machine{Guest: guestv1.NewGuestServiceClient(conn), host: &Host{}, vm: g, conn: conn}, g
}

func TestNoStepThatASilentAgentHoldsUpPutsOffAFreeze(t *testing.T) {
	for name, step := range map[string]func(context.Context, *Machine) error{
		"a thaw": func(ctx context.Context, m *Machine) error {
			return errors.Join(m.FreezeBy(ctx, time.Time{}), m.SetMode(ctx, Running))
		},
		"a reset of connections": func(ctx context.Context, m *Machine) error { return m.ResetConnections(ctx) },
		"a snapshot": func(ctx context.Context, m *Machine) error {
			_, _, err := m.stopAndSave(ctx, nil, SnapshotOptions{Durable: true})
			return err
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			m, g := sulkyMachine(t)
			errHalted, done := errors.New("it is paused"), make(chan error)
			halted, halt := context.WithCancelCause(t.Context())
			m.InterruptBy(func(context.Context) (context.Context, context.CancelFunc) { return context.WithCancel(halted) })
			go func() { done <- step(t.Context(), m) }()
			time.Sleep(time.Second)
			halt(errHalted)
			began := time.Now()
			err := <-done
			check(t, m.FreezeBy(t.Context(), began.Add(HoldTimeout)))
			if took := time.Since(began); took > HoldTimeout || !g.paused.Load() || !errors.Is(err, errHalted) {
				t.Errorf("%s ended with %v, and freezing took %v", name, err, took)
			}
		})
	}
}

func TestAVMWhoseAgentIsSilentThawsAndIsAskedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, g := sulkyMachine(t)
		check(t, m.SetMode(t.Context(), Frozen))
		for range 2 {
			if err := m.SetMode(t.Context(), Running); err == nil || IgnoreUnreleased(err) != nil || g.paused.Load() || m.Released() {
				t.Fatalf("thawing: %v", err)
			}
		}
		g.relents.Store(true)
		if check(t, m.SetMode(t.Context(), Running)); !m.Released() {
			t.Error("its processes were never let go")
		}
	})
}

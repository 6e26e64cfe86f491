package machine

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
)

func (m *Machine) connect() (err error) {
	address := netip.AddrPortFrom(guestnet.ControlGuest.Addr(), guestnet.AgentPort).String()
	m.conn, err = grpc.NewClient("passthrough:///"+address,
		grpc.WithContextDialer(m.dial),
		// The link is private to this one VM, and the guest could read any key that we gave it.
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1.5, MaxDelay: time.Second},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 20 * time.Second}),
		grpc.WithIdleTimeout(0),
		grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(4<<20),
		grpc.WithMaxHeaderListSize(16<<10),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(chunk.Size+1024)),
	)
	if err != nil {
		return err
	}
	m.Guest = guestv1.NewGuestServiceClient(m.conn)
	return nil
}

// prepare sets the guest's clock, does what else req asks, and lets its processes run.
func (m *Machine) prepare(ctx context.Context, req *guestv1.PrepareRequest) error {
	// Connect first, so that the time is not stale by the length of a boot.
	for state := m.conn.GetState(); state != connectivity.Ready; state = m.conn.GetState() {
		if m.conn.Connect(); !m.conn.WaitForStateChange(ctx, state) {
			return ctx.Err()
		}
	}
	if m.host.config.Bare {
		return nil
	}
	req.UnixNanos = time.Now().UnixNano()
	_, err := m.Guest.Prepare(ctx, req)
	return err
}

// dial tries afresh rather than wait for TCP, whose first retry comes after a whole second.
func (m *Machine) dial(ctx context.Context, address string) (conn net.Conn, err error) {
	for patience := 200 * time.Millisecond; ; patience += patience / 4 {
		err = m.network.Do(func() error {
			conn, err = (&net.Dialer{Timeout: patience, KeepAlive: -1}).DialContext(ctx, "tcp4", address)
			return err
		})
		if failed, ok := errors.AsType[net.Error](err); !ok || !failed.Timeout() || ctx.Err() != nil {
			return conn, err
		}
	}
}

func entropy() []byte {
	random := make([]byte, 64)
	rand.Read(random)
	return random
}

// Run runs a command of our own and returns the first MiB of its output, whatever its status.
// Users' commands do not come this way: they are timed and recorded.
func (m *Machine) Run(ctx context.Context, argv ...string) (string, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := m.Guest.Run(ctx)
	if err != nil {
		return "", err
	}
	start := &guestv1.Start{Id: rand.Text(), Argv: argv}
	if err := errors.Join(stream.Send(&guestv1.RunRequest{Item: &guestv1.RunRequest_Start{Start: start}}), stream.CloseSend()); err != nil && !errors.Is(err, io.EOF) {
		return "", err
	}
	var output bytes.Buffer
	for {
		reply, err := stream.Recv()
		if err != nil || reply.GetExited() != nil {
			return output.String(), err
		}
		if output.Len() < 1<<20 {
			output.Write(reply.GetStdout())
			output.Write(reply.GetStderr())
		}
	}
}

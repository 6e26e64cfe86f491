package sandbox

import (
	"context"
	"errors"
	"io"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/command"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// maxConnections is how many of clients' connections one sandbox may have.
const maxConnections = 128

// A connection is a client's, to a port of the guest. What passes is taken down here, outside the guest.
type connection struct {
	*transfer
	guest guestv1.GuestService_ConnectClient

	mu             sync.Mutex
	sent, received *spool.Body
}

// Connect joins a client to a port of the guest. next returns io.EOF when the client has sent all. A halt or expiry cuts it.
func (s *Sandbox) Connect(ctx context.Context, actor string, port uint32, next func() ([]byte, error), send func(*firebreakv1.ConnectPortResponse) error) error {
	if err := s.Patiently(ctx, s.Frozen); err != nil {
		return err
	}
	defer s.connections.Add(-1)
	if s.connections.Add(1) > maxConnections {
		return status.Errorf(codes.ResourceExhausted, "the sandbox has its limit of %d forwarded connections", maxConnections)
	}
	s.busy.RLock()
	defer s.busy.RUnlock()
	if err := context.Cause(s.ctx); err != nil {
		return err
	}
	detail := &firebreakv1.Event_Port{Port: &firebreakv1.PortDetail{Id: ids.New("con"), Port: port}}
	if err := s.Commit(ctx, &firebreakv1.Event{Kind: "port.start", Actor: actor, Detail: detail}); err != nil {
		return err
	}
	ctx, stop := s.set.Halts.Until(ctx, s.scope())
	defer stop()
	t, done := s.newTransfer(ctx, nil)
	defer done()
	go func() { t.cancel(s.awaitBar(t.ctx)) }()
	c := &connection{transfer: t, sent: spool.NewBody("sent", command.EvidenceBytes), received: spool.NewBody("received", command.EvidenceBytes)}

	err := c.open(s.Agent(), port)
	if err == nil {
		go c.feed(next) // Ends when the call does.
		err = c.relay(send)
	}
	t.cancel(nil)
	c.mu.Lock()
	defer c.mu.Unlock()
	s.Append(&firebreakv1.Event{
		Kind: "port.end", Actor: actor, Detail: detail, Reason: status.Convert(err).Message(), Bodies: []*firebreakv1.Body{c.sent.Proto(), c.received.Proto()},
	})
	return err
}

func (c *connection) open(agent guestv1.GuestServiceClient, port uint32) error {
	err := c.withGuest(func() (err error) {
		if c.guest, err = agent.Connect(c.ctx); err != nil {
			return err
		}
		if err := c.guest.Send(&guestv1.ConnectRequest{Port: port}); err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		_, err = c.guest.Recv()
		return err
	})
	if errors.Is(err, io.EOF) {
		return errOutOfTurn
	}
	return err
}

// note counts data before it is passed on, unless the connection's end has been recorded.
func (c *connection) note(body *spool.Body, data []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() == nil {
		_, _ = body.Write(data)
	}
	return context.Cause(c.ctx)
}

func (c *connection) feed(next func() ([]byte, error)) {
	toGuest := chunk.Writer(func(data []byte) error {
		if err := c.note(c.sent, data); err != nil {
			return err
		}
		return c.guest.Send(&guestv1.ConnectRequest{Data: data})
	})
	for {
		data, err := next()
		if errors.Is(err, io.EOF) {
			_ = c.guest.CloseSend()
			return
		} else if err != nil {
			c.cancel(err)
			return
		}
		if _, err := toGuest.Write(data); err != nil {
			return // relay has the reason.
		}
	}
}

func (c *connection) relay(send func(*firebreakv1.ConnectPortResponse) error) error {
	message := &firebreakv1.ConnectPortResponse{Item: &firebreakv1.ConnectPortResponse_Connected{Connected: true}}
	for closed := false; ; {
		if err := c.withClient(func() error { return send(message) }); err != nil {
			return err
		}
		reply, err := c.guest.Recv()
		switch {
		case errors.Is(err, io.EOF) && closed:
			return nil
		case c.ctx.Err() != nil:
			return context.Cause(c.ctx)
		case err != nil && !errors.Is(err, io.EOF):
			return machine.GuestError(err)
		case closed || reply.GetClosed() == (len(reply.GetData()) > 0):
			return errOutOfTurn
		case reply.GetClosed():
			closed, message = true, &firebreakv1.ConnectPortResponse{Item: &firebreakv1.ConnectPortResponse_Closed{Closed: true}}
		default:
			if err := c.note(c.received, reply.GetData()); err != nil {
				return err
			}
			message = &firebreakv1.ConnectPortResponse{Item: &firebreakv1.ConnectPortResponse_Data{Data: reply.GetData()}}
		}
	}
}

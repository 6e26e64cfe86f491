package catch

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

const (
	// leaseWait is how long either end waits for the other.
	leaseWait = 10 * time.Minute
	// maxWaiting is for each side of one port, in each branch.
	maxWaiting = 16
	pieceSize  = 32 << 10
	// lobbyPoll is how often one that waits asks whether it is still at the right listener.
	lobbyPoll = 3 * time.Second
)

// A party is one end of a connection to a leased port: the target's, or a sandbox's.
type party struct {
	conn net.Conn
	in   *bufio.Reader
	who  caller.Caller
	name string
	// sent is what it has passed on, which done says is complete.
	sent *spool.Body
	done chan struct{}
	// The target's party alone has these: the connection's record, whether it may go on, and what cuts it.
	callback *firebreakv1.Callback
	barred   func() error
	cut      context.CancelCauseFunc
	// met is closed once partner is set.
	met     chan struct{}
	partner *party
}

func newParty(conn net.Conn, who caller.Caller, name inbox.Name, direction string) *party {
	return &party{
		conn: conn, in: bufio.NewReaderSize(conn, pieceSize), who: who, name: name.GetId(),
		sent: spool.NewBody(direction, inbox.Kept), done: make(chan struct{}), met: make(chan struct{}),
	}
}

func (p *party) isTarget() bool { return p.callback != nil }

// sharesPort reports whether they are at one port in one branch. What is from outside is in all branches.
func (p *party) sharesPort(other *party) bool {
	a, b := p.branch(), other.branch()
	return p.name == other.name && (a == b || a == "" || b == "")
}

func (p *party) branch() string {
	if p.isTarget() {
		return p.callback.GetBranch()
	}
	return p.who.GetFrom().GetBranch()
}

// A lobby has an engagement's parties that are waiting, the oldest first.
type lobby struct {
	mu      sync.Mutex
	waiting []*party
}

func lobbyOf(e *standing.Engagement) *lobby {
	return standing.Local(e, func() *lobby { return &lobby{} })
}

var errCrowded = status.Errorf(codes.ResourceExhausted, "%d connections are waiting at this port, which is its quota", maxWaiting)

// enter pairs a party with one of the other kind, or leaves it waiting. Two sandboxes are never paired.
func (l *lobby) enter(p *party) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	alike := 0
	for i, other := range l.waiting {
		switch {
		case !p.sharesPort(other):
		case p.isTarget() == other.isTarget():
			alike++
		default:
			l.waiting = slices.Delete(l.waiting, i, i+1)
			p.partner, other.partner = other, p
			for _, end := range []*party{p, other} {
				_ = end.conn.SetReadDeadline(time.Now()) // It may be reading ahead.
				close(end.met)
			}
			return nil
		}
	}
	if alike >= maxWaiting {
		return errCrowded
	}
	l.waiting = append(l.waiting, p)
	return nil
}

// leave returns the partner that a party has been given, or else takes it out of the lobby.
func (l *lobby) leave(p *party) *party {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiting = slices.DeleteFunc(l.waiting, func(other *party) bool { return other == p })
	return p.partner
}

// meet returns a party's partner, or nil if it leaves first or none comes.
func (c *Catcher) meet(ctx context.Context, p *party) (*party, error) {
	ctx, cancel := context.WithTimeout(ctx, leaseWait)
	defer cancel()
	l := lobbyOf(p.who.Engagement)
	_ = p.conn.SetDeadline(time.Now().Add(leaseWait))
	if err := l.enter(p); err != nil {
		return nil, err
	}
	var watching sync.WaitGroup
	watching.Go(func() {
		// No partner would come here any more.
		for c.Usher != nil && wait.Sleep(ctx, lobbyPoll) {
			if c.Usher.Moved(ctx, p.who.Engagement.Key) {
				_ = p.conn.SetReadDeadline(time.Now())
				cancel()
			}
		}
	})
	// Reading ahead is the only way to notice that it has gone. A sandbox that has sent all it has
	// and closed its half is still waiting, and so is anyone who has filled the buffer.
	early, err := p.in.Peek(pieceSize)
	if err == nil || (errors.Is(err, io.EOF) && len(early) > 0 && !p.isTarget()) {
		select {
		case <-p.met:
		case <-ctx.Done():
		}
	}
	cancel()
	watching.Wait()
	partner := l.leave(p)
	_ = p.conn.SetDeadline(time.Time{})
	return partner, nil
}

// pass sends all that a party says to its partner, each piece once it is evidence.
func (c *Catcher) pass(ctx context.Context, p, target *party) {
	defer close(p.done)
	direction := "sent"
	if p.isTarget() {
		direction = "received"
	}
	for piece := make([]byte, pieceSize); ; {
		n, err := p.in.Read(piece)
		if n > 0 {
			if err = target.barred(); err == nil {
				err = c.Inbox.RecordPiece(ctx, p.who, target.callback, direction, piece[:n])
			}
			if err == nil {
				_, _ = p.sent.Write(piece[:n])
				_, err = p.partner.conn.Write(piece[:n])
			}
		}
		if half, ok := p.partner.conn.(interface{ CloseWrite() error }); ok && errors.Is(err, io.EOF) {
			_ = half.CloseWrite()
			return
		} else if err != nil {
			target.cut(err)
			abort(p.conn)
			abort(p.partner.conn)
			return
		}
	}
}

// abort resets a connection, so that a cut does not read as the other end's last word.
func abort(conn net.Conn) {
	switch conn := conn.(type) {
	case interface{ Abort() }:
		conn.Abort()
	case *net.TCPConn:
		_ = conn.SetLinger(0)
		conn.Close()
	}
}

// Arrive serves a target's connection to a leased port, until it ends.
func (c *Catcher) Arrive(ctx context.Context, v Visit, conn net.Conn) {
	if c.passOn(ctx, v, conn) {
		return
	}
	p := newParty(conn, v.Who, v.Name, "request")
	callback := func(summary, connection string) *firebreakv1.Callback {
		return &firebreakv1.Callback{Protocol: "tcp", Host: v.Name.GetHost(), Port: v.Name.GetLease().GetPort(), Summary: summary, Connection: connection}
	}
	p.callback, p.barred = callback("opened", ids.New("cn")), v.barred
	if err := c.record(ctx, v, p.callback, nil, nil); err != nil {
		say(conn, err)
		return
	}
	ctx, p.cut = context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	watching.Go(func() {
		for wait.Sleep(ctx, time.Second) {
			if err := v.barred(); err != nil {
				p.cut(err)
			}
		}
	})
	defer watching.Wait()
	defer p.cut(nil)
	defer context.AfterFunc(ctx, func() { abort(conn) })()

	outcome, answered := "ended with no sandbox attached", spool.NewBody("response", 0)
	sandbox, err := c.meet(ctx, p)
	if sandbox != nil {
		stop := context.AfterFunc(ctx, func() { abort(sandbox.conn) })
		c.pass(ctx, p, p)
		<-sandbox.done
		if outcome, answered = "closed", sandbox.sent; !stop() {
			outcome = "cut: " + whyCut(context.Cause(ctx))
		}
	} else {
		early, _ := p.in.Peek(p.in.Buffered())
		_, _ = p.sent.Write(early)
		say(conn, c.Inbox.Miss(v.Who, err))
	}
	end := callback(outcome, p.callback.GetConnection())
	end.Name, end.Source = v.Name.GetId(), v.Source
	if c.Inbox.Record(context.WithoutCancel(ctx), v.Who, end, p.sent.Proto(), answered.Proto()) != nil {
		inbox.Note(v.Who, "callback.end", p.callback, outcome)
	}
}

func whyCut(err error) string {
	if _, explained := status.FromError(err); explained {
		return status.Convert(err).Message()
	}
	return "one end went away"
}

// Attach serves a sandbox's connection to a port: it is joined to the oldest connection that is
// waiting there, or else to the next that arrives.
func (c *Catcher) Attach(ctx context.Context, who caller.Caller, conn net.Conn) {
	defer context.AfterFunc(ctx, func() { abort(conn) })()
	name, err := c.Inbox.Leased(ctx, who.Engagement.Key, uint16(who.GetPort()))
	from, holder := who.GetFrom(), name.GetSandbox()
	switch {
	case err != nil:
	case !name.Exists():
		err = status.Errorf(codes.NotFound, "the port %d is not leased; GET / on port 80 says how to lease one", who.GetPort())
	case holder != "" && holder != from.GetSandbox() && !slices.Contains(from.GetLineage(), holder):
		err = status.Error(codes.PermissionDenied, "the port is leased to another sandbox")
	}
	if err == nil && c.passOn(ctx, Visit{Who: who, Name: name}, conn) {
		return
	}
	p := newParty(conn, who, name, "response")
	var target *party
	if err == nil {
		target, err = c.meet(ctx, p)
	}
	if target == nil {
		say(conn, inbox.Refuse(inbox.Author{Caller: who}, err))
		return
	}
	inbox.Note(who, "callback.attach", target.callback, "")
	defer context.AfterFunc(ctx, func() { target.cut(context.Cause(ctx)) })()
	c.pass(ctx, p, target)
	<-target.done
}

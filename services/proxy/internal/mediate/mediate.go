// Package mediate reads a guest's TCP connections, and lets through only what policy allows of their
// content. A connection reads top to bottom in Session.serve: identify what it carries, and then for
// each request or stream decide, record and relay.
//
// HTTP/1 is relayed as the bytes that were sent. A Session's exported methods, and a Sandbox, are safe
// for concurrent use.
package mediate

import (
	"context"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/scrub"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/desk"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/meter"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/switchboard"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/upstream"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/vault"
)

// Standing is an engagement's policy and its evidence log.
type Standing interface {
	// Policy returns the current policy, and Changed a channel that is closed when it next changes.
	Policy() *policy.Engagement
	Changed() <-chan struct{}
	// Stalled returns why no traffic may pass for now, or nil.
	Stalled() error
	// These add to the evidence, as spool.Log's do.
	Append(*firebreakv1.Event)
	AppendPaced(context.Context, *firebreakv1.Event)
	Commit(context.Context, *firebreakv1.Event) error
}

// An Engagement is what its VMs on one host share.
type Engagement struct {
	Standing
	Desk  *desk.Desk
	Vault *vault.Vault
	Meter *meter.Meter
	Share *meter.Share
	Halts *halt.Mirror
	// Roots are the CAs by which servers are verified.
	Roots *x509.CertPool
	// Exit is the platform's HTTP proxy, if there is one.
	Exit *upstream.Proxy
}

// Flowing waits out a stall, and reports whether ctx is still live.
func (e Engagement) Flowing(ctx context.Context) bool {
	for e.Stalled() != nil && wait.Sleep(ctx, 50*time.Millisecond) {
	}
	return ctx.Err() == nil
}

// A Sandbox is what one VM's connections share.
type Sandbox struct {
	Engagement
	Who *meshv1.Attachment
	// Resolve asks for the addresses of a name to which a flow has been allowed.
	Resolve func(context.Context, scope.Name) (addrs []netip.Addr, aliases []scope.Name, err error)
	// Stopped tells the VM's running commands that something did not pass.
	Stopped func(destination, reason string)
	// Shed records that a limit kept something for an endpoint from being judged.
	Shed func(policy.Flow, error)
	// Line leads to virtual addresses, and Serving returns what a replica is serving, as for an event.
	Line    *switchboard.Line
	Serving func() []string
	// KeyLog, if set, gets the secrets of the TLS between the guest and the proxy.
	KeyLog io.Writer

	// gathered counts the bytes of bodies that are in memory, multiplexed the HTTP/2 connections, and heads
	// the bytes of their requests' heads.
	gathered, multiplexed, heads atomic.Int64
	windows                      *semaphore.Weighted
	diary                        diary
}

// NewSandbox returns one whose functions are still to be set.
func NewSandbox(e Engagement, who *meshv1.Attachment) *Sandbox {
	return &Sandbox{Engagement: e, Who: who, windows: semaphore.NewWeighted(maxWindows), diary: diary{exporting: make(chan struct{}, 1)}}
}

// A Conn is one end of a stream.
type Conn interface {
	net.Conn
	CloseWrite() error
	// Abort resets it.
	Abort()
}

// A Session is one connection of a guest's, and those that the proxy makes for it.
type Session struct {
	// Sent and Received count the bytes on the far side.
	Sent, Received *atomic.Uint64

	sandbox *Sandbox
	channel policy.Channel
	place   policy.Place
	// endpoint is where it goes. flow is that with what has been seen of its TLS.
	endpoint, flow policy.Flow

	// ctx ends with the session, and lifetime with its flow, which is also while it is being recorded.
	ctx, lifetime context.Context //nolint:containedctx // A session is a lifetime.
	cancel        context.CancelCauseFunc
	workers       sync.WaitGroup

	// These belong to the goroutine that reads the guest.
	guest Conn
	in    *http1.Reader
	link  *link
	// offer is what servers are greeted with, once the guest's TLS has been terminated.
	offer  *offer
	stream stream

	// exhausted is set once a cap has stopped a write.
	exhausted atomic.Pointer[meter.Exhausted]
	// holding counts what waits for a person, or was shown to one and is on its way.
	holding atomic.Int32
	// unscrubbed counts the answers being relayed that began while the engagement had no secrets.
	unscrubbed atomic.Int32
	// entrusted means that it has carried a secret, so only answers that can be read whole are relayed.
	entrusted atomic.Bool

	mu      sync.Mutex
	passing map[*passage]struct{}
	wires   map[*wire]struct{}
}

// ErrCut ends what a new policy no longer allows.
var ErrCut = errors.New("policy no longer allows it")

// Open returns the session of a flow that policy has allowed by its address and port. Ending ctx
// resets its connections to servers.
func (b *Sandbox) Open(ctx context.Context, f policy.Flow, channel policy.Channel, place policy.Place, sent, received *atomic.Uint64) *Session {
	s := &Session{Sent: sent, Received: received, sandbox: b, channel: channel, place: place, endpoint: f, flow: f, lifetime: ctx, passing: map[*passage]struct{}{}}
	s.wires = map[*wire]struct{}{}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	return s
}

// Serve relays the session, and returns nil if both sides ended it in good order. remote is the
// connection of one that is Direct. Others have none yet, since it takes a request to decide.
func (s *Session) Serve(guest Conn, remote Conn) error {
	s.guest, s.in = guest, http1.NewReader(guest)
	stop := context.AfterFunc(s.ctx, guest.Abort)
	if remote != nil {
		s.link = s.linkTo(remote)
	}
	if err := s.serve(); err != nil {
		s.cancel(err)
	} else if s.link != nil {
		s.link.wait()
		s.link.conn.Close()
	}
	err := context.Cause(s.ctx)
	if err == nil {
		stop()
		_ = s.guest.CloseWrite()
	} else {
		guest.Abort() // Before the caller closes it in good order.
	}
	s.cancel(nil)
	s.workers.Wait()
	s.finishStream(err)
	return err
}

// serve is run again inside TLS.
func (s *Session) serve() error {
	if s.offer != nil && s.offer.protocol == protocolHTTP2 {
		return s.serveHTTP2()
	}
	if s.link != nil {
		s.listen(s.link) // The server may speak first.
	}
	if s.awaitsGreeting() {
		return s.serveGreeted()
	}
	kind, err := s.identify()
	switch {
	case err != nil:
		return s.guestEnded(err)
	case kind == isTLS && !s.flow.TLS:
		return s.serveTLS()
	case kind == isHTTP2 && s.link.takeBack():
		return s.serveHTTP2()
	}
	s.link.release()
	switch kind {
	case isHTTP1, isHTTP2:
		return s.serveHTTP1()
	case isTLS:
		return s.serveUnread(policy.Sealed, "it is TLS inside TLS", nil)
	}
	return s.serveOpaque(kind)
}

// guestEnded passes the end of the guest's side on, without closing the other.
func (s *Session) guestEnded(err error) error {
	if !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		return err
	}
	if s.link != nil {
		s.link.release()
		_ = s.link.conn.CloseWrite() // If the server has gone, the other direction says so.
	}
	return nil
}

// Holding reports whether the session has work that outlives its client.
func (s *Session) Holding() bool { return s.holding.Load() > 0 }

// brokered reports whether the server may have been given a secret.
func (s *Session) brokered() bool {
	return s.entrusted.Load() || s.sandbox.Policy().Brokers(s.endpoint)
}

// scrubber returns what the answers pass through. Call done after the last of them.
func (s *Session) scrubber() (scrubber *scrub.Scrubber, done func(), err error) {
	// No secret has gone to any other host, whose downloads must keep their encoding. But a target can
	// pass one on, to the listener and from there to the board.
	if s.channel != policy.ChannelTarget && s.place.Kind != policy.AtListener && s.place.Kind != policy.AtBoard && !s.brokered() {
		return nil, func() {}, nil
	}
	// Not counted while it waits for secrets that the engagement has, or an update would cut it for nothing.
	if keys, err := s.sandbox.Vault.Keys(s.ctx); keys != nil || err != nil {
		return keys.Scrubber(), func() {}, err
	}
	s.unscrubbed.Add(1)
	done = func() { s.unscrubbed.Add(-1) }
	keys, err := s.sandbox.Vault.Keys(s.ctx)
	if keys != nil || err != nil {
		done()
		done = func() {}
	}
	return keys.Scrubber(), done, err
}

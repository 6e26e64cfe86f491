// Package catch answers what targets send to the listener, in whatever protocol, and records it.
// Nothing in it opens a connection or sends a query. A Catcher is safe for concurrent use.
package catch

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
	"github.com/firebreak-dev/firebreak/services/listener/internal/web"
)

const (
	// patience is for one request, or one mail.
	patience = time.Minute
	// quiet is how long a client that speaks no known protocol may pause, before it is taken to have finished.
	quiet = time.Second
	// maxRead bounds one callback. All of it is hashed.
	maxRead = 8 << 20
	// searched is how much of a path, or of raw bytes, is searched for a name.
	searched = 2 << 10
)

// A Catcher records into one inbox.
type Catcher struct {
	Inbox *inbox.Inbox
	// Domain is the one that faces a network, if any.
	Domain string
	// Usher is nil if there can be no other listener.
	Usher Usher
}

// A Claim is what a callback shows of whom it is for.
type Claim struct {
	// Texts may hold a name, the likeliest first.
	Texts []string
	// Opaque means that it is neither HTTP nor DNS.
	Opaque bool
}

// A Visit is a callback that has been let in to an engagement.
type Visit struct {
	Who    caller.Caller
	Name   inbox.Name
	Source string
	// Barred, if set, says whether that has been taken back since.
	Barred func() error
}

// A Door decides whose a callback is. It refuses it, or calls enter with a context that ends when the
// engagement stops.
type Door func(ctx context.Context, claim Claim, enter func(context.Context, Visit) error) error

// ErrUnknown is a door's answer both to a name that does not exist and to a caller who may not use it.
var ErrUnknown = status.Error(codes.NotFound, "there is no such name")

// A Call is one connection from a target.
type Call struct {
	net.Conn
	Door Door
	Port uint16
	// TLS means that Conn is what was inside it. SMTP means that the port is for that.
	TLS, SMTP bool
	// Host is the name that it was made to, if that is known.
	Host string
}

var (
	smtpPorts = []uint16{25, 465, 587, inbox.AlternateSMTP}
	webPorts  = []uint16{80, 443}
)

// Inside serves a tunnel from a replica, or from a staging target by way of the forward proxy. Its
// proxy has judged it, and has said whose it is, so it needs no name.
func (c *Catcher) Inside(ctx context.Context, who caller.Caller, conn net.Conn) {
	defer context.AfterFunc(ctx, func() { abort(conn) })()
	key, port, source := who.Engagement.Key, uint16(who.GetPort()), cmp.Or(who.GetFrom().GetReplica(), "staging")
	door := func(ctx context.Context, claim Claim, enter func(context.Context, Visit) error) error {
		name, err := c.Inbox.Find(ctx, key, claim.Texts...)
		if err != nil {
			return err
		}
		return enter(ctx, Visit{Who: who, Name: name, Source: source})
	}
	call := Call{Conn: conn, Door: door, Port: port, TLS: who.GetTls(), SMTP: slices.Contains(smtpPorts, port), Host: cmp.Or(who.GetName(), guestnet.ListenerName)}
	zone := Zone{Domains: c.domains(), Addresses: []netip.Addr{guestnet.Listener}}
	switch lease, err := c.Inbox.Leased(ctx, key, port); {
	case port == dnsPort:
		c.ServeDNS(ctx, call, zone, who.GetUdp())
	case who.GetUdp():
	case err != nil:
		say(conn, err)
	case lease.Exists():
		c.Arrive(ctx, Visit{Who: who, Name: lease, Source: source}, conn)
	default:
		c.Serve(ctx, call)
	}
}

func (c *Catcher) domains() []string {
	if c.Domain == "" {
		return []string{guestnet.ListenerName}
	}
	return []string{guestnet.ListenerName, c.Domain}
}

// domainOf returns the one of some domains that a host is in, or "".
func domainOf(host string, domains []string) string {
	host = "." + strings.TrimSuffix(strings.ToLower(host), ".")
	for _, domain := range domains {
		if strings.HasSuffix(host, "."+domain) {
			return domain
		}
	}
	return ""
}

// Serve finds out what a connection carries, and returns when it has ended.
func (c *Catcher) Serve(ctx context.Context, call Call) {
	in := newTape(call.Conn)
	if call.SMTP {
		c.serveSMTP(ctx, call, in)
		return
	}
	// A browser opens a connection before it has a request for it.
	silence := 3 * quiet
	if call.TLS || slices.Contains(webPorts, call.Port) {
		silence = patience
	}
	_ = call.SetReadDeadline(time.Now().Add(silence))
	start, err := in.Peek(1)
	for err == nil {
		if start, _ = in.Peek(in.Buffered()); http1.Sniff(start) != http1.Maybe {
			break
		}
		_ = call.SetReadDeadline(time.Now().Add(quiet))
		start, err = in.Peek(in.Buffered() + 1)
	}
	switch {
	case strings.HasPrefix(string(start), "PRI * HTTP/2"):
		_ = call.SetReadDeadline(time.Time{})
		web.Serve(ctx, Peeked{call.Conn, in.release()}, c.http2(call))
	case http1.Sniff(start) == http1.Yes:
		c.serveHTTP(ctx, call, in)
	default:
		c.serveRaw(ctx, call, in)
	}
}

// serveRaw records what comes until the client pauses, and then sends the name's response.
func (c *Catcher) serveRaw(ctx context.Context, call Call, in *tape) {
	for until := time.Now().Add(patience); time.Now().Before(until); {
		_, _ = in.Discard(in.Buffered())
		_ = call.SetReadDeadline(time.Now().Add(quiet))
		if _, err := in.Peek(1); err != nil {
			break
		}
	}
	request := in.take()
	err := call.Door(ctx, Claim{Texts: []string{call.Host, startOf(string(request.GetData()))}, Opaque: true}, func(ctx context.Context, v Visit) error {
		callback := &firebreakv1.Callback{Protocol: "tcp", Host: call.Host, Port: uint32(call.Port), Summary: firstLine(request.GetData())}
		if err := c.record(ctx, v, callback, request, v.Name.Response.GetBody()); err != nil {
			return err
		}
		if err := v.delay(ctx); err != nil || len(callback.GetResponse()) == 0 {
			return err
		}
		_ = send(call, callback.GetResponse())
		return nil
	})
	say(call, err)
}

// FailedHandshake records that a client named a host in TLS and then gave up, as one does that
// checks certificates.
func (c *Catcher) FailedHandshake(ctx context.Context, call Call, cause error) {
	_ = call.Door(ctx, Claim{Texts: []string{call.Host}}, func(ctx context.Context, v Visit) error {
		return c.record(ctx, v, &firebreakv1.Callback{Protocol: "tls", Host: call.Host, Port: uint32(call.Port), Summary: cause.Error()}, nil, nil)
	})
}

// record is not undone by a client that hangs up at once, as many do.
func (c *Catcher) record(ctx context.Context, v Visit, callback *firebreakv1.Callback, request *firebreakv1.Body, response []byte) error {
	callback.Name, callback.Source, callback.Host = v.Name.GetId(), v.Source, cmp.Or(callback.GetHost(), v.Name.GetPublicHost())
	return c.Inbox.Record(context.WithoutCancel(ctx), v.Who, callback, request, spool.BodyOf("response", response, inbox.Kept))
}

// delay waits as long as the name's response says.
func (v Visit) delay(ctx context.Context) error {
	if d := v.Name.Response.GetDelay().AsDuration(); d > 0 && !wait.Sleep(ctx, d) {
		return context.Cause(ctx)
	}
	return v.barred()
}

func (v Visit) barred() error {
	if v.Barred == nil {
		return nil
	}
	return v.Barred()
}

func startOf(text string) string { return text[:min(len(text), searched)] }

func firstLine(data []byte) string {
	line, _, _ := strings.Cut(startOf(string(data)), "\n")
	return strings.TrimSpace(line)
}

func send(conn net.Conn, data []byte) error {
	_ = conn.SetWriteDeadline(time.Now().Add(patience))
	_, err := conn.Write(data)
	return err
}

// reason is what a target may be told of an error. It names no engagement, and nothing of the listener's own.
func reason(err error) string {
	switch status.Code(err) {
	case codes.ResourceExhausted, codes.NotFound, codes.PermissionDenied:
		return status.Convert(err).Message()
	case codes.Unknown:
		if status.FromContextError(err).Code() == codes.Unknown {
			slog.Warn("cannot record a callback", "error", err)
		}
	default:
	}
	return "the listener is not taking callbacks for this name now"
}

// say tells a client that speaks no known protocol why it is refused, if it is.
func say(conn net.Conn, err error) {
	if err != nil {
		_ = send(conn, []byte("firebreak: "+reason(err)+"\n"))
	}
}

package mediate

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scrub"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/desk"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/meter"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/vault"
)

// orphanTimeout bounds the wait for the response to an approved request whose client has gone.
const orphanTimeout = time.Minute

// grantNews is how long a host may take to hear of a grant that has already released something.
const grantNews = 2 * time.Second

// An exchange is a request and its response, in either version of HTTP.
type exchange struct {
	passage
	id      string
	started time.Time
	request *http1.Request
	body    payload
	// invite tells a client that waits for leave to send its body to do so.
	invite func()
	// watch returns a channel that is closed if the client stops waiting.
	watch func() (gone <-chan struct{}, stop func())

	// call is set if it is a request to a model.
	call *call

	keys        *vault.Keys
	credentials []string
	committed   bool
	// served tells a replica's proxy that it is over.
	served func()

	sent, sentTrailer, received tape
	// These belong to whoever relays the response.
	status          int
	head, trailer   string
	failure         error
	invited         bool
	upgraded, final bool
	// answered is closed once the response is over. parts counts that and the request, until each is.
	answered chan struct{}
	parts    atomic.Int32
}

func (s *Session) newExchange(req *http1.Request, cut func(error)) *exchange {
	x := &exchange{id: ids.New("x"), started: time.Now(), request: req, served: func() {}}
	x.serving = s.sandbox.Serving()
	x.flow, x.cost, x.cut, x.body.total = s.flow, 1, cut, &s.sandbox.gathered
	x.flow.Content, x.flow.Request = policy.HTTP, req
	if req.Length == 0 {
		x.body.err = io.EOF
	}
	return x
}

// gather reads the start of the body, and returns an error if it is malformed or its client has gone.
func (x *exchange) gather(limit int) error {
	patience := slowPatience
	if x.request.Length < 0 {
		patience = streamPatience
	}
	if x.body.err == nil {
		x.invite()
		x.body.gather(limit, patience)
	}
	if x.body.whole() {
		return nil
	}
	return x.body.err
}

// content returns what has been gathered, without its framing.
func (x *exchange) content() []byte {
	if x.request.Length != http1.Chunked || x.request.Version == versionHTTP2 {
		return x.body.held
	}
	content, _ := io.ReadAll(http1.NewReader(bytes.NewReader(x.body.held)).RequestBody(http1.Chunked).Content())
	return content
}

// admit returns nil once a request may be sent: policy has allowed it or a person has, and its turn has come.
func (s *Session) admit(ctx context.Context, x *exchange) (err error) {
	err = s.unsent(s.AwaitShare(ctx, 1))
	// A form can override its method, which matters unless whatever mutates may pass.
	current := s.sandbox.Policy()
	terms, isForm := current.TermsFor(s.channel, s.endpoint), policy.IsForm(x.request)
	if err == nil && (terms.NeedsBody() || (isForm && (terms.Mutating != policy.Allow || len(terms.Rules) > 0))) {
		err = x.gather(maxShown)
	}
	if x.flow.Content == policy.HTTP {
		x.flow.Bytes, x.flow.Whole = x.content(), x.body.whole()
	}
	if _, raw := errors.AsType[http1.Ambiguous](err); raw {
		return err
	} else if err != nil { // Nothing is sent, but the evidence must say what it was.
		if x.judge(current) == policy.Deny {
			return denial(x.decision.Reason)
		}
		return err
	}
	show := func() (showing, error) {
		if err := x.gather(maxShown); err != nil {
			return showing{}, err
		}
		held := x.body.held
		if x.call != nil {
			held = held[:min(len(held), maxShown)]
		}
		shown := showing{bytes: slices.Concat([]byte(x.request.Head), held), partial: !x.body.whole() || len(held) < len(x.body.held)}
		shown.gone, shown.stop = x.watch()
		return shown, nil
	}
	if s.channel == policy.ChannelModel {
		x.judge(current) // So that nobody is asked about a request that its body denies.
	}
	for {
		if s.place.Kind == policy.Outside && x.unread() {
			s.forget(&x.passage)
			if err := s.readCall(ctx, x); err != nil {
				return s.unsent(err)
			}
		}
		if err := s.clear(ctx, &x.passage, show); err != nil {
			return err
		}
		if s.place.Kind == policy.Outside && x.unread() {
			continue // Its host has only just become a model's.
		}
		released := time.Now()
		if err := s.reserve(ctx, x); err != nil {
			return s.unsent(err)
		}
		if err := s.pace(ctx, meter.Requests, 1); err != nil {
			return s.unsent(err)
		}
		if x.answer.Grant == "" || x.answer.Shown || time.Since(released) < grantNews || s.sandbox.Desk.Stands(x.answer.Grant) {
			return nil
		}
		// Its grant has ended while it waited for its turn.
		s.forget(&x.passage)
		x.answer, x.cleared = desk.Answer{}, ""
	}
}

// prepare returns what is sent over a link for a request that was admitted, once the evidence has it.
func (s *Session) prepare(ctx context.Context, x *exchange, l *link) (out vault.Injected, err error) {
	if err := s.aim(&x.passage, l.addr, l.aliases); err != nil {
		return out, err
	}
	x.served()
	x.served, out.Request = l.announce(x.id), x.request
	if x.call != nil {
		out.Request = asCall(x.request)
	} else if name, value, ok := strings.Cut(s.sandbox.Policy().Channels[s.channel].Header, ": "); ok {
		marked := *x.request
		marked.Fields = marked.Fields.With(name, value)
		out.Request = &marked
	}
	if x.keys, err = s.sandbox.Vault.Keys(ctx); err != nil {
		return out, err
	}
	if x.keys != nil && x.flow.Content == policy.HTTP {
		peer := s.peer(x.flow, l.server)
		if x.keys.NeedsBody(peer, out.Request) {
			// What is wrong with the body comes up again when it is sent.
			_ = x.gather(vault.MaxBody)
		}
		if out, err = x.keys.Inject(ctx, peer, out.Request, x.content(), x.body.whole()); err != nil {
			return out, denial(err.Error())
		}
		if x.credentials = out.Names; len(out.Names) > 0 {
			s.entrusted.Store(true)
		}
	}
	if (x.decision.Mutating || x.cleared != "" || x.call != nil) && !x.committed {
		x.committed = true
		return out, s.commit(ctx, func() *firebreakv1.Event { return s.exchangeEvent("http.request", x, nil) })
	}
	return out, nil
}

// stale reports whether a link was made with a client certificate that is no longer the one to show.
func (s *Session) stale(ctx context.Context, l *link) bool {
	if l.server == nil || l.server.shown == nil {
		return false
	}
	keys, _ := s.sandbox.Vault.Keys(ctx)
	now, _ := keys.Certificate(s.peer(s.offer.flow, l.server))
	return now == nil || !bytes.Equal(now.Certificate[0], l.server.shown.Certificate[0])
}

// scrubbed returns a response's content as the guest may see it. decoded is as for Scrubber.Body.
func (s *Session) scrubbed(x *exchange, scrubber *scrub.Scrubber, fields http1.Fields, content io.Reader) (_ io.Reader, decoded bool, err error) {
	clean, decoded, err := scrubber.Body(fields, content)
	if err != nil && !s.brokered() && x.call == nil {
		return scrubber.Stream(content), false, nil
	}
	return clean, decoded, err
}

// heard notes the head of the server's response.
func (x *exchange) heard(status int, head string) {
	if x.status, x.head = status, head; status == http.StatusUnauthorized {
		x.keys.Rejected(x.credentials)
	}
}

// toClient returns where a response goes. That to an approved request is read, for its hold, even if
// the client has gone.
func (x *exchange) toClient(client io.Writer) io.Writer {
	if !x.answer.Shown {
		return client
	}
	return writerFunc(func(p []byte) (int, error) {
		if n, err := client.Write(p); err != nil && x.received.size() >= maxKept {
			return n, err
		}
		return len(p), nil
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// finish records an exchange that is over.
func (s *Session) finish(x *exchange) {
	if !x.upgraded {
		s.forget(&x.passage)
	}
	x.body.free()
	_, refused := errors.AsType[*refusal](x.failure)
	if cause := context.Cause(s.ctx); x.failure != nil && !refused && errors.Is(cause, ErrCut) {
		x.failure = cause
	}
	s.endCall(x)
	e := s.exchangeEvent("http", x, x.failure)
	detail := e.GetExchange()
	detail.Status, detail.DurationMicros = uint32(x.status), uint64(time.Since(x.started).Microseconds())
	e.Bodies = appendBodies(e.Bodies, textBody("response_head", x.head), x.received.proto("response_body"), textBody("response_trailer", x.trailer))
	if x.answer.Shown && x.answer.Released {
		s.sandbox.Desk.Report(x.answer.Hold, x.status, slices.Concat([]byte(x.head), x.received.proto("").GetData()), detail.GetFailure())
	}
	s.sandbox.AppendPaced(s.lifetime, e)
	x.served()
}

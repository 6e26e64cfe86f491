package mediate

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/switchboard"
)

// greetingPatience is how long a target's client may be silent, before it is taken to await a greeting from
// a server outside. That asks a person, so it is longer than for the listener.
const greetingPatience = time.Second

var destinations = map[policy.Kind]meshv1.Destination{
	policy.AtReplica: meshv1.Destination_DESTINATION_REPLICA, policy.AtBoard: meshv1.Destination_DESTINATION_BOARD,
	policy.AtListener: meshv1.Destination_DESTINATION_LISTENER, policy.AtService: meshv1.Destination_DESTINATION_SERVICE,
}

// Reach opens a tunnel for a flow that policy has allowed to a place.
func (b *Sandbox) Reach(ctx context.Context, place policy.Place, f policy.Flow, serving []string) (*switchboard.Conn, error) {
	return b.Line.Dial(ctx, &meshv1.TunnelHeader{
		Staging: b.Policy().From.Staging, Destination: destinations[place.Kind], Name: string(place.Names[0]), Port: uint32(f.Port),
		Udp: f.Protocol == policy.UDP, Tls: f.TLS, ServerName: text(f.SNI), Serving: serving,
	})
}

// reach makes a connection to the session's place.
func (s *Session) reach(ctx context.Context, p *passage) (Conn, error) {
	f := s.endpoint
	if s.offer != nil && s.place.IsListeners() {
		f = s.offer.flow
	}
	conn, err := s.sandbox.Reach(ctx, s.place, f, p.serving)
	switch failure := status.Convert(err); failure.Code() { //nolint:exhaustive // The rest are failures alike.
	case codes.OK:
		return conn, nil
	case codes.ResourceExhausted, codes.PermissionDenied:
		return nil, denial(failure.Message())
	case codes.Unavailable: // Its text would give the guest an address of the mesh.
		return nil, errors.New("it is not running, or cannot be reached")
	default:
		return nil, errors.New(failure.Message())
	}
}

// Direct reports whether it is for a target or a replica. Those are dialled before the guest is answered.
func (s *Session) Direct() bool {
	return s.channel == policy.ChannelTarget || s.place.Kind == policy.AtReplica
}

// lenient reports whether its server's bytes are relayed whatever their form.
func (s *Session) lenient() bool { return s.Direct() || s.place.Kind == policy.AtListener }

// moved reports whether a policy means something else by its endpoint, as when a real service has been
// made virtual. What that policy allows is not what the session is connected to.
func (s *Session) moved(current *policy.Engagement) bool {
	return current.PlaceOf(s.endpoint).Kind != s.place.Kind
}

// announce tells a replica's proxy that a link's next bytes are an exchange's. Call done once that is over.
func (l *link) announce(exchange string) (done func()) {
	if l.replica == nil {
		return func() {}
	}
	l.replica.Serving(exchange, false)
	return func() { l.replica.Serving(exchange, true) }
}

// awaitsGreeting reports whether the guest is silent where its server may speak first.
func (s *Session) awaitsGreeting() bool {
	if s.link != nil || len(s.in.Buffered()) > 0 || !s.sandbox.Policy().MayAwaitGreeting(s.channel, s.flow) {
		return false
	}
	if s.place.Kind == policy.AtListener {
		return isTimeout(s.fillWithin(patience))
	}
	return isTimeout(s.fillWithin(greetingPatience))
}

// serveGreeted asks for the connection itself, as a stream that has no bytes yet.
func (s *Session) serveGreeted() error {
	f := s.flow
	f.Content = policy.Opaque
	if err := s.pass(f, nil); err != nil {
		return s.streamFailed(err, false)
	}
	return s.serveOpaque(undecided)
}

package forward

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"log/slog"
	"net/http"
	"net/netip"
	"regexp"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/token"
)

const signInTimeout = 10 * time.Second

var (
	// userName is ENGAGEMENT.TENANT, or ENGAGEMENT alone for the default tenant.
	userName = regexp.MustCompile(`^([a-z0-9][a-z0-9-]{0,62})(?:\.([a-z0-9][a-z0-9-]{0,62}))?$`)

	// errSignIn is all that a stranger learns, so that nobody can find out which engagements there are.
	errSignIn   = refusal{http.StatusProxyAuthRequired, "sign in as ENGAGEMENT.TENANT, with the secret that its staging.proxy_secret names, from one of its staging.sources"}
	errFailures = refusal{http.StatusTooManyRequests, "too many sign-ins from this address have failed; wait a second"}
	errControl  = errors.New("the proxy cannot check a sign-in now; its log says why")
)

// A rejection is why a sign-in failed, for the proxy's log.
type rejection string

func (r rejection) Error() string { return string(r) }

const errPassword = rejection("the password is not the value of staging.proxy_secret")

// signIn returns the station of a request's engagement, which must be left afterwards.
func (p *Proxy) signIn(r *http.Request, from *client) (*station, error) {
	user, password, ok := (&http.Request{Header: http.Header{"Authorization": r.Header["Proxy-Authorization"]}}).BasicAuth()
	if !ok {
		return nil, errSignIn // Many clients ask without first.
	}
	from.source.signing.Lock()
	defer from.source.signing.Unlock()
	if from.source.failures.Tokens() < 1 {
		return nil, errFailures
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), signInTimeout)
	defer cancel()
	s, err := p.find(ctx, user, []byte(password), from.addr)
	if err == nil {
		s.noteSource(from.addr)
		return s, nil
	}
	// Without the user, which may be a password in the wrong place.
	p.warnings.Do(func() { slog.Warn("refused a sign-in to the forward proxy", "source", from.addr, "error", err) })
	if _, rejected := errors.AsType[rejection](err); rejected {
		from.source.failures.Allow()
		return nil, errSignIn
	}
	return nil, errControl
}

func (p *Proxy) find(ctx context.Context, user string, password []byte, from netip.Addr) (*station, error) {
	match := userName.FindStringSubmatch(user)
	if match == nil {
		return nil, rejection("the user is not ENGAGEMENT.TENANT")
	}
	key := [2]string{cmp.Or(match[2], token.DefaultTenant), match[1]}
	if s := p.enter(key); s != nil {
		return s.check(password, from)
	}
	t, err := p.readTerms(ctx, key, terms{})
	if err == nil {
		err = t.admit(from) // Before the password, so that no other source can try one.
	}
	if err != nil {
		return nil, err
	}
	reply, err := p.Schedulers.GetKeys(ctx, &meshv1.GetKeysRequest{Tenant: key[0], Engagement: key[1], StagingPassword: password})
	if code := status.Code(err); code != codes.OK && code != codes.FailedPrecondition && code != codes.InvalidArgument {
		return nil, err
	}
	if !reply.GetSignedIn() {
		return nil, errPassword
	}
	s, err := p.open(ctx, key, t, password)
	if err != nil {
		return nil, err
	}
	return s.check(password, from) // Another client may have opened it first.
}

func (t terms) admit(from netip.Addr) error {
	if !engagement.FromStaging(t.engagement, from) {
		return rejection("the source is not among staging.sources")
	}
	return nil
}

// check returns a station that has been entered, or else leaves it.
func (s *station) check(password []byte, from netip.Addr) (*station, error) {
	err := s.terms.admit(from)
	if err == nil && sha256.Sum256(password) != sha256.Sum256(s.password) { // The time that digests take to compare tells nothing.
		err = errPassword
	}
	if err != nil {
		s.leave()
		return nil, err
	}
	return s, nil
}

// GetKeys asks the schedulers for a vault. The password of a staging target that has signed in here is what
// entitles a host with none of the engagement's VMs.
func (p *Proxy) GetKeys(ctx context.Context, req *meshv1.GetKeysRequest, options ...grpc.CallOption) (*meshv1.GetKeysResponse, error) {
	if s := p.enter([2]string{req.GetTenant(), req.GetEngagement()}); s != nil {
		defer s.leave()
		req = proto.CloneOf(req)
		req.StagingPassword = s.password
	}
	return p.Schedulers.GetKeys(ctx, req, options...)
}

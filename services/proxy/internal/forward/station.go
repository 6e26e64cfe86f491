package forward

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/gateway"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/standing"
)

const (
	reviewInterval = time.Second
	// maxNoted bounds the sources that a station records.
	maxNoted = 256
	// maxFlows is one engagement's share of a host's connections.
	maxFlows = maxConnections / 4
)

// terms say who may sign in to an engagement, as of a revision of it and one of its secret.
type terms struct {
	engagement       *firebreakv1.Engagement
	revision, secret int64
}

// readTerms reads the engagement only if it has changed since last. If nobody may sign in, the error is a rejection.
func (p *Proxy) readTerms(ctx context.Context, key [2]string, last terms) (t terms, err error) {
	if t.revision, err = p.Store.Engagements.Revision(ctx, key[:]); err != nil {
		return t, err
	}
	if t.engagement = last.engagement; t.revision != last.revision {
		if t.engagement, err = p.Store.Engagements.Get(ctx, key[:]); state.IgnoreNotFound(err) != nil {
			return t, err
		}
	}
	name := t.engagement.GetStaging().GetProxySecret()
	if name == "" || engagement.Closed(t.engagement) {
		return t, rejection("the user names no open engagement with a staging.proxy_secret")
	}
	t.secret, err = p.Store.Secrets.Revision(ctx, state.Key{key[0], name})
	return t, err
}

// A station serves one engagement's staging target, from its first sign-in until its terms change or it is idle.
type station struct {
	proxy *Proxy
	key   [2]string
	// terms and password are those of that sign-in.
	terms    terms
	password []byte
	standing *standing.Engagement
	who      *meshv1.Attachment
	outpost  *gateway.Outpost
	// close cuts its connections, and returns once they are recorded.
	close func()
	// life ends when it closes.
	life context.Context //nolint:containedctx // The station's lifetime.

	// These are guarded by the proxy's lock.
	users    int
	flows    int
	left     time.Time
	noted    []netip.Addr
	reviewed terms
}

// open starts a station, unless there is one by now, and enters it.
func (p *Proxy) open(ctx context.Context, key [2]string, t terms, password []byte) (*station, error) {
	e, err := p.Engagements.Acquire(ctx, key[0], key[1])
	if err != nil {
		return nil, err
	}
	who := &meshv1.Attachment{Tenant: key[0], Engagement: key[1], Branch: "main", Sandbox: "staging-" + p.Host}
	e.Shared.Desk.Sweep(who.GetSandbox())
	s := &station{proxy: p, key: key, terms: t, reviewed: t, password: password, standing: e, who: who, outpost: gateway.NewOutpost(who, e.Shared, p.Upstream), users: 1}
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	s.life = life
	s.close = sync.OnceFunc(func() {
		end()
		s.outpost.Close()
		p.mu.Lock()
		p.unlist(s)
		p.mu.Unlock()
		e.Release()
	})

	p.mu.Lock()
	other, stopped := p.stations[key], p.stopped
	if other != nil {
		other.users++
	} else if !stopped {
		p.stations[key] = s
		p.workers.Go(func() { s.watch(life) })
	}
	p.mu.Unlock()
	if other != nil {
		s.close()
		return other, nil
	}
	// A change since t was read may have been flushed before there was this station to tell.
	if stopped || s.review(ctx) != nil {
		s.close()
		return nil, errors.New("the engagement's terms changed during the sign-in, or the proxy is stopping")
	}
	return s, nil
}

// unlist needs the lock.
func (p *Proxy) unlist(s *station) {
	if p.stations[s.key] == s {
		delete(p.stations, s.key)
	}
}

// enter returns an engagement's station, or nil. It does not close for idleness until it has been left.
func (p *Proxy) enter(key [2]string) *station {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.stations[key]
	if s != nil {
		s.users++
	}
	return s
}

func (s *station) leave() {
	s.proxy.mu.Lock()
	defer s.proxy.mu.Unlock()
	s.users, s.left = s.users-1, time.Now()
}

// admit is Outpost.Admit within the engagement's limit on flows. It keeps the station for as long as the flow lasts.
func (s *station) admit(to scope.Destination) (func(mediate.Conn), error) {
	if !s.countFlow(1) {
		return nil, refusal{http.StatusTooManyRequests, fmt.Sprintf("the engagement has its limit of %d connections through this proxy", maxFlows)}
	}
	serve, err := s.outpost.Admit(to.Name, to.Addr, to.Port)
	if err != nil {
		s.countFlow(-1)
	}
	if errors.Is(err, context.Canceled) {
		return nil, errors.New("the engagement's terms have just changed; try again")
	} else if err != nil {
		return nil, err
	}
	return func(conn mediate.Conn) {
		defer s.countFlow(-1)
		serve(conn)
	}, nil
}

// countFlow adds n to the open flows if there is room for that, and reports whether there was.
func (s *station) countFlow(n int) bool {
	s.proxy.mu.Lock()
	defer s.proxy.mu.Unlock()
	if s.flows+n > maxFlows {
		return false
	}
	s.flows, s.left = s.flows+n, time.Now()
	return true
}

// noteSource records the first sign-in from an address.
func (s *station) noteSource(addr netip.Addr) {
	s.proxy.mu.Lock()
	defer s.proxy.mu.Unlock()
	if s.proxy.stations[s.key] == s && len(s.noted) < maxNoted && !slices.Contains(s.noted, addr) {
		s.noted = append(s.noted, addr)
		s.standing.Append(&firebreakv1.Event{Kind: "staging.signin", Sandbox: s.who.GetSandbox(), Branch: s.who.GetBranch(), Reason: "from " + addr.String()})
	}
}

func (s *station) watch(ctx context.Context) {
	for p := s.proxy; wait.Sleep(ctx, reviewInterval); {
		p.mu.Lock()
		idle := s.users == 0 && s.flows == 0 && time.Since(s.left) > idleTimeout
		if idle {
			p.unlist(s)
		}
		if p.mu.Unlock(); idle {
			s.close()
		} else {
			_ = s.review(ctx) // Without etcd, its engagement stalls.
		}
	}
}

// review closes the station if its sources or its secret have changed. Those who still may then sign in again.
func (s *station) review(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, signInTimeout)
	defer cancel()
	s.proxy.mu.Lock()
	last := s.reviewed
	s.proxy.mu.Unlock()
	now, err := s.proxy.readTerms(ctx, s.key, last)
	if err == nil && (now.secret != last.secret || !proto.Equal(now.engagement.GetStaging(), last.engagement.GetStaging())) {
		err = rejection("the engagement's staging terms have changed")
	}
	if _, rejected := errors.AsType[rejection](err); rejected {
		s.close()
	} else if err == nil {
		s.proxy.mu.Lock()
		s.reviewed = now
		s.proxy.mu.Unlock()
	}
	return err
}

// Flush returns once an engagement's present terms hold for its staging target, and what it did is written.
func (p *Proxy) Flush(ctx context.Context, tenant, name string) error {
	s := p.enter([2]string{tenant, name})
	if s == nil {
		return nil
	}
	defer s.leave()
	err := s.review(ctx)
	if _, closed := errors.AsType[rejection](err); closed {
		return nil
	}
	s.outpost.Flush()
	return err
}

func (p *Proxy) closeStations() {
	p.mu.Lock()
	p.stopped = true
	all := slices.Collect(maps.Values(p.stations))
	p.mu.Unlock()
	for _, s := range all {
		s.close()
	}
}

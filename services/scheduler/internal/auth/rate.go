package auth

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/token"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// quotaLife is how long a change to a tenant's rate may take.
	quotaLife = time.Second
	// slicesPerSecond bounds the writes to etcd that a tenant's calls cause.
	slicesPerSecond = 10
	maxRemembered   = 1024
	// refusalDelay is how long a token's refusals take, after its first in a second.
	refusalDelay = 200 * time.Millisecond
	// unmeteredRate and unmeteredBurst are for each token at each scheduler. They need no write to etcd, so that a kill does not.
	unmeteredRate, unmeteredBurst = 50, 2000
)

// A share is this scheduler's part of one tenant's rate, for its agents or for the rest. Schedulers take each second's calls from etcd in
// slices, so that together they never admit more.
type share struct {
	mu    sync.Mutex
	limit uint32
	read  time.Time
	// In second, left have been taken and not used. With spent, etcd has no more.
	second int64
	left   uint32
	spent  bool
	// refused has the hashes of good tokens that have been refused in this second.
	refused map[string]bool
}

// unmetered are the calls with which a person stops whatever is using up the rate.
var unmetered = []string{
	firebreakv1.HaltService_Pause_FullMethodName, firebreakv1.HaltService_Kill_FullMethodName,
	firebreakv1.TenantService_RevokeToken_FullMethodName, firebreakv1.TenantService_ListTokens_FullMethodName,
}

func fingerprint(t token.Token) string { return t.ID + string(t.Hash()) }

// A pool is whose calls count together. Agents have their own, so that one which runs away keeps no person out.
type pool struct {
	tenant string
	agents bool
}

func (p pool) key() state.Key {
	if p.agents {
		return state.Key{p.tenant, "agents"}
	}
	return state.Key{p.tenant}
}

// refuseEarly spares etcd a read for each call of a flood, and answers slowly, so that a caller which tries again at once cannot keep us busy.
func (g *Gate) refuseEarly(ctx context.Context, t token.Token, method string) error {
	if slices.Contains(unmetered, method) {
		return nil
	}
	g.mu.Lock()
	people, agents := g.shares[pool{t.Tenant, false}], g.shares[pool{t.Tenant, true}]
	g.mu.Unlock()
	err := cmp.Or(people.refuseAgain(t), agents.refuseAgain(t))
	if err != nil {
		wait.Sleep(ctx, refusalDelay)
	}
	return err
}

func (s *share) refuseAgain(t token.Token) error {
	if s == nil || !s.mu.TryLock() {
		return nil
	}
	defer s.mu.Unlock()
	if s.second == time.Now().Unix() && s.refused[fingerprint(t)] {
		return s.refusal()
	}
	return nil
}

// paceUnmetered bounds what one token can add to the audit log with the calls that are free.
func (g *Gate) paceUnmetered(t token.Token) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	pace := cmp.Or(g.paces[t.ID], rate.NewLimiter(unmeteredRate, unmeteredBurst))
	if g.paces[t.ID] = pace; !pace.Allow() {
		return status.Errorf(codes.ResourceExhausted, "one token may make %d such calls a second; try again in a moment", unmeteredRate)
	}
	return nil
}

// charge counts a call of a good token. The platform's own are free.
func (g *Gate) charge(ctx context.Context, caller Caller, t token.Token, method string) error {
	role := caller.Token.GetRole()
	if caller.IsPlatform() || role == firebreakv1.Role_ROLE_JOIN {
		return nil
	} else if slices.Contains(unmetered, method) && slices.Contains(rpc.AccessOf(method).GetRoles(), role) {
		return g.paceUnmetered(t)
	}
	p := pool{t.Tenant, role == firebreakv1.Role_ROLE_AGENT}
	g.mu.Lock()
	s := cmp.Or(g.shares[p], &share{})
	g.shares[p] = s
	g.mu.Unlock()

	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.read) > quotaLife {
		tenant, err := g.store.Tenants.Get(ctx, state.Key{t.Tenant})
		if state.IsNotFound(err) || tenant.GetPurging() {
			return errBadToken
		} else if err != nil {
			return err
		}
		s.limit, s.read = tenant.GetQuota().GetCallsPerSecond(), time.Now()
	}
	if s.limit == 0 {
		return nil
	}
	if now := time.Now().Unix(); now != s.second {
		s.second, s.left, s.spent, s.refused = now, 0, false, map[string]bool{}
	}
	if s.left == 0 && !s.spent {
		if err := s.takeSlice(ctx, g.store, p.key()); err != nil {
			return err
		}
	}
	if s.left > 0 {
		s.left--
		return nil
	}
	if len(s.refused) < maxRemembered {
		s.refused[fingerprint(t)] = true
	}
	return s.refusal()
}

func (s *share) takeSlice(ctx context.Context, store *state.Store, key state.Key) error {
	var slice uint32
	err := store.Transact(ctx, func(tx *state.Tx) error {
		allowance, err := store.Allowances.Read(tx, key)
		// A scheduler whose clock is a little behind takes from the later second, and does not begin its own again.
		if ahead := allowance.GetSecond() - s.second; ahead < 0 || ahead > 5 {
			allowance = &meshv1.Allowance{Second: s.second}
		}
		if slice = min(max(1, s.limit/slicesPerSecond), s.limit-min(s.limit, allowance.GetTaken())); slice > 0 {
			allowance.Taken += slice
			store.Allowances.Write(tx, key, allowance)
		}
		return state.IgnoreNotFound(err)
	})
	if err == nil {
		s.left, s.spent = slice, slice == 0
	}
	return err
}

func (s *share) refusal() error {
	refusal := status.Newf(codes.ResourceExhausted, "the tenant's quota is %d calls a second; try again in a moment", s.limit)
	if detailed, err := refusal.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Until(time.Unix(s.second+1, 0)))}); err == nil {
		refusal = detailed
	}
	return refusal.Err()
}

// forgetShares drops those of tenants that have made no call for a while.
func (g *Gate) forgetShares() {
	g.mu.Lock()
	defer g.mu.Unlock()
	maps.DeleteFunc(g.paces, func(_ string, pace *rate.Limiter) bool { return pace.Tokens() >= unmeteredBurst })
	maps.DeleteFunc(g.shares, func(_ pool, s *share) bool {
		if !s.mu.TryLock() {
			return false
		}
		defer s.mu.Unlock()
		return time.Since(s.read) > time.Minute
	})
}

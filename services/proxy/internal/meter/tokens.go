package meter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// A request's tokens are known only afterwards. So the most that it may use is set aside in the ledger
// before it is sent, and exchanged for what it did use. Requests are few, and each makes its own writes.

const (
	// reservationLife is how long it takes for the reservation of a proxy that has died to count as used.
	reservationLife = 15 * time.Minute
	// maxReserved bounds an engagement's requests that are under way, and so its ledger.
	maxReserved = 1024
	// maxReservedByOne keeps one sandbox from taking all of those.
	maxReservedByOne = 128
	// reservePatience is how long a request waits for others to settle.
	reservePatience = time.Minute
	settleTimeout   = 5 * time.Second
)

// Spent is the error for a request that a token budget has no room for.
type Spent struct{ Budget, Used, Reserved uint64 }

func (e *Spent) Error() string {
	const advice = "an admin can raise channels.model.token_budget with `firebreak engagement update`"
	switch {
	case e.Used >= e.Budget:
		return fmt.Sprintf("the engagement's budget of %d tokens is spent (%d used); %s", e.Budget, e.Used, advice)
	case e.Used+e.Reserved >= e.Budget:
		return fmt.Sprintf("the rest of the engagement's budget of %d tokens is set aside for requests that have not ended; %s", e.Budget, advice)
	}
	return fmt.Sprintf("too many requests to models have not ended: a sandbox may have %d, and its engagement %d", maxReservedByOne, maxReserved)
}

// errUncounted is for a guest, which must not be given etcd's own words.
var errUncounted = errors.New("the token budget cannot be checked just now")

// A settlement is one that the ledger does not have yet.
type settlement struct{ reserved, used uint64 }

// ReservationID returns the id for one of a sandbox's requests.
func ReservationID(sandbox, request string) string { return sandbox + "/" + request }

// Reserve sets tokens aside under an id, provided that any of the budget is left. It waits while the rest
// is only set aside. If there is no room the error is a *Spent. Settle it afterwards.
func (m *Meter) Reserve(ctx context.Context, id string, tokens uint64, budget func() uint64) error {
	// Each failure leaves a settlement, so they would pile up for as long as etcd refuses writes.
	if m.owing() >= maxReserved && m.payUp(ctx) != nil {
		return cmp.Or(context.Cause(ctx), errUncounted)
	}
	sandbox, _, _ := strings.Cut(id, "/")
	for deadline := time.Now().Add(reservePatience); ; {
		var short *Spent
		err := m.changeTokens(ctx, func(ledger *meshv1.Ledger) bool {
			short = &Spent{Budget: budget(), Used: ledger.GetTokens()}
			own := 0
			for other, r := range ledger.GetReserved() {
				short.Reserved += r.GetTokens()
				if owner, _, _ := strings.Cut(other, "/"); owner == sandbox {
					own++
				}
			}
			if short.Budget > 0 && (short.Used+short.Reserved >= short.Budget || len(ledger.GetReserved()) >= maxReserved || own >= maxReservedByOne) {
				return false
			}
			if short = nil; ledger.Reserved == nil {
				ledger.Reserved = map[string]*meshv1.Reservation{}
			}
			ledger.Reserved[id] = &meshv1.Reservation{Tokens: tokens, Expires: time.Now().Add(reservationLife).Unix()}
			return true
		})
		switch {
		case err != nil:
			m.owe(id, settlement{reserved: tokens}) // It may have been stored.
			return cmp.Or(context.Cause(ctx), errUncounted)
		case short == nil:
			return nil
		case short.Used >= short.Budget || time.Now().After(deadline):
			return short
		case !wait.Sleep(ctx, period/2+rand.N(period)):
			return context.Cause(ctx)
		}
	}
}

// Settle exchanges a reservation for what was used, even if ctx has ended. If etcd is away, that goes
// with this host's next write. Until then the reservation stands.
func (m *Meter) Settle(ctx context.Context, id string, reserved, used uint64) {
	m.owe(id, settlement{reserved, used})
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), settleTimeout)
	defer cancel()
	_ = m.payUp(ctx)
}

func (m *Meter) owe(id string, s settlement) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.owed[id] = s
}

func (m *Meter) owing() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.owed)
}

func (m *Meter) payUp(ctx context.Context) error { return m.changeTokens(ctx, nil) }

// changeTokens brings the ledger up to date, and applies any change in the same write. This host makes
// one at a time, so that its own do not undo each other.
func (m *Meter) changeTokens(ctx context.Context, change func(*meshv1.Ledger) bool) error {
	select {
	case m.counting <- struct{}{}:
		defer func() { <-m.counting }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	m.mu.Lock()
	owed := maps.Clone(m.owed)
	m.mu.Unlock()
	if len(owed) == 0 && change == nil {
		return nil
	}
	err := m.update(ctx, func(ledger *meshv1.Ledger) bool {
		settled := settle(ledger, owed, time.Now())
		return (change != nil && change(ledger)) || settled
	})
	if err == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		for id := range owed {
			delete(m.owed, id)
		}
	}
	return err
}

func settle(ledger *meshv1.Ledger, owed map[string]settlement, now time.Time) (changed bool) {
	for id, s := range owed {
		if _, stands := ledger.GetReserved()[id]; stands {
			delete(ledger.Reserved, id)
			ledger.Tokens, changed = ledger.GetTokens()+s.used, true
		} else if s.used > s.reserved && ledger.GetTokens() > 0 { // It has expired. With no tokens, the engagement has closed.
			ledger.Tokens, changed = ledger.GetTokens()+s.used-s.reserved, true
		}
	}
	for id, r := range ledger.GetReserved() {
		if now.Unix() >= r.GetExpires() {
			delete(ledger.Reserved, id)
			ledger.Tokens, changed = ledger.GetTokens()+r.GetTokens(), true
		}
	}
	return changed
}

package meter

import (
	"context"
	"fmt"
	"slices"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// maxFirstSlice is the most that a host takes of a cap before it knows how fast it spends.
	maxFirstSlice = 1 << 20
	// idleSlice is how long a host keeps bytes that it is not spending.
	idleSlice = time.Second
	// grace is how long a host that first finds a cap short waits for the others to give bytes back.
	grace = 2 * time.Second
)

// Exhausted is the error for bytes that a cap has no room for.
type Exhausted struct {
	Owner string
	Cap   uint64
}

func (e *Exhausted) Error() string {
	return fmt.Sprintf("the egress cap of %s for %s is exhausted; an admin can raise it with `firebreak engagement update`", size(e.Cap), e.Owner)
}

// size writes n exactly, as an engagement file might.
func size(n uint64) string {
	for _, unit := range []struct {
		name  string
		bytes uint64
	}{{"TB", 1e12}, {"TiB", 1 << 40}, {"GB", 1e9}, {"GiB", 1 << 30}, {"MB", 1e6}, {"MiB", 1 << 20}, {"kB", 1e3}, {"KiB", 1 << 10}} {
		if n%unit.bytes == 0 {
			return fmt.Sprint(n/unit.bytes, unit.name)
		}
	}
	return fmt.Sprint(n, " bytes")
}

// An account is this host's part of one cap.
type account struct {
	owner string
	limit uint64
	// stock is what was taken and has not been spent. left is what no host had taken at checked,
	// which is zero until the ledger has been read under this limit.
	stock, left uint64
	checked     time.Time
	// spent is the bytes since then, and wanted those that calls are waiting for.
	spent, wanted uint64
	lastUse       time.Time
	// short is when the cap first had no room.
	short time.Time
}

// Spend counts bytes against every budget's cap, or against none. If a cap has no room for them, the
// error is an *Exhausted. It waits when this host has to take more from the ledger.
func (m *Meter) Spend(ctx context.Context, budgets []policy.Budget, bytes int) error {
	if bytes <= 0 || !slices.ContainsFunc(budgets, func(b policy.Budget) bool { return b.Egress > 0 }) {
		return nil
	}
	n := uint64(bytes)
	m.mu.Lock()
	defer m.mu.Unlock()
	accounts := make([]*account, 0, 4)
	for _, budget := range budgets {
		if budget.Egress > 0 {
			accounts = append(accounts, m.account(budget))
		}
	}
	for {
		if done, err := spend(accounts, n, time.Now()); done || err != nil {
			return err
		}
		for _, a := range accounts {
			a.wanted += n
		}
		settled := m.settled.Next()
		wait.Nudge(m.wake)
		m.mu.Unlock()
		select {
		case <-settled:
		case <-ctx.Done():
		}
		m.mu.Lock()
		for _, a := range accounts {
			a.wanted -= n
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}

func (m *Meter) account(budget policy.Budget) *account {
	a := m.accounts[budget.Owner]
	if a == nil {
		a = &account{owner: budget.Owner}
		m.accounts[a.owner] = a
	}
	if a.limit != budget.Egress {
		a.limit, a.checked, a.short = budget.Egress, time.Time{}, time.Time{}
	}
	return a
}

func spend(accounts []*account, n uint64, now time.Time) (done bool, err error) {
	done = true
	for _, a := range accounts {
		if a.exhausted(n, now) {
			return false, &Exhausted{a.owner, a.limit}
		}
		done = done && a.stock >= n && !a.checked.IsZero()
	}
	if done {
		for _, a := range accounts {
			a.stock, a.spent, a.lastUse = a.stock-n, a.spent+n, now
		}
	}
	return done, nil
}

func (a *account) exhausted(n uint64, now time.Time) bool {
	if n > a.limit {
		return true
	}
	if n <= a.stock+a.left || now.Sub(a.checked) > review {
		return false
	}
	if a.short.IsZero() {
		a.short = now
	}
	return a.checked.Sub(a.short) >= grace
}

func (a *account) due(now time.Time) bool {
	return a.wanted > 0 || a.stock > 0 && now.Sub(a.checked) >= review || a.spent > a.stock/4 && a.left > 0
}

// A draw is what a round does for an account. What it gives back leaves the stock before the write,
// and what it gets enters afterwards.
type draw struct {
	account                       *account
	limit, got, gave, left, spent uint64
}

// draw needs the lock. It reports whether it changed the ledger.
func (m *Meter) draw(ledger *meshv1.Ledger, now time.Time) (draws []draw, changed bool) {
	for _, a := range m.accounts {
		if !a.due(now) {
			continue
		}
		var spare uint64
		if a.wanted > 0 || now.Sub(a.lastUse) < idleSlice {
			spare = 4 * a.spent
			if ledger.GetEgress()[a.owner] < a.limit { // Otherwise a host has run short.
				spare = max(spare, min(a.limit/64, maxFirstSlice))
			}
		}
		d := a.draw(ledger, spare)
		draws, changed = append(draws, d), changed || d.got != d.gave
	}
	return draws, changed
}

// draw makes the stock what is wanted and some to spare, but never spares over half of what there is.
func (a *account) draw(ledger *meshv1.Ledger, spare uint64) draw {
	taken := ledger.GetEgress()[a.owner]
	gone := taken - min(taken, a.stock) // Spent, or with other hosts.
	there := a.limit - min(a.limit, gone)
	keep := min(there, a.wanted)
	keep += min(spare, (there-keep)/2)
	d := draw{account: a, limit: a.limit, left: there - keep, spent: a.spent}
	if keep < a.stock {
		d.gave = a.stock - keep
	} else {
		d.got = keep - a.stock
	}
	a.stock -= d.gave
	if ledger.Egress == nil {
		ledger.Egress = map[string]uint64{}
	}
	ledger.Egress[a.owner] = gone + keep
	return d
}

func (d draw) undo() { d.account.stock += d.gave }

func (d draw) apply(now time.Time) {
	a := d.account
	if a.stock, a.spent = a.stock+d.got, a.spent-d.spent; a.limit == d.limit {
		a.left, a.checked = d.left, now
	}
}

// giveBack returns every stock to the ledger.
func (m *Meter) giveBack(ctx context.Context) error {
	stocks := map[string]uint64{}
	m.mu.Lock()
	for _, a := range m.accounts {
		if a.stock > 0 {
			stocks[a.owner], a.stock = a.stock, 0
		}
	}
	m.mu.Unlock()
	if len(stocks) == 0 {
		return nil
	}
	return m.update(ctx, func(ledger *meshv1.Ledger) (changed bool) {
		for owner, stock := range stocks {
			// A closed engagement's ledger is gone, and stays so.
			if taken := ledger.GetEgress()[owner]; taken >= stock {
				ledger.Egress[owner], changed = taken-stock, true
			}
		}
		return changed
	})
}

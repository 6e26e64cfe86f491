package meter

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// A fakeLedger stands in for etcd, so that hours can pass and faults can be made. Like etcd, it takes
// time to answer, and refuses a write if another came first.
type fakeLedger struct {
	mu       sync.Mutex
	ledger   *meshv1.Ledger
	writes   int
	largest  int
	away     bool
	mistaken float64 // How many of the writes that it stores are reported as failed.
}

var errAway = errors.New("etcd is away")

func newLedger() *fakeLedger { return &fakeLedger{ledger: &meshv1.Ledger{}} }

func (f *fakeLedger) with(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

func (f *fakeLedger) update(ctx context.Context, change func(*meshv1.Ledger) bool) error {
	for {
		f.mu.Lock()
		ledger, revision, away := proto.CloneOf(f.ledger), f.writes, f.away
		f.mu.Unlock()
		if !wait.Sleep(ctx, time.Millisecond+rand.N(5*time.Millisecond)) || away {
			return errAway
		}
		if !change(ledger) {
			return nil
		}
		time.Sleep(time.Millisecond + rand.N(20*time.Millisecond))
		if stored, err := f.store(ledger, revision); stored {
			return err
		}
	}
}

func (f *fakeLedger) store(ledger *meshv1.Ledger, revision int) (bool, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if revision != f.writes {
		return false, nil
	}
	f.ledger, f.writes, f.largest = ledger, f.writes+1, max(f.largest, proto.Size(ledger))
	if rand.Float64() < f.mistaken {
		return true, errAway
	}
	return true, nil
}

// host starts a meter, as a proxy does.
func (f *fakeLedger) host(t *testing.T) *Meter {
	m := start(f.update, slog.New(slog.DiscardHandler))
	t.Cleanup(m.Close)
	return m
}

package spool

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// A slowMonitor is a fake, for its pace: it stores one batch at a time in the order of their coming, at a MiB a second.
type slowMonitor struct {
	monitor
	turn chan struct{}
}

func newSlowMonitor() *slowMonitor {
	return &slowMonitor{monitor{next: map[string]uint64{}}, make(chan struct{}, 1)}
}

func (m *slowMonitor) Ingest(ctx context.Context, req *meshv1.IngestRequest, _ ...grpc.CallOption) (*meshv1.IngestResponse, error) {
	select {
	case m.turn <- struct{}{}:
		defer func() { <-m.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	time.Sleep(time.Duration(proto.Size(req)) * time.Second >> 20)
	return m.monitor.Ingest(ctx, req)
}

func TestOneTenantsFloodDoesNotDelayAnothersEvents(t *testing.T) {
	for _, size := range []int{smallBytes / 2, 256 << 10} {
		synctest.Test(t, func(t *testing.T) {
			s, err := Open(t.TempDir(), Options{Quota: 512 << 10, StallAfter: time.Hour, SendFor: time.Hour}, newSlowMonitor())
			must(t, err)
			defer func() { must(t, s.Close()) }()
			for i := range 40 {
				l, err := s.Hold("loud", fmt.Sprint("e", i))
				must(t, err)
				must(t, l.Commit(t.Context(), event("flood", size)))
			}
			for _, tenant := range []string{"quiet", "loud"} {
				if tenant == "loud" && size < smallBytes {
					continue
				}
				l, err := s.Hold(tenant, "shop")
				must(t, err)
				synctest.Wait()
				began := time.Now()
				must(t, errors.Join(l.Commit(t.Context(), event("one", 0)), s.Flush(t.Context(), tenant, "shop")))
				ahead := map[bool]int{true: smallBatches, false: largeBatches}[size < smallBytes]
				if took, limit := time.Since(began), time.Duration((ahead+1)*size)*time.Second>>20; took > limit {
					t.Errorf("behind batches of %d bytes, an event of the %s tenant took %s, which is more than %s", size, tenant, took, limit)
				}
			}
		})
	}
}

func TestUnansweredBatchesHoldUpTheirTenantOnlyBriefly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newSlowMonitor()
		s, err := Open(t.TempDir(), Options{Quota: quota, StallAfter: time.Hour}, ingestFunc(func(ctx context.Context, req *meshv1.IngestRequest) error {
			if strings.HasPrefix(req.GetEngagement(), "stuck") {
				<-ctx.Done()
				return ctx.Err()
			}
			_, err := m.Ingest(ctx, req)
			return err
		}))
		must(t, err)
		defer func() { must(t, s.Close()) }()
		for i := range smallBatches {
			l, err := s.Hold("acme", fmt.Sprint("stuck", i))
			must(t, errors.Join(err, l.Commit(t.Context(), event("stuck", 0))))
		}
		synctest.Wait()
		l, err := s.Hold("acme", "shop")
		must(t, errors.Join(err, l.Commit(t.Context(), event("free", 0))))
		if time.Sleep(turnTimeout + time.Second); m.kinds() != "free" {
			t.Errorf("the monitor has %q", m.kinds())
		}
	})
}

type ingestFunc func(context.Context, *meshv1.IngestRequest) error

func (f ingestFunc) Ingest(ctx context.Context, req *meshv1.IngestRequest, _ ...grpc.CallOption) (*meshv1.IngestResponse, error) {
	return &meshv1.IngestResponse{}, f(ctx, req)
}

func TestMakingOneLogHoldsUpNoOther(t *testing.T) {
	s, _ := open(t, t.TempDir(), &monitor{})
	making, made, held := make(chan struct{}), make(chan struct{}), make(chan *Log, 2)
	s.create = func(path string, capacity int64) (*ring, error) {
		close(making) // A second try at the same file would panic.
		<-made
		return createRing(path, capacity)
	}
	hold := func(tenant string, to chan *Log) {
		l, _ := s.Hold(tenant, "shop")
		to <- l
	}
	go hold("loud", held)
	go hold("loud", held)
	<-making
	other := make(chan *Log, 1)
	go hold("acme", other)
	select {
	case <-other:
	case <-time.After(30 * time.Second):
		t.Error("one tenant waited for another's disk")
	}
	close(made)
	if first, second := <-held, <-held; first == nil || first != second {
		t.Errorf("one engagement has the logs %p and %p", first, second)
	}
}

func TestCloseSendsWhileTheMonitorTakesAndNoLonger(t *testing.T) {
	for _, c := range []struct {
		name          string
		down          bool
		sendFor, took time.Duration
		all           bool
	}{{"AllOfIt", false, time.Minute, 6 * time.Second, true}, {"UpToItsTime", false, 3 * time.Second, 4 * time.Second, false}, {"NotToOneThatIsDown", true, time.Minute, closePatience, false}} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := newSlowMonitor()
				m.set(c.down, false)
				s, err := Open(t.TempDir(), Options{Quota: 8 << 20, StallAfter: time.Hour, SendFor: c.sendFor}, m)
				must(t, err)
				l, err := s.Hold("acme", "shop")
				must(t, err)
				for range 50 {
					l.Append(event("e", 100<<10))
				}
				began := time.Now()
				must(t, s.Close())
				if took := time.Since(began); (len(m.events) == 50) != c.all || took > c.took+time.Second {
					t.Errorf("it sent %d events in %s", len(m.events), took)
				}
			})
		})
	}
}

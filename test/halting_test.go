package test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// These helpers halt things, and watch what still arrives.

var threeHostNames = []string{"host1", "host2", "host3"}

func (g guest) engagementTarget() *firebreakv1.HaltTarget {
	return firebreak.EngagementTarget(g.GetEngagement())
}

// obeyed wants every host to have acknowledged.
func obeyed(t *testing.T) func(*firebreakv1.HaltOutcome, error) *firebreakv1.HaltOutcome {
	return func(outcome *firebreakv1.HaltOutcome, err error) *firebreakv1.HaltOutcome {
		t.Helper()
		if check(t, err); len(outcome.GetUnacknowledged()) > 0 {
			t.Fatalf("not every host obeyed: %v", outcome)
		}
		return outcome
	}
}

func (w *world) pause(t *testing.T, target *firebreakv1.HaltTarget) *firebreakv1.Halt {
	t.Helper()
	return obeyed(t)(w.Pause(t.Context(), target, "it strayed", false)).GetHalt()
}

func (w *world) unpause(t *testing.T, target *firebreakv1.HaltTarget) {
	t.Helper()
	obeyed(t)(w.Resume(t.Context(), target, "it was looked at"))
}

// A drip sends a datagram and a ping every few milliseconds, each kind on one flow. Each says when it was
// sent, so what is late cannot be mistaken for what should not have passed.
type drip struct {
	t *testing.T
	// These are Unix nanoseconds: of the last that was sent, and of the latest of each kind to arrive.
	sent    atomic.Int64
	arrived [2]atomic.Int64
}

const (
	dripInterval = 10 * time.Millisecond
	// dripWitnesses is how many must have been stopped.
	dripWitnesses = 15
)

// drip sends to a host, to a UDP port of its own, until the test ends.
func (s standIn) drip(t *testing.T, h target) *drip {
	t.Helper()
	d := &drip{t: t}
	udp, err := h.ListenUDP(0)
	check(t, err)
	mark := uint64(udp.LocalAddr().(*net.UDPAddr).Port) //nolint:forcetypeassert // It asked for UDP.
	sinks, sources := [2]net.PacketConn{udp}, [2]net.Conn{}
	check(t, h.Do(func() (err error) {
		sinks[1], err = net.ListenPacket("ip4:icmp", h.v4)
		return err
	}))
	check(t, s.Do(func() error {
		var errs [2]error
		sources[0], errs[0] = net.Dial("udp", fmt.Sprint(h.v4, ":", mark))
		sources[1], errs[1] = net.Dial("ip4:icmp", h.v4)
		return errors.Join(errs[:]...)
	}))
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	var loops sync.WaitGroup
	t.Cleanup(func() {
		cancel()
		for i := range sinks {
			sinks[i].Close()
			sources[i].Close()
		}
		loops.Wait()
	})
	for i, sink := range sinks {
		loops.Go(func() {
			for got := make([]byte, 1500); ctx.Err() == nil; {
				if n, _, _ := sink.ReadFrom(got); n == 24 && binary.BigEndian.Uint64(got[8:]) == mark {
					d.arrived[i].Store(int64(binary.BigEndian.Uint64(got[16:])))
				}
			}
		})
	}
	loops.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(dripInterval) {
			now := time.Now().UnixNano()
			echo := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64([]byte{8, 0, 0, 0, byte(mark >> 8), byte(mark), 0, 0}, mark), uint64(now))
			binary.BigEndian.PutUint16(echo[2:], ^checksum.Checksum(echo, 0))
			for _, source := range sources {
				_, _ = source.Write(echo) // A denial comes back as an error.
			}
			d.sent.Store(now)
		}
	})
	d.flows()
	return d
}

// flows waits for one of each kind that is sent from now on.
func (d *drip) flows() {
	d.t.Helper()
	now := time.Now().UnixNano()
	eventually(d.t, func() error {
		if min(d.arrived[0].Load(), d.arrived[1].Load()) < now {
			return errors.New("its datagrams or its pings do not arrive")
		}
		return nil
	})
}

// passedSince sends for a while after a moment, and returns an error if any of that arrives.
func passedSince(moment time.Time, drips ...*drip) error {
	var errs []error
	for i, d := range drips {
		for d.sent.Load() < moment.Add(dripWitnesses*dripInterval).UnixNano() {
			time.Sleep(dripInterval)
		}
		for kind, name := range []string{"datagram", "ping"} {
			if late := time.Duration(d.arrived[kind].Load() - moment.UnixNano()); late > 0 {
				errs = append(errs, fmt.Errorf("a %s of sender %d arrived that was sent %v too late", name, i+1, late))
			}
		}
	}
	return errors.Join(errs...)
}

// suspend stops services' processes, until goOn is called or the test ends.
func suspend(t *testing.T, services ...*lab.Service) (goOn func()) {
	t.Helper()
	goOn = sync.OnceFunc(func() {
		for _, s := range services {
			_ = syscall.Kill(s.PID(), syscall.SIGCONT)
		}
	})
	t.Cleanup(goOn)
	for _, s := range services {
		check(t, syscall.Kill(s.PID(), syscall.SIGSTOP))
	}
	return goOn
}

// refuseWrites raises etcd's own alarm for a full database, until disarm is called or the test ends.
func (w *world) refuseWrites(t *testing.T) (disarm func()) {
	t.Helper()
	member := w.servicesIn(pki.Etcd)[0]
	maintenance := etcdserverpb.NewMaintenanceClient(w.dialService(t, member, credentialsOf(t, member).Client(pki.Etcd)))
	status, err := maintenance.Status(t.Context(), &etcdserverpb.StatusRequest{})
	check(t, err)
	alarm := func(action etcdserverpb.AlarmRequest_AlarmAction) {
		eventually(t, func() error {
			_, err := maintenance.Alarm(context.Background(), &etcdserverpb.AlarmRequest{Action: action, MemberID: status.GetHeader().GetMemberId(), Alarm: etcdserverpb.AlarmType_NOSPACE})
			return err
		})
	}
	disarm = sync.OnceFunc(func() { alarm(etcdserverpb.AlarmRequest_DEACTIVATE) })
	t.Cleanup(disarm)
	alarm(etcdserverpb.AlarmRequest_ACTIVATE)
	return disarm
}

package halt

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

// A bench is a real etcd with no hosts. Its evidence is a list.
type bench struct {
	t     *testing.T
	store *state.Store

	mu     sync.Mutex
	events []string
	// stalled is an engagement whose log takes nothing.
	stalled string
}

func (b *bench) record(_ context.Context, tenant, engagement string, e *firebreakv1.Event) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if engagement == b.stalled {
		return errors.New("its spool is full")
	}
	b.events = append(b.events, e.GetKind()+" "+tenant+"/"+engagement)
	return nil
}

func (b *bench) stall(engagement string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stalled = engagement
}

func (b *bench) open(scope Scope, at time.Time) {
	e := &firebreakv1.Engagement{Tenant: scope.Tenant, Name: scope.Engagement, CreateTime: timestamppb.New(at)}
	check(b.t, b.store.Engagements.Create(b.t.Context(), state.Key{scope.Tenant, scope.Engagement}, e))
}

func (b *bench) newSwitch(record Recorder) *Switch { return b.switchIn(b.t.TempDir(), record) }

func (b *bench) switchIn(dir string, record Recorder) *Switch {
	s, err := newIn(dir, b.store, nil, record)
	check(b.t, err)
	b.t.Cleanup(s.Close)
	return s
}

func (b *bench) wantEvents(want ...string) {
	b.t.Helper()
	b.mu.Lock()
	defer b.mu.Unlock()
	if fmt.Sprint(b.events) != fmt.Sprint(want) {
		b.t.Errorf("recorded %q, want %q", b.events, want)
	}
}

var (
	acme       = Scope{Tenant: "acme"}
	shop, bank = Scope{Tenant: "acme", Engagement: "shop"}, Scope{Tenant: "acme", Engagement: "bank"}
)

func ofAcme(byPlatform bool) *firebreakv1.Halt {
	return &firebreakv1.Halt{Tenant: acme.Tenant, ByPlatform: byPlatform, Target: &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Tenant{Tenant: true}}}
}

// awaitRecorded waits until a switch owes the evidence nothing, by its disk.
func (b *bench) awaitRecorded(s *Switch) {
	b.t.Helper()
	testenv.Eventually(b.t, func() error {
		file, err := readFile(filepath.Join(s.dir, debtsFile))
		if len(file.GetRecords()) > 0 {
			return errors.New("a halt is not recorded")
		}
		return err
	})
}

func ofShop(alert uint64) *firebreakv1.Halt {
	return &firebreakv1.Halt{Tenant: shop.Tenant, Alert: alert, Target: &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Engagement{Engagement: shop.Engagement}}}
}

func (b *bench) pull(s *Switch, h *firebreakv1.Halt) *firebreakv1.HaltOutcome {
	b.t.Helper()
	outcome, err := s.Pull(b.t.Context(), h, false)
	check(b.t, err)
	return outcome
}

func (b *bench) resume(s *Switch, scope Scope) {
	b.t.Helper()
	_, err := s.Resume(b.t.Context(), scope, Actor{Token: "token"}, "it was looked at")
	check(b.t, err)
}

func (b *bench) wantHalted(s *Switch, scope Scope, want bool) {
	b.t.Helper()
	view, err := s.Confirmed(b.t.Context())
	if check(b.t, err); (view.On(scope) != nil) != want {
		b.t.Errorf("the halt of %s is %v", scope, view.On(scope))
	}
}

func TestHaltsInEtcd(t *testing.T) {
	store := statetest.Store(t)
	run := func(name string, test func(*testing.T, *bench)) {
		t.Run(name, func(t *testing.T) { test(t, &bench{t: t, store: store}) })
		check(t, store.Transact(t.Context(), func(tx *state.Tx) error {
			store.Halts.EraseAll(tx, nil)
			store.Engagements.EraseAll(tx, nil)
			return nil
		}))
	}

	run("OneAlertHaltsOnceWhoeverRepeatsIt", func(t *testing.T, b *bench) {
		monitor, scheduler := b.newSwitch(b.record), b.newSwitch(b.record)
		first := b.pull(monitor, ofShop(7))
		for _, again := range []*firebreakv1.Halt{ofShop(7), ofShop(8), ofShop(0)} {
			if id := b.pull(monitor, again).GetHalt().GetId(); id != first.GetHalt().GetId() {
				t.Errorf("a repeat made %s", id)
			}
		}
		b.resume(scheduler, shop)
		b.pull(monitor, ofShop(7))
		b.wantHalted(scheduler, shop, false)
		b.wantEvents("halt.pause acme/shop", "halt.resume acme/shop")
		b.pull(b.newSwitch(b.record), ofShop(7)) // One that has just started, and may not have read etcd.
		b.wantHalted(scheduler, shop, false)
		b.pull(monitor, ofShop(9))
		b.wantHalted(scheduler, shop, true)
	})

	run("AStaleViewSwallowsNoPause", func(t *testing.T, b *bench) {
		one := b.newSwitch(b.record)
		b.pull(one, ofShop(0))
		mirror, err := OpenMirror(store, t.TempDir())
		check(t, errors.Join(err, mirror.Sync(t.Context())))
		stale := &Switch{Mirror: mirror, record: b.record, ctx: t.Context()} // It does not follow etcd.
		stale.directory.Store(new([]member))
		b.resume(one, shop)
		b.pull(stale, ofShop(0))
		b.wantHalted(one, shop, true)
	})

	run("ACopyThatComesAfterTheResumeHaltsNothing", func(t *testing.T, b *bench) {
		s := b.newSwitch(b.record)
		b.pull(s, ofShop(0))
		late := s.View().InForce()[0]
		b.resume(s, shop)
		host, err := OpenMirror(store, t.TempDir())
		check(t, err)
		host.take(late)
		check(t, errors.Join(host.storePending(t.Context()), host.Check(t.Context(), shop)))
		b.wantHalted(s, shop, false)
	})

	run("OneThatEtcdLacksOutlivesARefreshAndARestart", func(t *testing.T, b *bench) {
		dir, s := t.TempDir(), b.newSwitch(b.record)
		host, err := OpenMirror(store, dir)
		check(t, err)
		host.take(recordOf("halt-direct", Scope{Tenant: "other"}, false, 0))
		b.pull(s, ofShop(0))
		check(t, errors.Join(host.Sync(t.Context()), host.save()))
		host, err = OpenMirror(store, dir)
		check(t, errors.Join(err, host.Sync(t.Context())))
		if len(host.View().InForce()) != 2 {
			t.Errorf("it has %v", host.View().InForce())
		}
		check(t, host.storePending(t.Context()))
		b.wantHalted(s, Scope{Tenant: "other"}, true)
	})

	run("EvidenceThatHangsStopsNoHaltButStopsAResume", func(t *testing.T, b *bench) {
		s := b.newSwitch(func(ctx context.Context, _, _ string, e *firebreakv1.Event) error {
			if e.GetKind() == "halt.pause" {
				<-ctx.Done()
			}
			return errors.New("the disk is full")
		})
		if notices := fmt.Sprint(b.pull(s, ofShop(0)).GetNotices()); !strings.Contains(notices, "not in the evidence") {
			t.Errorf("the notices: %s", notices)
		}
		if _, err := s.Resume(t.Context(), shop, Actor{Token: "token"}, "a reason"); err == nil {
			t.Error("it was resumed unrecorded")
		}
		b.wantHalted(s, shop, true)
	})

	run("AKillOfEverythingOutlastsItsResume", func(t *testing.T, b *bench) {
		s := b.newSwitch(b.record)
		b.open(shop, time.Now())
		b.pull(s, &firebreakv1.Halt{Kill: true, Target: &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Everything{Everything: true}}})
		b.resume(s, Scope{})
		b.wantHalted(s, Scope{Tenant: shop.Tenant, Engagement: "new"}, false)
		if _, err := s.Resume(t.Context(), shop, Actor{Token: "token"}, "a reason"); !strings.Contains(fmt.Sprint(err), "cannot be resumed") {
			t.Errorf("resuming what was killed: %v", err)
		}
		b.wantEvents("halt.kill acme/shop")
	})

	run("ALogThatRefusedAHaltGetsItLaterAndNoOtherGetsItTwice", func(t *testing.T, b *bench) {
		s := b.newSwitch(b.record)
		b.open(shop, time.Now())
		b.open(bank, time.Now())
		b.stall("bank")
		b.pull(s, ofAcme(false))
		b.open(Scope{Tenant: "acme", Engagement: "later"}, time.Now().Add(time.Minute))
		b.stall("")
		b.awaitRecorded(s)
		b.wantEvents("halt.pause acme/shop", "halt.pause acme/bank")
	})

	run("TheNextSwitchRecordsWhatTheLastDidNot", func(t *testing.T, b *bench) {
		dir := t.TempDir()
		last, kill := b.switchIn(dir, b.record), ofShop(0)
		kill.Kill = true
		b.stall("shop")
		b.pull(last, kill)
		last.Close()
		b.stall("")
		b.awaitRecorded(b.switchIn(dir, b.record))
		b.wantEvents("halt.kill acme/shop")
	})

	run("AStalledLogKeepsOnlyItsOwnEngagementPaused", func(t *testing.T, b *bench) {
		s := b.newSwitch(b.record)
		b.open(shop, time.Now())
		b.open(bank, time.Now())
		b.pull(s, ofAcme(true))
		b.stall("bank")
		outcome, err := s.Resume(t.Context(), acme, Actor{Platform: true}, "a reason")
		if check(t, err); !strings.Contains(fmt.Sprint(outcome.GetNotices()), `"bank" of "acme" stays paused`) {
			t.Errorf("the notices: %q", outcome.GetNotices())
		}
		b.wantHalted(s, shop, false)
		b.wantHalted(s, bank, true)
		b.stall("")
		b.resume(s, bank)
		b.wantHalted(s, bank, false)
	})

	run("OnlyThePlatformLiftsItsHaltOfATenant", func(t *testing.T, b *bench) {
		s := b.newSwitch(b.record)
		for _, kill := range []bool{false, true} {
			for _, byPlatform := range []bool{false, true} { // The tenant's own must not stand in for it.
				h := ofAcme(byPlatform)
				h.Kill = kill
				b.pull(s, h)
			}
			if _, err := s.Resume(t.Context(), acme, Actor{Token: "token"}, "a reason"); status.Code(err) != codes.PermissionDenied {
				t.Errorf("an operator's resume: %v", err)
			}
			b.wantHalted(s, acme, true)
			_, err := s.Resume(t.Context(), acme, Actor{Platform: true}, "a reason")
			check(t, err)
			b.wantHalted(s, acme, false)
		}
	})

	run("LiftedHaltsHaveALimit", func(t *testing.T, b *bench) {
		for i := range maxLifted + 1 {
			r := recordOf(fmt.Sprint("halt-", i), Scope{"acme", "shop", fmt.Sprint("sb-", i)}, false, i)
			if r.LiftTime = timestamppb.New(at(i + 1)); i == maxLifted {
				r.Engagement, r.LiftTime = "bank", timestamppb.New(at(0))
			}
			check(t, store.Halts.Put(t.Context(), keyOf(r), r))
		}
		s := b.newSwitch(b.record)
		b.pull(s, ofShop(0))
		b.resume(s, shop)
		view, err := s.Confirmed(t.Context())
		if check(t, err); len(view.records) != maxLifted+1 || view.byName["acme/shop/sb-0/halt-0"] != nil {
			t.Errorf("%d are kept, from %v", len(view.records), view.records[0])
		}
	})

	run("AMissingNameNeverMeansAll", func(t *testing.T, b *bench) {
		s := b.newSwitch(b.record)
		for _, h := range []*firebreakv1.Halt{
			{},
			{Tenant: "acme", Engagement: "shop"},
			{Target: ofShop(0).GetTarget()},
			{Target: &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Tenant{Tenant: true}}},
			{Tenant: "acme", Target: &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Sandbox{Sandbox: "sb-1"}}},
			{Tenant: "*", Target: ofShop(0).GetTarget()},
		} {
			if _, err := s.Pull(t.Context(), h, false); status.Code(err) != codes.InvalidArgument {
				t.Errorf("%v: %v", h, err)
			}
		}
		b.wantHalted(s, shop, false)
	})
}

func TestAFileOfHaltsThatCannotBeReadIsAnError(t *testing.T) {
	for _, data := range []string{"\x08\x02", "not protobuf", ""} {
		dir := t.TempDir()
		check(t, os.WriteFile(filepath.Join(dir, mirrorFile), []byte(data), 0o600))
		if _, err := OpenMirror(nil, dir); !strings.Contains(fmt.Sprint(err), "format 1") {
			t.Errorf("%q: %v", data, err)
		}
	}
}

package desk

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var (
	check = testenv.Check
	order = policy.Subject{Method: "POST", Host: "shop.test", Port: 80, Path: "/order"}
)

// A bench is a desk with a real etcd.
type bench struct {
	*Desk
	t    *testing.T
	full atomic.Bool
}

func newBench(t *testing.T, store *state.Store, engagement string) *bench {
	halts, err := halt.OpenMirror(store, t.TempDir())
	check(t, err)
	b := &bench{t: t}
	b.Desk = New(store, state.Key{"acme", engagement}, halts, func(*firebreakv1.Event) {}, func() error {
		if b.full.Load() {
			return errors.New("the spool is full")
		}
		return nil
	})
	t.Cleanup(b.Close)
	return b
}

func (b *bench) begin(sandbox string) <-chan Answer {
	answer := make(chan Answer, 1)
	go func() {
		got, _ := b.Wait(b.t.Context(), Question{Who: &meshv1.Attachment{Tenant: b.key[0], Engagement: b.key[1], Sandbox: sandbox}, Subject: order, Cost: 1})
		answer <- got
	}()
	return answer
}

func (b *bench) setPaused(sandbox string, paused bool) {
	r := &meshv1.HaltRecord{Halt: &firebreakv1.Halt{Id: "halt-1", Time: timestamppb.Now()}, Tenant: b.key[0], Engagement: b.key[1], Sandbox: sandbox}
	if !paused {
		r.LiftTime = timestamppb.Now()
	}
	ctx := b.t.Context()
	check(b.t, errors.Join(b.store.Halts.Put(ctx, state.Key{b.key[0], b.key[1], sandbox, "halt-1"}, r), b.store.HaltChanges.Put(ctx, state.Key{"all"}, &emptypb.Empty{}), b.halts.Sync(ctx)))
}

func (b *bench) change(do func(*docket.Docket)) {
	check(b.t, b.transact(func(_ *state.Tx, current *docket.Docket) error {
		do(current)
		current.Save()
		return nil
	}))
	check(b.t, b.Refresh(b.t.Context(), nil))
}

func (b *bench) setGrants(grants ...*firebreakv1.Grant) {
	b.change(func(d *docket.Docket) { d.Grants = grants })
}

// await returns a hold that is in a state, and shows a sandbox's request.
func (b *bench) await(now firebreakv1.HoldState, sandbox string) (found *firebreakv1.Hold) {
	b.t.Helper()
	testenv.Eventually(b.t, func() error {
		holds, _ := b.store.Holds.All(context.Background(), b.key)
		for _, found = range holds {
			if found.GetState() == now && found.GetSandbox() == sandbox {
				return nil
			}
		}
		return fmt.Errorf("no hold of %s is %v: %v", sandbox, now, holds)
	})
	return found
}

func (b *bench) answer(sandbox string, outcome firebreakv1.HoldState) {
	b.t.Helper()
	h := b.await(docket.Pending, sandbox)
	h.DecidedBy = "token"
	b.change(func(d *docket.Docket) { d.End(h, outcome) })
}

func (b *bench) want(answer <-chan Answer, released bool) {
	b.t.Helper()
	select {
	case got := <-answer:
		if got.Released != released {
			b.t.Fatalf("got %+v", got)
		}
	case <-time.After(time.Minute):
		b.t.Fatal("there is no answer")
	}
}

func TestHoldsAndHalts(t *testing.T) {
	store := statetest.Store(t)
	grant := &firebreakv1.Grant{Id: "grant-1", Group: order.Group()}

	t.Run("AGrantThatEndsDuringAPauseReleasesNothing", func(t *testing.T) {
		b := newBench(t, store, "paused")
		paused := b.begin("sb-1")
		b.await(docket.Pending, "sb-1")
		b.setPaused("sb-1", true)
		b.setGrants(grant)
		b.want(b.begin("sb-2"), true)
		b.setGrants()
		b.setPaused("sb-1", false)
		b.answer("sb-1", docket.Denied)
		b.want(paused, false)
	})

	t.Run("WhatAGrantReleasedDuringAStallGoesOnlyIfItStillStands", func(t *testing.T) {
		for _, stands := range []bool{true, false} {
			b := newBench(t, store, fmt.Sprint("stalled-", stands))
			waiting := b.begin("sb-1")
			b.await(docket.Pending, "sb-1")
			b.full.Store(true)
			b.setGrants(grant)
			b.await(docket.Approved, "sb-1")
			time.Sleep(2 * stallPoll) // For its answer to arrive.
			if !stands {
				b.setGrants()
			}
			if b.full.Store(false); !stands {
				b.answer("sb-1", docket.Denied)
			}
			b.want(waiting, stands)
		}
	})

	t.Run("APausedSandboxHoldsUpNoOther", func(t *testing.T) {
		b := newBench(t, store, "siblings")
		paused := b.begin("sb-1")
		b.await(docket.Pending, "sb-1")
		b.setPaused("sb-1", true)
		sibling := b.begin("sb-2")
		b.answer("sb-2", docket.Approved)
		b.want(sibling, true)
		b.setPaused("sb-1", false)
		b.answer("sb-1", docket.Approved)
		b.want(paused, true)
	})

	t.Run("APausedRequestDoesNotTimeOutWithASiblings", func(t *testing.T) {
		b := newBench(t, store, "timeout")
		sibling := b.begin("sb-2")
		b.await(docket.Pending, "sb-2")
		paused := b.begin("sb-1")
		testenv.Eventually(t, func() error {
			if b.await(docket.Pending, "sb-2").GetCount() < 2 {
				return errors.New("it has not joined")
			}
			return nil
		})
		b.setPaused("sb-1", true)
		b.answer("sb-2", docket.TimedOut)
		b.want(sibling, false)
		b.setPaused("sb-1", false)
		b.answer("sb-1", docket.Approved)
		b.want(paused, true)
	})
}

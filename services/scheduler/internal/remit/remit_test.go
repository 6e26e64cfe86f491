package remit

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/recheck"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// etcd is real. The hosts are fakes, which keep what they are given and may be down.

var check = testenv.Check

type bench struct {
	Keeper
	t *testing.T

	mu     sync.Mutex
	events []*firebreakv1.Event
	freed  []string
	down   error
}

func newBench(t *testing.T) *bench {
	b := &bench{t: t}
	b.Keeper = Keeper{Store: statetest.Store(t), Hosts: b}
	for _, name := range []string{"a", "b", "strict"} {
		check(t, b.Store.Tenants.Put(t.Context(), state.Key{name}, &firebreakv1.Tenant{Name: name, ScopeApproval: name == "strict"}))
	}
	return b
}

func (b *bench) Record(_ context.Context, _, _ string, e *firebreakv1.Event) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.events = append(b.events, e)
	return nil
}

func (b *bench) Flush(context.Context, string, string) error { return b.down }

func (b *bench) FreeTemplates(_ context.Context, _ string, replicas []*firebreakv1.ReplicaSpec) error {
	for _, r := range replicas {
		b.freed = append(b.freed, r.GetTemplate())
	}
	return nil
}

var expiry = time.Now().Add(time.Hour).UTC().Format(time.RFC3339)

// send takes a file without its name, and gives it an expiry if it has none.
func (b *bench) send(tenant, name, file string, update bool) (*Change, error) {
	if !strings.Contains(file, "expires") {
		file += "\nexpires: " + expiry
	}
	e, err := engagement.Parse("e.yaml", "name: "+name+"\n"+file, time.Now(), engagement.NoLoader)
	if err != nil {
		return nil, err
	}
	e.Tenant, e.State = tenant, firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING
	return b.Submit(b.t.Context(), e, update, "admin")
}

func (b *bench) submit(tenant, file string, update bool) *Change {
	b.t.Helper()
	c, err := b.send(tenant, "shop", file, update)
	check(b.t, err)
	return c
}

func (b *bench) stored(tenant string) *firebreakv1.Engagement {
	b.t.Helper()
	e, err := b.Store.Engagements.Get(b.t.Context(), state.Key{tenant, "shop"})
	check(b.t, err)
	return e
}

// expect judges TCP to an address by the version in force, as a proxy outside dev would.
func (b *bench) expect(tenant string, version uint32, addr string, verdict policy.Verdict) {
	b.t.Helper()
	p, err := engagement.Policy(b.stored(tenant))
	check(b.t, err)
	if d := policy.Decide(p, policy.Flow{Time: time.Now(), Protocol: policy.TCP, Addr: netip.MustParseAddr(addr), Port: 80}); d.Verdict != verdict || p.Version != version {
		b.t.Errorf("%s: version %d says %+v; want version %d and %s", addr, p.Version, d, version, verdict)
	}
}

func (b *bench) give(tenant, name string, ranges ...string) (*firebreakv1.Spread, error) {
	_, spread, err := b.PutNetwork(b.t.Context(), tenant, &firebreakv1.Network{Name: name, Ranges: ranges}, false, "platform")
	return spread, err
}

func wantError(t *testing.T, err error, code codes.Code, text string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(fmt.Sprint(err), text) {
		t.Errorf("got %v; want %s about %q", err, code, text)
	}
}

func wantKinds(t *testing.T, c *Change, want string) {
	t.Helper()
	var kinds []string
	for _, e := range c.Events {
		kinds = append(kinds, e.GetKind())
	}
	if got := strings.Join(kinds, " "); got != want {
		t.Errorf("got the events %q; want %q", got, want)
	}
}

func TestPromise25ARangeGivenToOneTenantGivesAnotherNothing(t *testing.T) {
	b, ctx := newBench(t), t.Context()
	for _, tenant := range []string{"a", "b"} {
		b.submit(tenant, "scope: {include: 10.1.2.0/24}", false)
		b.expect(tenant, 1, "10.1.2.3", policy.Deny)
	}
	spread, err := b.give("a", "corp", "10.1.0.0/16")
	if check(t, err); spread.GetEngagements() != 1 || spread.GetUnconfirmed() != 0 {
		t.Errorf("got %v", spread)
	}
	b.expect("a", 2, "10.1.2.3", policy.Allow)
	b.expect("b", 1, "10.1.2.3", policy.Deny)
	if e := b.events[0]; len(b.events) != 1 || e.GetActor() != "platform" || e.GetPolicyVersion() != 2 || !proto.Equal(recheck.EngagementIn(e), b.stored("a")) {
		t.Errorf("the evidence has %v", b.events)
	}

	_, err = b.give("a", "corp", "10.2.0.0/16")
	wantError(t, err, codes.AlreadyExists, "corp")
	_, err = b.give("a", "second", "10.1.9.0/24")
	wantError(t, err, codes.FailedPrecondition, "10.1.9.0/24 overlaps the tenant's network corp")
	_, _, err = b.PutNetwork(ctx, "b", &firebreakv1.Network{Name: "corp", Ranges: []string{"10.1.0.0/16"}}, true, "platform")
	wantError(t, err, codes.NotFound, "corp")
	_, err = b.DeleteNetwork(ctx, "b", "corp", "platform")
	wantError(t, err, codes.NotFound, "corp")
	_, err = b.give("b", "corp", "10.1.0.0/16")
	check(t, err)

	b.down = errors.New("a host is down")
	spread, err = b.DeleteNetwork(ctx, "a", "corp", "platform")
	if check(t, err); spread.GetUnconfirmed() != 1 {
		t.Errorf("got %v", spread)
	}
	b.expect("a", 3, "10.1.2.3", policy.Deny)
	b.expect("b", 2, "10.1.2.3", policy.Allow)
	if bounds, err := b.Bounds(ctx, "a"); err != nil || len(bounds.GetNetworks()) > 0 {
		t.Errorf("got %v, %v", bounds, err)
	}
}

func TestATenantsNetworksAreBounded(t *testing.T) {
	b := newBench(t)
	for i := range maxNetworks {
		name := fmt.Sprint("n", i)
		check(t, b.Store.Networks.Put(t.Context(), state.Key{"a", name}, &firebreakv1.Network{Name: name, Ranges: []string{fmt.Sprint("10.0.0.", i)}}))
	}
	_, err := b.give("a", "more", "10.9.0.0/16")
	wantError(t, err, codes.ResourceExhausted, "64 networks")
}

func TestAForbiddenRuleMakesAVersionThatRecheckHoldsTrafficTo(t *testing.T) {
	b, ctx := newBench(t), t.Context()
	first := b.submit("a", "scope: {include: [198.51.100.7, 203.0.113.0/24]}", false)
	rules, spread, err := b.UpdateRules(ctx, &firebreakv1.UpdatePlatformRulesRequest{Forbid: []string{"198.51.100.0/24", "*.PROD.test", "*.prod.test"}}, "platform")
	if check(t, err); fmt.Sprint(rules.GetForbidden(), rules.GetVersion(), spread.GetEngagements()) != "[*.prod.test 198.51.100.0/24] 1 1" {
		t.Errorf("got %v, %v", rules, spread)
	}
	b.expect("a", 2, "198.51.100.7", policy.Deny)
	checker := recheck.New()
	checker.Feed(first.Events[0])
	checker.Feed(b.events[0])
	for version, want := range map[uint32]recheck.Standing{1: recheck.InScope, 2: recheck.Bypass} {
		results := checker.Feed(&firebreakv1.Event{
			Kind: "flow", Channel: "target", Verdict: "allow", Destination: "198.51.100.7:22", PolicyVersion: version,
			Detail: &firebreakv1.Event_Flow{Flow: &firebreakv1.FlowDetail{Protocol: "tcp"}},
		})
		if len(results) != 1 || results[0].Standing != want {
			t.Errorf("under version %d: got %+v", version, results)
		}
	}

	for text, req := range map[string]*firebreakv1.UpdatePlatformRulesRequest{
		"no port": {Forbid: []string{"a.test:22"}}, "not an entry": {Unforbid: []string{"198.51.100.7"}}, "an address or a range": {AddSourceAddresses: []string{"a.test"}},
	} {
		if _, _, err := b.UpdateRules(ctx, req, "platform"); !strings.Contains(fmt.Sprint(err), text) {
			t.Errorf("got %v; want %q", err, text)
		}
	}
	_, _, err = b.UpdateRules(ctx, &firebreakv1.UpdatePlatformRulesRequest{AddSourceAddresses: []string{"192.0.2.0/30"}}, "platform")
	check(t, err)
	b.expect("a", 2, "198.51.100.7", policy.Deny)
	_, _, err = b.UpdateRules(ctx, &firebreakv1.UpdatePlatformRulesRequest{Unforbid: []string{"198.51.100.0/24"}}, "platform")
	check(t, err)
	b.expect("a", 3, "198.51.100.7", policy.Allow)
}

func TestAChangeThatACrashInterruptedIsFinished(t *testing.T) {
	b, ctx := newBench(t), t.Context()
	_, err := b.give("a", "corp", "10.1.0.0/16")
	check(t, err)
	b.submit("a", "scope: {include: 10.1.2.0/24}", false)
	// All that DeleteNetwork's transaction leaves.
	check(t, errors.Join(b.Store.Networks.Delete(ctx, state.Key{"a", "corp"}), b.Store.Unsettled.Put(ctx, state.Key{"a"}, &emptypb.Empty{})))
	var marks map[string]int64
	for _, version := range []uint32{1, 2, 2} {
		marks, err = b.finish(ctx, marks)
		check(t, err)
		b.expect("a", version, "10.1.2.3", map[uint32]policy.Verdict{1: policy.Allow, 2: policy.Deny}[version])
	}
	if len(marks) > 0 {
		t.Errorf("the marks %v are left", marks)
	}
}

func TestNoVersionIsWrittenWithANetworkThatHasJustGone(t *testing.T) {
	b, ctx := newBench(t), t.Context()
	_, err := b.give("a", "corp", "10.1.0.0/16")
	check(t, err)
	e, deleted := &firebreakv1.Engagement{Tenant: "a", Name: "shop"}, false
	check(t, b.Store.Transact(ctx, func(tx *state.Tx) error {
		err := b.stamp(tx, e)
		if !deleted { // Between the read and the commit, so that it finds no engagement to change.
			_, err = b.DeleteNetwork(ctx, "a", "corp", "platform")
			deleted = true
		}
		b.Store.Engagements.Write(tx, state.Key{"a", "shop"}, e)
		return err
	}))
	if e := b.stored("a"); len(e.GetOtherNetworks()) > 0 {
		t.Errorf("got %v", e)
	}
}

func TestNoScopeRunsUntilThePlatformApprovesExactlyThat(t *testing.T) {
	b, ctx := newBench(t), t.Context()
	const rest = "\nreplicas: [{name: web.test, template: shop}]\nwebhooks: {url: 'https://a.test', secret: s}"
	first := b.submit("strict", "scope: {include: 198.51.100.0/28}"+rest, false)
	wantKinds(t, first, "engagement.create scope.propose")
	b.expect("strict", 1, "198.51.100.1", policy.Deny)
	b.expect("strict", 1, guestnet.Board.String(), policy.Deny)
	if e := b.stored("strict"); engagement.State(e, time.Now()) != firebreakv1.EngagementState_ENGAGEMENT_STATE_PENDING || len(e.GetReplicas())+len(e.GetWebhooks()) > 0 {
		t.Errorf("got %v", e)
	}
	if recheck.EngagementIn(first.Events[1]) != nil {
		t.Error("the evidence has the proposal as a version")
	}
	shown, err := b.Proposal(ctx, nil, first.Proposal.GetId())
	check(t, err)
	_, err = b.Proposal(ctx, state.Key{"a"}, shown.GetId())
	wantError(t, err, codes.NotFound, shown.GetId())

	// The tenant changes it while the platform reads.
	second := b.submit("strict", "scope: {include: 198.51.100.0/24}"+rest, true)
	wantKinds(t, second, "scope.withdraw engagement.update scope.propose")
	_, err = b.Approve(ctx, shown, "platform", "")
	wantError(t, err, codes.NotFound, shown.GetId())
	b.expect("strict", 2, "198.51.100.1", policy.Deny)
	if len(second.Freed) > 0 {
		t.Errorf("the proposal's templates are freed: %v", second.Freed)
	}

	approved, err := b.Approve(ctx, second.Proposal, "platform", "ticket 7")
	check(t, err)
	wantKinds(t, approved, "engagement.update scope.approve")
	if e := approved.Events[1]; e.GetActor() != "platform" || e.GetPolicyVersion() != 3 || !strings.HasSuffix(e.GetReason(), second.Proposal.GetId()+": ticket 7") {
		t.Errorf("got %v", e)
	}
	b.expect("strict", 3, "198.51.100.200", policy.Allow)
	want := proto.CloneOf(second.Proposal.GetTerms())
	if want.PolicyVersion = 3; !proto.Equal(b.stored("strict"), want) {
		t.Errorf("in force is %v; shown was %v", b.stored("strict"), want)
	}
	_, err = b.Approve(ctx, second.Proposal, "platform", "")
	wantError(t, err, codes.NotFound, "")
	if names, err := b.Store.Proposals.Names(ctx, nil); err != nil || len(names) > 0 {
		t.Errorf("left: %v, %v", names, err)
	}
}

func TestWhatWidensWaitsAndWhatNarrowsDoesNot(t *testing.T) {
	b, ctx := newBench(t), t.Context()
	_, err := b.Approve(ctx, b.submit("strict", "scope: {include: 198.51.100.0/24}", false).Proposal, "platform", "")
	check(t, err)

	wider := b.submit("strict", "scope: {include: [198.51.100.0/24, 203.0.113.5]}", true)
	wantKinds(t, wider, "scope.propose")
	b.expect("strict", 2, "203.0.113.5", policy.Deny)
	b.expect("strict", 2, "198.51.100.200", policy.Allow)
	rejected, err := b.Reject(ctx, wider.Proposal, "platform", "not yours")
	check(t, err)
	wantKinds(t, rejected, "scope.reject")
	_, err = b.Approve(ctx, wider.Proposal, "platform", "")
	wantError(t, err, codes.NotFound, "")
	if told := fmt.Sprint(engagement.PlatformNotices(b.stored("strict"))); !strings.Contains(told, "rejected "+wider.Proposal.GetId()+": not yours") {
		t.Errorf("got %s", told)
	}

	wantKinds(t, b.submit("strict", "scope: {include: 198.51.100.0/25}", true), "engagement.update")
	b.expect("strict", 3, "198.51.100.200", policy.Deny)

	// It narrows at once, and only the later expiry waits.
	until := b.stored("strict").GetExpireTime()
	later := b.submit("strict", "expires: 9h\nscope: {include: 198.51.100.0/28}", true)
	wantKinds(t, later, "engagement.update scope.propose")
	b.expect("strict", 4, "198.51.100.100", policy.Deny)
	if !proto.Equal(b.stored("strict").GetExpireTime(), until) || later.Proposal.GetTerms().GetExpireTime().AsTime().Before(time.Now().Add(8*time.Hour)) {
		t.Errorf("in force is %v, and %v waits", b.stored("strict"), later.Proposal)
	}

	// What was approved once is not for the tenant to bring back.
	back := b.submit("strict", "scope: {include: 198.51.100.0/24}\nreplicas: [{name: web.test, template: shop}]", true)
	b.expect("strict", 4, "198.51.100.100", policy.Deny)
	_, err = b.Store.Engagements.Update(ctx, state.Key{"strict", "shop"}, func(e *firebreakv1.Engagement) error {
		e.State = firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSED
		return nil
	})
	check(t, err)
	_, err = b.Approve(ctx, back.Proposal, "platform", "")
	wantError(t, err, codes.FailedPrecondition, "closed")
	check(t, b.Sweep(ctx, nil))
	_, err = b.Proposal(ctx, nil, back.Proposal.GetId())
	if wantError(t, err, codes.NotFound, ""); fmt.Sprint(b.freed) != "[shop]" {
		t.Errorf("freed %v", b.freed)
	}
}

func TestOneTenantCannotFillEtcd(t *testing.T) {
	b := newBench(t)
	b.submit("a", "scope: {include: [198.51.100.1]}", false)
	check(t, b.Store.Weights.Put(t.Context(), state.Key{"a"}, wrapperspb.Int64(maxWeight)))
	_, err := b.send("a", "another", "", false)
	wantError(t, err, codes.ResourceExhausted, "limit of 256 MiB")
	b.submit("a", "scope: {include: [198.51.100.1], exclude: [198.51.100.1]}", true)
	b.submit("b", "", false)
}

package outside

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/catch"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// isListed reports whether any engagement lists a source. It only saves reading from strangers: each
// callback is checked against its own engagement's record.
func (n *Network) isListed(source netip.Addr) bool {
	all := n.listings.Load()
	return all != nil && slices.ContainsFunc(*all, func(e *firebreakv1.Engagement) bool { return engagement.FromStaging(e, source) })
}

// followListings keeps the listed sources current until ctx ends, and says now and then how many were turned away.
func (n *Network) followListings(ctx context.Context, changes <-chan struct{}) {
	ticker := time.NewTicker(time.Minute)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-changes:
		case <-ticker.C:
			if count := n.turnedAway.Swap(0); count > 0 {
				slog.Info("turned away connections and queries that were no engagement's", "count", count)
			}
		}
		if err := n.readListings(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("cannot read which sources engagements list", "error", err)
		}
	}
}

func (n *Network) readListings(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	var all []*firebreakv1.Engagement
	for entry, err := range n.Store.Engagements.List(ctx, nil, "") {
		if err != nil {
			return err
		}
		if e := entry.Record; e.GetStaging() != nil && !engagement.Closed(e) {
			all = append(all, &firebreakv1.Engagement{Staging: e.GetStaging()})
		}
	}
	n.listings.Store(&all)
	return nil
}

// A knock is where something came from, and where to.
type knock struct {
	source netip.Addr
	port   uint16
	// byResolver means that the source is only asking on the target's behalf.
	byResolver bool
}

// door admits callbacks by their names.
func (n *Network) door(k knock) catch.Door {
	return func(ctx context.Context, claim catch.Claim, enter func(context.Context, catch.Visit) error) error {
		name, err := n.Catcher.Inbox.FindAny(ctx, claim.Texts...)
		if err != nil {
			return err
		}
		return n.admit(ctx, k, name, claim.Opaque, enter)
	}
}

func (n *Network) admit(ctx context.Context, k knock, name inbox.Name, opaque bool, enter func(context.Context, catch.Visit) error) error {
	if !name.Exists() {
		n.turnedAway.Add(1)
		return catch.ErrUnknown
	}
	e, err := n.Engagements.Acquire(ctx, name.Key)
	if err != nil {
		return err
	}
	defer e.Release()
	v := catch.Visit{Who: caller.Caller{Engagement: e}, Name: name, Source: k.source.String(), Barred: func() error { return judge(e, k, opaque) }}
	if e.Stopped() != nil {
		return catch.ErrUnknown
	}
	if err := v.Barred(); err != nil {
		_ = n.Catcher.Inbox.Miss(v.Who, err)
		return catch.ErrUnknown
	}
	ctx, end, err := e.BeginFor(ctx, "")
	if err != nil {
		return n.Catcher.Inbox.Miss(v.Who, err)
	}
	defer end()
	return enter(ctx, v)
}

// compiled is an engagement's policy, as of one record.
type compiled struct {
	mu     sync.Mutex
	record *firebreakv1.Engagement
	policy *policy.Engagement
	err    error
}

// judge stands in for the proxy that such a callback has not passed. A manual channel does not stop
// it: all that a sandbox reads of it, or answers to it, waits for a person at the sandbox's proxy.
func judge(e *standing.Engagement, k knock, opaque bool) error {
	record := e.Record()
	switch {
	case record.GetStaging() == nil:
		return status.Error(codes.PermissionDenied, "it came from outside, and the engagement has no staging.sources")
	case !k.byResolver && !engagement.FromStaging(record, k.source):
		return status.Error(codes.PermissionDenied, "its source is not in staging.sources")
	}
	c := standing.Local(e, func() *compiled { return &compiled{} })
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.record != record {
		c.record = record
		c.policy, c.err = engagement.Policy(record)
	}
	if c.err != nil {
		return c.err
	}
	for rule := range c.policy.Exclude.ForAddr(k.source) {
		if rule.Whole() && !k.byResolver {
			return status.Error(codes.PermissionDenied, "its source is excluded from the scope")
		}
	}
	flow := policy.Flow{Time: time.Now(), Protocol: policy.TCP, Addr: guestnet.Listener, Port: k.port}
	if opaque {
		flow.Content = policy.Opaque
	}
	if d := policy.Decide(c.policy.As(policy.Origin{Staging: true}), flow); d.Verdict == policy.Deny {
		return status.Error(codes.PermissionDenied, d.Reason)
	}
	return nil
}

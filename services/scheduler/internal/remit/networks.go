package remit

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/state"
)

const (
	// These are for each tenant. The bytes leave room for them all in the largest engagement's record.
	maxNetworks, maxNetworkBytes = 64, 128 << 10
	maxForbidden, maxSources     = 4096, 256
)

// PutNetwork gives a tenant a new one, or with replace changes one that it has.
func (k Keeper) PutNetwork(ctx context.Context, tenant string, given *firebreakv1.Network, replace bool, actor string) (*firebreakv1.Network, *firebreakv1.Spread, error) {
	n, err := engagement.ReadNetwork(given)
	if err != nil {
		return nil, nil, status.Error(codes.InvalidArgument, err.Error())
	}
	n.Tenant = tenant
	err = k.Store.Transact(ctx, func(tx *state.Tx) error {
		if _, err := k.Store.ReadLiveTenant(tx, tenant); err != nil {
			return err
		}
		all, err := k.readNetworks(tx, tenant)
		if err != nil {
			return err
		}
		others := slices.DeleteFunc(slices.Clone(all), func(other *firebreakv1.Network) bool { return other.GetName() == n.GetName() })
		size := proto.Size(n)
		for _, other := range others {
			size += proto.Size(other)
		}
		switch exists := len(others) < len(all); {
		case exists && !replace:
			return status.Errorf(codes.AlreadyExists, "the network %q already exists", n.GetName())
		case replace && !exists:
			return k.Store.Networks.NotFound(n.GetName())
		case len(others) >= maxNetworks || size > maxNetworkBytes:
			return status.Errorf(codes.ResourceExhausted, "a tenant may have %d networks, of %d KiB together", maxNetworks, maxNetworkBytes>>10)
		}
		if err := engagement.CheckApart(n, others); err != nil {
			return status.Error(codes.FailedPrecondition, err.Error())
		}
		k.Store.Networks.Write(tx, state.Key{tenant, n.GetName()}, n)
		k.Store.Unsettled.Write(tx, state.Key{tenant}, &emptypb.Empty{})
		return nil
	})
	if err != nil {
		return nil, nil, err
	}
	spread, err := k.spread(ctx, tenant, actor)
	return n, spread, err
}

// DeleteNetwork takes one away, and cuts the flows that go to it.
func (k Keeper) DeleteNetwork(ctx context.Context, tenant, name, actor string) (*firebreakv1.Spread, error) {
	err := k.Store.Transact(ctx, func(tx *state.Tx) error {
		_, err := k.Store.Networks.Read(tx, state.Key{tenant, name})
		k.Store.Networks.Erase(tx, state.Key{tenant, name})
		k.Store.Unsettled.Write(tx, state.Key{tenant}, &emptypb.Empty{})
		return err
	})
	if err != nil {
		return nil, err
	}
	return k.spread(ctx, tenant, actor)
}

// Rules returns the platform's, which are empty until it sets some.
func (k Keeper) Rules(ctx context.Context) (*firebreakv1.PlatformRules, error) {
	rules, err := k.Store.Platform.Get(ctx, state.RulesKey)
	if state.IsNotFound(err) {
		return &firebreakv1.PlatformRules{}, nil
	}
	return rules, err
}

// UpdateRules changes them. Proxies read what is forbidden from etcd themselves, so it waits for no engagement's version.
func (k Keeper) UpdateRules(ctx context.Context, req *firebreakv1.UpdatePlatformRulesRequest, actor string) (rules *firebreakv1.PlatformRules, _ *firebreakv1.Spread, err error) {
	err = k.Store.Transact(ctx, func(tx *state.Tx) error {
		stored, err := k.Store.Platform.Read(tx, state.RulesKey)
		if state.IgnoreNotFound(err) != nil {
			return err
		}
		rules = &firebreakv1.PlatformRules{Version: stored.GetVersion()}
		if rules.Forbidden, err = edit("forbidden", stored.GetForbidden(), req.GetForbid(), req.GetUnforbid(), scope.ParseHosts, maxForbidden); err != nil {
			return err
		}
		rules.SourceAddresses, err = edit("source addresses", stored.GetSourceAddresses(), req.GetAddSourceAddresses(), req.GetRemoveSourceAddresses(), engagement.ParseRange, maxSources)
		if err != nil {
			return err
		}
		if !slices.Equal(rules.GetForbidden(), stored.GetForbidden()) {
			rules.Version++
			k.Store.Unsettled.Write(tx, state.Key{everyTenant}, &emptypb.Empty{})
		}
		k.Store.Platform.Write(tx, state.RulesKey, rules)
		return nil
	})
	if err != nil {
		return nil, nil, err
	}
	spread, err := k.spread(ctx, everyTenant, actor)
	return rules, spread, err
}

// edit returns a sorted list in its canonical spelling. To remove what is not on it is an error, since a part of a
// range would stay as it was.
func edit(field string, list, add, remove []string, parse func(string) (scope.Rule, error), limit int) ([]string, error) {
	added, err := engagement.ParseSet(field, add, parse)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	removed, err := engagement.ParseSet(field, remove, parse)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	gone := map[string]bool{}
	for _, text := range removed.Strings() {
		if _, gone[text] = slices.BinarySearch(list, text); !gone[text] {
			return nil, status.Errorf(codes.FailedPrecondition, "%s: %s is not an entry; see `firebreak network rules`", field, text)
		}
	}
	list = append(slices.DeleteFunc(slices.Clone(list), func(text string) bool { return gone[text] }), added.Strings()...)
	slices.Sort(list)
	if list = slices.Compact(list); len(list) > limit {
		return nil, status.Errorf(codes.ResourceExhausted, "%s: that makes %d entries, and the limit is %d; use ranges and wildcards", field, len(list), limit)
	}
	return list, nil
}

// Bounds returns what the monitor's calls for a tenant must keep to.
func (k Keeper) Bounds(ctx context.Context, tenant string) (*meshv1.Bounds, error) {
	rules, err := k.Rules(ctx)
	if err != nil {
		return nil, err
	}
	networks, err := k.Store.Networks.All(ctx, state.Key{tenant})
	return &meshv1.Bounds{Forbidden: rules.GetForbidden(), Networks: networks}, err
}

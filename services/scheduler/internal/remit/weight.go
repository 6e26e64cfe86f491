package remit

import (
	"cmp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
)

const (
	// maxWeight keeps one tenant from filling etcd for all.
	maxWeight = 256 << 20
	// baseWeight stands for the records that go with each engagement.
	baseWeight = 2 << 10
)

// weigh counts a version against its tenant's room in etcd. It always takes one that is no larger than the last.
func (k Keeper) weigh(tx *state.Tx, terms *firebreakv1.Engagement) error {
	key, weight := state.Key{terms.GetTenant(), terms.GetName()}, int64(baseWeight+proto.Size(terms))
	all, allErr := k.Store.Weights.Read(tx, key[:1])
	own, ownErr := k.Store.Weights.Read(tx, key)
	if err := cmp.Or(state.IgnoreNotFound(allErr), state.IgnoreNotFound(ownErr)); err != nil {
		return err
	}
	total := all.GetValue() - own.GetValue() + weight
	// An exclusion that is added makes a file a little longer.
	if total > maxWeight && weight > own.GetValue() && (own.GetValue() == 0 || total > maxWeight+maxWeight/16) {
		return status.Errorf(codes.ResourceExhausted, "the tenant's engagements, closed ones too, have their limit of %d MiB; go on in a new tenant", maxWeight>>20)
	}
	k.Store.Weights.Write(tx, key[:1], wrapperspb.Int64(total))
	k.Store.Weights.Write(tx, key, wrapperspb.Int64(weight))
	return nil
}

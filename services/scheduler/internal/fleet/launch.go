package fleet

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

// maxLineage is how many of its ancestors a sandbox lists.
const maxLineage = 64

// An Order is for new sandboxes that are all alike.
type Order struct {
	Count int
	// Like has what the caller chose: tenant, engagement, branch, metadata, persistence, labels,
	// identity and capture.
	Like    *firebreakv1.Sandbox
	TTL     *durationpb.Duration
	Spread  bool
	Actor   string
	Request Request

	// They are made from exactly one of these.
	Template *firebreakv1.Template
	Snapshot string
	Parent   string
	// KeepIdentity gives them that of the sandbox that they are copies of.
	KeepIdentity bool
	// WithReplicas is for Parent. It gives each a new branch, with a copy of the replicas of Like's.
	WithReplicas bool
	// Cold is for Snapshot.
	Cold bool
	// Missing, instead, says that their source has gone. A retry still gets those that were made.
	Missing error

	// near are the hosts that have the image of Template.
	near []string
}

// Launch makes an order's sandboxes, and calls each, from any goroutine, as one is ready or has
// failed. If none can be made it returns why instead.
func (f *Fleet) Launch(ctx context.Context, order Order, each func(index int, s *firebreakv1.Sandbox, err error)) error {
	snapshot := order.Snapshot
	if order.Parent != "" {
		snapshot = f.snapshotFor(ctx, order.Request)
	}
	ctx, done := f.work(ctx, snapshot)
	defer done()
	order.near = f.holdersOf(ctx, order.Like.GetTenant(), order.Template)
	made, short := f.reserve(ctx, order, snapshot)
	if ctx.Err() != nil {
		return errStopping
	}
	// What was reserved before etcd failed is the reconciler's to start, and a retry's to find.
	if strings.Join(made, "") == "" || rpc.InDoubt(short) {
		return short
	}
	fault.Point("launch.reserved")

	// Taken here, so that if it fails every child can say why.
	var noSnapshot error
	key := state.Key{order.Like.GetTenant(), snapshot}
	if order.Parent != "" {
		defer f.dropIfUnused(ctx, key) //nolint:errcheck // The reconciler does it otherwise.
		_, noSnapshot = f.settleSnapshot(ctx, key)
	}
	doubts := make([]error, len(made))
	var children sync.WaitGroup
	for i, id := range made {
		if id == "" {
			each(i, nil, short)
			continue
		}
		children.Go(func() {
			s, err := f.settle(ctx, state.Key{order.Like.GetTenant(), id}, func(start *meshv1.Start) error {
				if start.GetSnapshot() == snapshot {
					return noSnapshot
				}
				return nil
			})
			if rpc.InDoubt(err) {
				doubts[i] = err // It may yet start, so it must not be reported as failed.
				return
			}
			if errors.Is(err, errEnded) && order.Request.id != "" {
				err = status.Errorf(codes.FailedPrecondition, "the request id %q made %s, which has since ended", order.Request.id, id)
			}
			each(i, s, err)
		})
	}
	children.Wait()
	return cmp.Or(doubts...)
}

// reserve records the sandboxes that earlier tries have not, with their claims. It returns the id of
// each, or "" and the reason for those that it could not.
func (f *Fleet) reserve(ctx context.Context, order Order, snapshot string) (made []string, short error) {
	if order.Request.id != "" { // Or else a retry could be refused the room that its first try has just taken.
		defer f.retrying.takeOwn(strings.Join(order.Request.key, "/"))()
	}
	if order.Count > 1 || order.Parent != "" || order.Like.GetBranch() != MainBranch {
		defer f.placing.take(order.Like.GetTenant())()
	}
	made = make([]string, order.Count)
	for short == nil && slices.Contains(made, "") {
		var next []string
		err := f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
			if next, err = f.readMade(tx, order.Request, made); err != nil || !slices.Contains(next, "") {
				return err
			}
			before := slices.Clone(next)
			if short = f.reserveSome(ctx, tx, order, snapshot, next); slices.Equal(before, next) {
				return nil
			}
			return f.writeMade(ctx, tx, order.Request, next, snapshot)
		})
		if err != nil {
			return made, err
		}
		made = next
		fault.Point("launch.reserving")
	}
	return made, short
}

// reserveSome fills as many of the empty places in made as one transaction can take.
func (f *Fleet) reserveSome(ctx context.Context, tx *state.Tx, order Order, snapshot string, made []string) error {
	if order.Missing != nil {
		return order.Missing
	}
	like, t := proto.CloneOf(order.Like), order.Template
	want := placement.Want{MemoryMiB: uint64(t.GetMemoryMib()), Near: order.near}
	var from *meshv1.SnapshotRecord
	isNew := false
	if snapshot != "" {
		var err error
		from, err = f.Store.Snapshots.Read(tx, state.Key{like.GetTenant(), snapshot})
		if isNew = state.IsNotFound(err) && order.Parent != ""; isNew {
			_, from, err = f.describeSnapshot(tx, state.Key{like.GetTenant(), order.Parent}, snapshot, meshv1.Purpose_PURPOSE_FORK, order.Actor)
		}
		if err != nil {
			return err
		}
		about := from.GetSnapshot()
		if about.GetEngagement() != like.GetEngagement() {
			return errForeign(about, like.GetEngagement())
		}
		if err := f.checkSource(ctx, about); err != nil {
			return err
		}
		want, t = wantFor(from, order.Cold), from.GetTemplate()
		like.Parent, like.Snapshot = about.GetSandbox(), order.Snapshot
		if order.KeepIdentity {
			like.Identity = from.GetIdentity()
		}
		like.Lineage = lineageFrom(about)
		like.NodeLabels = maps.Collect(maps.All(from.GetNodeLabels()))
		maps.Copy(like.NodeLabels, order.Like.GetNodeLabels())
	}
	like.Template, like.State, like.CreateTime, want.Spread = t.GetName(), creating, timestamppb.Now(), order.Spread
	if setSize(like, t); order.TTL != nil {
		like.ExpireTime = timestamppb.New(time.Now().Add(order.TTL.AsDuration())) // Until its host says.
	}

	start := func() *meshv1.Start {
		return &meshv1.Start{Snapshot: snapshot, Cold: order.Cold, Ttl: order.TTL, Actor: order.Actor, Request: order.Request.key}
	}
	if order.WithReplicas {
		like.Id = ids.New("sb")
		err := f.reserveBranch(ctx, tx, &berth{like, t, start(), want}, from, isNew)
		if err == nil {
			made[slices.Index(made, "")] = like.GetId()
		}
		return err
	}
	joined, err := f.join(tx, branchOf(like))
	if err != nil {
		return err
	}

	// A host has two conditions and a sandbox two changes, of the 128 of each that any etcd takes.
	batch := min(32, max(1, (768<<10)/proto.Size(like)))
	var empty []int
	for i, id := range made {
		if id == "" && len(empty) < batch {
			empty = append(empty, i)
		}
	}
	nodes, short := f.place(tx, like, want, len(empty), nil)
	for i, node := range nodes {
		s := proto.CloneOf(like)
		s.Id = ids.New("sb")
		made[empty[i]] = s.GetId()
		f.claim(tx, s, node, s.GetId(), t, start())
	}
	if len(nodes) > 0 {
		joined()
	}
	if isNew && len(nodes) > 0 {
		f.Store.Snapshots.Write(tx, state.Key{like.GetTenant(), snapshot}, from)
	}
	return short
}

// lineageFrom is that of a copy from a snapshot.
func lineageFrom(about *firebreakv1.Snapshot) []string {
	lineage := append(slices.Clone(about.GetLineage()), about.GetSandbox())
	return lineage[max(0, len(lineage)-maxLineage):]
}

func errForeign(about *firebreakv1.Snapshot, engagement string) error {
	return status.Errorf(codes.FailedPrecondition, "the snapshot %q belongs to the engagement %q, and cannot be restored in %q", about.GetId(), about.GetEngagement(), engagement)
}

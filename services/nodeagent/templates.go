package nodeagent

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"golang.org/x/sync/singleflight"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// templates has compatible hosts use one and the same snapshot for each size. Two boots never give
// the same memory, so only then is a fork on another host a matter of its changed pages.
type templates struct {
	store  *state.Store
	host   *machine.Host
	peers  peers
	images *images

	agreeing singleflight.Group
	// agreed has the id of each size's template, once the cluster is known to use it.
	agreed sync.Map
}

// get returns the template for a size, held.
func (t *templates) get(ctx context.Context, tenant string, wanted *firebreakv1.Template) (*snapshot.Snapshot, error) {
	size := machine.SizeOf(wanted)
	var image state.Key // Empty for the host's own.
	if digest := wanted.GetImage(); digest != template.BaseName && digest != "" {
		size.Image, image = snapshot.ImageID(tenant, digest), state.Key{tenant, digest}
	}
	own := t.host.Template(size)
	if id, _ := t.agreed.Load(size); own != nil && id == own.ID() {
		return own, nil
	}
	own.Release()
	built, err := t.images.Get(ctx, tenant, wanted.GetImage())
	if err != nil {
		return nil, err
	}
	defer built.Release()
	agreed := t.agreeing.DoChan(fmt.Sprint(size), func() (any, error) { return nil, t.agree(context.WithoutCancel(ctx), image, size) })
	select {
	case result := <-agreed:
		if result.Err != nil {
			return nil, result.Err
		}
		return t.host.Bake(ctx, size)
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// agree takes the cluster's template, or else bakes one and offers that. Only a failed bake is an
// error: any template will do to run a sandbox.
func (t *templates) agree(ctx context.Context, image state.Key, size machine.Size) error {
	bakes, key := t.store.Bakes, slices.Concat(image, state.Key{t.host.Compatibility(), fmt.Sprintf("%d-%d-%d", size.CPUs, size.MemoryMiB, size.DiskMiB)})
	tenant := "" // The host's own image gives public templates.
	if image != nil {
		bakes, tenant = t.store.ImageBakes, image[0]
	}
	for range 3 {
		known, err := bakes.Get(ctx, key)
		if state.IgnoreNotFound(err) != nil {
			return nil //nolint:nilerr // It bakes its own.
		}
		var chosen *snapshot.Snapshot
		if known != nil {
			if chosen, err = t.pull(ctx, tenant, known); err != nil {
				slog.Info("not using another host's template", "why", err)
			}
		}
		if chosen == nil {
			if chosen, err = t.host.Bake(ctx, size); err != nil {
				return err
			}
		}
		ref, won := chosen.Ref, false
		chosen.Release()
		err = t.store.Transact(ctx, func(tx *state.Tx) error {
			if image != nil { // So that no record outlives its image's.
				if _, err := t.store.Images.Read(tx, image); err != nil {
					return err
				}
			}
			now, err := bakes.Read(tx, key)
			same := proto.Equal(now.GetSnapshot(), ref)
			if won = same || proto.Equal(now.GetSnapshot(), known.GetSnapshot()); state.IgnoreNotFound(err) != nil || !won {
				return state.IgnoreNotFound(err)
			}
			if !same {
				now = nil
			}
			bakes.Write(tx, key, &meshv1.BakeRecord{Snapshot: ref, Nodes: state.WithHolder(now.GetNodes(), t.peers.self)})
			return nil
		})
		if err == nil && won {
			t.agreed.Range(func(size, id any) bool { // Images come and go.
				if kept := t.host.Snapshots.Hold(fmt.Sprint(id)); kept == nil {
					t.agreed.Delete(size)
				} else {
					kept.Release()
				}
				return true
			})
			t.agreed.Store(size, ref.GetId())
			break
		}
	}
	return nil
}

func (t *templates) pull(ctx context.Context, tenant string, known *meshv1.BakeRecord) (*snapshot.Snapshot, error) {
	source, err := t.peers.named(ctx, t.store, tenant, known.GetSnapshot(), known.GetNodes())
	if err != nil {
		return nil, err
	}
	pulled, received, err := t.host.Snapshots.Pull(ctx, source)
	if err != nil {
		return nil, err
	}
	if err := t.host.UseTemplate(pulled); err != nil {
		pulled.Release()
		return nil, err
	}
	if received != nil {
		slog.Info("pulled a template", "template", pulled.ID(), "received", received)
	}
	return pulled, nil
}

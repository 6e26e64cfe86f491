package nodeagent

import (
	"context"
	"log/slog"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// images keeps the built images that the host has for as long as they have a record, and gets those
// that it lacks.
type images struct {
	store *state.Store
	host  *machine.Host
	peers peers

	// mu is held from reading the records to acting on them.
	mu   sync.Mutex
	held map[string]*snapshot.Snapshot
	// pinned counts the builds that may be about to give each a record.
	pinned map[string]int
}

func newImages(store *state.Store, host *machine.Host, others peers) *images {
	return &images{store: store, host: host, peers: others, held: map[string]*snapshot.Snapshot{}, pinned: map[string]int{}}
}

// Get returns a tenant's built image, held, or nil for the host's own. The host then keeps it.
func (im *images) Get(ctx context.Context, tenant, digest string) (*snapshot.Snapshot, error) {
	if digest == template.BaseName || digest == "" {
		return nil, nil //nolint:nilnil // As documented.
	}
	key := state.Key{tenant, digest}
	record, err := im.store.Images.Get(ctx, key)
	image := im.host.Snapshots.Hold(snapshot.ImageID(tenant, digest))
	switch {
	case image != nil:
	case state.IsNotFound(err):
		return nil, status.Error(codes.FailedPrecondition, "its template has been deleted or replaced")
	case err != nil:
		return nil, err
	default:
		if image, err = im.pull(ctx, tenant, record); err != nil {
			return nil, err
		}
	}
	im.Pin(image)()
	if record != nil && !slices.Contains(record.GetNodes(), im.peers.self) {
		// If this fails, others only do not know that they could ask here.
		_, _ = im.store.Images.Update(ctx, key, func(record *meshv1.ImageRecord) error {
			record.Nodes = state.WithHolder(record.GetNodes(), im.peers.self)
			return nil
		})
	}
	return image, nil
}

func (im *images) pull(ctx context.Context, tenant string, record *meshv1.ImageRecord) (*snapshot.Snapshot, error) {
	source, err := im.peers.named(ctx, im.store, tenant, record.GetSnapshot(), record.GetNodes())
	if err != nil {
		return nil, err
	}
	image, received, err := im.host.Snapshots.Pull(ctx, source)
	if status.Code(err) == codes.Unavailable {
		return nil, status.Errorf(codes.Unavailable, "the template's image is on %v; bring one of them back, or build it again with --replace: %s",
			record.GetNodes(), status.Convert(err).Message())
	}
	if err == nil && received != nil {
		slog.Info("pulled an image", "image", image.ID(), "received", received)
	}
	return image, err
}

// Pin keeps an image that the caller holds, with or without a record, until the first sweep after unpin.
func (im *images) Pin(image *snapshot.Snapshot) (unpin func()) {
	id := image.ID()
	im.mu.Lock()
	defer im.mu.Unlock()
	im.hold(id)
	im.pinned[id]++
	return func() {
		im.mu.Lock()
		defer im.mu.Unlock()
		if im.pinned[id]--; im.pinned[id] == 0 {
			delete(im.pinned, id)
		}
	}
}

// hold needs the lock.
func (im *images) hold(id string) {
	if im.held[id] == nil {
		im.held[id] = im.host.Snapshots.Hold(id)
	}
}

// sweep lets go of the images that have no record, and of their templates. Each then goes with the
// last of its VMs and snapshots.
func (im *images) sweep(ctx context.Context) error {
	all := im.host.Snapshots.HoldAll((*snapshot.Snapshot).IsImage)
	defer func() {
		for _, image := range all {
			image.Release()
		}
	}()
	im.mu.Lock()
	defer im.mu.Unlock()
	recorded := map[string]map[string]bool{} // By tenant.
	for _, image := range all {
		id, tenant := image.ID(), image.Manifest.GetImageTenant()
		if recorded[tenant] == nil {
			var err error
			if recorded[tenant], err = im.store.Images.Names(ctx, state.Key{tenant}); err != nil {
				return err
			}
		}
		if recorded[tenant][image.Manifest.GetImage()] || im.pinned[id] > 0 {
			im.hold(id)
			continue
		}
		im.held[id].Release()
		delete(im.held, id)
		im.host.ForgetTemplates(id)
	}
	return nil
}

package fleet

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

// These are one tenant's.
const (
	maxTemplates  = 1024
	maxImages     = 256
	maxImageBytes = 256 << 30
)

// releaseImage is for a template that is losing its image. The transaction depends on the others
// staying, since otherwise two that go at once would each leave the image to the other.
func (f *Fleet) releaseImage(tx *state.Tx, tenant string, old *firebreakv1.Template) error {
	if old.GetImage() == template.BaseName {
		return nil
	}
	all, err := f.Store.Templates.ReadAll(tx, state.Key{tenant})
	if err != nil {
		return err
	}
	for _, other := range all {
		if other.GetName() != old.GetName() && other.GetImage() == old.GetImage() {
			if _, err := f.Store.Templates.Read(tx, state.Key{tenant, other.GetName()}); !state.IsNotFound(err) {
				return err
			}
		}
	}
	f.Store.Images.Erase(tx, state.Key{tenant, old.GetImage()})
	f.Store.ImageBakes.EraseAll(tx, state.Key{tenant, old.GetImage()})
	return nil
}

// recordImage notes that a host has built an image.
func (f *Fleet) recordImage(ctx context.Context, tx *state.Tx, tenant, node string, built *meshv1.BuiltImage, replace bool) error {
	key := state.Key{tenant, built.GetSha256()}
	record, err := f.Store.Images.Read(tx, key)
	if state.IsNotFound(err) {
		err = f.checkImages(ctx, tenant, built.GetSize(), replace)
	}
	f.Store.Images.Write(tx, key, &meshv1.ImageRecord{Snapshot: built.GetSnapshot(), Size: built.GetSize(), Nodes: state.WithHolder(record.GetNodes(), node)})
	return err
}

// checkImages refuses one more image of some size. A replacement, which as a rule frees one, is not counted.
func (f *Fleet) checkImages(ctx context.Context, tenant string, size uint64, replace bool) error {
	images, err := f.Store.Images.All(ctx, state.Key{tenant})
	if !replace {
		images = append(images, &meshv1.ImageRecord{Size: size})
	}
	var total uint64
	for _, image := range images {
		total += image.GetSize()
	}
	switch {
	case len(images) > maxImages:
		return status.Errorf(codes.ResourceExhausted, "the tenant has the limit of %d images; remove some with `firebreak template delete`", maxImages)
	case total > maxImageBytes:
		return status.Errorf(codes.ResourceExhausted, "the tenant's images would take more than the limit of %d GiB; remove some with `firebreak template delete`", maxImageBytes>>30)
	}
	return err
}

// holdersOf returns hosts that have a template's image, as a hint. It is empty for "base".
func (f *Fleet) holdersOf(ctx context.Context, tenant string, t *firebreakv1.Template) []string {
	if image := t.GetImage(); image == "" || image == template.BaseName {
		return nil
	}
	record, _ := f.Store.Images.Get(ctx, state.Key{tenant, t.GetImage()})
	return record.GetNodes()
}

// copyImage has a host keep an image of the tenant that ctx is on behalf of.
func (f *Fleet) copyImage(ctx context.Context, digest, node string) error {
	conn, err := f.Node(ctx, node)
	if err != nil {
		return err
	}
	_, err = meshv1.NewImageServiceClient(conn).CopyImage(ctx, &meshv1.CopyImageRequest{Sha256: digest})
	return err
}

// drainImages has another host keep each image that this one has.
func (f *Fleet) drainImages(ctx context.Context, from string, each func(key state.Key, node string, err error)) error {
	for entry, err := range f.Store.Images.List(ctx, nil, "") {
		if err != nil {
			return err
		}
		if holders := entry.Record.GetNodes(); slices.Contains(holders, from) {
			key := state.Key(strings.Split(entry.Name, "/"))
			var node string
			want, err := f.forTenant(ctx, key[0], placement.Want{Not: from, Near: holders})
			if err == nil {
				node, err = f.chooseHost(ctx, want)
			}
			if err == nil {
				err = f.copyImage(rpc.OnBehalfOf(ctx, key[0], ""), key[1], node)
			}
			each(state.Key{key[0], entry.Record.GetSnapshot().GetId()}, node, err)
		}
	}
	return nil
}

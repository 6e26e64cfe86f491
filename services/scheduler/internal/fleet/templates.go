package fleet

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/template"
)

// ErrTemplateExists is the error for a name that is taken.
func ErrTemplateExists(name string) error {
	return status.Errorf(codes.AlreadyExists, "the template %q already exists", name)
}

// AddTemplate stores a template whose image is one that the tenant has.
func (f *Fleet) AddTemplate(ctx context.Context, tenant string, t *firebreakv1.Template) error {
	return f.Store.Transact(ctx, func(tx *state.Tx) error {
		if t.GetImage() != template.BaseName {
			if _, err := f.Store.Images.Read(tx, state.Key{tenant, t.GetImage()}); err != nil {
				return err
			}
		}
		return f.writeTemplate(ctx, tx, tenant, t, false)
	})
}

// DeleteTemplate removes a template, and its image's record unless another has that image. Hosts then
// let go of their copies.
func (f *Fleet) DeleteTemplate(ctx context.Context, key state.Key) error {
	return f.Store.Transact(ctx, func(tx *state.Tx) error {
		old, err := f.Store.Templates.Read(tx, key)
		if err != nil {
			return err
		}
		f.Store.Templates.Erase(tx, key)
		return f.releaseImage(tx, key[0], old)
	})
}

// FreeTemplates deletes those that were built for these replicas, unless an open engagement names them.
func (f *Fleet) FreeTemplates(ctx context.Context, tenant string, replicas []*firebreakv1.ReplicaSpec) error {
	unused := map[string]bool{}
	for _, replica := range replicas {
		if template.IsForReplicas(replica.GetTemplate()) {
			unused[replica.GetTemplate()] = true
		}
	}
	if len(unused) == 0 {
		return nil
	}
	for entry, err := range f.Store.Engagements.List(ctx, state.Key{tenant}, "") {
		if err != nil {
			return err
		}
		if !engagement.Closed(entry.Record) {
			for _, replica := range entry.Record.GetReplicas() {
				delete(unused, replica.GetTemplate())
			}
		}
	}
	for name := range unused {
		if err := f.DeleteTemplate(ctx, state.Key{tenant, name}); state.IgnoreNotFound(err) != nil {
			return err
		}
	}
	return nil
}

func (f *Fleet) writeTemplate(ctx context.Context, tx *state.Tx, tenant string, t *firebreakv1.Template, replace bool) error {
	key := state.Key{tenant, t.GetName()}
	old, err := f.Store.Templates.Read(tx, key)
	if err == nil && !replace {
		return ErrTemplateExists(t.GetName())
	}
	if err := f.checkTemplateCount(ctx, tenant, t.GetName()); err != nil {
		return err
	}
	if f.Store.Templates.Write(tx, key, t); err != nil || old.GetImage() == t.GetImage() {
		return state.IgnoreNotFound(err)
	}
	return f.releaseImage(tx, tenant, old)
}

func (f *Fleet) checkTemplateCount(ctx context.Context, tenant, name string) error {
	names, err := f.Store.Templates.Names(ctx, state.Key{tenant})
	if len(names) >= maxTemplates && !names[name] {
		return status.Errorf(codes.ResourceExhausted, "the tenant has the limit of %d templates; remove some with `firebreak template delete`", maxTemplates)
	}
	return err
}

package api

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

func (s *Server) template(ctx context.Context, name string) (*firebreakv1.Template, error) {
	if name == "" || name == template.BaseName {
		return template.Base(), nil
	}
	return s.Store.Templates.Get(ctx, state.Key{auth.From(ctx).Tenant, name})
}

func (s *Server) CreateTemplate(ctx context.Context, req *firebreakv1.CreateTemplateRequest) (*firebreakv1.CreateTemplateResponse, error) {
	if req.GetName() == template.BaseName {
		return nil, status.Errorf(codes.AlreadyExists, "the template %q is built in", template.BaseName)
	}
	from, err := s.template(ctx, req.GetFrom())
	if err != nil {
		return nil, err
	}
	t := &firebreakv1.Template{
		Name: req.GetName(), Image: from.GetImage(), Cpus: cmp.Or(req.GetCpus(), from.GetCpus()),
		MemoryMib: cmp.Or(req.GetMemoryMib(), from.GetMemoryMib()), DiskMib: cmp.Or(req.GetDiskMib(), from.GetDiskMib()),
	}
	return &firebreakv1.CreateTemplateResponse{Template: t}, s.Store.Templates.Create(ctx, state.Key{auth.From(ctx).Tenant, t.GetName()}, t)
}

func (s *Server) GetTemplate(ctx context.Context, req *firebreakv1.GetTemplateRequest) (*firebreakv1.GetTemplateResponse, error) {
	t, err := s.template(ctx, req.GetName())
	return &firebreakv1.GetTemplateResponse{Template: t}, err
}

func (s *Server) ListTemplates(ctx context.Context, req *firebreakv1.ListTemplatesRequest) (*firebreakv1.ListTemplatesResponse, error) {
	list, next, err := page(ctx, s.Store.Templates, state.Key{auth.From(ctx).Tenant}, req, nil)
	if req.GetPageToken() == "" {
		list = append([]*firebreakv1.Template{template.Base()}, list...)
	}
	return &firebreakv1.ListTemplatesResponse{Templates: list, NextPageToken: next}, err
}

func (s *Server) DeleteTemplate(ctx context.Context, req *firebreakv1.DeleteTemplateRequest) (*firebreakv1.DeleteTemplateResponse, error) {
	if req.GetName() == template.BaseName {
		return nil, status.Errorf(codes.FailedPrecondition, "the template %q is built in", template.BaseName)
	}
	return &firebreakv1.DeleteTemplateResponse{}, s.Store.Templates.Delete(ctx, state.Key{auth.From(ctx).Tenant, req.GetName()})
}

package api

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/fleet"
)

var errBuiltIn = status.Errorf(codes.AlreadyExists, "the template %q is built in", template.BaseName)

func (s *Server) template(ctx context.Context, name string) (*firebreakv1.Template, error) {
	if name == "" || name == template.BaseName {
		return template.Base(), nil
	}
	caller := auth.From(ctx)
	if !caller.SeesTemplate(name) {
		return nil, s.Store.Templates.NotFound(name)
	}
	return s.Store.Templates.Get(ctx, state.Key{caller.Tenant, name})
}

func (s *Server) CreateTemplate(ctx context.Context, req *firebreakv1.CreateTemplateRequest) (*firebreakv1.CreateTemplateResponse, error) {
	if req.GetName() == template.BaseName {
		return nil, errBuiltIn
	}
	from, err := s.template(ctx, req.GetFrom())
	if err != nil {
		return nil, err
	}
	t := derive(from, req)
	return &firebreakv1.CreateTemplateResponse{Template: t}, s.Fleet.AddTemplate(ctx, auth.From(ctx).Tenant, t)
}

type templateRequest interface {
	GetName() string
	GetCpus() uint32
	GetMemoryMib() uint32
	GetDiskMib() uint32
}

// derive returns a template with the name and any sizes that are asked for.
func derive(from *firebreakv1.Template, req templateRequest) *firebreakv1.Template {
	t := proto.CloneOf(from)
	t.Name, t.Cpus = req.GetName(), cmp.Or(req.GetCpus(), from.GetCpus())
	t.MemoryMib, t.DiskMib = cmp.Or(req.GetMemoryMib(), from.GetMemoryMib()), cmp.Or(req.GetDiskMib(), from.GetDiskMib())
	return t
}

func (s *Server) BuildTemplate(stream firebreakv1.TemplateService_BuildTemplateServer) error {
	first, err := stream.Recv()
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	header, caller := first.GetHeader(), auth.From(stream.Context())
	if header == nil {
		return errNoHeader
	}
	ctx := caller.Onward(stream.Context())
	t, err := s.planTemplate(ctx, header)
	if err != nil {
		return err
	}
	err = s.Fleet.Build(ctx, fleet.Build{Tenant: caller.Tenant, Header: header, Template: t, Report: stream.Send, Next: func() ([]byte, error) {
		next, err := stream.Recv()
		if next.GetHeader() != nil {
			return nil, status.Error(codes.InvalidArgument, "a build has one header")
		}
		return next.GetData(), err
	}})
	if err != nil {
		return err
	}
	return stream.Send(&firebreakv1.BuildTemplateResponse{Item: &firebreakv1.BuildTemplateResponse_Template{Template: t}})
}

// planTemplate returns what a build will make, but with the image that it starts from. It refuses all
// that it can before any of the tar is read.
func (s *Server) planTemplate(ctx context.Context, header *firebreakv1.BuildTemplateHeader) (*firebreakv1.Template, error) {
	if header.GetName() == template.BaseName {
		return nil, errBuiltIn
	}
	if _, err := s.template(ctx, header.GetName()); err == nil && !header.GetReplace() {
		return nil, fleet.ErrTemplateExists(header.GetName())
	}
	for i, argv := range header.GetSetup() {
		if words := argv.GetWords(); len(words) == 0 || words[0] == "" || strings.Contains(strings.Join(words, ""), "\x00") {
			return nil, status.Errorf(codes.InvalidArgument, "set-up command %d is empty, or has a NUL", i+1)
		}
	}
	from, err := s.template(ctx, header.GetFrom())
	if err != nil {
		return nil, err
	}
	t := derive(from, header)
	if header.GetFrom() == "" {
		t.Image, t.Config = "", &firebreakv1.ImageConfig{Directory: "/"} // Where a container starts.
	}
	t.Config, t.Source = template.Override(t.GetConfig(), header.GetConfig()), header.GetSource()
	return t, template.Check(t.GetConfig())
}

func (s *Server) GetTemplate(ctx context.Context, req *firebreakv1.GetTemplateRequest) (*firebreakv1.GetTemplateResponse, error) {
	t, err := s.template(ctx, req.GetName())
	return &firebreakv1.GetTemplateResponse{Template: t}, err
}

func (s *Server) ListTemplates(ctx context.Context, req *firebreakv1.ListTemplatesRequest) (*firebreakv1.ListTemplatesResponse, error) {
	caller := auth.From(ctx)
	list, next, err := page(ctx, s.Store.Templates, state.Key{caller.Tenant}, req, func(t *firebreakv1.Template) bool {
		return caller.SeesTemplate(t.GetName())
	})
	if req.GetPageToken() == "" {
		list = append([]*firebreakv1.Template{template.Base()}, list...)
	}
	return &firebreakv1.ListTemplatesResponse{Templates: list, NextPageToken: next}, err
}

func (s *Server) DeleteTemplate(ctx context.Context, req *firebreakv1.DeleteTemplateRequest) (*firebreakv1.DeleteTemplateResponse, error) {
	if req.GetName() == template.BaseName {
		return nil, status.Errorf(codes.FailedPrecondition, "the template %q is built in", template.BaseName)
	}
	return &firebreakv1.DeleteTemplateResponse{}, s.Fleet.DeleteTemplate(ctx, state.Key{auth.From(ctx).Tenant, req.GetName()})
}

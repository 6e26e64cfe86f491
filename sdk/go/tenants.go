package firebreak

import (
	"context"
	"io"
	"iter"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// CreateTenant adds a customer. Config.Tenant has a platform token work in it.
func (c *Client) CreateTenant(ctx context.Context, name string) (*firebreakv1.Tenant, error) {
	reply, err := c.Tenants.CreateTenant(ctx, &firebreakv1.CreateTenantRequest{Name: name})
	return reply.GetTenant(), err
}

// PurgeTenant removes all that a tenant has, its evidence too, for good.
func (c *Client) PurgeTenant(ctx context.Context, name string) error {
	_, err := c.Tenants.PurgeTenant(ctx, &firebreakv1.PurgeTenantRequest{Name: name})
	return err
}

// GetTenant returns the tenant that the client works in, with its quota.
func (c *Client) GetTenant(ctx context.Context) (*firebreakv1.Tenant, error) {
	reply, err := c.Tenants.GetTenant(ctx, &firebreakv1.GetTenantRequest{})
	return reply.GetTenant(), err
}

// UpdateTenant changes the named fields of a tenant, such as "quota.cpus".
func (c *Client) UpdateTenant(ctx context.Context, tenant *firebreakv1.Tenant, fields ...string) (*firebreakv1.Tenant, error) {
	reply, err := c.Tenants.UpdateTenant(ctx, &firebreakv1.UpdateTenantRequest{Tenant: tenant, UpdateMask: &fieldmaskpb.FieldMask{Paths: fields}})
	return reply.GetTenant(), err
}

// Usage yields the whole tenant's, and then each engagement's.
func (c *Client) Usage(ctx context.Context) iter.Seq2[*firebreakv1.Usage, error] {
	return pages(func(token string) ([]*firebreakv1.Usage, string, error) {
		reply, err := c.Tenants.GetUsage(ctx, &firebreakv1.GetUsageRequest{PageSize: 1000, PageToken: token})
		if token == "" {
			return append([]*firebreakv1.Usage{reply.GetTotal()}, reply.GetEngagements()...), reply.GetNextPageToken(), err
		}
		return reply.GetEngagements(), reply.GetNextPageToken(), err
	})
}

// Audit yields an audit log in order. With req.Follow it goes on until ctx ends.
func (c *Client) Audit(ctx context.Context, req *firebreakv1.StreamAuditRequest) iter.Seq2[*firebreakv1.Event, error] {
	return batches(ctx, func(ctx context.Context) (grpc.ServerStreamingClient[firebreakv1.StreamAuditResponse], error) {
		return c.Audits.StreamAudit(ctx, req)
	}, (*firebreakv1.StreamAuditResponse).GetEvents)
}

// ExportAudit writes the tenant's audit log, or the platform's, as a bundle.
func (c *Client) ExportAudit(ctx context.Context, platform bool, to io.Writer) error {
	return download(ctx, to, func(ctx context.Context) (grpc.ServerStreamingClient[firebreakv1.ExportAuditResponse], error) {
		return c.Audits.ExportAudit(ctx, &firebreakv1.ExportAuditRequest{Platform: platform})
	}, (*firebreakv1.ExportAuditResponse).GetData)
}

// ListTenants yields every tenant.
func (c *Client) ListTenants(ctx context.Context) iter.Seq2[*firebreakv1.Tenant, error] {
	return pages(func(token string) ([]*firebreakv1.Tenant, string, error) {
		reply, err := c.Tenants.ListTenants(ctx, &firebreakv1.ListTenantsRequest{PageToken: token})
		return reply.GetTenants(), reply.GetNextPageToken(), err
	})
}

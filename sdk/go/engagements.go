package firebreak

import (
	"context"
	"iter"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// CreateEngagement opens an engagement from the text of its file. filename names it in errors. It
// reads no file, so one with a scope.file needs CreateEngagementFrom.
func (c *Client) CreateEngagement(ctx context.Context, filename, text string) (*firebreakv1.Engagement, error) {
	return c.CreateEngagementFrom(ctx, &firebreakv1.EngagementFile{Filename: filename, Text: text})
}

// UpdateEngagement replaces the engagement that the file names.
func (c *Client) UpdateEngagement(ctx context.Context, filename, text string) (*firebreakv1.Engagement, error) {
	return c.UpdateEngagementFrom(ctx, &firebreakv1.EngagementFile{Filename: filename, Text: text})
}

// CreateEngagementFrom is CreateEngagement for a file that may bring its scope file, as from WithScopeFile.
func (c *Client) CreateEngagementFrom(ctx context.Context, file *firebreakv1.EngagementFile) (*firebreakv1.Engagement, error) {
	reply, err := c.Engagements.CreateEngagement(ctx, &firebreakv1.CreateEngagementRequest{File: file})
	return reply.GetEngagement(), err
}

// UpdateEngagementFrom is the same for UpdateEngagement.
func (c *Client) UpdateEngagementFrom(ctx context.Context, file *firebreakv1.EngagementFile) (*firebreakv1.Engagement, error) {
	reply, err := c.Engagements.UpdateEngagement(ctx, &firebreakv1.UpdateEngagementRequest{File: file})
	return reply.GetEngagement(), err
}

// GetEngagement describes the version in force.
func (c *Client) GetEngagement(ctx context.Context, name string) (*firebreakv1.Engagement, error) {
	reply, err := c.Engagements.GetEngagement(ctx, &firebreakv1.GetEngagementRequest{Name: name})
	return reply.GetEngagement(), err
}

// GetAuthority returns the certificate of an open engagement's CA, in PEM.
func (c *Client) GetAuthority(ctx context.Context, engagement string) (string, error) {
	reply, err := c.Engagements.GetAuthority(ctx, &firebreakv1.GetAuthorityRequest{Name: engagement})
	return reply.GetCertificate(), err
}

// CloseEngagement destroys its sandboxes and snapshots, and seals its log.
func (c *Client) CloseEngagement(ctx context.Context, name string) (*firebreakv1.Engagement, error) {
	reply, err := c.Engagements.CloseEngagement(ctx, &firebreakv1.CloseEngagementRequest{Name: name})
	return reply.GetEngagement(), err
}

// ListEngagements yields the tenant's engagements.
func (c *Client) ListEngagements(ctx context.Context) iter.Seq2[*firebreakv1.Engagement, error] {
	return pages(func(token string) ([]*firebreakv1.Engagement, string, error) {
		reply, err := c.Engagements.ListEngagements(ctx, &firebreakv1.ListEngagementsRequest{PageToken: token})
		return reply.GetEngagements(), reply.GetNextPageToken(), err
	})
}

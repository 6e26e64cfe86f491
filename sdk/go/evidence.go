package firebreak

import (
	"context"
	"io"

	"google.golang.org/grpc"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// ExportEvidence writes a bundle of an engagement's evidence. After an error, what was written is no bundle.
func (c *Client) ExportEvidence(ctx context.Context, engagement string, to io.Writer) error {
	return download(ctx, to, func(ctx context.Context) (grpc.ServerStreamingClient[firebreakv1.ExportEvidenceResponse], error) {
		return c.Bundles.ExportEvidence(ctx, &firebreakv1.ExportEvidenceRequest{Engagement: engagement})
	}, (*firebreakv1.ExportEvidenceResponse).GetData)
}

// EvidenceKey returns the public key that verifies bundles and checkpoints.
func (c *Client) EvidenceKey(ctx context.Context) (string, error) {
	reply, err := c.Bundles.GetEvidenceKey(ctx, &firebreakv1.GetEvidenceKeyRequest{})
	return reply.GetPublicKey(), err
}

// RedactEvidence removes the data of some bodies for good.
func (c *Client) RedactEvidence(ctx context.Context, req *firebreakv1.RedactEvidenceRequest) (*firebreakv1.RedactEvidenceResponse, error) {
	return c.Bundles.RedactEvidence(ctx, req)
}

// GetCheckpoint returns the signed size and root hash of an engagement's log, and the key that verifies them.
func (c *Client) GetCheckpoint(ctx context.Context, req *firebreakv1.GetCheckpointRequest) (*firebreakv1.GetCheckpointResponse, error) {
	return c.Evidence.GetCheckpoint(ctx, req)
}

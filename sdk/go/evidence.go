package firebreak

import (
	"context"
	"errors"
	"io"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// ExportEvidence writes a bundle of an engagement's evidence. After an error, what was written is no bundle.
func (c *Client) ExportEvidence(ctx context.Context, engagement string, to io.Writer) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := firebreakv1.NewEvidenceServiceClient(c.conn).ExportEvidence(ctx, &firebreakv1.ExportEvidenceRequest{Engagement: engagement})
	for err == nil {
		var piece *firebreakv1.ExportEvidenceResponse
		if piece, err = stream.Recv(); errors.Is(err, io.EOF) {
			return nil
		} else if err == nil {
			_, err = to.Write(piece.GetData())
		}
	}
	return err
}

// EvidenceKey returns the public key that verifies bundles and checkpoints.
func (c *Client) EvidenceKey(ctx context.Context) (string, error) {
	reply, err := firebreakv1.NewEvidenceServiceClient(c.conn).GetEvidenceKey(ctx, &firebreakv1.GetEvidenceKeyRequest{})
	return reply.GetPublicKey(), err
}

// RedactEvidence removes the data of some bodies for good.
func (c *Client) RedactEvidence(ctx context.Context, req *firebreakv1.RedactEvidenceRequest) (*firebreakv1.RedactEvidenceResponse, error) {
	return firebreakv1.NewEvidenceServiceClient(c.conn).RedactEvidence(ctx, req)
}

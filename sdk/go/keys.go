package firebreak

import (
	"context"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// GetKeyStatus says which keys the cluster has, and how far any rotation has got.
func (c *Client) GetKeyStatus(ctx context.Context) (*firebreakv1.GetKeyStatusResponse, error) {
	return c.Upkeep.GetKeyStatus(ctx, &firebreakv1.GetKeyStatusRequest{})
}

// BeginCARotation has every service trust a new CA beside the present one. It is safe to repeat.
func (c *Client) BeginCARotation(ctx context.Context, req *firebreakv1.BeginCARotationRequest) error {
	_, err := c.Upkeep.BeginCARotation(ctx, req)
	return err
}

// AdvanceCARotation ends a stage of one, once GetKeyStatus shows that it waits for nobody.
func (c *Client) AdvanceCARotation(ctx context.Context, req *firebreakv1.AdvanceCARotationRequest) error {
	_, err := c.Upkeep.AdvanceCARotation(ctx, req)
	return err
}

// RotateSealingKey seals every secret with a new key, or finishes a rotation that was interrupted.
func (c *Client) RotateSealingKey(ctx context.Context, req *firebreakv1.RotateSealingKeyRequest) (*firebreakv1.RotateSealingKeyResponse, error) {
	return c.Upkeep.RotateSealingKey(ctx, req)
}

// RotateEvidenceKey has evidence signed with a new key, and returns its public half.
func (c *Client) RotateEvidenceKey(ctx context.Context) (string, error) {
	reply, err := c.Upkeep.RotateEvidenceKey(ctx, &firebreakv1.RotateEvidenceKeyRequest{})
	return reply.GetPublicKey(), err
}

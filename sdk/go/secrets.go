package firebreak

import (
	"context"
	"iter"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// SetSecret stores the value behind a credential, or replaces it.
func (c *Client) SetSecret(ctx context.Context, name string, value []byte) (*firebreakv1.Secret, error) {
	reply, err := c.Secrets.SetSecret(ctx, &firebreakv1.SetSecretRequest{Name: name, Value: value})
	return reply.GetSecret(), err
}

// ListSecrets yields the tenant's secrets, without their values.
func (c *Client) ListSecrets(ctx context.Context) iter.Seq2[*firebreakv1.Secret, error] {
	return pages(func(token string) ([]*firebreakv1.Secret, string, error) {
		reply, err := c.Secrets.ListSecrets(ctx, &firebreakv1.ListSecretsRequest{PageToken: token})
		return reply.GetSecrets(), reply.GetNextPageToken(), err
	})
}

// DeleteSecret removes one. The credentials that use it stop working.
func (c *Client) DeleteSecret(ctx context.Context, name string) error {
	_, err := c.Secrets.DeleteSecret(ctx, &firebreakv1.DeleteSecretRequest{Name: name})
	return err
}

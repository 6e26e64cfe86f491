package firebreak

import (
	"context"
	"iter"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// CreateToken returns a new token and its secret, which cannot be read again.
func (c *Client) CreateToken(ctx context.Context, req *firebreakv1.CreateTokenRequest) (_ *firebreakv1.Token, secret string, _ error) {
	reply, err := c.Tenants.CreateToken(ctx, req)
	return reply.GetToken(), reply.GetSecret(), err
}

// SignIn is CreateToken for a client that has an OpenID Connect ID token as its Config.Token.
func (c *Client) SignIn(ctx context.Context, req *firebreakv1.SignInRequest) (_ *firebreakv1.Token, secret string, _ error) {
	reply, err := c.Tenants.SignIn(ctx, req)
	return reply.GetToken(), reply.GetSecret(), err
}

// RevokeToken refuses every later call with a token, by its id, and ends those that are open.
func (c *Client) RevokeToken(ctx context.Context, id string) error {
	_, err := c.Tenants.RevokeToken(ctx, &firebreakv1.RevokeTokenRequest{Id: id})
	return err
}

// CreateConsoleLink returns a URL that signs one browser in as this client. engagement, which may be empty, is shown first.
func (c *Client) CreateConsoleLink(ctx context.Context, engagement string) (*firebreakv1.CreateConsoleLinkResponse, error) {
	return c.Console.CreateConsoleLink(ctx, &firebreakv1.CreateConsoleLinkRequest{Engagement: engagement})
}

// GetConsoleUser describes the client's own token. An agent's may not ask.
func (c *Client) GetConsoleUser(ctx context.Context) (*firebreakv1.Token, error) {
	reply, err := c.Console.GetConsoleUser(ctx, &firebreakv1.GetConsoleUserRequest{})
	return reply.GetToken(), err
}

// ListTokens yields the tenant's tokens, without their secrets.
func (c *Client) ListTokens(ctx context.Context) iter.Seq2[*firebreakv1.Token, error] {
	return pages(func(token string) ([]*firebreakv1.Token, string, error) {
		reply, err := c.Tenants.ListTokens(ctx, &firebreakv1.ListTokensRequest{PageToken: token})
		return reply.GetTokens(), reply.GetNextPageToken(), err
	})
}

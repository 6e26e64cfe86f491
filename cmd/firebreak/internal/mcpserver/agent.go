package mcpserver

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// tokenTimeout is for making or revoking a token, neither of which a signal may cut short.
const tokenTimeout = 30 * time.Second

// An Agent is a client whose token has the agent role. A Server takes no other.
type Agent struct {
	Engagement string
	// Minted is set if the token was made for this run.
	Minted *firebreakv1.Token

	client, maker *firebreak.Client
}

// Connect uses config's token if that is an agent's. With a stronger one and an engagement, it makes an agent
// token that lasts ttl, and keeps the stronger one only to revoke that.
func Connect(ctx context.Context, config firebreak.Config, engagement string, ttl time.Duration) (_ *Agent, err error) {
	given, err := firebreak.Connect(config)
	if err != nil {
		return nil, err
	}
	a := &Agent{Engagement: engagement, client: given}
	defer func() {
		if err != nil {
			err = errors.Join(err, a.Close(ctx))
		}
	}()
	// No call names its caller's role, but of the roles that can see an engagement, only an agent cannot see its tenant.
	switch _, err := given.GetTenant(ctx); {
	case status.Code(err) == codes.PermissionDenied:
		return a, a.findEngagement(ctx)
	case err != nil:
		return nil, err
	case engagement == "":
		return nil, errors.New("this token can do more than an agent may; add -e NAME to have an agent token made, or set FIREBREAK_TOKEN to one")
	}
	return a, a.mint(ctx, config, ttl)
}

func (a *Agent) findEngagement(ctx context.Context) error {
	for e, err := range a.client.ListEngagements(ctx) {
		if err != nil {
			return err
		}
		if a.Engagement != "" && a.Engagement != e.GetName() {
			return fmt.Errorf("this agent token is for the engagement %q, not %q", e.GetName(), a.Engagement)
		}
		a.Engagement = e.GetName()
		return nil
	}
	return errors.New("this token has no engagement; make one that does with `firebreak token create --role agent -e NAME`")
}

func (a *Agent) mint(ctx context.Context, config firebreak.Config, ttl time.Duration) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tokenTimeout)
	defer cancel()
	reply, err := a.client.Tenants.CreateToken(ctx, &firebreakv1.CreateTokenRequest{
		Role: firebreakv1.Role_ROLE_AGENT, Engagement: a.Engagement, Ttl: durationpb.New(ttl), Description: "firebreak mcp",
	})
	if status.Code(err) == codes.PermissionDenied {
		return fmt.Errorf("this token is not an agent's and cannot make one, so use an agent's or an admin's: %w", err)
	} else if err != nil {
		return fmt.Errorf("making an agent token: %w", err)
	}
	if config.Token = reply.GetSecret(); config.Token == "" { // The SDK would fall back on the stronger one.
		return errors.New("making an agent token: the server sent none")
	}
	a.Minted, a.maker = reply.GetToken(), a.client
	a.client, err = firebreak.Connect(config)
	return err
}

// Close revokes a token that Connect made, even if ctx has ended. Sandboxes go on until their TTL.
func (a *Agent) Close(ctx context.Context) error {
	if a.client != nil {
		a.client.Close()
	}
	if a.maker == nil {
		return nil
	}
	defer a.maker.Close()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tokenTimeout)
	defer cancel()
	err := a.maker.RevokeToken(ctx, a.Minted.GetId())
	if err != nil && status.Code(err) != codes.NotFound {
		return fmt.Errorf("the agent token lasts until %s, unless you run `firebreak token revoke %s`: %w", when(a.Minted.GetExpireTime()), a.Minted.GetId(), err)
	}
	return nil
}

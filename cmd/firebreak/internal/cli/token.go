package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const roles = "platform, admin, operator, auditor or agent"

func parseRole(text string) (firebreakv1.Role, error) {
	number := firebreakv1.Role_value["ROLE_"+strings.ToUpper(text)]
	if number == 0 && text != "" {
		return 0, fmt.Errorf("unknown role %q; use %s", text, roles)
	}
	return firebreakv1.Role(number), nil
}

func (a *app) showSecret(t *firebreakv1.Token, secret string) error {
	return a.result(append(describe(t), member{"token", secret}), secret)
}

func (a *app) tokens() *cobra.Command {
	var role, ttl string
	req := &firebreakv1.CreateTokenRequest{}
	create := a.call("create --role ROLE", "Make a token and print it, once", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) (err error) {
		if req.Role, err = parseRole(role); err != nil {
			return err
		}
		if ttl != "" {
			d, err := engagement.ParseDuration(ttl)
			if req.Ttl = durationpb.New(d); err != nil {
				return fmt.Errorf("--ttl: %q is not a duration such as 8h or 90d", ttl)
			}
		}
		token, secret, err := client.CreateToken(ctx, req)
		if err != nil {
			return err
		}
		return a.showSecret(token, secret)
	})
	create.Flags().StringVar(&role, "role", "", roles)
	create.Flags().StringVarP(&req.Engagement, "engagement", "e", "", "the engagement that an agent token drives")
	create.Flags().StringVar(&ttl, "ttl", "", "how long it lasts, up to 5 years (default 90d)")
	create.Flags().StringVar(&req.Description, "description", "", "what it is for")
	required(create, "role")

	all := a.call("list", "List tokens, without their secrets", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListTokens(ctx), "ID ROLE ENGAGEMENT CREATED EXPIRES FOR", func(t *firebreakv1.Token) []string {
			return []string{t.GetId(), word(t.GetRole()), t.GetEngagement(), when(t.GetCreateTime()), when(t.GetExpireTime()), cmp.Or(t.GetSubject(), t.GetDescription())}
		})
	})
	revoke := a.call("revoke ID", "End a token's open calls, and refuse all later ones", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		if err := client.RevokeToken(ctx, args[0]); err != nil {
			return err
		}
		return a.result(object{{"id", args[0]}, {"state", "revoked"}})
	})
	return group("token", "Manage credentials for the API", create, all, revoke)
}

package vault

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/scrub"
)

const (
	// A token is replaced when a quarter of its life is left, or maxMargin if that is less.
	maxMargin = time.Minute
	// minUse keeps a server that gives no life, or a failure, from being asked for each request.
	minUse = time.Second
	// usualLife is assumed of a token that names none.
	usualLife = time.Hour
	maxToken  = 16 << 10

	// A scan earns many a 401 with a good token. So only some drop it.
	dropBurst, dropEvery = 8, 10 * time.Second
	// maxIssued is how many of a client's tokens stay scrubbed. One that is still good always does.
	maxIssued = 128
)

// A client gets the tokens of one OAuth credential.
type client struct {
	vault    *Vault
	terms    *firebreakv1.Credential
	grant    clientcredentials.Config
	drops    *rate.Limiter
	fetching flight

	mu sync.Mutex
	// The last fetch's outcome stands until a time.
	value  string
	err    error
	until  time.Time
	issued []issued
}

type issued struct {
	value   string
	expires time.Time
}

func (i issued) expired() bool { return time.Now().After(i.expires) }

func newClient(v *Vault, c *credential) *client {
	terms := c.GetOauth()
	made := &client{
		vault: v, terms: c.Credential, drops: rate.NewLimiter(rate.Every(dropEvery), dropBurst),
		grant: clientcredentials.Config{ClientID: terms.GetClientId(), ClientSecret: c.secret, TokenURL: terms.GetTokenUrl(), Scopes: terms.GetScopes()},
	}
	if terms.GetAudience() != "" {
		made.grant.EndpointParams = url.Values{"audience": {terms.GetAudience()}}
	}
	return made
}

func (c *client) isFor(other *credential) bool {
	return c != nil && c.grant.ClientSecret == other.secret && proto.Equal(c.terms, other.Credential)
}

func (c *client) fresh() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Now().Before(c.until)
}

func (c *client) token(ctx context.Context) (string, error) {
	if !c.fresh() {
		if err := c.fetching.do(ctx, c.renew); err != nil {
			return "", err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.value, c.err
}

func (c *client) tokens() (values []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, i := range c.issued {
		values = append(values, i.value)
	}
	return values
}

func (c *client) drop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	hasRoom := len(c.issued) < maxIssued || slices.ContainsFunc(c.issued, issued.expired)
	if hasRoom && c.err == nil && !c.until.IsZero() && c.drops.Allow() {
		c.until = time.Time{}
	}
}

func (c *client) renew(ctx context.Context) error {
	if c.fresh() {
		return nil
	}
	key := c.vault.config.Key
	ctx, cancel := c.vault.config.Halts.Until(ctx, halt.Scope{Tenant: key[0], Engagement: key[1]})
	defer cancel()
	token, err := c.fetch(ctx)
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	if c.value, c.err, c.until = "", err, now.Add(minUse); err != nil {
		return err
	}
	life := usualLife
	if !token.Expiry.IsZero() {
		life = token.Expiry.Sub(now)
	}
	c.vault.scrubber.Add(token.AccessToken)
	c.value, c.until = token.AccessToken, now.Add(max(minUse, life-min(life/4, maxMargin)))
	// A server may give the same one again.
	c.issued = append(slices.DeleteFunc(c.issued, func(i issued) bool { return i.value == c.value }), issued{c.value, now.Add(max(minUse, life))})
	if i := slices.IndexFunc(c.issued, issued.expired); len(c.issued) > maxIssued && i >= 0 {
		c.vault.scrubber.Forget(c.issued[i].value)
		c.issued = slices.Delete(c.issued, i, i+1)
	}
	return nil
}

// fetch asks for a token, and records that. Its error holds nothing of the server's answer but a status and a code.
func (c *client) fetch(ctx context.Context) (*oauth2.Token, error) {
	detail := &firebreakv1.ExchangeDetail{Method: http.MethodPost, Url: c.grant.TokenURL, Credentials: []string{c.terms.GetName()}}
	peer, _ := scope.ParseDestination(c.terms.GetHost())
	trip := &trip{config: &c.vault.config, url: c.grant.TokenURL, peer: peer, event: &firebreakv1.Event{
		Kind: "credential.token", Verdict: string(policy.Deny), Detail: &firebreakv1.Event_Exchange{Exchange: detail},
	}}
	defer c.vault.config.Append(trip.event)
	web := &http.Client{Transport: trip, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	token, err := c.grant.Token(context.WithValue(ctx, oauth2.HTTPClient, web))
	detail.Status = uint32(trip.status)
	refusal, refused := errors.AsType[*oauth2.RetrieveError](err)
	switch {
	case err == nil && len(token.AccessToken) >= scrub.MinLength && len(token.AccessToken) <= maxToken:
		return token, nil
	case trip.failure != nil:
		detail.Failure = trip.failure.Error()
		if failed, ok := errors.AsType[*net.OpError](trip.failure); ok { // Its own text has the host's address.
			detail.Failure = failed.Err.Error()
		}
	case refused && slices.Contains(errorCodes, refusal.ErrorCode):
		detail.Failure = fmt.Sprintf("it answered %d, %s", trip.status, refusal.ErrorCode)
	case refused:
		detail.Failure = fmt.Sprint("it answered ", trip.status)
	default:
		detail.Failure = "it gave no answer with a token of 4 bytes to 16 KiB"
	}
	detail.Failure = c.vault.scrubber.String(detail.GetFailure())
	return nil, fmt.Errorf("no token came from %s: %s", c.grant.TokenURL, detail.GetFailure())
}

// errorCodes are RFC 6749's.
var errorCodes = []string{"invalid_request", "invalid_client", "invalid_grant", "unauthorized_client", "unsupported_grant_type", "invalid_scope"}

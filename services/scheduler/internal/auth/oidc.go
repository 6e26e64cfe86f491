package auth

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/token"
)

const (
	maxIDTokenBytes  = 32 << 10
	maxDocumentBytes = 1 << 20
	issuerTimeout    = 10 * time.Second
	longestSession   = 30 * 24 * time.Hour
)

// An issuer is first asked for its keys when one of its tokens comes, so a scheduler starts while it is down.
type issuer struct {
	service.OIDCIssuer
	client *http.Client

	mu       sync.Mutex
	verifier *oidc.IDTokenVerifier
}

func newIssuer(config service.OIDCIssuer, roots *x509.CertPool) (*issuer, error) {
	if address, err := url.Parse(config.Issuer); err != nil || address.Scheme != "https" || address.Host == "" {
		return nil, fmt.Errorf("issuer: %q is not an https URL", config.Issuer)
	}
	if config.Audience == "" || len(config.Rules) == 0 {
		return nil, errors.New("audience and rules are required")
	}
	for i, rule := range config.Rules {
		if err := checkRule(rule); err != nil {
			return nil, fmt.Errorf("rules[%d]: %w", i, err)
		}
	}
	if config.CAFile != "" {
		text, err := os.ReadFile(config.CAFile)
		if roots = x509.NewCertPool(); err != nil || !roots.AppendCertsFromPEM(text) {
			return nil, cmp.Or(err, fmt.Errorf("%s holds no PEM certificate", config.CAFile))
		}
	}
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}, IdleConnTimeout: time.Minute}
	return &issuer{OIDCIssuer: config, client: &http.Client{Transport: sparing{transport, rate.NewLimiter(1, 10)}, Timeout: issuerTimeout}}, nil
}

// RoleOf returns the role that a rule gives.
func RoleOf(rule service.OIDCRule) firebreakv1.Role {
	return firebreakv1.Role(firebreakv1.Role_value["ROLE_"+strings.ToUpper(rule.Role)])
}

func checkRule(rule service.OIDCRule) error {
	switch {
	case len(rule.Claims) == 0 || slices.Contains(slices.Collect(maps.Values(rule.Claims)), ""):
		return errors.New("claims must name at least one, each with a value; without, all of the issuer's users would match")
	case !slices.Contains([]string{"platform", "admin", "operator", "auditor", "agent"}, rule.Role):
		return fmt.Errorf("role: %q is not platform, admin, operator, auditor or agent", rule.Role)
	case !ids.IsName(rule.Tenant):
		return fmt.Errorf("tenant: %q is not a tenant's name", rule.Tenant)
	case rule.Role == "platform" && rule.Tenant != token.DefaultTenant:
		return fmt.Errorf("a platform token spans tenants, so its tenant is %q", token.DefaultTenant)
	case (rule.Role == "agent") != (rule.Engagement != "") || (rule.Engagement != "" && !ids.IsName(rule.Engagement)):
		return errors.New("the agent role needs an engagement's name, and no other role takes one")
	case rule.TTL < 0 || rule.TTL > longestSession:
		return errors.New("ttl must be at most 720h")
	}
	return nil
}

// sparing keeps tokens with made-up keys, each of which has the keys fetched again, from flooding an issuer.
type sparing struct {
	http.RoundTripper
	limit *rate.Limiter
}

func (s sparing) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme != "https" {
		return nil, fmt.Errorf("%s is not an https URL", r.URL.Redacted())
	}
	if err := s.limit.Wait(r.Context()); err != nil {
		return nil, err
	}
	reply, err := s.RoundTripper.RoundTrip(r)
	if err == nil {
		reply.Body = http.MaxBytesReader(nil, reply.Body, maxDocumentBytes)
	}
	return reply, err
}

func (i *issuer) discover(ctx context.Context) (*oidc.IDTokenVerifier, error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.verifier == nil {
		provider, err := oidc.NewProvider(oidc.ClientContext(ctx, i.client), i.Issuer)
		if err != nil {
			slog.Warn("cannot read an identity provider's configuration", "issuer", i.Issuer, "error", err)
			return nil, status.Error(codes.Unavailable, "the identity provider cannot be reached; see the scheduler's log")
		}
		i.verifier = provider.Verifier(&oidc.Config{ClientID: i.Audience})
	}
	return i.verifier, nil
}

// identify returns the caller that an ID token stands for.
func (g *Gate) identify(ctx context.Context, text string) (Caller, error) {
	refusal := status.Error(codes.Unauthenticated, "the ID token is not valid: this cluster does not know its issuer")
	claimed := claimedIssuer(text)
	for _, from := range g.issuers { // One issuer may be listed for several audiences.
		if from.Issuer != claimed {
			continue
		}
		verifier, err := from.discover(ctx)
		if err != nil {
			return Caller{}, err
		}
		id, err := verifier.Verify(ctx, text)
		var claims map[string]any
		if err == nil {
			err = id.Claims(&claims)
		}
		if err != nil {
			refusal = status.Errorf(codes.Unauthenticated, "the ID token is not valid: %.200s", strings.ToValidUTF8(err.Error(), "?"))
			continue
		}
		rules := slices.DeleteFunc(slices.Clone(from.Rules), func(rule service.OIDCRule) bool { return !matches(rule, claims) })
		if len(rules) > 0 && id.Subject != "" {
			return Caller{Token: &firebreakv1.Token{Role: firebreakv1.Role_ROLE_OIDC, Issuer: id.Issuer, Subject: id.Subject}, Rules: rules}, nil
		}
		refusal = status.Errorf(codes.PermissionDenied, "no rule of this cluster gives %.200q a role", id.Subject)
	}
	return Caller{}, refusal
}

// claimedIssuer only chooses whose keys to check a token with.
func claimedIssuer(text string) string {
	parts := strings.SplitN(text, ".", 4)
	if len(parts) != 3 || len(text) > maxIDTokenBytes {
		return ""
	}
	var claims struct {
		Issuer string `json:"iss"`
	}
	if payload, err := base64.RawURLEncoding.DecodeString(parts[1]); err != nil || json.Unmarshal(payload, &claims) != nil {
		return ""
	}
	return claims.Issuer
}

func matches(rule service.OIDCRule, claims map[string]any) bool {
	for name, want := range rule.Claims {
		// Many providers let a user type any address.
		if !hasValue(claims[name], want) || (name == "email" && !hasValue(claims["email_verified"], "true")) {
			return false
		}
	}
	return true
}

func hasValue(claim any, want string) bool {
	switch value := claim.(type) {
	case string:
		return value == want
	case bool:
		return strconv.FormatBool(value) == want
	case []any:
		return slices.ContainsFunc(value, func(item any) bool { return item == want })
	}
	return false
}

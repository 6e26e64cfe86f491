package engagement

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

var (
	credentialName = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9_-]{0,62}$`)
	secretName     = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$`)
)

// variableOf names the variable that holds a credential's placeholder.
func variableOf(c *firebreakv1.Credential) string {
	return "FIREBREAK_CREDENTIAL_" + strings.ToUpper(strings.ReplaceAll(c.GetName(), "-", "_"))
}

// MayUse reports whether a credential is for sandboxes of an identity.
func MayUse(identity string, c *firebreakv1.Credential) bool {
	return c.GetIdentity() == "" || c.GetIdentity() == identity
}

// Placeholders returns the variables of a sandbox with an identity.
func Placeholders(credentials []*firebreakv1.Credential, identity string) map[string]string {
	variables := map[string]string{}
	for _, c := range credentials {
		if MayUse(identity, c) {
			variables[variableOf(c)] = c.GetPlaceholder()
		}
	}
	return variables
}

func (r *reader) readCredentials(node *yaml.Node, e *firebreakv1.Engagement) {
	const path = "credentials"
	for _, item := range r.items(node, path) {
		fields := r.mapping(item, path, []string{"name", "host", "secret", "identity", "header", "cookie", "query", "form", "json", "as", "username", "always", "oauth"})
		if !r.require(item, fields, path+": ", "name", "host", "secret") {
			continue
		}
		text := func(key string) string { return r.text(fields[key], path+"."+key) }
		peer, _ := r.rule(fields["host"], path+".host", parsePeer)
		c := &firebreakv1.Credential{
			Name: text("name"), Host: peer.String(), Secret: text("secret"), Identity: text("identity"), Username: text("username"),
			Header: text("header"), Cookie: text("cookie"), Query: text("query"), Form: text("form"), Json: text("json"),
			As: r.oneOf(fields["as"], path+".as", "bearer", "basic", "certificate"), Always: r.boolean(fields["always"], path+".always"),
			Oauth: r.oauth(fields["oauth"]),
		}
		if c.GetOauth() != nil && c.GetHeader()+places(c) == "" {
			c.As = cmp.Or(c.GetAs(), "bearer")
		}
		if c.GetAs() == "bearer" || c.GetAs() == "basic" {
			c.Header = cmp.Or(c.GetHeader(), "Authorization")
		}
		// It is worthless, so it need not be hard to guess: only unlike other text, and the same after an update.
		sum := sha256.Sum256([]byte(e.GetName() + " " + variableOf(c)))
		c.Placeholder = fmt.Sprintf("firebreak_placeholder_%x", sum[:10])
		if err := checkCredential(c, e.GetCredentials()); err != nil {
			r.fail(item, "%s: %v", path, err)
		}
		e.Credentials = append(e.Credentials, c)
	}
}

func places(c *firebreakv1.Credential) string {
	return c.GetCookie() + c.GetQuery() + c.GetForm() + c.GetJson()
}

func checkCredential(c *firebreakv1.Credential, earlier []*firebreakv1.Credential) error {
	isCertificate := c.GetAs() == "certificate"
	switch {
	case !credentialName.MatchString(c.GetName()):
		return fmt.Errorf("the name %.80q must be a letter and then up to 62 letters, digits, hyphens and underscores", c.GetName())
	case !secretName.MatchString(c.GetSecret()):
		return errors.New("secret is the name given to `firebreak secret set`, never the value")
	case c.GetIdentity() != "" && !namePattern.MatchString(c.GetIdentity()):
		return fmt.Errorf("the identity %.80q must be 1 to 63 lower-case letters, digits and inner hyphens", c.GetIdentity())
	case isCertificate && (c.GetHeader()+places(c) != "" || c.GetOauth() != nil || !strings.HasPrefix(c.GetHost(), "https:")):
		return errors.New("a certificate is shown in a TLS handshake; it needs an https host, and goes in no header or field")
	case !isCertificate && c.GetHeader()+places(c) == "":
		return errors.New("say where it goes: header, cookie, query, form, json or as")
	case c.GetHeader() != "" && !isFreeHeader(c.GetHeader()):
		return fmt.Errorf("%.80q is not a header that can carry it", c.GetHeader())
	case c.GetAlways() && c.GetHeader() == "" && !isCertificate:
		return errors.New("always needs a header to add")
	case (c.GetAs() == "basic") != (c.GetUsername() != "") || strings.Contains(c.GetUsername(), ":"):
		return errors.New("\"as: basic\" and a username with no colon go together")
	}
	for _, other := range earlier {
		if variableOf(other) == variableOf(c) && (MayUse(c.GetIdentity(), other) || MayUse(other.GetIdentity(), c)) {
			return fmt.Errorf("%q is there twice for the same sandboxes", c.GetName())
		}
	}
	return nil
}

// parsePeer reads one host and one port, with https unless it says http.
func parsePeer(text string) (scope.Rule, error) {
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	if _, err := scope.ParseDestination(text); err != nil {
		return scope.Rule{}, fmt.Errorf("a credential is bound to one peer: %w", err)
	}
	return parseHostPorts(text)
}

func (r *reader) oauth(node *yaml.Node) *firebreakv1.OAuthClient {
	const path = "credentials.oauth"
	fields := r.mapping(node, path, []string{"token_url", "client_id", "scopes", "audience"})
	if node == nil || !r.require(node, fields, path+": ", "token_url", "client_id") {
		return nil
	}
	client := &firebreakv1.OAuthClient{
		TokenUrl: r.text(fields["token_url"], path+".token_url"), ClientId: r.text(fields["client_id"], path+".client_id"), Audience: r.text(fields["audience"], path+".audience"),
	}
	for _, item := range r.items(fields["scopes"], path+".scopes") {
		client.Scopes = slices.Concat(client.GetScopes(), strings.Fields(r.text(item, path+".scopes")))
	}
	_, unreadable := scope.ParseDestination(client.GetTokenUrl())
	if parsed, err := url.Parse(client.GetTokenUrl()); err != nil || unreadable != nil || parsed.Scheme != "https" || parsed.User != nil {
		r.fail(fields["token_url"], "%s.token_url must be an https URL", path)
	}
	return client
}

// CredentialsFor returns those of an engagement's replicas, which are the ones bound to its real services,
// or else those of its sandboxes, which are all the rest.
func CredentialsFor(e *firebreakv1.Engagement, replica bool) []*firebreakv1.Credential {
	return slices.DeleteFunc(slices.Clone(e.GetCredentials()), func(c *firebreakv1.Credential) bool {
		peer, _ := scope.ParseDestination(c.GetHost())
		return replica != slices.ContainsFunc(e.GetServices(), func(s *firebreakv1.ServiceSpec) bool {
			rule, _ := scope.ParseInclude(s.GetHost())
			return s.GetVirtual() == nil && policy.Service{Host: rule}.Covers(peer.Name, peer.Addr, peer.Port)
		})
	})
}

package engagement

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// An Endpoint is a URL that the monitor calls for an engagement.
type Endpoint struct {
	// URL has the host of To, in its canonical spelling.
	URL *url.URL
	To  scope.Destination
	// Listed are the private addresses that it may lead to.
	Listed scope.Set
}

// ParseEndpoint reads a URL, and the addresses that go with it. No error repeats any of the URL, which
// may be a secret.
func ParseEndpoint(text string, addresses []string) (Endpoint, error) {
	parsed, err := url.Parse(text)
	switch {
	case err != nil || (parsed.Scheme != "https" && parsed.Scheme != "http") || parsed.Host == "" || strings.ContainsFunc(text, unicode.IsSpace):
		return Endpoint{}, errors.New("it is not one URL that starts with https:// or http://")
	case parsed.User != nil:
		return Endpoint{}, errors.New("it has a user or a password before its host")
	}
	to, err := scope.ParseDestination(parsed.Scheme + "://" + parsed.Host)
	if err != nil {
		return Endpoint{}, errors.New("its host is not one name or address, with at most one port")
	}
	host := string(to.Name)
	if to.Addr.Is4() {
		host = to.Addr.String()
	} else if to.Addr.Is6() {
		host = "[" + to.Addr.String() + "]"
	}
	if parsed.Port() != "" {
		host += fmt.Sprint(":", to.Port)
	}
	parsed.Host, parsed.Fragment = host, ""
	c := &compiler{}
	return Endpoint{URL: parsed, To: to, Listed: c.set(addresses, parseAddresses)}, errors.Join(c.errs...)
}

// EndpointOf returns a webhook's, given the values of its engagement's secrets.
func EndpointOf(w *firebreakv1.Webhook, secrets map[string][]byte) (Endpoint, error) {
	name := w.GetUrlSecret()
	if name == "" {
		return ParseEndpoint(w.GetUrl(), w.GetAddresses())
	}
	if secrets[name] == nil {
		return Endpoint{}, errNotSet(name)
	}
	endpoint, err := ParseEndpoint(strings.TrimSpace(string(secrets[name])), w.GetAddresses())
	if err == nil && !endpoint.To.TLS {
		err = errors.New("a URL that is secret must be https")
	}
	if err != nil {
		return Endpoint{}, fmt.Errorf("the secret %s cannot be its URL: %w", name, err)
	}
	return endpoint, nil
}

// OutboundNotices tells an engagement's owner now what the monitor would otherwise find when it has something to
// send. They are not stored, since secrets may be set at any time and an agent is not to see them.
func OutboundNotices(e *firebreakv1.Engagement, secrets map[string][]byte) (notices []string) {
	note := func(user, url string, errs ...error) {
		if strings.HasPrefix(url, "http:") {
			notices = append(notices, user+" is not https, so all that it is sent can be read on the way")
		}
		for _, err := range errs {
			if err != nil {
				notices = append(notices, fmt.Sprintf("%s cannot be called: %v", user, err))
			}
		}
	}
	_, err := KeyOf(e.GetReviewer(), secrets)
	note("the reviewer", e.GetReviewer().GetUrl(), err)
	for _, w := range e.GetWebhooks() {
		_, noURL := EndpointOf(w, secrets)
		_, noKey := SigningKeysOf(w, secrets)
		if note("the webhook "+w.GetName(), w.GetUrl(), noURL, noKey); w.GetUrl() != "" && w.GetFormat() == "slack" {
			notices = append(notices, fmt.Sprintf("the URL of the webhook %s is kept in the evidence; if it is a secret, use url_secret", w.GetName()))
		}
	}
	return notices
}

// endpoint reads the keys url and addresses. An address in the URL lists itself.
func (r *reader) endpoint(fields map[string]*yaml.Node, path string) (found *url.URL, addresses []string) {
	for _, item := range r.items(fields["addresses"], path+".addresses") {
		if rule, ok := r.rule(item, path+".addresses", parseAddresses); ok {
			addresses = append(addresses, rule.String())
		}
	}
	if fields["url"] == nil {
		return nil, addresses
	}
	endpoint, err := ParseEndpoint(r.text(fields["url"], path+".url"), nil)
	if err != nil {
		r.fail(fields["url"], "%s.url: %v", path, err)
		return nil, addresses
	}
	if addr := endpoint.To.Addr; addr.IsValid() {
		if kind := policy.Forbidden(addr); kind != "" {
			r.fail(fields["url"], "%s.url: %s is %s, which Firebreak never calls", path, addr, kind)
		} else if !slices.Contains(addresses, addr.String()) {
			addresses = append(addresses, addr.String())
		}
	}
	return endpoint.URL, addresses
}

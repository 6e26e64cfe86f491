package vault

import (
	"context"
	"crypto/tls"
	"fmt"
	"slices"
	"strings"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/scrub"
)

// A Peer is the two ends of a request.
type Peer struct {
	// Identity is the sandbox's.
	Identity string
	// Host is from policy.Flow.Peer: "" unless the DNS name, SNI and Host agree.
	Host string
	Port uint16
	// Verified means that the server's certificate is good, or pinned.
	TLS, Verified bool
}

// Keys are an engagement's credentials at one time, with their secrets. A nil *Keys has none.
type Keys struct {
	vault *Vault
	// Those for one identity come before those for all.
	bound   map[endpoint][]*credential
	clients []*client
}

type endpoint struct {
	host string
	port uint16
	tls  bool
}

type credential struct {
	*firebreakv1.Credential
	// secret is "" if it is not set.
	secret      string
	certificate *tls.Certificate
	client      *client
}

func endpointOf(url string) (endpoint, error) {
	d, err := scope.ParseDestination(url)
	if d.Addr.IsValid() {
		return endpoint{d.Addr.String(), d.Port, d.TLS}, err
	}
	return endpoint{string(d.Name), d.Port, d.TLS}, err
}

// newKeys needs v.mu.
func (v *Vault) newKeys(credentials []*firebreakv1.Credential, secrets map[string]*meshv1.SecretValues) (*Keys, error) {
	k, clients := &Keys{vault: v, bound: map[endpoint][]*credential{}}, map[string]*client{}
	byIdentity := func(a, b *firebreakv1.Credential) int { return strings.Compare(b.GetIdentity(), a.GetIdentity()) }
	for _, terms := range slices.SortedStableFunc(slices.Values(credentials), byIdentity) {
		peer, err := endpointOf(terms.GetHost())
		if err != nil {
			return nil, fmt.Errorf("the host of the credential %s: %w", terms.GetName(), err)
		}
		c := &credential{Credential: terms}
		if values := secrets[c.GetSecret()].GetValues(); len(values) > 0 {
			c.secret = string(values[0])
		}
		k.bound[peer] = append(k.bound[peer], c)
		switch {
		case c.secret == "":
		case c.GetAs() == "certificate":
			if pair, err := tls.X509KeyPair([]byte(c.secret), []byte(c.secret)); err == nil {
				c.certificate = &pair
			} else {
				reason := fmt.Sprintf("the secret %s of the credential %s is not a certificate and its key in PEM", c.GetSecret(), c.GetName())
				v.config.Append(&firebreakv1.Event{Kind: "credential.unusable", Destination: c.GetHost(), Reason: reason})
			}
		case c.GetOauth() != nil:
			// A change to something else is no reason for a new token.
			id := c.GetIdentity() + "/" + c.GetName()
			if c.client = v.clients[id]; !c.client.isFor(c) {
				c.client = newClient(v, c)
			}
			clients[id], k.clients = c.client, append(k.clients, c.client)
		}
	}
	for id, old := range v.clients {
		if clients[id] != old {
			v.known = append(v.known, old.tokens()...)
		}
	}
	v.clients = clients
	return k, nil
}

// boundTo returns the credentials that are for a peer, whether or not it is verified.
func (k *Keys) boundTo(peer Peer) (found []*credential) {
	if k == nil {
		return nil
	}
	for _, c := range k.bound[endpoint{peer.Host, peer.Port, peer.TLS}] {
		if engagement.MayUse(peer.Identity, c.Credential) {
			found = append(found, c)
		}
	}
	return found
}

// value returns what stands in for a credential's placeholder at its peer.
func (c *credential) value(ctx context.Context, peer Peer) (string, error) {
	switch {
	case peer.TLS && !peer.Verified:
		return "", fmt.Errorf("%s has no trusted certificate, or TLS older than 1.2; if its certificate is the right one, list it in tls.pins", peer.Host)
	case c.secret == "":
		return "", fmt.Errorf("its secret is not set; run `firebreak secret set %s`", c.GetSecret())
	case c.client != nil:
		return c.client.token(ctx)
	}
	return c.secret, nil
}

// Certificate returns the client certificate to show to a peer and its credential's name, or nil.
func (k *Keys) Certificate(peer Peer) (cert *tls.Certificate, name string) {
	for _, c := range k.boundTo(peer) {
		if c.certificate != nil && peer.Verified {
			return c.certificate, c.GetName()
		}
	}
	return nil, ""
}

// Rejected drops the tokens of some credentials, to which a peer has answered 401.
func (k *Keys) Rejected(names []string) {
	if k == nil {
		return
	}
	for _, c := range k.clients {
		if slices.Contains(names, c.terms.GetName()) {
			c.drop()
		}
	}
}

// Scrubber knows every value and token that the vault has had, and learns those that come later.
// It is nil if there have never been credentials.
func (k *Keys) Scrubber() *scrub.Scrubber {
	if k == nil {
		return nil
	}
	return &k.vault.scrubber
}

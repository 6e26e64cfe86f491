// Package idp is a small OpenID Connect provider for tests: discovery, keys and the device flow.
package idp

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"sync/atomic"
	"time"

	jose "github.com/go-jose/go-jose/v4"
)

// A Provider signs in whoever asks, as Person. It is safe for concurrent use.
type Provider struct {
	URL string
	// Person has the claims that the device flow gives, beside those that Token adds.
	Person map[string]any
	// KeyFetches counts the requests for its keys.
	KeyFetches atomic.Int64

	key atomic.Pointer[jose.JSONWebKey]
}

// New returns one that is to be served at url.
func New(url string) *Provider {
	p := &Provider{URL: url}
	p.Rotate()
	return p
}

// Rotate replaces its key.
func (p *Provider) Rotate() {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		panic(err)
	}
	p.key.Store(&jose.JSONWebKey{Key: key, KeyID: rand.Text(), Algorithm: string(jose.ES256), Use: "sig"})
}

// Token returns an ID token for the audience "firebreak" that lasts an hour, unless the claims say otherwise.
func (p *Provider) Token(claims map[string]any) string {
	all := map[string]any{"iss": p.URL, "aud": "firebreak", "sub": "someone", "iat": time.Now().Unix(), "exp": time.Now().Add(time.Hour).Unix()}
	maps.Copy(all, claims)
	payload, err := json.Marshal(all)
	signer, signerErr := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: p.key.Load()}, nil)
	if err := errors.Join(err, signerErr); err != nil {
		panic(err)
	}
	signed, err := signer.Sign(payload)
	if err != nil {
		panic(err)
	}
	text, _ := signed.CompactSerialize()
	return text
}

func (p *Provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var reply any
	switch r.URL.Path {
	case "/.well-known/openid-configuration":
		reply = map[string]any{
			"issuer": p.URL, "jwks_uri": p.URL + "/keys", "token_endpoint": p.URL + "/token", "device_authorization_endpoint": p.URL + "/device",
			"id_token_signing_alg_values_supported": []string{string(jose.ES256)},
		}
	case "/keys":
		p.KeyFetches.Add(1)
		reply = jose.JSONWebKeySet{Keys: []jose.JSONWebKey{p.key.Load().Public()}}
	case "/device":
		reply = map[string]any{"device_code": "device", "user_code": "LAB-CODE", "verification_uri": p.URL + "/confirm", "expires_in": 60, "interval": 1}
	case "/token":
		reply = map[string]any{"access_token": "unused", "token_type": "Bearer", "id_token": p.Token(p.Person)}
	default:
		http.NotFound(w, r)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(reply) //nolint:errchkjson // Its client then fails.
}

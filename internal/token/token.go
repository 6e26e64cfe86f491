// Package token is the form of API tokens: fb_TENANT_ID_SECRET. Only a hash of the secret is stored.
package token

import (
	"crypto/rand"
	"crypto/sha256"
	"regexp"

	"github.com/firebreak-dev/firebreak/internal/ids"
)

// DefaultTenant always exists. Platform tokens belong to it.
const DefaultTenant = "default"

// BootstrapFile is the usual name of the file that holds a cluster's first platform token.
const BootstrapFile = "bootstrap.token"

// A Token is a parsed token.
type Token struct{ Tenant, ID, secret string }

// New makes a token with 130 random bits.
func New(tenant string) Token { return Token{Tenant: tenant, ID: ids.New("tok"), secret: rand.Text()} }

var pattern = regexp.MustCompile(`^fb_([a-z0-9-]{1,63})_(tok-[a-z0-9]{16})_([A-Z0-9]{26,64})$`)

// Parse reads the text that Reveal returned.
func Parse(text string) (Token, bool) {
	match := pattern.FindStringSubmatch(text)
	if match == nil {
		return Token{}, false
	}
	return Token{match[1], match[2], match[3]}, true
}

// Reveal returns the text that a client presents.
func (t Token) Reveal() string { return "fb_" + t.Tenant + "_" + t.ID + "_" + t.secret }

// Hash is what is stored. The secret is random, so it needs no slow hash.
func (t Token) Hash() []byte {
	sum := sha256.Sum256([]byte(t.secret))
	return sum[:]
}

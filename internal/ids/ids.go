// Package ids makes the random identifiers of resources.
package ids

import (
	"crypto/rand"
	"strings"
)

// New returns prefix, a hyphen and 80 random bits. The result is valid as a host name.
func New(prefix string) string { return prefix + "-" + strings.ToLower(rand.Text()[:16]) }

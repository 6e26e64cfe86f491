// Package ids makes the random identifiers of resources, and knows the form of the names that people give them.
package ids

import (
	"crypto/rand"
	"regexp"
	"strings"
)

// New returns prefix, a hyphen and 80 random bits. The result is valid as a host name.
func New(prefix string) string { return prefix + "-" + strings.ToLower(rand.Text()[:16]) }

var namePattern = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

// IsName reports whether text is 1 to 63 lower-case letters, digits and inner hyphens.
func IsName(text string) bool { return namePattern.MatchString(text) }

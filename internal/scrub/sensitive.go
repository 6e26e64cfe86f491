package scrub

import (
	"encoding/base64"
	"encoding/pem"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

var (
	afterScheme  = regexp.MustCompile(`^(?i:bearer|basic|token|apikey|api-key) +(\S+)$`)
	userPassword = regexp.MustCompile(`^[[:print:]]*?:([[:print:]]+)$`)
)

// pemLine is the length of a whole line of PEM.
const pemLine = 64

// Sensitive returns what must be scrubbed for a value: the value, and what a server would take out of it.
func Sensitive(value string) (texts []string) {
	// A certificate is public, and servers do echo it. Its key is not.
	for block, rest := pem.Decode([]byte(value)); block != nil; block, rest = pem.Decode(rest) {
		if strings.HasSuffix(block.Type, "PRIVATE KEY") {
			for line := range slices.Chunk([]byte(base64.StdEncoding.EncodeToString(block.Bytes)), pemLine) {
				if len(line) >= pemLine/4 {
					texts = append(texts, string(line))
				}
			}
		}
	}
	if len(texts) > 0 {
		return texts
	}
	// OAuth escapes a client's secret before it encodes the Basic form.
	trimmed := strings.TrimSpace(value)
	texts = []string{value, trimmed, url.QueryEscape(value)}
	if match := afterScheme.FindStringSubmatch(trimmed); match != nil {
		trimmed = match[1]
		texts = append(texts, trimmed)
	}
	if decoded, err := base64.StdEncoding.DecodeString(trimmed); err == nil {
		if match := userPassword.FindSubmatch(decoded); match != nil {
			texts = append(texts, string(match[1]))
		}
	}
	return texts
}

package vault

import (
	"encoding/base64"
	"fmt"
	"regexp"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// lead is what may come before a placeholder in a header, as in "Bearer " or `Token token="`. With any
// text of its own around a secret, a guest could have the server cut it up or decode it, past scrubbing.
var lead = regexp.MustCompile(`^([\w-]{1,32}( +|[=:]"?)){0,2}$`)

func findInHeader(c *credential, value string) []span {
	if before, ok := strings.CutSuffix(strings.TrimSuffix(value, `"`), c.GetPlaceholder()); ok && lead.MatchString(before) {
		if c.GetAs() != "" {
			return []span{{0, len(value), c.asHeader}}
		}
		return []span{{len(before), len(before) + len(c.GetPlaceholder()), c.asHeader}}
	}
	// The guest's client may have made the Basic form of it.
	scheme, encoded, _ := strings.Cut(value, " ")
	decoded, err := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded))
	user, password, _ := strings.Cut(string(decoded), ":")
	write := c.asHeader
	switch {
	case err != nil || !strings.EqualFold(scheme, "Basic") || (user != c.GetPlaceholder() && password != c.GetPlaceholder()):
		return nil
	case c.GetAs() == "basic":
	case password == c.GetPlaceholder():
		write = func(secret string) (string, error) { return basic(user, secret), nil }
	default:
		write = func(secret string) (string, error) {
			if strings.Contains(secret, ":") {
				return "", errUnfit
			}
			return basic(secret, password), nil
		}
	}
	return []span{{0, len(value), write}}
}

func basic(user, password string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(user+":"+password))
}

func (c *credential) asHeader(secret string) (string, error) {
	switch {
	case c.GetAs() == "basic":
		return basic(c.GetUsername(), secret), nil
	case !httpguts.ValidHeaderFieldValue(secret):
		return "", errUnfit
	case c.GetAs() == "bearer":
		return "Bearer " + secret, nil
	}
	return secret, nil
}

func findInCookies(c *credential, header string) (spans []span) {
	at := 0
	for cookie := range strings.SplitSeq(header, ";") {
		name, value, _ := strings.Cut(cookie, "=")
		if plain := strings.TrimSpace(value); strings.TrimSpace(name) == c.GetCookie() && (plain == c.GetPlaceholder() || plain == `"`+c.GetPlaceholder()+`"`) {
			start := at + len(name) + 1 + strings.Index(value, c.GetPlaceholder())
			spans = append(spans, span{start, start + len(c.GetPlaceholder()), asCookie})
		}
		at += len(cookie) + 1
	}
	return spans
}

// asCookie escapes only what RFC 6265 forbids, since a secret is often a cookie as it was issued.
func asCookie(secret string) (string, error) {
	var value []byte
	for _, c := range []byte(secret) {
		if c <= ' ' || c >= 0x7f || strings.IndexByte(`",;\`, c) >= 0 {
			value = fmt.Appendf(value, "%%%02X", c)
		} else {
			value = append(value, c)
		}
	}
	return string(value), nil
}

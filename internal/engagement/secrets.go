package engagement

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// SecretsOf names the secrets that a proxy is given for an engagement, and scrubs. See also MonitorSecretsOf.
func SecretsOf(e *firebreakv1.Engagement) (names []string) {
	for _, c := range e.GetCredentials() {
		names = append(names, c.GetSecret())
	}
	if password := e.GetStaging().GetProxySecret(); password != "" {
		names = append(names, password)
	}
	return names
}

// MonitorSecretsOf names the secrets of an engagement's reviewer and webhooks. They are all that the
// monitor is given, and unless a credential names one too, no proxy is given it.
func MonitorSecretsOf(e *firebreakv1.Engagement) []string {
	names := []string{e.GetReviewer().GetSecret()}
	for _, w := range e.GetWebhooks() {
		names = append(names, w.GetSecret(), w.GetUrlSecret())
	}
	return slices.DeleteFunc(names, func(name string) bool { return name == "" })
}

func errNotSet(name string) error { return fmt.Errorf("it needs `firebreak secret set %s`", name) }

// Standard Webhooks asks for keys of these sizes.
const minKeyBytes, maxKeyBytes, maxSigningKeys = 24, 64, 4

// SigningKeysOf returns those that sign a webhook's messages. There are several while one is being replaced.
func SigningKeysOf(w *firebreakv1.Webhook, secrets map[string][]byte) (keys [][]byte, err error) {
	name := w.GetSecret()
	if name == "" {
		return nil, nil
	}
	if secrets[name] == nil {
		return nil, errNotSet(name)
	}
	words := strings.Fields(string(secrets[name]))
	for _, word := range words {
		encoded, prefixed := strings.CutPrefix(word, "whsec_")
		if key, err := base64.StdEncoding.DecodeString(encoded); prefixed && err == nil && len(key) >= minKeyBytes && len(key) <= maxKeyBytes {
			keys = append(keys, key)
		}
	}
	if len(keys) == 0 || len(keys) < len(words) || len(keys) > maxSigningKeys {
		return nil, fmt.Errorf("the secret %s must be 1 to %d keys, each whsec_ and then %d to %d bytes in base64, as from `echo whsec_$(openssl rand -base64 32)`",
			name, maxSigningKeys, minKeyBytes, maxKeyBytes)
	}
	return keys, nil
}

// KeyOf returns a reviewer's API key, or "" if it needs none.
func KeyOf(r *firebreakv1.Reviewer, secrets map[string][]byte) (string, error) {
	name := r.GetSecret()
	key := strings.TrimSpace(string(secrets[name]))
	switch {
	case name == "":
	case secrets[name] == nil:
		return "", errNotSet(name)
	case key == "" || strings.ContainsFunc(key, func(c rune) bool { return c <= ' ' || c > '~' }):
		return "", fmt.Errorf("the secret %s must be the key alone: one word of ASCII", name)
	}
	return key, nil
}

// valuePrefixes start keys that are often pasted where the name of a secret belongs, and that could be such a name.
var valuePrefixes = []string{"whsec_", "sk-"}

// secretName leaves the text out of its message, since that may be the secret itself.
func (r *reader) secretName(node *yaml.Node, path string) string {
	name := r.text(node, path)
	isValue := func(prefix string) bool { return strings.HasPrefix(name, prefix) && len(name) >= len(prefix)+32 }
	if node != nil && (!secretName.MatchString(name) || slices.ContainsFunc(valuePrefixes, isValue)) {
		r.fail(node, "%s is the name of a secret, as given to `firebreak secret set`, and not its value", path)
		return ""
	}
	return name
}

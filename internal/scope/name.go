package scope

import (
	"errors"
	"fmt"
	"path"
	"strings"

	"golang.org/x/net/idna"
	"golang.org/x/net/publicsuffix"
)

// A Name is a host name in its one canonical form: lower-case ASCII with no trailing dot.
// What a person or a guest wrote goes through ParseName, so the name that is checked is the name that is resolved.
type Name string

// Underscores are not valid in host names, but service records and real hosts have them.
var lookup = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.StrictDomainName(false), idna.CheckHyphens(false))

// ParseName canonicalises a host name. It refuses whatever some resolver would read as an address.
func ParseName(text string) (Name, error) {
	name, err := toASCII(text)
	if err != nil {
		return "", err
	}
	if strings.Contains(name, "*") {
		return "", errors.New("a name cannot contain \"*\"")
	}
	return Name(name), nil
}

// toASCII canonicalises a name in which "*" may stand.
func toASCII(text string) (string, error) {
	if len(text) > 1024 {
		return "", errors.New("the name is longer than 253 characters")
	}
	name, err := lookup.ToASCII(text)
	if err == nil && name != text {
		// Some text, such as invalid UTF-8, maps to a name that is itself not valid.
		_, err = lookup.ToASCII(name)
	}
	if err != nil {
		return "", fmt.Errorf("not a valid name: %w", err)
	}
	name = strings.TrimSuffix(name, ".")
	if len(name) > 253 {
		return "", errors.New("the name is longer than 253 characters")
	}
	labels := strings.Split(name, ".")
	for _, label := range labels {
		if label == "" || len(label) > 63 {
			return "", errors.New("each part of a name needs 1 to 63 characters")
		}
		if i := strings.IndexFunc(label, notNameChar); i >= 0 {
			return "", fmt.Errorf("a name cannot contain %q", label[i])
		}
	}
	if last := labels[len(labels)-1]; !isLetter(last[0]) && last[0] != '*' {
		return "", errors.New("neither a name nor a plain address; write IPv4 as four decimal numbers with no leading zeros, and quote a rule that has commas")
	}
	return name, nil
}

func isLetter(c byte) bool { return 'a' <= c && c <= 'z' }

func notNameChar(c rune) bool {
	return !strings.ContainsRune("abcdefghijklmnopqrstuvwxyz0123456789-_*", c)
}

// A wildcard matches names below parent. A first label of "*" stands for any depth; a partial one,
// such as "eu-*", for exactly one label.
type wildcard struct {
	prefix, suffix string
	parent         Name
}

func parseWildcard(text string) (wildcard, error) {
	name, err := toASCII(text)
	if err != nil {
		return wildcard{}, err
	}
	first, parent, _ := strings.Cut(name, ".")
	prefix, suffix, _ := strings.Cut(first, "*")
	if parent == "" || strings.Contains(parent+suffix, "*") {
		return wildcard{}, errors.New("a wildcard takes one \"*\", in the first part of a name, as in *.shop.test")
	}
	if strings.HasPrefix(first, "xn--") && first != "xn--*" {
		return wildcard{}, errors.New("\"*\" cannot share a label with international characters")
	}
	return wildcard{prefix: prefix, suffix: suffix, parent: Name(parent)}, nil
}

// spansOwners reports whether the names that w matches can be registered by different people.
func (w wildcard) spansOwners() bool {
	child := "x." + string(w.parent)
	suffix, _ := publicsuffix.PublicSuffix(child)
	return len(suffix) >= len(w.parent)
}

func (w wildcard) matches(name Name) bool {
	head, ok := strings.CutSuffix(string(name), "."+string(w.parent))
	if !ok {
		return false
	}
	if w.prefix == "" && w.suffix == "" {
		return true
	}
	return !strings.Contains(head, ".") && len(head) >= len(w.prefix)+len(w.suffix) &&
		strings.HasPrefix(head, w.prefix) && strings.HasSuffix(head, w.suffix)
}

func (w wildcard) String() string { return w.prefix + "*" + w.suffix + "." + string(w.parent) }

// parsePattern reads a host in which "**" stands for any characters, dots among them.
func parsePattern(text string) (string, error) {
	text = strings.ToLower(text)
	rest := strings.ReplaceAll(text, "**", "")
	if len(text) > 253 || strings.Contains(rest, "*") || strings.ContainsFunc(strings.ReplaceAll(rest, ".", ""), notNameChar) || strings.HasSuffix(text, ".") {
		return "", errors.New("beside \"**\", a host has only ASCII letters, digits, hyphens and inner dots")
	}
	return text, nil
}

// matchesPattern needs no escaping, since parsePattern leaves path.Match no other special character.
func matchesPattern(pattern, host string) bool {
	matched, _ := path.Match(pattern, strings.ReplaceAll(host, "/", "_"))
	return matched
}

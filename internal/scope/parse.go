package scope

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
)

// almostAddress would be a valid name, and as an exclusion would then exclude nothing.
var almostAddress = regexp.MustCompile(`^\d+\.(\d+\.\d+\.[^.\d][^.]*|[^.]*\.[^.]*\.[xX]+)\.?$`)

// ParseExclude reads a rule that takes hosts out of scope.
func ParseExclude(text string) (Rule, error) { return parse(text, true) }

// prefixLength, as a URL's path, was probably meant to make a range of its address.
var prefixLength = regexp.MustCompile(`^/\d{1,3}(:|$)`)

func parse(text string, exclusion bool) (Rule, error) {
	parts, err := split(text)
	if err != nil {
		return Rule{}, err
	}
	if parts.hasUser {
		return Rule{}, errors.New("a rule cannot hold a user name or an \"@\"; write the host alone")
	}
	rule, err := parts.rule()
	if err != nil {
		return Rule{}, err
	}
	if parts.path == "/*" && parts.scheme == "" && rule.addrs.From.IsValid() {
		return Rule{}, errors.New("this could be every path or every address; write a URL, or a range such as 198.51.100.0/24")
	}
	if prefixLength.MatchString(parts.path) && (parts.scheme == "" || rule.addrs.From.IsValid()) {
		return Rule{}, errors.New("this could be a path or a prefix length; write a range of addresses with no scheme, or end the path with \"/\"")
	}
	if rule.path, err = parsePath(parts.path, exclusion); err != nil {
		return Rule{}, err
	}
	switch {
	case !rule.HasPath() || len(rule.ports) > 0:
	case !exclusion:
		rule.ports = PortsOf(80, 443)
	case rule.addrs.From.IsValid():
		rule.ports = Ports{{1, 65535}} // Spelt out, they keep any path from reading as a prefix length.
	}
	if len(text) > MaxRuleLength/4 && len(rule.String()) > MaxRuleLength {
		return Rule{}, fmt.Errorf("spelt out, it is longer than %d characters", MaxRuleLength)
	}
	for _, tunnel := range Tunnels {
		if rule.addrs.Within(tunnel.Prefix) {
			return Rule{}, fmt.Errorf("this is a %s address; write the IPv4 address that it stands for", tunnel.Kind)
		}
	}
	return rule, nil
}

// ParseInclude reads a rule that puts hosts in scope. It also refuses what is too wide to be meant.
func ParseInclude(text string) (Rule, error) {
	rule, err := parse(text, false)
	if err != nil {
		return Rule{}, err
	}
	if rule.pattern != "" {
		return Rule{}, errors.New("\"**\" could match other people's hosts, so it is for exclusions alone")
	}
	if rule.wildcard.parent != "" && rule.wildcard.spansOwners() {
		return Rule{}, fmt.Errorf("anyone can own a name under %s, so the wildcard would match other people's hosts", rule.wildcard.parent)
	}
	if !rule.addrs.From.IsValid() {
		return rule, nil
	}
	widest := 8
	if rule.addrs.From.Is6() {
		widest = 16
	}
	if rule.addrs.commonPrefix().Bits() < widest {
		return Rule{}, fmt.Errorf("a range must lie within one /%d", widest)
	}
	for _, reserved := range guestnet.Reserved {
		if rule.addrs.Overlaps(reserved) {
			return Rule{}, fmt.Errorf("%s is where sandboxes get their own addresses, so scope cannot name it", reserved)
		}
	}
	return rule, nil
}

// parts are the pieces of a rule or a destination, before their meaning is read.
type parts struct {
	scheme, host, ports, path string
	hasUser, hasPorts         bool
}

func split(text string) (parts, error) {
	var p parts
	text = strings.TrimSpace(text)
	switch {
	case text == "":
		return p, errors.New("it is empty")
	case len(text) > MaxRuleLength:
		return p, fmt.Errorf("it is longer than %d characters", MaxRuleLength)
	case strings.ContainsFunc(text, unicode.IsSpace):
		return p, errors.New("it contains a space; write one address, range, name or URL to a rule")
	case strings.Contains(text, `\`):
		return p, errors.New("it contains a backslash, which clients read in different ways")
	}

	scheme, rest, isURL := strings.Cut(text, "://")
	if isURL {
		p.scheme, text = strings.ToLower(scheme), rest
		if schemePorts[p.scheme] == 0 {
			return p, fmt.Errorf("the scheme %q is not http, https, ws or wss; write HOST:PORT", scheme)
		}
	}
	if i := strings.IndexAny(text, "/?#"); i >= 0 && (isURL || !startsAsRange(text[:i], text[i:])) {
		text, p.path = text[:i], text[i:]
	}
	if i := strings.LastIndexByte(text, '@'); i >= 0 {
		text, p.hasUser = text[i+1:], true
	}

	if inner, bracketed := strings.CutPrefix(text, "["); bracketed {
		host, after, closed := strings.Cut(inner, "]")
		p.host = host
		p.ports, p.hasPorts = strings.CutPrefix(after, ":")
		if !closed || !strings.Contains(host, ":") || (after != "" && !p.hasPorts) {
			return p, errors.New("brackets hold an IPv6 address, as in [2001:db8::1]:443")
		}
		return p, nil
	}
	if strings.Count(text, ":") == 1 {
		p.host, p.ports, p.hasPorts = strings.Cut(text, ":")
	} else {
		p.host = text
	}
	return p, nil
}

// surelyPath is too unlike a prefix length to be a mistyped one.
var surelyPath = regexp.MustCompile(`^/(\*|[^\d/]..)`)

// startsAsRange reports whether what follows head is meant as a prefix length rather than a path.
func startsAsRange(head, rest string) bool {
	_, ok := parseAddr(strings.TrimPrefix(head, "["))
	return ok && (head[0] == '[' || !surelyPath.MatchString(rest))
}

func (p parts) rule() (Rule, error) {
	rule := Rule{scheme: p.scheme}
	var err error
	if p.hasPorts {
		if rule.ports, err = parsePorts(p.ports); err != nil {
			return Rule{}, err
		}
	} else if p.scheme != "" {
		rule.ports = PortsOf(schemePorts[p.scheme])
	}

	if rule.addrs, err = parseRange(p.host); err != nil || rule.addrs.From.IsValid() {
		return rule, err
	}
	if strings.Contains(p.host, "**") {
		rule.pattern, err = parsePattern(p.host)
		return rule, err
	}
	if mapped, _ := lookup.ToASCII(p.host); almostAddress.MatchString(mapped) {
		return rule, errors.New("this looks like a mistyped address; write a range as 198.51.100.0/24")
	}
	if strings.Contains(p.host, "*") {
		rule.wildcard, err = parseWildcard(p.host)
	} else {
		rule.name, err = ParseName(p.host)
	}
	return rule, err
}

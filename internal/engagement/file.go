package engagement

import (
	"regexp"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Limits on an engagement file.
const (
	MaxFileBytes = 2 << 20
	// MaxRules applies to include and to exclude.
	MaxRules = 20000
	// MaxScopeBytes bounds the canonical rules together, so that the record fits in one etcd value.
	MaxScopeBytes = 1 << 20
	MaxLifetime   = 5 * 366 * 24 * time.Hour
)

var namePattern = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

// Parse reads an engagement file. A relative expiry counts from now. The error names each mistake
// as FILENAME:LINE.
func Parse(filename, text string, now time.Time) (*firebreakv1.Engagement, error) {
	r := &reader{filename: filename}
	root := r.document(text)
	if root == nil {
		return nil, r.err()
	}
	top := r.mapping(root, "", keys{
		known:  []string{"name", "expires", "authorized_by", "environment", "scope", "channels", "allow_emulation"},
		future: []string{"credentials", "grants", "limits", "replicas", "services", "monitor"},
	})
	for _, key := range []string{"name", "expires"} {
		if top[key] == nil && root.Kind == yaml.MappingNode {
			r.fail(root, "%q is required", key)
		}
	}

	e := &firebreakv1.Engagement{
		Name:           r.text(top["name"], "name"),
		AuthorizedBy:   r.text(top["authorized_by"], "authorized_by"),
		Environment:    "test",
		AllowEmulation: r.boolean(top["allow_emulation"], "allow_emulation"),
		ExpireTime:     timestamppb.New(r.expiry(top["expires"], now)),
	}
	if top["name"] != nil && !namePattern.MatchString(e.Name) {
		r.fail(top["name"], "name: %q must be 1 to 63 lower-case letters, digits and inner hyphens", e.Name)
	}
	r.readScope(top["scope"], e)
	r.readModes(top)
	if err := r.err(); err != nil {
		return nil, err
	}
	return e, nil
}

func (r *reader) readScope(node *yaml.Node, e *firebreakv1.Engagement) {
	fields := r.mapping(node, "scope", keys{known: []string{"include", "exclude"}, future: []string{"file", "dedicated"}})
	include := r.rules(fields["include"], "scope.include", scope.ParseInclude)
	exclude := r.rules(fields["exclude"], "scope.exclude", scope.ParseExclude)
	e.Scope = &firebreakv1.Scope{Include: include.Strings(), Exclude: exclude.Strings()}
	if len(strings.Join(e.Scope.Include, ""))+len(strings.Join(e.Scope.Exclude, "")) > MaxScopeBytes {
		r.fail(node, "scope: the rules come to more than %d bytes; use ranges and wildcards, or split the engagement", MaxScopeBytes)
	}

	if len(include.Rules()) == 0 {
		e.Notices = append(e.Notices, "the scope is empty, so nothing is reachable")
		return
	}
	for _, rule := range include.Rules() {
		addrs := rule.Addresses()
		if kind := policy.Forbidden(addrs.From); addrs.From.IsValid() && kind != "" && kind == policy.Forbidden(addrs.To) && len(e.Notices) < maxErrors {
			e.Notices = append(e.Notices, rule.String()+" is "+kind+", which no scope opens")
		}
	}
	e.Notices = append(e.Notices,
		"HTTP is not read: every request to an in-scope port passes, whatever its method or Host",
		"the target's own egress is unmediated")
}

func (r *reader) rules(node *yaml.Node, path string, parse func(string) (scope.Rule, error)) scope.Set {
	items := r.list(node, path)
	if len(items) > MaxRules {
		r.fail(node, "%s has %d rules, and the limit is %d", path, len(items), MaxRules)
		return scope.Set{}
	}
	var rules []scope.Rule
	for _, item := range items {
		if item.Kind != yaml.ScalarNode {
			r.fail(item, "%s: each rule is one piece of text; put it in quotes", path)
			continue
		}
		rule, err := parse(item.Value)
		switch {
		case isNull(item):
			r.fail(item, "%s: a rule is empty", path)
		case err != nil:
			r.fail(item, "%s: %.80q: %v", path, item.Value, err)
		default:
			rules = append(rules, rule)
		}
	}
	return scope.NewSet(rules...)
}

// readModes accepts only the modes that describe what the proxy does. Accepting a stricter one
// would promise a gate that is not there.
func (r *reader) readModes(top map[string]*yaml.Node) {
	channels := r.mapping(top["channels"], "channels", keys{
		known:  []string{"target"},
		future: []string{"tooling", "dependency", "model", "board", "listener", "internet", "service", "target-egress"},
	})
	target := r.mapping(channels["target"], "channels.target", keys{known: []string{"mutating", "opaque"}})
	r.only(top["environment"], "environment", "test", "production")
	r.only(target["mutating"], "channels.target.mutating", "auto", "manual", "deny")
	r.only(target["opaque"], "channels.target.opaque", "auto", "manual", "deny")
}

func (r *reader) boolean(node *yaml.Node, path string) bool {
	switch text := r.text(node, path); strings.ToLower(text) {
	case "true", "yes", "on":
		return true
	case "false", "no", "off", "":
	default:
		r.fail(node, "%s: %q is neither true nor false", path, text)
	}
	return false
}

func (r *reader) only(node *yaml.Node, path, supported string, future ...string) {
	value := strings.ToLower(r.text(node, path))
	if node == nil || value == supported {
		return
	}
	for _, known := range future {
		if value == known {
			r.fail(node, "%s: %s needs a proxy that reads HTTP, which this version does not; only %q can be enforced", path, value, supported)
			return
		}
	}
	r.fail(node, "%s: %q is not %s or %s", path, value, supported, strings.Join(future, " or "))
}

var daysPattern = regexp.MustCompile(`^(\d{1,5})d(.*)$`)

// ParseDuration reads a Go duration that may start with days, as in "2d12h".
func ParseDuration(text string) (time.Duration, error) {
	match := daysPattern.FindStringSubmatch(text)
	if match == nil {
		return time.ParseDuration(text)
	}
	days, _ := strconv.Atoi(match[1])
	return time.ParseDuration(strconv.Itoa(days*24) + "h" + match[2])
}

func (r *reader) expiry(node *yaml.Node, now time.Time) time.Time {
	if node == nil {
		return now
	}
	text := r.text(node, "expires")
	stamp := strings.ToUpper(strings.Replace(text, " ", "T", 1))
	at, err := time.Parse(time.RFC3339, stamp)
	if err != nil {
		at, err = time.Parse("2006-01-02T15:04:05Z0700", stamp) // As date(1) writes a zone.
	}
	if d, durationErr := ParseDuration(strings.ToLower(strings.ReplaceAll(text, " ", ""))); durationErr == nil {
		at, err = now.Add(d), nil
	}
	switch {
	case err != nil:
		r.fail(node, "expires: %q is neither a duration (8h, 3d) nor a time with its zone (2030-01-31T17:00:00Z)", text)
	case !at.After(now):
		r.fail(node, "expires: %s is not in the future", text)
	case at.Sub(now) > MaxLifetime:
		r.fail(node, "expires: %s is more than five years away", text)
	}
	return at
}

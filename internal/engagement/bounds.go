package engagement

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

var (
	rateKeys  = []string{"packets_per_second", "connections_per_second", "requests_per_second"}
	limitKeys = append(slices.Clone(rateKeys), "egress")
)

func (r *reader) limits(node *yaml.Node) *firebreakv1.Limits {
	if node == nil {
		return nil
	}
	fields := r.mapping(node, "limits", slices.Concat(limitKeys, []string{"per_target", "targets"}))
	limits := &firebreakv1.Limits{Total: r.limit(fields, "limits")}
	if each := fields["per_target"]; each != nil {
		limits.PerTarget = r.limit(r.mapping(each, "limits.per_target", rateKeys), "limits.per_target")
	}
	for _, item := range r.items(fields["targets"], "limits.targets") {
		fields := r.mapping(item, "limits.targets", append([]string{"host"}, limitKeys...))
		if !r.require(item, fields, "limits.targets: ", "host") {
			continue
		}
		host, _ := r.rule(fields["host"], "limits.targets.host", parseHostPorts)
		limit := r.limit(fields, "limits.targets")
		if limit.Host = host.String(); slices.ContainsFunc(limits.GetTargets(), func(other *firebreakv1.Limit) bool { return other.GetHost() == limit.GetHost() }) {
			r.fail(item, "limits.targets: %s is listed twice", host)
		}
		limits.Targets = append(limits.Targets, limit)
	}
	return limits
}

func (r *reader) limit(fields map[string]*yaml.Node, path string) *firebreakv1.Limit {
	rate := func(key string) float64 {
		n, err := strconv.ParseFloat(strings.ReplaceAll(r.text(fields[key], path+"."+key), "_", ""), 64)
		if inRange := n >= 0.01 && n <= 1e9; fields[key] != nil && (err != nil || !inRange) {
			r.fail(fields[key], "%s.%s must be a number from 0.01 to a billion; for no limit, leave it out", path, key)
		}
		return n
	}
	return &firebreakv1.Limit{
		PacketsPerSecond: rate(rateKeys[0]), ConnectionsPerSecond: rate(rateKeys[1]), RequestsPerSecond: rate(rateKeys[2]),
		EgressBytes: r.size(fields["egress"], path+".egress"),
	}
}

var (
	sizePattern = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(|b|[kmgt]i?b)$`)
	units       = map[string]float64{"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40}
)

func (r *reader) size(node *yaml.Node, path string) uint64 {
	if match := sizePattern.FindStringSubmatch(strings.ToLower(r.text(node, path))); match != nil {
		if n, _ := strconv.ParseFloat(match[1], 64); n*units[match[2]] >= 1 && n*units[match[2]] <= 1<<60 {
			return uint64(n * units[match[2]])
		}
	}
	if node != nil {
		r.fail(node, "%s must be a size above 0, such as 500MB or 2GiB", path)
	}
	return 0
}

func (r *reader) grants(node *yaml.Node, now time.Time) (grants []*firebreakv1.Grant) {
	for _, item := range r.items(node, "grants") {
		fields := r.mapping(item, "grants", []string{"match", "count", "for", "from"})
		if !r.require(item, fields, "grants: ", "match") {
			continue
		}
		pattern, err := policy.ParsePattern(r.text(fields["match"], "grants.match"))
		if err != nil {
			r.fail(fields["match"], "grants.match: %v", err)
			continue
		}
		// Its id goes by its pattern, so that an update does not give back what was used.
		sum := sha256.Sum256([]byte(pattern.String()))
		g := &firebreakv1.Grant{Id: fmt.Sprintf("file-%x", sum[:8]), Match: pattern.String()}
		if r.oneOf(fields["from"], "grants.from", "sandboxes", "target") == "target" {
			g.Id, g.FromTarget = g.GetId()+"-target", true
		}
		if slices.ContainsFunc(grants, func(other *firebreakv1.Grant) bool { return other.GetId() == g.GetId() }) {
			r.fail(item, "grants: %q is granted twice", g.GetMatch())
		}
		if count := fields["count"]; count != nil {
			if g.Count, err = strconv.ParseUint(strings.ReplaceAll(r.text(count, "grants.count"), "_", ""), 10, 63); err != nil || g.GetCount() == 0 {
				r.fail(count, "grants.count must be a whole number above 0; for any number, leave it out")
			}
		}
		if fields["for"] != nil {
			g.ExpireTime = timestamppb.New(r.expiry(fields["for"], "grants.for", now))
		}
		grants = append(grants, g)
	}
	return grants
}

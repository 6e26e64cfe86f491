package engagement

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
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

package engagement

import (
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// longestTTL is what the API takes.
const longestTTL = 30 * 24 * time.Hour

func (r *reader) caps(node *yaml.Node) *firebreakv1.Caps {
	fields := r.mapping(node, "caps", []string{"sandboxes", "snapshots", "ttl"})
	if len(fields) == 0 {
		return nil
	}
	count := func(key string) uint32 {
		n, err := strconv.ParseUint(strings.ReplaceAll(r.text(fields[key], "caps."+key), "_", ""), 10, 32)
		if fields[key] != nil && (err != nil || n < 1 || n > 1e9) {
			r.fail(fields[key], "caps.%s must be a whole number from 1 to a billion; for no cap, leave it out", key)
		}
		return uint32(n)
	}
	caps := &firebreakv1.Caps{Sandboxes: count("sandboxes"), Snapshots: count("snapshots")}
	if ttl := r.duration(fields["ttl"], "caps.ttl", longestTTL); ttl > 0 {
		caps.Ttl = durationpb.New(ttl)
	}
	return caps
}

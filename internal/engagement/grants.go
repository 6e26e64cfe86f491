package engagement

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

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

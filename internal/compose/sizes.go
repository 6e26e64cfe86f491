package compose

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

// The sizes of the smallest and the largest template.
const (
	leastMiB = 192
	mostCPUs = 32
)

var (
	deployKeys = keys{
		honoured: []string{"resources", "replicas"},
		harmless: map[string]string{noMeaning: "mode endpoint_mode labels rollback_config update_config restart_policy placement"},
	}
	resourceKeys = keys{honoured: []string{"limits", "reservations"}}
	limitKeys    = keys{honoured: []string{"cpus", "memory"}, harmless: map[string]string{noMeaning: "pids"}}
	reserveKeys  = keys{
		harmless: map[string]string{"the limits are what a replica reserves": "cpus memory"},
		fatal:    map[string]string{"a replica gets nothing of its host's": "devices generic_resources"},
	}
	// Docker's units are all powers of 1024.
	memoryPattern = regexp.MustCompile(`^(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])i?)?b?$`)
)

func (t *translator) sizes(s *service) {
	part := func(of fields, key, prefix string, known keys) fields {
		all := t.fields(of.get(key), prefix+key)
		t.review(all, prefix+key+".", known)
		return all
	}
	resources := part(part(s.fields, "deploy", "", deployKeys), "resources", "deploy.", resourceKeys)
	limits := part(resources, "limits", "deploy.resources.", limitKeys)
	part(resources, "reservations", "deploy.resources.", reserveKeys)

	// To Docker, 0 means no limit.
	if node := cmp.Or(limits.get("cpus"), s.fields.get("cpus"), s.fields.get("cpu_count")); node != nil {
		n, err := strconv.ParseFloat(t.text(node, "cpus"), 64)
		if inRange := n >= 0 && n <= mostCPUs; err != nil || !inRange {
			t.fail(node, "cpus must be a number, of at most %d", mostCPUs)
		} else if n > 0 {
			set(s.replica, "cpus", scalar(node, fmt.Sprint(math.Ceil(n))))
		}
	}
	node := cmp.Or(limits.get("memory"), s.fields.get("mem_limit"))
	if node == nil {
		return
	}
	match := memoryPattern.FindStringSubmatch(strings.ToLower(t.text(node, "memory")))
	if match == nil {
		t.fail(node, "a limit on memory must be a size, such as 512m or 2g")
		return
	}
	n, _ := strconv.ParseFloat(match[1], 64)
	mib := math.Ceil(math.Ldexp(n, 10*strings.Index("bkmgt", match[2])-20))
	if mib > 0 && mib < leastMiB {
		t.note(node, "memory is raised to %d MiB, the least that a VM has", leastMiB)
	}
	if mib > 0 {
		set(s.replica, "memory", scalar(node, fmt.Sprintf("%.0fMiB", max(mib, leastMiB))))
	}
}

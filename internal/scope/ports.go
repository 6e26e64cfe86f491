package scope

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Ports is a set of ports, as sorted runs that do not touch.
type Ports []portRun

type portRun struct{ from, to uint16 }

// PortsOf returns the set that holds the given ports.
func PortsOf(ports ...uint16) Ports {
	runs := make(Ports, len(ports))
	for i, port := range ports {
		runs[i] = portRun{port, port}
	}
	return runs.merged()
}

// parsePorts reads a list such as "22,80-90".
func parsePorts(text string) (Ports, error) {
	var runs Ports
	for item := range strings.SplitSeq(text, ",") {
		first, last, isRun := strings.Cut(item, "-")
		if !isRun {
			last = first
		}
		from, errFrom := strconv.ParseUint(first, 10, 16)
		to, errTo := strconv.ParseUint(last, 10, 16)
		if errFrom != nil || errTo != nil || from == 0 || to < from {
			return nil, fmt.Errorf("%q is not a port from 1 to 65535, or a range such as 8000-8100", item)
		}
		runs = append(runs, portRun{uint16(from), uint16(to)})
	}
	return runs.merged(), nil
}

func (p Ports) merged() Ports {
	slices.SortFunc(p, func(a, b portRun) int { return cmp.Compare(a.from, b.from) })
	var out Ports
	for _, run := range p {
		if n := len(out) - 1; n >= 0 && int(run.from) <= int(out[n].to)+1 {
			out[n].to = max(out[n].to, run.to)
		} else {
			out = append(out, run)
		}
	}
	return out
}

// Contains reports whether port is in the set.
func (p Ports) Contains(port uint16) bool {
	return slices.ContainsFunc(p, func(run portRun) bool { return run.from <= port && port <= run.to })
}

func (p Ports) single() (uint16, bool) {
	if len(p) == 1 && p[0].from == p[0].to {
		return p[0].from, true
	}
	return 0, false
}

func (p Ports) String() string {
	items := make([]string, len(p))
	for i, run := range p {
		items[i] = strconv.Itoa(int(run.from))
		if run.to != run.from {
			items[i] += "-" + strconv.Itoa(int(run.to))
		}
	}
	return strings.Join(items, ",")
}

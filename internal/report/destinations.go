package report

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
)

const (
	maxNames = 4
	maxRuns  = 12
)

// Destinations are the rows of a table. Rest stands for those that did not fit.
type Destinations struct {
	List []*Destination
	Rest Destination

	byKey map[Key]*Destination
}

// A Key is what like traffic has in common.
type Key struct {
	Host, Channel, Reason string
	FromTarget            bool
}

// A Destination is like traffic to one host.
type Destination struct {
	Key
	Totals                   Totals
	Flows, Queries, Requests uint64
	First                    bundle.Ref
	// Names are some by which an address was known, and Example is one request.
	Names   []string
	Example string

	ports [][2]uint32
}

func (d *Destinations) row(destination, channel string, fromTarget bool, reason string, flow *firebreakv1.FlowDetail) *Destination {
	host, port, err := net.SplitHostPort(destination)
	if _, notPort := strconv.ParseUint(port, 10, 16); err != nil || notPort != nil {
		host, port = destination, ""
	}
	key := Key{clip(host), clip(channel), clip(reason), fromTarget}
	row := d.byKey[key]
	if row == nil {
		if len(d.List) == maxDestinations {
			return &d.Rest
		}
		if row = (&Destination{Key: key}); d.byKey == nil {
			d.byKey = map[Key]*Destination{}
		}
		d.byKey[key], d.List = row, append(d.List, row)
	}
	row.addPorts(cmp.Or(flow.GetPorts(), port))
	for _, name := range flow.GetNames() {
		if name = clip(name); name != host && len(row.Names) < maxNames && !slices.Contains(row.Names, name) {
			row.Names = append(row.Names, name)
		}
	}
	return row
}

func (d *Destination) count(kind string, n uint64, ref bundle.Ref) {
	switch kind {
	case "flow", "flow.end", "tls":
		d.Flows += n
	case "dns", "dns.answer":
		d.Queries += n
	default:
		d.Requests += n
	}
	d.First = cmp.Or(d.First, ref)
}

// Count is all its attempts.
func (d *Destination) Count() uint64 { return d.Flows + d.Queries + d.Requests }

// addPorts merges in a list such as "22,80-90".
func (d *Destination) addPorts(list string) {
	for item := range strings.SplitSeq(list, ",") {
		first, last, _ := strings.Cut(item, "-")
		low, err := strconv.ParseUint(first, 10, 16)
		if err != nil {
			return
		}
		high, _ := strconv.ParseUint(last, 10, 16)
		from, to := uint32(low), uint32(max(low, high))
		i, _ := slices.BinarySearchFunc(d.ports, from, func(run [2]uint32, from uint32) int { return cmp.Compare(run[1]+1, from) })
		j := i
		for ; j < len(d.ports) && d.ports[j][0] <= to+1; j++ {
			from, to = min(from, d.ports[j][0]), max(to, d.ports[j][1])
		}
		d.ports = slices.Replace(d.ports, i, j, [2]uint32{from, to})
	}
}

// Ports spells the first of them.
func (d *Destination) Ports() string {
	var items []string
	more := uint64(0)
	for i, run := range d.ports {
		switch {
		case i >= maxRuns:
			more += uint64(run[1] - run[0] + 1)
		case run[0] == run[1]:
			items = append(items, fmt.Sprint(run[0]))
		default:
			items = append(items, fmt.Sprint(run[0], "–", run[1]))
		}
	}
	if more > 0 {
		items = append(items, "and "+number(more)+" more")
	}
	return strings.Join(items, ", ")
}

// Count is all the attempts of all.
func (d *Destinations) Count() uint64 {
	n := d.Rest.Count()
	for _, row := range d.List {
		n += row.Count()
	}
	return n
}

// finish puts first what should not have passed, then targets, and within a channel addresses before names.
func (d *Destinations) finish() {
	rank := func(yes bool) int {
		if yes {
			return 0
		}
		return 1
	}
	slices.SortStableFunc(d.List, func(a, b *Destination) int {
		if order := cmp.Or(rank(a.Totals.Bypass > 0)-rank(b.Totals.Bypass > 0), rank(a.Channel == "target")-rank(b.Channel == "target"), cmp.Compare(a.Channel, b.Channel)); order != 0 {
			return order
		}
		x, _ := netip.ParseAddr(a.Host)
		y, _ := netip.ParseAddr(b.Host)
		return cmp.Or(rank(x.IsValid())-rank(y.IsValid()), x.Compare(y), cmp.Compare(a.Host, b.Host))
	})
}

package engagement

import (
	"slices"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// link checks that each name means one thing, and turns peers and depends_on into replicas' own names.
func (r *reader) link(all []declared, e *firebreakv1.Engagement) {
	if len(all) == 0 {
		return
	}
	taken := otherHosts(e)
	owners, places := map[string]*declared{}, map[string]string{}
	for i, d := range all {
		for _, m := range d.names {
			if owners[m.name] != nil {
				r.failAt(m.place, "%s is already a replica's name or alias, at %s", m.name, places[m.name])
				continue
			}
			owners[m.name], places[m.name] = &all[i], m.place
			for _, other := range taken {
				for rule := range other.hosts.ForName(scope.Name(m.name)) {
					r.failAt(m.place, "%s cannot be a replica, since %s is %s", m.name, rule, other.what)
					break
				}
			}
		}
	}
	known := func(key string, mentions []mention) (names []string) {
		for _, m := range mentions {
			if owner := owners[m.name]; owner == nil {
				r.failAt(m.place, "%s: no replica is named %s", key, m.name)
			} else if !slices.Contains(names, owner.spec.GetName()) {
				names = append(names, owner.spec.GetName())
			}
		}
		return names
	}
	for _, d := range all {
		d.spec.Peers = slices.DeleteFunc(known("peers", d.peers), func(name string) bool { return name == d.spec.GetName() })
		d.spec.DependsOn = known("depends_on", d.depends)
	}
	r.refuseCycles(all, owners)
}

type hostsOf struct {
	what  string
	hosts scope.Set
}

// otherHosts returns the hosts that the file has put to another use. It has reported those that cannot be read.
func otherHosts(e *firebreakv1.Engagement) (all []hostsOf) {
	var c compiler
	for _, channel := range e.GetChannels() {
		all = append(all, hostsOf{"a host of the " + channel.GetName() + " channel", c.set(channel.GetHosts(), scope.ParseInclude)})
	}
	var services []string
	for _, service := range e.GetServices() {
		services = append(services, service.GetHost())
	}
	return append(all, hostsOf{"a service", c.set(services, scope.ParseInclude)})
}

func (r *reader) refuseCycles(all []declared, owners map[string]*declared) {
	visited := map[*declared]bool{}
	var visit func(d *declared, trail []string)
	visit = func(d *declared, trail []string) {
		if visited[d] {
			return
		}
		visited[d], trail = true, append(trail, d.spec.GetName())
		for _, m := range d.depends {
			next := owners[m.name]
			if next == nil {
				continue
			}
			if i := slices.Index(trail, next.spec.GetName()); i >= 0 {
				r.failAt(m.place, "depends_on makes a cycle: %s -> %s", strings.Join(trail[i:], " -> "), trail[i])
			}
			visit(next, trail)
		}
	}
	for i := range all {
		visit(&all[i], nil)
	}
}

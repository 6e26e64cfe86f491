package compose

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

var (
	portKeys = keys{honoured: []string{"target", "protocol", "published", "host_ip", "mode", "name", "app_protocol"}}
	joinKeys = keys{
		honoured: []string{"aliases"},
		harmless: map[string]string{noMeaning: "priority gw_priority driver_opts interface_name mac_address"},
		fatal:    map[string]string{"Firebreak gives each replica its address": "ipv4_address ipv6_address link_local_ips"},
	}
	networkKeys = keys{
		honoured: []string{"name"},
		harmless: map[string]string{
			"a network says only which replicas are peers":         "driver driver_opts ipam external enable_ipv4 enable_ipv6 attachable labels",
			"the engagement says what any replica reaches outside": "internal",
		},
	}
	dependsKeys = keys{honoured: []string{"condition", "required"}, harmless: map[string]string{"a command that ends is not started again": "restart"}}
)

// network reads a service's ports, networks and other names.
func (t *translator) network(s *service) {
	set(s.replica, "ports", sequence(s.key, t.ports(s.fields.get("ports"), "ports")...))
	s.aliases = []*yaml.Node{scalar(s.key, s.name)}
	for _, key := range []string{"container_name", "hostname"} {
		if node := s.fields.get(key); t.text(node, key) != "" {
			s.aliases = append(s.aliases, t.scalar(node, key))
		}
	}
	if node := s.fields.get("hostname"); node != nil {
		t.note(node, "hostname is an alias that others can use, but the guest does not call itself by it")
	}
	node := s.fields.get("network_mode")
	switch mode := t.text(node, "network_mode"); mode {
	case "", "default":
	case "none", "bridge":
		t.note(node, "with this network_mode a replica has no peers; the engagement says what it reaches outside")
		return
	default:
		t.fail(node, "network_mode %.80s cannot be honoured: each replica has a network of its own", mode)
	}
	joined := t.named(s.fields.get("networks"), "networks")
	if len(joined) == 0 {
		joined = fields{{name: "default"}}
	}
	for _, f := range joined {
		if network := t.defined["networks"].find(f.name); network != nil {
			t.review(t.fields(network.value, "networks."+f.name), "networks.", networkKeys)
		} else if f.name != "default" {
			t.fail(f.key, "networks: %.80q is not among the file's networks", f.name)
		}
		options := t.fields(f.value, "networks."+f.name)
		t.review(options, "networks.", joinKeys)
		s.networks, s.aliases = append(s.networks, f.name), append(s.aliases, t.texts(options.get("aliases"), "aliases")...)
	}
	slices.Sort(s.networks)
}

// ports returns the container's side of each.
func (t *translator) ports(node *yaml.Node, what string) (ports []*yaml.Node) {
	for _, item := range t.list(node, what) {
		if item.Kind != yaml.MappingNode {
			text := t.text(item, what)
			t.hostAddress(item, text)
			ports = append(ports, scalar(item, text[strings.LastIndex(text, ":")+1:]))
			continue
		}
		long := t.fields(item, what)
		t.review(long, what+".", portKeys)
		t.hostAddress(item, t.text(long.get("host_ip"), what+".host_ip"))
		ports = append(ports, scalar(item, t.text(long.get("target"), what)+"/"+cmp.Or(t.text(long.get("protocol"), what), "tcp")))
	}
	return ports
}

var loopback = regexp.MustCompile(`^(127\.|\[?::1\b|localhost\b)`)

// hostAddress points out a port that its author kept from the network. text starts with the host's address, if it has one.
func (t *translator) hostAddress(item *yaml.Node, text string) {
	if loopback.MatchString(text) {
		t.note(item, "a port that is published on loopback alone is open to sandboxes too, unless compose.services gives the service other ports")
	}
}

// link settles what the services say of each other.
func (t *translator) link(running []*service) {
	for _, s := range running {
		for _, f := range t.named(s.fields.get("depends_on"), "depends_on") {
			t.depend(s, f, running)
		}
		for _, link := range t.texts(s.fields.get("links"), "links") {
			name, alias, renamed := strings.Cut(link.Value, ":")
			if other := t.depend(s, field{name: name, key: link}, running); other != nil && renamed {
				other.aliases = append(other.aliases, scalar(link, alias))
			}
		}
	}
	for _, s := range running {
		peers, aliases, seen := sequence(s.key), sequence(s.key), map[string]bool{strings.ToLower(t.nameOf(s.name)): true}
		for _, other := range running {
			if other != s && slices.ContainsFunc(s.networks, other.isOn) {
				peers.Content = append(peers.Content, scalar(s.key, t.nameOf(other.name)))
			}
		}
		for _, alias := range s.aliases {
			if name := strings.ToLower(alias.Value); !seen[name] {
				seen[name], aliases.Content = true, append(aliases.Content, alias)
			}
		}
		set(s.replica, "peers", peers)
		set(s.replica, "aliases", aliases)
		set(s.replica, "depends_on", sequence(s.key, s.depends...))
	}
}

func (s *service) isOn(network string) bool {
	_, found := slices.BinarySearch(s.networks, network)
	return found
}

// depend returns the service that s now depends on, if it runs.
func (t *translator) depend(s *service, on field, running []*service) *service {
	options := t.fields(on.value, "depends_on."+on.name)
	t.review(options, "depends_on.", dependsKeys)
	i := slices.IndexFunc(running, func(other *service) bool { return other.name == on.name })
	if i < 0 {
		required := options.get("required") == nil || t.boolean(options.get("required"), "depends_on.required")
		if t.defined["services"].find(on.name) == nil {
			t.fail(on.key, "no service is named %.80q", on.name)
		} else if required && !slices.Contains(t.Skip, on.name) {
			t.fail(on.key, "%.80s needs %.80s, which does not run; add its profile to compose.profiles, or its name to compose.skip", s.name, on.name)
		}
		return nil
	}
	switch condition := t.text(options.get("condition"), "depends_on.condition"); condition {
	case "", "service_started", "service_healthy":
	case "service_completed_successfully":
		running[i].job = true
	default:
		t.fail(options.get("condition"), "depends_on.condition: %.80q is not service_started, service_healthy or service_completed_successfully", condition)
	}
	s.depends = append(s.depends, scalar(on.key, t.nameOf(on.name)))
	return running[i]
}

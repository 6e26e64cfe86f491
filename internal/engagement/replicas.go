package engagement

import (
	"cmp"
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/trust"
)

// Limits on replicas.
const (
	MaxReplicas  = 64
	maxPorts     = 1024
	maxVariables = 1024
	maxLabels    = 64
)

var replicaKeys = []string{
	"name", "aliases", "template", "image", "files", "cpus", "memory", "disk", "ports", "peers", "env", "entrypoint", "command",
	"user", "workdir", "depends_on", "ready", "seed", "node_labels", "job",
}

// A mention is a replica's name, where a file has it.
type mention struct{ name, place string }

// A declared replica has yet to be held against the others.
type declared struct {
	spec                  *firebreakv1.ReplicaSpec
	names, peers, depends []mention
	recipe                Recipe
	composed              bool
}

// readReplicas comes after the channels and the services, whose hosts no replica may be.
func (r *reader) readReplicas(top map[string]*yaml.Node, e *firebreakv1.Engagement) {
	items := r.list(top["replicas"], "replicas")
	if len(items) > MaxReplicas {
		r.fail(top["replicas"], "replicas has %d items, and the limit is %d", len(items), MaxReplicas)
		return
	}
	all := r.readCompose(top["compose"], e)
	for _, item := range items {
		if d, ok := r.replica(item, r.mapping(item, "replicas", replicaKeys), "replicas"); ok {
			all = append(all, d)
		}
	}
	if len(all) > MaxReplicas {
		r.fail(top["replicas"], "with those of the Compose file there are %d replicas, and the limit is %d", len(all), MaxReplicas)
		return
	}
	r.link(all, e)
	for _, d := range all {
		r.settle(&d)
		e.Replicas, r.out.Recipes = append(e.Replicas, d.spec), append(r.out.Recipes, d.recipe)
		if names := overruled(d.spec.GetEnv()); len(names) > 0 {
			e.Notices = append(e.Notices, fmt.Sprintf("%s: Firebreak sets %s in %s, so that it trusts the engagement's CA; to keep another value, start its command with `env NAME=VALUE`",
				d.names[0].place, strings.Join(names, ", "), d.spec.GetName()))
		}
	}
}

// overruled returns the variables whose values a replica's commands will not go by. Java's options are added to.
func overruled(env map[string]string) (names []string) {
	for _, name := range slices.Sorted(maps.Keys(trust.Variables)) {
		value, ok := env[name]
		if ok && value != trust.Variables[name] && (name != trust.JavaVariable || strings.Contains(value, "javax.net.ssl.trustStore")) {
			names = append(names, name)
		}
	}
	return names
}

func (r *reader) replica(node *yaml.Node, fields map[string]*yaml.Node, path string) (declared, bool) {
	if !r.require(node, fields, path+": ", "name") {
		return declared{}, false
	}
	name, ok := r.mention(fields["name"], path+".name")
	if !ok {
		return declared{}, false
	}
	d := declared{names: []mention{name}, peers: r.mentions(fields["peers"], path+".peers"), depends: r.mentions(fields["depends_on"], path+".depends_on")}
	d.spec = &firebreakv1.ReplicaSpec{
		Name: name.name, Ports: r.ports(fields["ports"], path+".ports"), Env: r.pairs(fields["env"], path+".env", maxVariables),
		Entrypoint: r.argv(fields["entrypoint"], path+".entrypoint"), Command: r.argv(fields["command"], path+".command"),
		User: r.text(fields["user"], path+".user"), Directory: r.guestPath(fields["workdir"], path+".workdir"),
		NodeLabels: r.pairs(fields["node_labels"], path+".node_labels", maxLabels), Job: r.boolean(fields["job"], path+".job"),
	}
	if d.spec.GetJob() && fields["ready"] != nil {
		r.fail(fields["ready"], "%s.ready: a job has no check; it is ready once its command has exited with 0", path)
	}
	for _, alias := range r.mentions(fields["aliases"], path+".aliases") {
		d.names, d.spec.Aliases = append(d.names, alias), append(d.spec.Aliases, alias.name)
	}
	for _, item := range r.items(fields["seed"], path+".seed") {
		d.spec.Seed = append(d.spec.Seed, r.program(item, path+".seed"))
	}
	d.spec.Ready = r.readiness(fields["ready"], path+".ready", d.spec)
	d.recipe = r.recipe(node, fields, path, d.spec)
	return d, true
}

func (r *reader) mentions(node *yaml.Node, path string) (all []mention) {
	for _, item := range r.items(node, path) {
		if m, ok := r.mention(item, path); ok {
			all = append(all, m)
		}
	}
	return all
}

func (r *reader) mention(node *yaml.Node, path string) (mention, bool) {
	text := r.text(node, path)
	name, err := scope.ParseName(text)
	under := func(domain string) bool { return strings.HasSuffix("."+string(name), "."+domain) }
	switch {
	case node.Kind != yaml.ScalarNode:
	case err != nil:
		r.fail(node, "%s: %.80q: %v", path, text, err)
	case under(guestnet.Domain):
		r.fail(node, "%s: the names under %s are Firebreak's own", path, guestnet.Domain)
	case under("localhost"):
		r.fail(node, "%s: to every guest, %s is that guest itself", path, name)
	default:
		return mention{string(name), r.place(node)}, true
	}
	return mention{}, false
}

var portPattern = regexp.MustCompile(`^(\d{1,5})(?:-(\d{1,5}))?(?:/(tcp|udp))?$`)

func (r *reader) ports(node *yaml.Node, path string) (ports []*firebreakv1.Port) {
	seen := map[string]bool{}
	for _, item := range r.items(node, path) {
		var first, last int
		match := portPattern.FindStringSubmatch(strings.ToLower(r.text(item, path)))
		if match != nil {
			first, _ = strconv.Atoi(match[1])
			last, _ = strconv.Atoi(cmp.Or(match[2], match[1]))
		}
		if first < 1 || last < first || last > 65535 {
			r.fail(item, "%s: %.80q is not a port (8080, 53/udp) or a range of ports (8000-8010)", path, item.Value)
			continue
		}
		for n := first; n <= last; n++ {
			port := &firebreakv1.Port{Number: uint32(n), Udp: match[3] == "udp"}
			if !seen[SpellPort(port)] {
				seen[SpellPort(port)], ports = true, append(ports, port)
			}
			if len(ports) > maxPorts {
				r.fail(item, "%s has more than the limit of %d ports", path, maxPorts)
				return nil
			}
		}
	}
	return ports
}

// SpellPort returns a port as a file has it.
func SpellPort(p *firebreakv1.Port) string {
	if p.GetUdp() {
		return fmt.Sprintf("%d/udp", p.GetNumber())
	}
	return fmt.Sprint(p.GetNumber())
}

// pairs reads a mapping with keys of the file's choosing, or a list of KEY=VALUE.
func (r *reader) pairs(node *yaml.Node, path string, most int) map[string]string {
	if node == nil {
		return nil
	}
	values := map[string]string{}
	set := func(at *yaml.Node, key, value string) {
		if _, again := values[key]; again {
			r.fail(at, "%s: %.80q is set twice", path, key)
		} else if key == "" || strings.ContainsAny(key, "= \t\n") {
			r.fail(at, "%s: %.80q is not a name", path, key)
		}
		values[key] = value
	}
	switch {
	case node.Kind == yaml.MappingNode && len(node.Content) > 2*most, node.Kind == yaml.SequenceNode && len(node.Content) > most:
		r.fail(node, "%s has more than the limit of %d items", path, most)
	case node.Kind == yaml.MappingNode:
		for pair := range slices.Chunk(node.Content, 2) {
			if pair[0].Tag == "!!merge" {
				r.fail(pair[0], "%s: \"<<\" is not read here; list the keys", path)
			}
			set(pair[0], r.verbatim(pair[0], path), r.verbatim(resolve(pair[1]), path))
		}
	default:
		for _, item := range r.list(node, path) {
			if key, value, ok := strings.Cut(r.verbatim(item, path), "="); ok {
				set(item, key, value)
			} else {
				r.fail(item, "%s: write KEY=VALUE in a list, or KEY: VALUE with no dash", path)
			}
		}
	}
	return values
}

func (r *reader) guestPath(node *yaml.Node, path string) string {
	text := r.text(node, path)
	if node != nil && (!strings.HasPrefix(text, "/") || strings.Contains(text, "\x00")) {
		r.fail(node, "%s: %.80q must be a path that starts with \"/\"", path, text)
	}
	return text
}

func (r *reader) readiness(node *yaml.Node, path string, spec *firebreakv1.ReplicaSpec) *firebreakv1.ReadinessCheck {
	if node == nil {
		return nil
	}
	fields := r.mapping(node, path, []string{"command", "tcp", "url", "interval", "timeout", "deadline"})
	span := func(key string) *durationpb.Duration {
		if fields[key] == nil {
			return nil
		}
		d, err := ParseDuration(r.text(fields[key], path+"."+key))
		if err != nil || d < 10*time.Millisecond || d > 24*time.Hour {
			r.fail(fields[key], "%s.%s: %.80q is not a duration (500ms, 90s, 5m) from 10ms to 24h", path, key, fields[key].Value)
		}
		return durationpb.New(d)
	}
	check := &firebreakv1.ReadinessCheck{Interval: span("interval"), Timeout: span("timeout"), Deadline: span("deadline")}
	switch command, tcp, address := fields["command"], fields["tcp"], fields["url"]; {
	case command != nil && cmp.Or(tcp, address) != nil, tcp != nil && address != nil:
		r.fail(node, "%s takes only one of command, tcp and url", path)
	case command != nil:
		check.Probe = &firebreakv1.ReadinessCheck_Command{Command: r.program(command, path+".command")}
	case tcp != nil:
		port, err := strconv.ParseUint(r.text(tcp, path+".tcp"), 10, 16)
		if err != nil || port == 0 {
			r.fail(tcp, "%s.tcp: %.80q is not a port", path, tcp.Value)
		}
		check.Probe = &firebreakv1.ReadinessCheck_TcpPort{TcpPort: uint32(port)}
	case address != nil:
		text := r.text(address, path+".url")
		own := append([]string{spec.GetName(), "localhost", "127.0.0.1", "::1"}, spec.GetAliases()...)
		if u, err := url.Parse(text); err != nil || (u.Scheme != "http" && u.Scheme != "https") || !slices.Contains(own, strings.ToLower(u.Hostname())) {
			r.fail(address, "%s.url: %.80q must be a URL of the replica itself, such as http://localhost:8080/health", path, text)
		}
		check.Probe = &firebreakv1.ReadinessCheck_Url{Url: text}
	}
	return check
}

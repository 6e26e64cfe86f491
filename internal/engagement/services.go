package engagement

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/routes"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

const (
	// maxVirtual is within the addresses that guestnet.Services has for them.
	maxVirtual = 250
	// maxRouteBytes is for all of them together, and so is maxRouteWeight.
	maxRouteBytes, maxRouteWeight = 64 << 20, 128 << 20
)

// readServices fills in e.Services, but for the virtual ones' addresses.
func (r *reader) readServices(node *yaml.Node, e *firebreakv1.Engagement) {
	r.out.Routes = map[string][]byte{}
	virtual, size, weight := 0, 0, 0
	var documents routes.Reader
	var hosts []scope.Rule
	for _, item := range r.items(node, "services") {
		if r.Full() {
			break
		}
		fields := map[string]*yaml.Node{"host": item} // A rule alone is a real service.
		if item.Kind != yaml.ScalarNode {
			fields = r.mapping(item, "services", []string{"host", "virtual", "routes", "mode", "mutating", "opaque", "addresses", "rules", "limits"})
			if !r.require(item, fields, "services: ", "host") {
				continue
			}
		}
		isVirtual := hasKey(item, "virtual") || hasKey(item, "routes")
		host, ok := r.rule(fields["host"], "services.host", func(text string) (scope.Rule, error) { return parseService(text, isVirtual) })
		if !ok {
			continue
		}
		spec := &firebreakv1.ServiceSpec{Host: host.String(), Terms: r.serviceTerms(fields, isVirtual)}
		if !isVirtual && spec.GetTerms().GetMutating() == "auto" && e.GetEnvironment() == "production" {
			r.fail(fields["mutating"], "services.mutating cannot be auto for a real service in a production environment; use manual, with grants")
		}
		for i, other := range e.GetServices() {
			switch {
			case other.GetHost() == spec.GetHost():
				r.fail(item, "services: %s is listed twice", host)
			case host.Name() != "" && host.Name() == hosts[i].Name() && (isVirtual || other.GetVirtual() != nil):
				r.fail(item, "services: %s is listed twice, and a virtual service has its name to itself", host.Name())
			case host.Ties(hosts[i]):
				r.fail(item, "services: %s overlaps %s; list each endpoint once, and tell its paths apart with rules", host, hosts[i])
			}
		}
		if isVirtual {
			if virtual++; virtual > maxVirtual {
				r.fail(item, "services: more than %d are virtual", maxVirtual)
				break
			}
			spec.Virtual = &firebreakv1.VirtualService{Filename: r.text(fields["virtual"], "services.virtual")}
			if list := r.serviceRoutes(&documents, item, fields, host.Name()); list != nil {
				spec.Virtual.Format, spec.Virtual.Sha256, spec.Virtual.RouteCount = list.Format, routes.Digest(list.Data), uint32(list.Count)
				r.out.Routes[spec.GetVirtual().GetSha256()], size, e.Notices = list.Data, size+len(list.Data), append(e.Notices, list.Notices...)
				weight += list.Weight
			}
			if size > maxRouteBytes || weight > maxRouteWeight {
				r.fail(item, "services: the virtual ones come to more than %d MiB of responses, or %d MiB of memory", maxRouteBytes>>20, maxRouteWeight>>20)
				break
			}
		}
		e.Services, hosts = append(e.Services, spec), append(hosts, host)
	}
}

// hasKey sees a key with no value too, which must not turn a virtual service into the real one.
func hasKey(mapping *yaml.Node, key string) bool {
	for i := 0; mapping.Kind == yaml.MappingNode && i < len(mapping.Content); i += 2 {
		if mapping.Content[i].Value == key {
			return true
		}
	}
	return false
}

// parseService spells out the web's ports for a rule that names none.
func parseService(text string, virtual bool) (scope.Rule, error) {
	rule, err := scope.ParseInclude(text)
	switch name := string(rule.Name()); {
	case err != nil:
		return rule, err
	case name == guestnet.Domain || strings.HasSuffix(name, "."+guestnet.Domain):
		return rule, fmt.Errorf("the names under %s are Firebreak's own", guestnet.Domain)
	case virtual && (name == "" || rule.HasPath()):
		return rule, errors.New("a virtual service has one name, with no wildcard and no path")
	case !rule.Whole():
		return rule, nil
	case rule.Addresses().From.Is6():
		return scope.ParseInclude("[" + rule.String() + "]:80,443")
	}
	return scope.ParseInclude(rule.String() + ":80,443")
}

func (r *reader) serviceTerms(fields map[string]*yaml.Node, virtual bool) *firebreakv1.Channel {
	mode := func(key string, choices ...string) string {
		return cmp.Or(r.oneOf(fields[key], "services."+key, choices...), choices[0])
	}
	terms := &firebreakv1.Channel{
		Name: string(policy.ChannelService), Mode: mode("mode", "auto", "manual", "deny"),
		Addresses: r.rules(fields["addresses"], "services.addresses", parseAddresses),
		Rules:     r.requestRules(fields["rules"], "services.rules"),
	}
	if virtual { // It speaks nothing but HTTP.
		terms.Mutating, terms.Opaque = mode("mutating", "auto", "manual", "deny"), mode("opaque", "deny")
	} else {
		terms.Mutating, terms.Opaque = mode("mutating", "manual", "auto", "deny"), mode("opaque", "manual", "auto", "deny")
	}
	if virtual && fields["addresses"] != nil {
		r.fail(fields["addresses"], "services.addresses is for a real service; a virtual one is given its address")
	}
	if fields["limits"] != nil {
		terms.Limits = r.limit(r.mapping(fields["limits"], "services.limits", limitKeys), "services.limits")
	}
	return terms
}

// serviceRoutes returns nil after recording a mistake.
func (r *reader) serviceRoutes(documents *routes.Reader, item *yaml.Node, fields map[string]*yaml.Node, host scope.Name) *routes.List {
	file, written := fields["virtual"], fields["routes"]
	if (file == nil) == (written == nil) {
		r.fail(item, "services: a virtual service takes either virtual, with the name of an OpenAPI or HAR file, or a list of routes")
		return nil
	}
	if written != nil {
		return r.writtenRoutes(written)
	}
	name := r.text(file, "services.virtual")
	data, err := r.load(name)
	if err != nil {
		r.fail(file, "services.virtual: %v", err)
		return nil
	}
	list, err := documents.Read(name, data, host)
	if err != nil {
		r.AddError(err)
	}
	return list
}

func (r *reader) writtenRoutes(node *yaml.Node) *routes.List {
	const path = "services.routes"
	writer, items := routes.NewWriter(), r.items(node, path)
	if node.Kind == yaml.SequenceNode && len(node.Content) == 0 {
		r.fail(node, "%s is empty", path)
	}
	for _, item := range items {
		fields := r.mapping(item, path, []string{"method", "path", "status", "headers", "body", "json"})
		if !r.require(item, fields, path+": ", "path") {
			continue
		}
		route := routes.Route{
			Method: r.text(fields["method"], path+".method"), Path: r.text(fields["path"], path+".path"),
			Status: r.text(fields["status"], path+".status"), Headers: r.routeHeaders(fields["headers"], path+".headers"), JSON: fields["json"],
		}
		if body := fields["body"]; body != nil {
			if route.Body = body.Value; body.Kind != yaml.ScalarNode || route.JSON != nil {
				r.fail(body, "%s takes either body, which is text, or json", path)
			}
		}
		if err := writer.Add(route); err != nil {
			r.fail(item, "%s: %v", path, err)
		}
	}
	list, err := writer.List()
	if err != nil {
		r.fail(node, "%s: %v", path, err)
		return nil
	}
	return list
}

// routeHeaders reads names with a value each, or with a list of them.
func (r *reader) routeHeaders(node *yaml.Node, path string) (headers [][2]string) {
	if node == nil {
		return nil
	}
	if node.Kind != yaml.MappingNode {
		r.fail(node, "%s must hold names and values, as in {Location: /next}", path)
		return nil
	}
	for pair := range slices.Chunk(node.Content, 2) {
		for _, value := range r.items(resolve(pair[1]), path) {
			if headers = append(headers, [2]string{r.text(pair[0], path), r.text(value, path)}); len(headers) > maxItems {
				r.fail(node, "%s has more than %d", path, maxItems)
				return nil
			}
		}
	}
	return headers
}

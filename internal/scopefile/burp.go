package scopefile

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

const everyPort = ":1-65535"

var burpFields = []string{"enabled", "prefix", "includesubdomains", "protocol", "host", "port", "file"}

func (r *reader) readBurp(n *node) {
	for _, list := range n.children {
		e := map[string]effect{"include": include, "exclude": exclude}[list.key]
		if list.key != "advancedmode" && (e == unstated || list.kind != '[') {
			r.Add(list.line, "Burp's scope has the lists include and exclude, and no %.40q", list.key)
			continue
		}
		for _, item := range list.children {
			source := strings.TrimSpace(item.get("prefix").value() + " " + item.get("host").value() + " " + item.get("file").value())
			if r.Full() || word(item.get("enabled").value()) == "false" {
				continue
			}
			if rules, err := (expander{r, item.line}).burpRules(item, e); err != nil {
				r.refuse(item.line, e, source, err)
			} else {
				r.add(item.line, e, source, rules...)
			}
		}
	}
}

func (x expander) burpRules(item *node, e effect) ([]string, error) {
	for _, field := range item.children {
		if !slices.Contains(burpFields, field.key) || field.kind != 0 {
			return nil, fmt.Errorf("its field %.40q is not one of Burp's", field.key)
		}
	}
	if enabled := word(item.get("enabled").value()); item.kind != '{' || (enabled != "true" && (enabled != "" || e == include)) {
		return nil, errors.New("it does not say whether it is enabled")
	}
	if prefix := item.get("prefix").value(); prefix != "" {
		return burpPrefix(undecorate(prefix), word(item.get("includesubdomains").value()) == "true", e), nil
	}

	schemes := map[string][]string{"http": {"http://"}, "https": {"https://"}, "any": {"http://", "https://"}, "": {"http://", "https://"}}[word(item.get("protocol").value())]
	if schemes == nil {
		return nil, errors.New("its protocol is not http, https or any")
	}
	hosts, hostErr := x.burpHosts(item.get("host").value(), e)
	ports, portErr := x.burpPorts(item.get("port").value())
	paths, pathErr := x.burpPaths(item.get("file").value(), e)
	if err := cmp.Or(hostErr, portErr, pathErr); err != nil {
		return nil, err
	}
	if len(hosts)*len(paths) > MaxRules {
		return nil, errTooManyShapes
	}
	if e == exclude && ports == everyPort {
		if schemes, ports = []string{""}, ""; slices.Contains(paths, "/*") {
			paths = []string{""}
		}
	}
	return urls(schemes, hosts, ports, paths), nil
}

// urls joins the parts of rules.
func urls(schemes, hosts []string, ports string, paths []string) (rules []string) {
	for _, host := range hosts {
		rule, _ := scope.ParseExclude(host)
		addrs, ports := rule.Addresses(), ports
		if addrs.From.IsValid() {
			// A "/" after an address would start a prefix length, and a prefix length a path.
			if host = addrs.From.String(); addrs.To != addrs.From {
				host += "-" + addrs.To.String()
			}
			if addrs.From.Is6() {
				host = "[" + host + "]"
			}
			if schemes[0] == "" && slices.ContainsFunc(paths, func(path string) bool { return path != "" }) {
				ports = cmp.Or(ports, everyPort)
			}
		}
		rules = append(rules, product(schemes, product([]string{host + ports}, paths))...)
	}
	return rules
}

// burpPrefix reads a rule of Burp's simple mode: the start of a URL, perhaps with no scheme.
func burpPrefix(prefix string, subdomains bool, e effect) []string {
	schemes := []string{"http://", "https://"}
	if scheme, rest, ok := strings.Cut(prefix, "://"); ok {
		schemes, prefix = []string{scheme + "://"}, rest
	}
	if host, path, hasPath := strings.Cut(prefix, "/"); hasPath {
		if i := strings.IndexAny(path, "?#"); i > 0 && e == exclude {
			prefix = host + "/" + path[:i]
		}
		prefix += "*"
	} else if e == exclude && !strings.Contains(host, ":") {
		prefix += everyPort // Each port's URL starts with it.
	}
	if subdomains {
		return product(schemes, []string{prefix, "*." + prefix})
	}
	return product(schemes, []string{prefix})
}

func (x expander) burpHosts(field string, e effect) (hosts []string, _ error) {
	if octetList.MatchString(field) {
		hosts, err := expandOctets(field)
		x.spend(x.line, 256*len(hosts))
		return hosts, err
	}
	if p, err := netip.ParsePrefix(field); err == nil {
		return []string{p.Masked().String()}, nil
	}
	if rule, err := scope.ParseExclude(field); err == nil && rule.Addresses().From.IsValid() {
		return []string{field}, nil
	}
	if field == "" && e == include {
		return nil, errors.New("with no host, it would put every host in scope")
	}
	shapes, err := x.shapesOf(field)
	if err != nil {
		return nil, err
	}
	for _, shape := range shapes {
		// Burp searches for the expression. An inclusion keeps to the name as it is written.
		if strings.HasPrefix(shape, ".") {
			shape = anything + shape
		}
		if e == exclude {
			shape = searched(shape)
		}
		spelt, err := hostsOf(anchors.Replace(shape), e)
		if err != nil {
			return nil, err
		}
		if hosts = append(hosts, spelt...); len(hosts) > MaxRules || !x.spend(x.line, 256*len(spelt)) {
			return nil, errTooManyShapes
		}
	}
	return hosts, nil
}

// burpPorts lists the ports that the expression matches whole.
func (x expander) burpPorts(field string) (string, error) {
	if field == "" {
		return everyPort, nil
	}
	if known, ok := x.ports[field]; ok {
		return known, nil
	}
	var ports []uint16
	shapes, err := x.shapesOf(field)
	for _, shape := range shapes {
		port, notPlain := strconv.ParseUint(anchors.Replace(shape), 10, 16)
		if ports = append(ports, uint16(port)); notPlain != nil {
			err = notPlain
		}
	}
	if err != nil {
		ports = nil
		pattern, err := regexp.Compile("^(?:" + field + ")$")
		if err != nil || len(field) > 128 {
			return "", errors.New("its port is not a regular expression of at most 128 characters")
		}
		if !x.spend(x.line, len(field)<<20) {
			return "", errTooManyShapes
		}
		for port := 1; port < 1<<16; port++ {
			if pattern.MatchString(strconv.Itoa(port)) {
				ports = append(ports, uint16(port))
			}
		}
	}
	x.ports[field] = ":" + scope.PortsOf(ports...).String()
	return x.ports[field], nil
}

func (x expander) burpPaths(field string, e effect) (paths []string, _ error) {
	shapes, err := x.shapesOf(field)
	if err != nil {
		return nil, err
	}
	for _, shape := range shapes {
		if e == include && strings.HasPrefix(shape, "/") {
			shape = begin + shape
		}
		path, err := pathOf(searched(shape), e)
		if err != nil {
			return nil, err
		}
		paths = append(paths, path)
	}
	return paths, nil
}

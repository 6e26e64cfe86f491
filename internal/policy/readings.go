package policy

import (
	"slices"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// readings are the values that a server may take each of a Rule's variables to have. One with none
// could be anything.
type readings map[string][]any

func readingsOf(f Flow, paths []scope.Path, overrides []string) readings {
	headers := map[string][]string{}
	for _, field := range f.Request.Fields {
		name := strings.ToLower(field.Name)
		headers[name] = append(headers[name], field.Value)
	}
	joined := map[string]string{}
	for name, values := range headers {
		joined[name] = strings.Join(values, ", ")
	}
	_, query := f.Request.PathAndQuery()
	methods := []string{f.Request.Method, strings.ToUpper(f.Request.Method)}
	for _, method := range overrides {
		methods = append(methods, strings.ToUpper(strings.TrimSpace(method)))
	}
	r := readings{
		"method": distinct(methods), "scheme": {Subject{TLS: f.TLS}.Scheme()}, "host": distinct(f.hosts()), "port": {int64(f.Port)},
		"path": distinct(spellings(paths)), "query": {unescape(query)}, "headers": {joined}, "body": nil,
	}
	if (f.Whole || f.Request.Length == 0) && headers["content-encoding"] == nil {
		r["body"] = []any{string(f.Bytes)}
	}
	return r
}

// hosts returns the one name that a request is sure to be for, or else all that it could be for.
func (f Flow) hosts() (hosts []string) {
	claims := f.claims()
	if name := f.agreed(claims).name; name != "" {
		return []string{string(name)}
	}
	if f.Addr.IsValid() {
		hosts = append(hosts, f.Addr.String())
	}
	for _, name := range f.Names {
		hosts = append(hosts, string(name))
	}
	for _, c := range claims {
		if c.text != "" {
			return nil
		} else if c.name != "" {
			hosts = append(hosts, string(c.name))
		}
	}
	return hosts
}

func spellings(paths []scope.Path) (all []string) {
	for _, path := range paths {
		if !path.All(func(reading string) bool { all = append(all, reading); return true }) {
			return nil
		}
	}
	return all
}

func distinct(texts []string) (values []any) {
	slices.Sort(texts)
	for _, text := range slices.Compact(texts) {
		values = append(values, text)
	}
	return values
}

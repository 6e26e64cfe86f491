package routes

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// maxBases bounds the distinct base paths in one list of servers.
const maxBases = 64

// An api is an OpenAPI 3 or Swagger 2 document. Only what bears on a response is read, so a flaw
// elsewhere in it does no harm.
type api struct {
	*document
	builder *builder
	swagger bool
	made    map[*yaml.Node]value // By schema.
}

var (
	methods       = []string{"get", "put", "post", "delete", "options", "head", "patch", "trace", "query"}
	statusPattern = regexp.MustCompile(`^([1-5](\d\d|XX)|DEFAULT)$`)
	origin        = regexp.MustCompile(`^([^/]*:)?//[^/]*|^[^/]*\.[a-zA-Z][^/]*`)
)

func readOpenAPI(d *document) *builder {
	a := &api{document: d, builder: newBuilder(OpenAPI), swagger: d.get(d.root, "openapi") == nil, made: map[*yaml.Node]value{}}
	stated := cmp.Or(d.get(d.root, "openapi"), d.get(d.root, "swagger"))
	if major, _, _ := strings.Cut(stated.Value, "."); (a.swagger && major != "2") || (!a.swagger && major != "3") {
		d.Add(stated.Line, "the version %.40q is neither OpenAPI 3 nor Swagger 2", stated.Value)
		return nil
	}
	a.builder.list.Bases = a.bases(d.root)
	for path, item := range d.pairs(d.get(d.root, "paths")) {
		if !strings.HasPrefix(path.Value, "x-") && !d.Full() {
			a.readPath(path, item)
		}
	}
	if len(a.builder.list.GetRoutes()) == 0 && d.Err() == nil {
		d.Add(cmp.Or(d.get(d.root, "paths"), d.root).Line, "the document has no operations under \"paths\"")
	}
	return a.builder
}

// bases returns the paths of a node's servers, whatever their hosts.
func (a *api) bases(node *yaml.Node) (bases []string) {
	add := func(at *yaml.Node, path string) {
		if path = strings.Trim(strings.TrimPrefix(path, "."), "/"); path != "" {
			path = "/" + path
		}
		if _, err := parsePattern(cmp.Or(path, "/"), OpenAPI); err != nil {
			a.fail(at, "servers", err)
		} else if len(bases) == maxBases {
			a.fail(at, "servers", fmt.Errorf("they have more than %d base paths", maxBases))
		} else if !slices.Contains(bases, path) {
			bases = append(bases, path)
		}
	}
	if base := a.get(node, "basePath"); base != nil && a.swagger {
		add(base, base.Value)
	}
	for _, server := range a.items(node, "servers") {
		url := parameter.ReplaceAllStringFunc(a.text(server, "url"), func(name string) string {
			return cmp.Or(a.text(a.get(a.get(server, "variables"), strings.Trim(name, "{}")), "default"), name)
		})
		if strings.HasPrefix(url, "{") && !strings.Contains(url, "//") { // A variable with no default stands for the origin.
			url = "//" + url
		}
		add(server, origin.ReplaceAllString(strings.TrimSpace(url), ""))
	}
	return bases
}

func (a *api) readPath(key, item *yaml.Node) {
	// Some documents tell operations on one path apart by a fragment or a query.
	path, _, _ := strings.Cut(strings.ReplaceAll(key.Value, "#", "?"), "?")
	_, err := parsePattern(path, OpenAPI)
	if err == nil {
		item, err = a.resolve(item)
	}
	if err == nil && item.Kind != yaml.MappingNode && item.Tag != "!!null" {
		err = errors.New("a path must hold its operations")
	}
	if err != nil {
		a.fail(key, key.Value, err)
		return
	}
	shared := a.bases(item)
	for method, operation := range a.pairs(item) {
		if !slices.Contains(methods, strings.ToLower(method.Value)) {
			continue
		}
		route := &meshv1.VirtualRoute{Method: strings.ToUpper(method.Value), Path: path, Bases: a.bases(operation)}
		if route.Bases == nil {
			route.Bases = shared
		}
		if route.Responses, err = a.responses(operation); err == nil {
			err = a.builder.add(route)
		}
		if err != nil {
			a.fail(method, route.GetMethod()+" "+key.Value, err)
		}
	}
}

// responses puts the default first: the lowest 2xx, or else "default", or else the lowest.
func (a *api) responses(operation *yaml.Node) (all []*meshv1.VirtualResponse, err error) {
	if operation, err = a.resolve(operation); err != nil {
		return nil, err
	}
	if listed := cmp.Or(a.get(operation, "responses"), operation); listed.Kind != yaml.MappingNode {
		return nil, errorAt(listed, "an operation must hold \"responses\", by status")
	}
	for key, response := range a.pairs(a.get(operation, "responses")) {
		status := strings.ToUpper(strings.TrimSpace(key.Value))
		switch {
		case strings.HasPrefix(status, "X-"):
			continue
		case !statusPattern.MatchString(status):
			return nil, errorAt(key, "%.40q is not a status such as 200, 4XX or default", key.Value)
		case status[0] == '1':
			continue
		}
		forms, err := a.response(operation, response)
		if err != nil {
			return nil, err
		}
		for _, form := range forms {
			form.Status = strings.Replace(status, "DEFAULT", "default", 1)
			if err := a.spend(100 * (1 + len(form.GetHeaders()))); err != nil {
				return nil, err
			}
		}
		if all = append(all, forms...); len(all) > MaxRoutes {
			return nil, errTooMuch
		}
	}
	if len(all) == 0 {
		all = append(all, &meshv1.VirtualResponse{Status: "200"})
	}
	order := func(r *meshv1.VirtualResponse) string {
		if !isJSON(r.GetMediaType()) { // For a client that accepts anything.
			return strings.Replace(r.GetStatus(), "default", "2ZZ", 1) + "+"
		}
		return strings.Replace(r.GetStatus(), "default", "2ZZ", 1)
	}
	slices.SortStableFunc(all, func(x, y *meshv1.VirtualResponse) int { return strings.Compare(order(x), order(y)) })
	return all, nil
}

// An offer is a body of one media type, by its example or else by its schema.
type offer struct {
	mediaType, name string
	example, schema *yaml.Node
}

// response returns a form for each media type and example.
func (a *api) response(operation, response *yaml.Node) (forms []*meshv1.VirtualResponse, err error) {
	if response, err = a.resolve(response); err != nil {
		return nil, err
	}
	headers, err := a.headers(response)
	if err != nil {
		return nil, err
	}
	offers := a.swaggerOffers(operation, response)
	for mediaType, media := range a.pairs(a.get(response, "content")) {
		more, err := a.offers(mediaType.Value, media)
		if offers = append(offers, more...); err != nil {
			return nil, err
		}
	}
	for _, o := range offers {
		form := &meshv1.VirtualResponse{Headers: headers, MediaType: concrete(o.mediaType), Example: o.name}
		if _, err := header("Content-Type", form.GetMediaType()); err != nil {
			return nil, err
		}
		v, err := a.valueOf(o)
		if err != nil {
			return nil, err
		}
		body := encode(v, form.GetMediaType(), a.elementName(o.schema))
		if err := a.spend(len(body)); err != nil {
			return nil, err
		}
		form.Body, forms = a.builder.body(body), append(forms, form)
	}
	if forms == nil {
		forms = append(forms, &meshv1.VirtualResponse{Headers: headers})
	}
	return forms, nil
}

// offers reads a media type's or a header's description.
func (a *api) offers(mediaType string, media *yaml.Node) (offers []offer, err error) {
	schema := a.get(media, "schema")
	if example := a.get(media, "example"); example != nil {
		offers = append(offers, offer{mediaType, "", example, schema})
	}
	for name, example := range a.pairs(a.get(media, "examples")) {
		if example, err = a.resolve(example); err != nil {
			return nil, err
		}
		// One that has only an externalValue is not fetched.
		if given := cmp.Or(a.get(example, "value"), a.get(example, "dataValue")); given != nil {
			offers = append(offers, offer{mediaType, name.Value, given, schema})
		}
	}
	if offers == nil {
		offers = append(offers, offer{mediaType, "", nil, schema})
	}
	return offers, a.spend(100 * len(offers))
}

func (a *api) swaggerOffers(operation, response *yaml.Node) (offers []offer) {
	if !a.swagger {
		return nil
	}
	schema, examples := a.get(response, "schema"), a.get(response, "examples")
	for mediaType, example := range a.pairs(examples) {
		if strings.Contains(mediaType.Value, "/") {
			offers = append(offers, offer{mediaType.Value, "", example, schema})
		}
	}
	produces := a.items(operation, "produces")
	if produces == nil {
		produces = a.items(a.root, "produces")
	}
	if produces == nil && offers == nil {
		produces = []*yaml.Node{{Value: "application/json"}}
	}
	for _, mediaType := range produces {
		if schema != nil && a.get(examples, mediaType.Value) == nil {
			offers = append(offers, offer{mediaType.Value, "", nil, schema})
		}
	}
	return offers
}

func (a *api) valueOf(o offer) (v value, err error) {
	switch {
	case o.example != nil:
		a.within(bodySteps, func() { v, err = a.literal(o.example, 0) })
		return v, err
	case o.schema != nil:
		return a.sample(o.schema)
	case isJSON(concrete(o.mediaType)):
		return object{}, nil
	}
	return "", nil
}

func (a *api) headers(response *yaml.Node) (lines []string, err error) {
	for name, described := range a.pairs(a.get(response, "headers")) {
		// These would have to agree with the body.
		if lower := strings.ToLower(name.Value); lower == "content-type" || lower == "content-encoding" || slices.Contains(connectionHeaders, lower) {
			continue
		}
		if described, err = a.resolve(described); err != nil {
			return nil, err
		}
		offers, err := a.offers("text/plain", described)
		if err != nil {
			return nil, err
		}
		if a.swagger { // There a header is its own schema.
			offers[0].schema = described
		}
		v, err := a.valueOf(offers[0])
		if err != nil {
			return nil, err
		}
		text := plain(v)
		line, err := header(name.Value, strings.TrimSpace(text))
		if err != nil {
			return nil, errorAt(name, "%w", err)
		}
		if err := a.spend(len(line)); err != nil {
			return nil, err
		}
		if text != "" {
			lines = append(lines, line)
		}
	}
	return lines, nil
}

// elementName is what XML calls a schema's value.
func (a *api) elementName(schema *yaml.Node) string {
	resolved, _ := a.resolve(schema) // If it matters, the making of the value has failed too.
	return cmp.Or(a.text(a.get(schema, "xml"), "name"), a.text(a.get(resolved, "xml"), "name"), a.refName(schema), "response")
}

func (a *api) refName(schema *yaml.Node) string {
	ref := a.text(schema, "$ref")
	return ref[strings.LastIndexByte(ref, '/')+1:]
}

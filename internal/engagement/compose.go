package engagement

import (
	"cmp"
	"maps"
	"path"
	"slices"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/compose"
	"github.com/firebreak-dev/firebreak/internal/mistakes"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// readCompose returns the replicas of the Compose file, if there is one.
func (r *reader) readCompose(node *yaml.Node, e *firebreakv1.Engagement) (all []declared) {
	if node == nil {
		return nil
	}
	fields := map[string]*yaml.Node{"file": node} // A word alone is its file.
	if node.Kind != yaml.ScalarNode {
		fields = r.mapping(node, "compose", keys{known: []string{"file", "domain", "profiles", "env_file", "skip", "ignore", "writable_mounts", "services"}})
		if !r.require(node, fields, "compose: ", "file") {
			return nil
		}
	}
	changes := r.changes(fields["services"])
	project := r.translate(fields, changes)
	if project == nil {
		return nil
	}
	named := r.list(fields["skip"], "compose.skip")
	for _, c := range changes {
		named = append(named, c.service)
	}
	for _, name := range named {
		if !slices.Contains(project.Names, name.Value) {
			r.fail(name, "compose: the file has no service named %.80q", name.Value)
		}
	}
	if len(project.Services) > MaxReplicas {
		r.fail(node, "compose: %d services run, and the limit is %d; leave some out with compose.skip", len(project.Services), MaxReplicas)
		return nil
	}
	for _, s := range project.Services {
		r.adopt(s.Replica, r.text(fields["file"], "compose.file"))
		var changed map[string]*yaml.Node
		if i := slices.IndexFunc(changes, func(c change) bool { return c.service.Value == s.Name }); i >= 0 {
			changed = changes[i].fields
		}
		if d, ok := r.composed(s, changed); ok {
			all = append(all, d)
		}
	}
	e.Notices = append(e.Notices, project.Notices...)
	if !slices.ContainsFunc(all, func(d declared) bool { return len(d.spec.GetPorts()) > 0 }) {
		e.Notices = append(e.Notices, "no service of the Compose file publishes a port, so sandboxes reach none; add ports under compose.services")
	}
	return all
}

// composed reads one service. What the engagement file has changed replaces its keys, but adds to its
// aliases, files and variables.
func (r *reader) composed(s compose.Service, changed map[string]*yaml.Node) (declared, bool) {
	fields := r.mapping(s.Replica, s.Name, keys{known: replicaKeys})
	mounts := len(fields["files"].Content)
	if r.boolean(changed["job"], s.Name+".job") {
		delete(fields, "ready")
	}
	for _, key := range slices.Sorted(maps.Keys(changed)) {
		switch key {
		case "env":
		case "aliases", "files":
			fields[key].Content = append(fields[key].Content, r.items(changed[key], s.Name+"."+key)...)
		default:
			fields[key] = changed[key]
		}
	}
	d, ok := r.replica(s.Replica, fields, s.Name)
	if !ok {
		return d, false
	}
	maps.Copy(d.spec.GetEnv(), r.pairs(changed["env"], s.Name+".env", maxVariables))
	for i := range min(mounts, len(d.recipe.Files)) {
		d.recipe.Files[i].Replace = d.recipe.Image != "" // Files can only be laid over a template.
	}
	d.recipe.ImageCheck = s.ImageCheck && changed["ready"] == nil && !d.spec.GetJob() && d.recipe.Image != ""
	if check := r.checks[d.spec.GetName()]; d.recipe.ImageCheck && len(check.GetWords()) > 0 {
		d.spec.Ready.Probe = &firebreakv1.ReadinessCheck_Command{Command: check}
	}
	return d, true
}

// translate returns nil after recording why.
func (r *reader) translate(fields map[string]*yaml.Node, changes []change) *compose.Project {
	words := func(key string) (all []string) {
		for _, item := range r.items(fields[key], "compose."+key) {
			all = append(all, r.text(item, "compose."+key))
		}
		return all
	}
	options := compose.Options{
		Filename: r.text(fields["file"], "compose.file"), Domain: cmp.Or(r.text(fields["domain"], "compose.domain"), "replica.test"),
		Profiles: words("profiles"), Skip: words("skip"), Ignore: words("ignore"), Load: r.loadText,
		CopyWritable: r.oneOf(fields["writable_mounts"], "compose.writable_mounts", "refuse", "copy") == "copy",
	}
	for _, c := range changes {
		if cmp.Or(c.fields["image"], c.fields["template"]) != nil {
			options.Supplied = append(options.Supplied, c.service.Value)
		}
	}
	if _, err := scope.ParseName(options.Domain); err != nil {
		r.fail(fields["domain"], "compose.domain: %v", err)
		return nil
	}
	text, err := r.loadText(options.Filename)
	if err != nil {
		r.fail(fields["file"], "compose: %v", err)
		return nil
	}
	envFile := r.text(fields["env_file"], "compose.env_file")
	if options.Lookup, err = r.variables(cmp.Or(envFile, path.Join(path.Dir(options.Filename), ".env")), envFile != ""); err != nil {
		r.fail(cmp.Or(fields["env_file"], fields["file"]), "compose: %v", err)
		return nil
	}
	other := &reader{List: mistakes.List{Filename: options.Filename}}
	root := other.document(text)
	if root == nil {
		r.AddError(other.Err())
		return nil
	}
	project, err := compose.Translate(root, options)
	if err != nil {
		r.AddError(err)
		return nil
	}
	return project
}

func (r *reader) loadText(name string) (string, error) {
	data, err := r.load(name)
	if err != nil {
		return "", err
	}
	return Decode(name, data)
}

// adopt has mistakes in a tree name another file.
func (r *reader) adopt(node *yaml.Node, filename string) {
	if r.origins == nil {
		r.origins = map[*yaml.Node]string{}
	}
	r.origins[node] = filename
	for _, child := range node.Content {
		r.adopt(child, filename)
	}
}

// A change is what the engagement file says of one Compose service.
type change struct {
	service *yaml.Node
	fields  map[string]*yaml.Node
}

func (r *reader) changes(node *yaml.Node) (all []change) {
	if node == nil {
		return nil
	}
	if node.Kind != yaml.MappingNode || len(node.Content) > 2*maxItems {
		r.fail(node, "compose.services must hold the names of at most %d services, each with keys of a replica", maxItems)
		return nil
	}
	for pair := range slices.Chunk(node.Content, 2) {
		if slices.ContainsFunc(all, func(c change) bool { return c.service.Value == pair[0].Value }) {
			r.fail(pair[0], "compose.services: %.80q is listed twice", pair[0].Value)
		}
		known := slices.DeleteFunc(slices.Clone(replicaKeys), func(key string) bool { return key == "name" })
		all = append(all, change{pair[0], r.mapping(resolve(pair[1]), "compose.services."+pair[0].Value, keys{known: known})})
	}
	return all
}

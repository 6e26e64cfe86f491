package engagement

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/durationpb"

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
		fields = r.mapping(node, "compose", []string{"file", "domain", "profiles", "env_file", "skip", "ignore", "writable_mounts", "outside", "services"})
		if !r.require(node, fields, "compose: ", "file") {
			return nil
		}
	}
	changes := r.changes(fields["services"])
	filename := r.text(fields["file"], "compose.file")
	fence := r.fence(append(r.words(fields["outside"], "compose.outside"), path.Dir(filename)))
	project := r.translate(fields, changes, fence)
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
		r.adopt(s.Replica, filename)
		var changed map[string]*yaml.Node
		if i := slices.IndexFunc(changes, func(c change) bool { return c.service.Value == s.Name }); i >= 0 {
			changed = changes[i].fields
		}
		if d, ok := r.composed(s, changed, fence); ok {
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
func (r *reader) composed(s compose.Service, changed map[string]*yaml.Node, fence fence) (declared, bool) {
	fields := r.mapping(s.Replica, s.Name, replicaKeys)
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
	hides := d.recipe.Image != "" // Files can only be laid over a template.
	for i, file := range d.recipe.Files[:min(mounts, len(d.recipe.Files))] {
		d.recipe.Files[i].Replace = hides
		if err := fence.admit(file.From); err != nil {
			r.failAt(file.Place, "%v", err)
		}
	}
	if changed["image"] == nil {
		if err := fence.admitImage(d.recipe.Image); err != nil {
			r.failAt(d.recipe.Place, "image: %v", err)
		}
	}
	var directories []Copy
	for _, dir := range s.Directories {
		made := Copy{To: dir.Path, Directory: 0o755}
		if dir.Tmpfs {
			made.Directory, made.Replace = 0o1777, hides
		}
		directories = append(directories, made)
	}
	d.recipe.Files = append(directories, d.recipe.Files...)
	d.composed = true
	d.recipe.ImageCheck = s.ImageCheck && changed["ready"] == nil && !d.spec.GetJob() && d.recipe.Image != ""
	if check, ready := r.checks[d.spec.GetName()], d.spec.GetReady(); d.recipe.ImageCheck && len(check.GetCommand().GetWords()) > 0 {
		ready.Probe = check.GetProbe()
		ready.Timeout, ready.Deadline = longer(ready.GetTimeout(), check.GetTimeout()), longer(ready.GetDeadline(), check.GetDeadline())
	}
	return d, true
}

// longer keeps to what a file could say.
func longer(own, other *durationpb.Duration) *durationpb.Duration {
	if other.AsDuration() <= own.AsDuration() {
		return own
	}
	return durationpb.New(min(other.AsDuration(), 24*time.Hour))
}

func (r *reader) words(node *yaml.Node, path string) (all []string) {
	for _, item := range r.items(node, path) {
		if word := r.text(item, path); word != "" {
			all = append(all, word)
		}
	}
	return all
}

// translate returns nil after recording why.
func (r *reader) translate(fields map[string]*yaml.Node, changes []change, fence fence) *compose.Project {
	words := func(key string) []string { return r.words(fields[key], "compose."+key) }
	load := func(name string) (string, error) {
		if err := fence.admit(name); err != nil {
			return "", err
		}
		return r.loadText(name)
	}
	options := compose.Options{
		Filename: r.text(fields["file"], "compose.file"), Domain: cmp.Or(r.text(fields["domain"], "compose.domain"), "replica.test"),
		Profiles: words("profiles"), Skip: words("skip"), Ignore: words("ignore"), Load: load,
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
	dir, named := path.Dir(options.Filename), r.text(fields["env_file"], "compose.env_file")
	envFile := cmp.Or(named, path.Join(dir, ".env"))
	if inDirectory(dir, envFile) { // Any other is the engagement file's own choice.
		err = fence.admit(envFile)
	}
	if err == nil {
		options.Lookup, err = r.variables(envFile, named != "")
	}
	if err != nil {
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
	// The file may ask for a secret. Those of the environment stand apart, so that no number of others hides one.
	note := func(from string, names []string) {
		if len(names) > 0 {
			project.Notices = append(project.Notices, fmt.Sprintf("%s takes these variables from %s: %s", options.Filename, from, strings.Join(names, ", ")))
		}
	}
	environment := slices.Sorted(slices.Values(r.environment))
	note(envFile, slices.DeleteFunc(project.Variables, func(name string) bool {
		_, found := slices.BinarySearch(environment, name)
		return found
	}))
	note("the client's environment", environment)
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
		all = append(all, change{pair[0], r.mapping(resolve(pair[1]), "compose.services."+pair[0].Value, known)})
	}
	return all
}

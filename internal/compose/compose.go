// Package compose translates a Compose file's services into the items of an engagement file's replicas.
// It names each key that it cannot honour, with its line. The server runs it on what clients send, so it
// opens no file, reads no environment, and bounds what aliases and variables can expand to.
package compose

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/firebreak-dev/firebreak/internal/mistakes"
)

// maxServices bounds those in a file, whether they run or not.
const maxServices = 256

// A Lookup returns a variable's value, and whether it is set.
type Lookup func(name string) (string, bool)

// Options say how a file is read.
type Options struct {
	// Filename names it in errors. The paths in it start from its directory.
	Filename string
	// Domain follows a service's name in its replica's.
	Domain   string
	Profiles []string
	// Skip has services to leave out, and Ignore has keys of services to leave out.
	Skip, Ignore []string
	// Supplied has the services that get their image from elsewhere.
	Supplied []string
	// CopyWritable takes a writable bind mount for a read-only one.
	CopyWritable bool
	Lookup       Lookup
	// Load returns the text of an env_file, or an error that wraps fs.ErrNotExist.
	Load func(name string) (string, error)
}

// A Project is a file's meaning.
type Project struct {
	Services []Service
	// Names has every service's, whether it runs or not.
	Names []string
	// Variables has the names to which Lookup gave a value, sorted.
	Variables []string
	Notices   []string
}

// A Service is one that runs.
type Service struct {
	Name string
	// Replica is a mapping in the engagement file's terms. Its nodes have the Compose file's lines.
	Replica *yaml.Node
	// ImageCheck is set if the image's own health check, if it has one, comes before Replica's.
	ImageCheck bool
	// Directories has each before those within it.
	Directories []Directory
}

// A translator collects one file's mistakes and notices.
type translator struct {
	Options
	mistakes mistakes.List
	notices  []notice
	spent    int
	// These hold what the file's top-level keys define, by key and name.
	defined map[string]fields
	// users has the first service to mount each named volume.
	users map[string]string
}

// A service is one that is being translated.
type service struct {
	field
	fields   fields
	replica  *yaml.Node
	aliases  []*yaml.Node
	networks []string
	depends  []*yaml.Node
	job      bool

	directories []Directory
}

// Translate reads a file's one document. The error names each mistake as FILENAME:LINE.
func Translate(root *yaml.Node, options Options) (*Project, error) {
	t := &translator{Options: options, mistakes: mistakes.List{Filename: options.Filename}, defined: map[string]fields{}, users: map[string]string{}}
	used := map[string]bool{}
	t.Lookup = func(name string) (string, bool) {
		value, ok := options.Lookup(name)
		if ok {
			used[name] = true
		}
		return value, ok
	}
	top := t.fields(root, "the file")
	t.review(top, "", topKeys)
	for _, key := range []string{"services", "networks", "volumes", "configs", "secrets"} {
		t.defined[key] = t.fields(top.get(key), key)
	}
	all := t.defined["services"]
	if len(all) > maxServices {
		t.fail(top.get("services"), "there are %d services, and the limit is %d", len(all), maxServices)
		return nil, t.mistakes.Err()
	}
	project := &Project{}
	var running []*service
	for _, f := range all {
		s := &service{field: f, fields: t.fields(f.value, "services."+f.name), replica: mapping(f.key)}
		if project.Names = append(project.Names, f.name); t.runs(s) {
			running = append(running, s)
		}
	}
	if len(running) == 0 && t.mistakes.Err() == nil {
		t.fail(root, "no service runs: the file has none under \"services\", or each is skipped or in another profile")
	}
	for _, s := range running {
		t.translate(s)
	}
	t.link(running)
	for _, s := range running {
		project.Services = append(project.Services, Service{Name: s.name, Replica: s.replica, ImageCheck: t.readiness(s), Directories: s.directories})
	}
	for _, n := range t.notices {
		project.Notices = append(project.Notices, n.spell(t.Filename))
	}
	project.Variables = slices.Sorted(maps.Keys(used))
	return project, t.mistakes.Err()
}

func (t *translator) runs(s *service) bool {
	if slices.Contains(t.Skip, s.name) {
		return false
	}
	profiles := t.texts(s.fields.get("profiles"), "profiles")
	if len(profiles) > 0 && !slices.ContainsFunc(profiles, func(p *yaml.Node) bool { return slices.Contains(t.Profiles, p.Value) }) {
		t.note(s.key, "%.80s does not run, since compose.profiles has none of its profiles", s.name)
		return false
	}
	for _, count := range []*yaml.Node{s.fields.get("scale"), t.fields(s.fields.get("deploy"), "deploy").get("replicas")} {
		switch t.text(count, "scale") {
		case "", "1":
		case "0":
			t.note(count, "%.80s does not run, since it is scaled to 0", s.name)
			return false
		default:
			t.note(count, "a service runs once, whatever its scale")
		}
	}
	return true
}

func (t *translator) translate(s *service) {
	s.fields = slices.DeleteFunc(s.fields, func(f field) bool {
		ignored := slices.Contains(t.Ignore, f.name)
		if ignored {
			t.note(f.key, "%s is left out, as compose.ignore says", f.name)
		}
		return ignored
	})
	t.review(s.fields, "", serviceKeys)
	set(s.replica, "name", scalar(s.key, t.nameOf(s.name)))
	t.image(s)
	for _, key := range [][2]string{{"user", "user"}, {"working_dir", "workdir"}} {
		if node := s.fields.get(key[0]); t.text(node, key[0]) != "" {
			set(s.replica, key[1], t.scalar(node, key[0]))
		}
	}
	for _, key := range []string{"entrypoint", "command"} {
		if node := s.fields.get(key); node != nil && node.Kind == yaml.ScalarNode {
			set(s.replica, key, t.scalar(node, key))
		} else if node != nil {
			set(s.replica, key, sequence(node, t.texts(node, key)...))
		}
	}
	t.environment(s)
	t.sizes(s)
	t.mounts(s)
	t.network(s)
}

func (t *translator) image(s *service) {
	image, build := s.fields.get("image"), s.fields.find("build")
	switch {
	case slices.Contains(t.Supplied, s.name):
	case t.text(image, "image") != "":
		if set(s.replica, "image", t.scalar(image, "image")); build != nil {
			t.note(build.key, "build is left out: the service's image is pulled")
		}
	case build != nil:
		t.fail(build.key, "build cannot be honoured, since Firebreak runs no Dockerfile; build the image first, and name it in image or in compose.services.%.80s.image", s.name)
	default:
		t.fail(s.key, "%.80s has no image", s.name)
	}
	if node := s.fields.get("platform"); node != nil && !strings.HasPrefix(t.text(node, "platform"), "linux") {
		t.fail(node, "platform: only Linux images run")
	} else if node != nil {
		t.note(node, "platform is left out: the image is pulled for the hosts' processor")
	}
}

func (t *translator) nameOf(service string) string { return service + "." + t.Domain }

// beside returns a path in the file as the engagement file would have it.
func (t *translator) beside(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(path.Dir(t.Filename), name)
}

func (t *translator) fail(node *yaml.Node, format string, args ...any) {
	t.mistakes.Add(node.Line, format, args...)
}

// A notice says once what holds for several lines.
type notice struct {
	text  string
	lines []int
}

// maxNotices is above the number of keys that there are, so that only variables and names can reach it.
const maxNotices = 256

func (t *translator) note(node *yaml.Node, format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	i := slices.IndexFunc(t.notices, func(n notice) bool { return n.text == text })
	switch {
	case i < 0 && len(t.notices) == maxNotices:
		t.mistakes.Fatal(node.Line, "more than %d things in the file cannot be honoured, such as this: %s", maxNotices, text)
	case i < 0:
		t.notices = append(t.notices, notice{text, []int{node.Line}})
	case len(t.notices[i].lines) < maxServices && !slices.Contains(t.notices[i].lines, node.Line):
		t.notices[i].lines = append(t.notices[i].lines, node.Line)
	}
}

func (n notice) spell(filename string) string {
	slices.Sort(n.lines)
	return fmt.Sprintf("%s:%s: %s", filename, strings.ReplaceAll(strings.Trim(fmt.Sprint(n.lines), "[]"), " ", ","), n.text)
}

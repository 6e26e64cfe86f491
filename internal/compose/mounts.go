package compose

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

var (
	mountKeys = keys{
		honoured: []string{"type", "source", "target", "read_only"},
		harmless: map[string]string{noMeaning: "consistency bind volume tmpfs"},
		fatal:    map[string]string{"only files of the client's are copied": "image"},
	}
	volumeKeys = keys{
		honoured: []string{"name"},
		harmless: map[string]string{noMeaning: "labels driver"},
		fatal:    map[string]string{"its data are not here; mount a copy of them read-only": "external driver_opts"},
	}
	grantKeys = keys{
		honoured: []string{"source", "target"},
		harmless: map[string]string{"the copy is root's, with the mode that it has here": "uid gid mode"},
	}
	configKeys = keys{
		honoured: []string{"name", "file", "content", "environment"},
		harmless: map[string]string{noMeaning: "labels"},
		fatal:    map[string]string{"its contents are not here; give it a file": "external driver driver_opts template_driver"},
	}
	windowsPath = regexp.MustCompile(`^([A-Za-z]:[\\/].*:|\.*\\)`)
)

// A Directory is the target of a volume or a tmpfs, which an engine would make.
type Directory struct {
	Path  string
	Tmpfs bool
}

// mounts turns bind mounts, configs and secrets into copied files. A volume is just a directory on the replica's disk.
func (t *translator) mounts(s *service) {
	files := sequence(s.key)
	directory := func(at *yaml.Node, target string, tmpfs bool) {
		if s.directories = append(s.directories, Directory{path.Clean(target), tmpfs}); tmpfs {
			t.note(at, "a tmpfs is a directory on the replica's disk, and its options are left out")
		}
	}
	for _, item := range t.texts(s.fields.get("tmpfs"), "tmpfs") {
		if target, _, _ := strings.Cut(item.Value, ":"); path.IsAbs(target) {
			directory(item, target, true)
		} else {
			t.fail(item, "tmpfs: %.80q must be a path that starts with \"/\"", target)
		}
	}
	for _, item := range t.list(s.fields.get("volumes"), "volumes") {
		switch m := t.mount(item); {
		case m.kind == "":
		case !path.IsAbs(m.target):
			t.fail(item, "volumes: %.80q must be a path that starts with \"/\"", m.target)
		case m.kind == "tmpfs":
			directory(item, m.target, true)
		case m.kind == "volume":
			if directory(item, m.target, false); m.source != "" {
				t.volume(s, item, m.source)
			}
		case m.kind != "bind":
			t.fail(item, "volumes.type: %.80q is not volume, tmpfs or bind", m.kind)
		case m.source == "":
			t.fail(item, "volumes: a bind mount needs a source")
		case !m.readOnly && !t.CopyWritable:
			t.fail(item, "a writable bind mount cannot be honoured, since %.80s is copied and nothing is written back; add :ro, or set compose.writable_mounts to copy", m.source)
		default:
			if !m.readOnly {
				t.note(item, "a writable bind mount is copied, and nothing is written back; the copy is root's, so another user may be unable to write to it")
			}
			files.Content = append(files.Content, copied(item, "from", t.local(item, m.source), m.target))
		}
	}
	for _, kind := range [][2]string{{"configs", "/"}, {"secrets", "/run/secrets"}} {
		for _, item := range t.list(s.fields.get(kind[0]), kind[0]) {
			if file := t.granted(item, kind[0], kind[1]); file != nil {
				files.Content = append(files.Content, file)
			}
		}
	}
	// One that lies within another goes on top of it.
	slices.SortStableFunc(files.Content, func(a, b *yaml.Node) int { return len(a.Content[1].Value) - len(b.Content[1].Value) })
	slices.SortStableFunc(s.directories, func(a, b Directory) int { return len(a.Path) - len(b.Path) })
	set(s.replica, "files", files)
}

func copied(at *yaml.Node, key, value, to string) *yaml.Node {
	file := mapping(at)
	set(file, "to", scalar(at, path.Clean(to)))
	set(file, key, scalar(at, value))
	return file
}

type mount struct {
	kind, source, target string
	readOnly             bool
}

// mount returns one with no kind after a mistake.
func (t *translator) mount(item *yaml.Node) mount {
	if item.Kind == yaml.MappingNode {
		long := t.fields(item, "volumes")
		t.review(long, "volumes.", mountKeys)
		text := func(key string) string { return t.text(long.get(key), "volumes."+key) }
		return mount{cmp.Or(text("type"), "volume"), text("source"), text("target"), t.boolean(long.get("read_only"), "volumes.read_only")}
	}
	text := t.text(item, "volumes")
	parts := strings.Split(text, ":")
	switch {
	case len(parts) > 3 || windowsPath.MatchString(text):
		t.fail(item, "volumes: %.80q is not SOURCE:TARGET or SOURCE:TARGET:ro, with paths as Linux writes them", text)
		return mount{}
	case len(parts) == 1:
		return mount{kind: "volume", target: text}
	}
	m := mount{"volume", parts[0], parts[1], len(parts) == 3 && slices.Contains(strings.Split(parts[2], ","), "ro")}
	if strings.IndexAny(m.source, "./~") == 0 {
		m.kind = "bind"
	}
	return m
}

func (t *translator) volume(s *service, item *yaml.Node, name string) {
	volume := t.defined["volumes"].find(name)
	switch user := t.users[name]; {
	case volume == nil:
		t.fail(item, "volumes: %.80q is not among the file's volumes; a path starts with \"./\" or \"/\"", name)
	case user == "":
		t.users[name] = s.name
		t.review(t.fields(volume.value, "volumes."+name), "volumes.", volumeKeys)
	case user != s.name:
		t.fail(item, "the shared volume %.80s cannot be honoured: %.80s has it too, and replicas share no disk", name, user)
	}
}

// granted returns the file of one of a service's configs or secrets.
func (t *translator) granted(item *yaml.Node, kind, directory string) *yaml.Node {
	var name, target string
	if item.Kind == yaml.MappingNode {
		long := t.fields(item, kind)
		t.review(long, kind+".", grantKeys)
		name, target = t.text(long.get("source"), kind), t.text(long.get("target"), kind)
	} else {
		name = t.text(item, kind)
	}
	defined := t.defined[kind].find(name)
	if defined == nil {
		t.fail(item, "%s: %.80q is not among the file's %[1]s", kind, name)
		return nil
	}
	if target = cmp.Or(target, name); !path.IsAbs(target) {
		target = path.Join(directory, target)
	}
	if kind == "secrets" {
		t.note(item, "a secret is copied into the replica, where a test may find it; use one that is for testing alone")
	}
	source := t.fields(defined.value, kind+"."+name)
	t.review(source, kind+".", configKeys)
	switch file, content, variable := source.get("file"), source.get("content"), source.get("environment"); {
	case file != nil:
		return copied(file, "from", t.local(file, t.text(file, kind+".file")), target)
	case content != nil:
		return copied(content, "content", t.text(content, kind+".content"), target)
	case variable != nil:
		value, ok := t.Lookup(t.text(variable, kind+".environment"))
		if !ok {
			t.fail(variable, "%s: the variable %.80s is not set", kind, variable.Value)
		}
		return copied(variable, "content", value, target)
	case source.find("external") == nil:
		t.fail(defined.key, "%s: %.80s has no file, content or environment", kind, name)
	}
	return nil
}

// local is beside, for a path that Compose would expand.
func (t *translator) local(at *yaml.Node, name string) string {
	if strings.HasPrefix(name, "~") {
		t.fail(at, "%.80q: \"~\" is not expanded; write ${HOME}", name)
	}
	return t.beside(name)
}

package engagement

import (
	"cmp"
	"path"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A Recipe says where a replica's template comes from.
type Recipe struct {
	Replica string
	// Place is FILENAME:LINE.
	Place string
	// One of these two is set.
	Template, Image string
	Files           []Copy
	// Those at 0 are not stated.
	CPUs, MemoryMiB, DiskMiB uint32
	// ImageCheck is set if the image's health check, if it has one, belongs in EngagementFile.image_checks.
	ImageCheck bool
}

// A Copy puts a file or a directory of the client's into a replica's template.
type Copy struct {
	// From starts from the engagement file's directory, unless it is absolute. Without it, the file has Content.
	From, Content, To string
	// Directory, unless it is 0, is the mode of one to make at To if there is none. Nothing is copied.
	Directory int64
	// Replace has a directory hide what the image has there, as a mount does.
	Replace bool
	Place   string
}

// Built reports whether the client must build the template, and name it in EngagementFile.templates.
func (c Recipe) Built() bool {
	return c.Image != "" || len(c.Files) > 0 || c.CPUs+c.MemoryMiB+c.DiskMiB > 0
}

// settle completes a replica's recipe, and sets its template if that is known by now.
func (r *reader) settle(d *declared) {
	if dir := d.spec.GetDirectory(); dir != "" && (d.composed || d.recipe.Built()) { // As an engine would.
		d.recipe.Files = append(d.recipe.Files, Copy{To: path.Clean(dir), Directory: 0o755})
	}
	if d.spec.Template = d.recipe.Template; d.recipe.Built() {
		d.spec.Template = r.built[d.spec.GetName()]
	}
}

func (r *reader) recipe(node *yaml.Node, fields map[string]*yaml.Node, key string, spec *firebreakv1.ReplicaSpec) Recipe {
	c := Recipe{
		Replica: spec.GetName(), Place: r.place(cmp.Or(fields["template"], fields["image"], node)),
		Template: r.text(fields["template"], key+".template"), Image: r.text(fields["image"], key+".image"),
		MemoryMiB: r.mebibytes(fields["memory"], key+".memory", 192, 256<<10), DiskMiB: r.mebibytes(fields["disk"], key+".disk", 32, 1<<20),
	}
	if (c.Template == "") == (c.Image == "") {
		r.fail(node, "%s: %s needs either a template or an image", key, spec.GetName())
	} else if c.Template != "" && !namePattern.MatchString(c.Template) {
		r.fail(fields["template"], "%s.template: %.80q is not a template's name; for a container image, write image", key, c.Template)
	}
	if cpus := fields["cpus"]; cpus != nil {
		n, err := strconv.ParseUint(r.text(cpus, key+".cpus"), 10, 32)
		if c.CPUs = uint32(n); err != nil || n < 1 || n > 32 {
			r.fail(cpus, "%s.cpus must be a whole number from 1 to 32", key)
		}
	}
	for _, item := range r.items(fields["files"], key+".files") {
		fields := r.mapping(item, key+".files", []string{"from", "content", "to"})
		if !r.require(item, fields, key+".files: ", "to") {
			continue
		}
		file := Copy{From: r.text(fields["from"], key+".files.from"), To: r.guestPath(fields["to"], key+".files.to"), Place: r.place(item)}
		if content := fields["content"]; (content == nil) == (file.From == "") {
			r.fail(item, "%s.files: each needs either from, a path, or content", key)
		} else if content != nil && strings.HasSuffix(file.To, "/") {
			r.fail(item, "%s.files: with content, to must name a file, and not end with a slash", key)
		} else if content != nil {
			file.Content = r.verbatim(content, key+".files.content")
		}
		c.Files = append(c.Files, file)
	}
	return c
}

// mebibytes returns 0 if there is no size.
func (r *reader) mebibytes(node *yaml.Node, key string, least, most uint64) uint32 {
	mib := (r.size(node, key) + 1<<20 - 1) >> 20
	if mib != 0 && (mib < least || mib > most) {
		r.fail(node, "%s must be from %dMiB to %dGiB", key, least, most>>10)
	}
	return uint32(mib)
}

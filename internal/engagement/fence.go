package engagement

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
)

// A Locator returns the absolute path, with no link in it, of what an engagement file names. Its error wraps
// fs.ErrNotExist only if opening that name would fail too.
type Locator func(name string) (string, error)

// A fence keeps a Compose file, which may be somebody else's work, from the client's other files.
type fence struct {
	sources
	// roots are the Compose file's directory, and what the engagement file adds.
	roots []string
}

func (r *reader) fence(names []string) fence {
	f := fence{sources: r.sources}
	if r.locate == nil {
		return f
	}
	for _, name := range names {
		if root, err := r.locate(name); err == nil {
			f.roots = append(f.roots, root)
		}
	}
	return f
}

func inDirectory(dir, name string) bool {
	relative, err := filepath.Rel(dir, name)
	return err == nil && filepath.IsLocal(relative)
}

// admit refuses a path that leads out, as it is written or through a link. One to nothing gives nothing away.
func (f fence) admit(name string) error {
	if f.locate == nil || name == "" {
		return nil
	}
	found, err := f.locate(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err == nil {
		for _, root := range f.roots {
			if inDirectory(root, found) {
				return nil
			}
		}
		err = fmt.Errorf("%.200q leads to %.200q, outside the Compose file's directory; if a replica may have that, list it in compose.outside", name, found)
	}
	f.refused()
	return err
}

// admitImage judges each path that oci:PATH:TAG or archive:PATH:TAG may mean, since both parts may hold colons.
func (f fence) admitImage(image string) error {
	kind, rest, _ := strings.Cut(image, ":")
	if kind != "oci" && kind != "archive" {
		return nil
	}
	for i, c := range rest {
		if c == ':' {
			if err := f.admit(rest[:i]); err != nil {
				return err
			}
		}
	}
	return f.admit(rest)
}

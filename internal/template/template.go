// Package template defines the template that every tenant has, and how an image's programs are run.
package template

import (
	"regexp"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// BaseName names the built-in template, and its image.
const BaseName = "base"

// Base returns the built-in template.
func Base() *firebreakv1.Template {
	return &firebreakv1.Template{Name: BaseName, Image: BaseName, Cpus: 1, MemoryMib: 512, DiskMib: 4096}
}

var recipeName = regexp.MustCompile(`^img-[0-9a-f]{32}$`)

// IsForReplicas reports whether a name is one that a client gives to what it builds for an engagement's
// replicas. Such a template has a target's files and secrets, so no agent sees it, and it goes with
// the last engagement that names it.
func IsForReplicas(name string) bool { return recipeName.MatchString(name) }

// MountPoints are the directories that every built image has. The last is the agent's own, and tells
// it to leave the image its /run, as a container has.
var MountPoints = []string{"/dev", "/proc", "/sys", "/run/firebreak"}

// Package template defines the template that every tenant has, and how an image's programs are run.
package template

import firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"

// BaseName names the built-in template, and its image.
const BaseName = "base"

// Base returns the built-in template.
func Base() *firebreakv1.Template {
	return &firebreakv1.Template{Name: BaseName, Image: BaseName, Cpus: 1, MemoryMib: 512, DiskMib: 4096}
}

// MountPoints are the directories that every built image has. The last is the agent's own, and tells
// it to leave the image its /run, as a container has.
var MountPoints = []string{"/dev", "/proc", "/sys", "/etc", "/run/firebreak"}

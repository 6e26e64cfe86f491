// Package install finds what was installed with the program, relative to its executable.
package install

import (
	"os"
	"path/filepath"
)

// A Prefix is a directory that holds bin, share and libexec.
type Prefix string

// Find returns the prefix that the running program is in.
func Find() (Prefix, error) {
	executable, err := os.Executable()
	return Prefix(filepath.Dir(filepath.Dir(executable))), err
}

// Program is the firebreak executable.
func (p Prefix) Program() string { return filepath.Join(string(p), "bin", "firebreak") }

// Image is the directory of a guest image.
func (p Prefix) Image(name string) string {
	return filepath.Join(string(p), "share", "firebreak", "images", name)
}

// LabImage is the OCI layout of one of the lab's container images: shop, nginx or postgres.
func (p Prefix) LabImage(name string) string {
	return filepath.Join(string(p), "share", "firebreak", "lab", name)
}

// Helpers is where set-up puts Firecracker.
func (p Prefix) Helpers() string { return filepath.Join(string(p), "libexec", "firebreak") }

// Package fault names the points at which tests stop a service, to kill it or another there.
package fault

import (
	"os"
	"path/filepath"
	"time"
)

// Variable is the environment variable that turns the points on. Without it they do nothing.
const Variable = "FIREBREAK_FAULT_POINTS"

// A test arms a point by making the file Dir/NAME in the service's directory. The first call to
// reach the point renames that to Dir/NAME+Reached, and waits until it is removed.
const (
	Dir     = "faults"
	Reached = ".reached"
)

var enabled = os.Getenv(Variable) != ""

// Point marks a step after which a crash must leave nothing behind.
func Point(name string) {
	if !enabled {
		return
	}
	path := filepath.Join(Dir, name)
	if os.Rename(path, path+Reached) != nil {
		return
	}
	for deadline := time.Now().Add(5 * time.Minute); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if _, err := os.Stat(path + Reached); err != nil {
			return
		}
	}
}

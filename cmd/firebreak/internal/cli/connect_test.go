package cli

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// A command with a Config of its own would call the local dev, whatever the context.
func TestEveryCommandFindsItsClusterInOnePlace(t *testing.T) {
	paths, err := filepath.Glob(filepath.Join(string(testenv.Prefix()), "cmd/firebreak/internal/cli/*.go"))
	testenv.Check(t, err)
	for _, path := range paths {
		text, err := os.ReadFile(path)
		testenv.Check(t, err)
		if name := filepath.Base(path); name != "connect_test.go" && bytes.Contains(text, []byte("firebreak.Config{")) != (name == "connect.go") {
			t.Errorf("%s: only connect.go makes a firebreak.Config; use a.config", name)
		}
	}
}

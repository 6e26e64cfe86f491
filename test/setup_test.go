package test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// That set-up needs no network once it is done is proved by scripts/test.sh, which runs it with none.

func TestDemoAndTestSetUpFirst(t *testing.T) {
	for target, want := range map[string]string{"demo": "mkdir -p build/demo\nbin/firebreak demo", "demo-cluster": "bin/firebreak demo --cluster", "test": "scripts/test.sh"} {
		plan, err := exec.CommandContext(t.Context(), "make", "--dry-run", "--silent", "-C", string(testenv.Prefix()), target).Output()
		if err != nil || !strings.HasPrefix(string(plan), "scripts/setup.sh\n"+want) {
			t.Errorf("make %s: %s%v", target, plan, err)
		}
	}
	contains(t, read(t, ".ci/run"), "make verify", "make test")
	contains(t, read(t, "LICENSE"), "Apache License", "Version 2.0")
}

func TestOnlyADemoIsSetUpWithoutTheTestsPrograms(t *testing.T) {
	// The real Makefile and setup.sh. Fakes say which steps were reached, and end set-up after them.
	dir := t.TempDir()
	check(t, os.Mkdir(dir+"/scripts", 0o755))
	for path, text := range map[string]string{
		"Makefile": read(t, "Makefile"), "scripts/setup.sh": read(t, "scripts/setup.sh"), "scripts/lib.sh": read(t, "scripts/lib.sh") + "apt_install() { :; }\n",
		"scripts/install-test-programs.sh": "#!/bin/sh\necho programs\n", "scripts/install-go.sh": "#!/bin/sh\necho go; exit 1\n",
	} {
		check(t, os.WriteFile(filepath.Join(dir, path), []byte(text), 0o755))
	}
	const all, less = "programs\ngo\n", "go\n"
	for goals, want := range map[string]string{"": all, "setup": all, "test": all, "bench": all, "demo test": all, "demo": less, "demo-cluster": less} {
		cmd := exec.CommandContext(t.Context(), "make", strings.Fields(goals)...)
		cmd.Dir, cmd.Env = dir, []string{"PATH=" + os.Getenv("PATH")}
		output, _ := cmd.Output()
		equal(t, "make "+goals, string(output), want)
	}
}

func TestSetUpReplacesAGoThatIsTooOld(t *testing.T) {
	// A fake for one fault, an old Go. It "downloads" a toolchain laid out as a module is.
	dir := t.TempDir()
	fake := "#!/bin/sh\n[ $1 = env ] && echo $VERSION || printf '{\\n\\t\"Dir\": \"%s\",\\n}\\n' " + dir + "/module\n"
	for path, text := range map[string]string{
		"path/go": fake, "go.mod": read(t, "go.mod"), "scripts/lib.sh": read(t, "scripts/lib.sh"), "scripts/install-go.sh": read(t, "scripts/install-go.sh"),
		"module/bin/go": "#!/bin/sh\necho new\n", "module/pkg/tool/compile": "", "module/src/_go.mod": "",
	} {
		path = filepath.Join(dir, path)
		check(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o444)))
	}
	check(t, os.Chmod(dir+"/path/go", 0o755))
	installed := func(version string) string {
		cmd := exec.CommandContext(t.Context(), "bash", "-c", "bash scripts/install-go.sh && cat build/go/src/go.mod && build/go/bin/go")
		cmd.Dir, cmd.Env = dir, []string{"PATH=" + dir + "/path:/usr/bin:/bin", "VERSION=" + version}
		output, _ := cmd.Output()
		return string(output)
	}
	equal(t, "with a later Go", installed("go1.100.0"), "")
	equal(t, "with an earlier Go", installed("go1.9.8"), "new\n")
}

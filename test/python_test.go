package test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// The assertions are in sdk/python/tests. These tests give them a lab, and run them in it.

func inCheckout(path string) string { return filepath.Join(string(testenv.Prefix()), path) }

// sdkPython prepares a call of the Python that set-up has installed the SDK's tools in.
func sdkPython(t *testing.T, env []string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), inCheckout("build/python/bin/python"), args...)
	cmd.Dir, cmd.Env = inCheckout("sdk/python"), append(slices.Clone(env), "PYTHONDONTWRITEBYTECODE=1")
	return cmd
}

func pytestCommand(t *testing.T, env []string, args ...string) *exec.Cmd {
	t.Helper()
	return sdkPython(t, append(env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"),
		append([]string{"-m", "pytest", "-q", "--tb=short", "--durations=3", "--basetemp", t.TempDir() + "/pytest"}, args...)...)
}

func wantAllPassed(t *testing.T, output string) {
	t.Helper()
	if t.Log(output); !regexp.MustCompile(`(?m)^\d+ passed(, \d+ (deselected|warnings?))* in `).MatchString(output) {
		t.Error("not every one passed")
	}
}

// publicCalls lists every call of the API, each with "in" or "out" for what it streams.
func publicCalls() (calls []string) {
	protoregistry.GlobalFiles.RangeFilesByPackage("firebreak.v1", func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			methods := file.Services().Get(i).Methods()
			for j := range methods.Len() {
				call := string(methods.Get(j).Name()) + ":"
				if methods.Get(j).IsStreamingClient() {
					call += "in"
				}
				if methods.Get(j).IsStreamingServer() {
					call += "out"
				}
				calls = append(calls, call)
			}
		}
		return true
	})
	return calls
}

// pytest runs some of sdk/python/tests/lab on the lab's host, with a target and a decoy.
func (w *world) pytest(t *testing.T, args ...string) {
	t.Helper()
	target, decoy := w.site(t, nil), w.bareSite(t)
	env := w.access.Command(t.Context()).Env
	env = append(env, "FIREBREAK_CLI="+w.access.Program, "LAB_TARGET="+target.addr, "LAB_DECOY="+decoy.addr,
		"LAB_CALLS="+strings.Join(publicCalls(), " "), fmt.Sprint("LAB_OUTPUT_BYTES=", testenv.Size(3<<20, 100<<20)))
	r := w.finish(t, pytestCommand(t, env, args...))
	wantAllPassed(t, r.stdout+r.stderr)
	untouched(t, decoy.Node)
}

func TestThePythonSDKsOwnParts(t *testing.T) {
	t.Parallel()
	output, _ := pytestCommand(t, os.Environ(), "--ignore", "tests/lab").CombinedOutput()
	wantAllPassed(t, string(output))
}

func TestThePythonSDK(t *testing.T) {
	t.Parallel()
	for _, client := range []string{"blocking", "asyncio"} {
		t.Run(client, func(t *testing.T) {
			t.Parallel()
			shared(t).pytest(t, "tests/lab", "--ignore", "tests/lab/test_inspect.py", "-k", client)
		})
	}
}

// The world is its own, since the example names its engagement and scans a whole range.
func TestThePythonSDKInstallsAndRunsItsFirstExample(t *testing.T) {
	t.Parallel()
	w := private(t)
	shop, err := w.AddNode("198.51.100.2")
	check(t, err)
	check(t, errors.Join(shop.ServeHTTP(80, "shop"), w.start()))
	_, err = w.CreateEngagement(t.Context(), "shop.yaml", engagementFile("shop-q1", "2h", "198.51.100.0/28"))
	check(t, err)
	example := regexp.MustCompile("(?s)```python\n(.*?)```").FindStringSubmatch(read(t, "docs/python.md"))[1]

	env := slices.DeleteFunc(w.access.Command(t.Context()).Env, func(variable string) bool {
		return strings.HasPrefix(variable, "PIP_") || strings.HasPrefix(variable, "PYTHON") || strings.HasPrefix(variable, "GIT_")
	})
	env = append(env, "PIP_CONFIG_FILE=/dev/null", "PIP_NO_INDEX=1", "PIP_NO_CACHE_DIR=1", "PIP_FIND_LINKS="+inCheckout("build/wheelhouse"), "PYTHONDONTWRITEBYTECODE=1",
		"GIT_CONFIG_GLOBAL=/dev/null", "SDK="+inCheckout("sdk/python"), "PIP="+inCheckout("build/python/bin/python"))
	installs := map[string]string{"wheel": `"$PIP" -m pip wheel -q --no-deps -w dist "$SDK"; what=$(echo dist/firebreak_sdk-*.whl)`}
	if testenv.Long() {
		// A repository of the files as they are now, which may not have been committed.
		installs["git"] = `mkdir -p repo/sdk; cp -r "$SDK" repo/sdk; git -C repo init -q; git -C repo add .
			git -C repo -c user.name=test -c user.email=test@firebreak.test commit -qm all
			what="git+file://$PWD/repo#subdirectory=sdk/python"`
	}
	for source, install := range installs {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			check(t, os.WriteFile(dir+"/example.py", []byte(example+`
import firebreak, pathlib
home = pathlib.Path(firebreak.__file__).parent
print(home, (home / "py.typed").exists(), type(branches), branches[9].filesystem.read("/scope.json"), report)
print("left:", [b.info.parent for b in branches].count(sb.id), sb.id in [s.id for s in fb.sandboxes.list()])
for branch in branches:
    branch.delete()
`), 0o600))
			cmd := exec.CommandContext(t.Context(), "bash", "-ec", install+`
				/usr/bin/python3 -m venv --without-pip clean
				"$PIP" -m pip --python clean/bin/python install -q --no-compile "$what"
				clean/bin/python example.py`)
			cmd.Dir, cmd.Env = dir, env
			r := w.finish(t, cmd)
			if r.exit != 0 || !strings.HasPrefix(r.stdout, "0 Starting Nmap") {
				t.Fatalf("%+v", r)
			}
			contains(t, r.stdout, "80/tcp open", dir+"/clean/", `firebreak True <class 'list'> {"target": "198.51.100.0/28"}`, `portid="80"><state state="open"`, "left: 10 False")
		})
	}
}

func TestStalePythonIsFound(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	check(t, errors.Join(os.CopyFS(dir+"/sdk/python", os.DirFS(inCheckout("sdk/python"))), os.CopyFS(dir+"/proto", os.DirFS(inCheckout("proto"))),
		os.Symlink(inCheckout("third_party"), dir+"/third_party")))
	for path, more := range map[string]string{"proto/firebreak/v1/port.proto": "message Added {}\n", "sdk/python/src/firebreak/_async/holds.py": "ADDED = 1\n"} {
		check(t, os.WriteFile(filepath.Join(dir, path), []byte(read(t, path)+more), 0o600))
	}
	cmd := sdkPython(t, os.Environ(), "-m", "codegen", "--check", "--ruff", inCheckout("build/venv/bin/ruff"))
	cmd.Dir = dir + "/sdk/python"
	output, _ := cmd.CombinedOutput()
	equal(t, "its status", cmd.ProcessState.ExitCode(), 1)
	contains(t, string(output), "_sync/holds.py", "v1/port_pb2.pyi", "run `make generate`")
	contains(t, read(t, "scripts/verify.sh"), "generate-python.sh --check", "mypy --strict")
}

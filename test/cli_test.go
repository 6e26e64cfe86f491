package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func writeFile(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// leaves lists every command, from the CLI's own help.
func (w *world) leaves(t *testing.T, path ...string) []string {
	_, listed, isGroup := strings.Cut(w.ok(t, append(path, "--help")...), "Available Commands:\n")
	if !isGroup {
		return []string{strings.Join(path, " ")}
	}
	listed, _, _ = strings.Cut(listed, "\n\n")
	var found []string
	for line := range strings.Lines(listed) {
		if name := strings.Fields(line)[0]; name != "help" {
			found = append(found, w.leaves(t, append(path, name)...)...)
		}
	}
	return found
}

func TestEveryCommandSpeaksJSON(t *testing.T) {
	w := shared(t)
	name := uniqueName("json")
	file := writeFile(t, "e.yaml", engagementFile(name, "1h", "shop.test"))
	covered := map[string]bool{}
	call := func(command string, args ...string) (id string) {
		covered[command] = true
		output := w.ok(t, append(append(strings.Fields(command), "--json"), args...)...)
		for line := range strings.SplitSeq(output, "\n") {
			var object struct{ ID any }
			if err := json.Unmarshal([]byte(line), &object); err != nil || object.ID == nil || object.ID == "" {
				t.Errorf("%s printed %q", command, line)
			}
			id = fmt.Sprint(object.ID)
		}
		return id
	}
	equal(t, "an engagement's id", call("engagement create", "-f", file), name)
	call("engagement update", "-f", file)
	call("engagement show", name)
	call("scope show", file)
	call("scope check", file, "shop.test", "not a host")
	id := call("sandbox create", "-e", name, "--ttl", "10m", "--template", "base")
	call("sandbox show", id)
	call("sandbox exec", id, "--", "printf", `\377`)
	call("sandbox cp", file, id+":/e.yaml")
	snapshot := call("sandbox snapshot", id, "--name", "first")
	call("snapshot show", snapshot)
	call("sandbox rollback", id, "first")
	child := call("sandbox fork", id, "-n", "2", "--persistent")
	call("sandbox hibernate", child)
	call("sandbox wake", child)
	call("sandbox tree", id)
	call("node cordon", "local")
	call("node uncordon", "local")
	call("cluster init", file+".cluster")
	call("cluster issue", "monitor", "first", "--from", file+".cluster", "--dir", file+".monitor")
	call("events", "-e", name)
	call("tenant create", name)
	call("template create", name, "--cpus", "2")
	token := call("token create", "--role", "auditor")
	for _, noun := range []string{"engagement", "sandbox", "snapshot", "tenant", "template", "token", "node"} {
		call(noun + " list")
	}
	call("token revoke", token)
	call("template delete", name)
	call("sandbox delete", id)
	call("snapshot delete", "first", "-e", name)
	call("engagement close", name)
	equal(t, "the doctor's last word", call("doctor", "--driver", testenv.Driver()), "driver")
	call("demo", "--driver", testenv.Driver())

	for _, command := range w.leaves(t) {
		// Those are in TestDevAndServeSpeakJSON, TestAHostJoinsOnceAndCanBeRemoved and TestDrain.
		if !covered[command] && !slices.Contains([]string{"dev", "serve", "node token", "node join", "node remove", "node drain"}, command) {
			t.Errorf("%q was not tried", command)
		}
	}
	r := w.cli(t, "--json", "sandbox", "show", id)
	equal(t, "an error", r, run{stderr: `{"error":"no sandbox \"` + id + `\"","code":"not_found"}` + "\n", exit: 1})
}

func TestMistakesOnTheCommandLineFail(t *testing.T) {
	w := shared(t)
	bad := writeFile(t, "bad.yaml", "name: bad\nexpires: 1h\nscope:\n  include:\n    - https://app.shop.test/admin/*\n")
	for want, args := range map[string][]string{
		`did you mean "sandbox"?`:   {"sandbx", "list"},
		`unknown command "explode"`: {"engagement", "explode", "x", "--now"},
		"unknown flag: --tll":       {"sandbox", "create", "--tll", "1m"},
		"such as 90s":               {"sandbox", "create", "-e", "x", "--ttl", "15"},
		"usage: firebreak sandbox":  {"sandbox", "show"},
		bad + ":5: scope.include":   {"engagement", "create", "-f", bad},
		"larger than the limit":     {"engagement", "create", "-f", "/dev/zero"},
		`no engagement "none"`:      {"events", "-e", "none"},
		`no tenant "none"`:          {"--tenant", "none", "sandbox", "list"},
		`unknown placement "wide"`:  {"sandbox", "fork", "sb-1", "--placement", "wide"},
		"less than or equal to 256": {"sandbox", "fork", "sb-1", "-n", "257"},
		"give its engagement too":   {"snapshot", "show", "first"},
		"may not start with snap-":  {"sandbox", "snapshot", "sb-1", "--name", "snap-1"},
		`no host "none"`:            {"node", "drain", "none"},
		"takes no other hosts":      {"node", "token", "other"},
		`unknown driver "docker"`:   {"doctor", "--driver", "docker"},
		"no Firebreak found in":     {"sandbox", "list", "--data-dir", t.TempDir()},
	} {
		if r := w.cli(t, args...); r.exit != 1 || r.stdout != "" || !strings.Contains(r.stderr, want) {
			t.Errorf("%q: %+v; want %q", args, r, want)
		}
	}
}

func TestEachVariableOverridesItsOwnPart(t *testing.T) {
	w := shared(t)
	config, err := w.dev.Config()
	check(t, err)
	with := func(env ...string) run {
		cmd := w.dev.Command(t.Context(), "tenant", "list")
		cmd.Env = append(cmd.Env, env...)
		return w.finish(t, cmd)
	}
	contains(t, with("FIREBREAK_TOKEN="+w.token(t, "default", "auditor")).stderr, "the auditor role may not")
	contains(t, with("FIREBREAK_ADDR=127.0.0.1:1").stderr, "127.0.0.1:1")
	contains(t, with("FIREBREAK_CA=/missing.pem").stderr, "/missing.pem")
	contains(t, with("FIREBREAK_DATA_DIR="+t.TempDir(), "FIREBREAK_ADDR="+config.Address, "FIREBREAK_TOKEN="+config.Token,
		"FIREBREAK_CA="+w.dev.DataDir+"/ca.pem").stdout, "default")
}

func TestAGuestsTextCannotActOnATerminal(t *testing.T) {
	w := shared(t)
	const hostile = "\x1b]0;title\a\u009b2J\u202e\rfake"
	name := w.engagement(t)
	id := w.ok(t, "sandbox", "create", "-e", name, "-m", "note="+hostile+"\nrow")
	defer w.ok(t, "sandbox", "delete", id)
	equal(t, "through a pipe", w.ok(t, "sandbox", "exec", id, "--", "printf", "%s", hostile), hostile)

	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	defer terminal.Close()
	check(t, unix.IoctlSetPointerInt(int(terminal.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPTN)
	check(t, err)
	screen, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	cmd := w.dev.Command(t.Context(), "sandbox", "exec", id, "--", "printf", "%s", hostile)
	cmd.Stdout = screen
	check(t, w.Host.Do(cmd.Run))
	screen.Close()
	shown, _ := io.ReadAll(terminal)

	for what, text := range map[string]string{
		"a terminal": string(shown), "a list": w.ok(t, "sandbox", "list", "-e", name), "details": w.ok(t, "sandbox", "show", id),
		"events": w.ok(t, "events", "-e", name), "JSON": w.ok(t, "events", "-e", name, "--json"),
		"an error": w.cli(t, "sandbox", "cp", id+":/"+hostile, t.TempDir()).stderr,
	} {
		if !strings.Contains(text, "fake") || regexp.MustCompile("[\x1b\a\u009b\u202e\r]|\nrow").MatchString(text) {
			t.Errorf("%s: %q", what, text)
		}
	}
}

func TestTheGoExampleRuns(t *testing.T) {
	w := shared(t)
	h, decoy := w.target(t), w.target(t)
	name := w.engagement(t, h.v4)
	cmd := exec.CommandContext(t.Context(), filepath.Join(string(testenv.Prefix()), "build/examples/scan"), name, "-n", "-p80", h.v4, decoy.v4)
	cmd.Env = w.dev.Command(t.Context()).Env
	r := w.finish(t, cmd)
	contains(t, r.stdout, `portid="80"><state state="open"`)
	contains(t, r.stderr, decoy.v4, "not in scope")
	equal(t, "sandboxes left", w.ok(t, "sandbox", "list", "-e", name, "--json"), "")
}

func TestDevAndServeSpeakJSON(t *testing.T) {
	w := shared(t)
	config := w.config(t, "monitor")
	dir := t.TempDir()
	check(t, exec.CommandContext(t.Context(), "cp", config.Dir+"/identity.pem", config.Dir+"/ca.pem", dir).Run())
	file := writeFile(t, "monitor.yaml", "dir: "+dir+"\nlisten: 127.0.0.1:0\n")
	contains(t, w.cli(t, "serve", "proxy", "--config", file).stderr, "is for the monitor, not the proxy")

	for _, args := range [][]string{{"serve", "monitor", "--config", file}, {"dev", "--data-dir", t.TempDir(), "--driver", testenv.Driver()}} {
		cmd := w.dev.Command(t.Context(), append(args, "--json")...)
		stdout, err := cmd.StdoutPipe()
		check(t, err)
		check(t, w.Host.Do(cmd.Start))
		var line struct{ ID, State, Address string }
		err = json.NewDecoder(stdout).Decode(&line)
		check(t, errors.Join(err, cmd.Process.Signal(unix.SIGTERM), cmd.Wait()))
		if line.ID == "" || line.State != "ready" || line.Address == "" {
			t.Errorf("%s printed %+v", args[0], line)
		}
	}
}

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
	app := w.site(t, nil)
	file := writeFile(t, "e.yaml", engagementFile(name, "1h", "shop.test", app.name))
	covered := map[string]bool{}
	call := func(command string, args ...string) (id string) {
		covered[command] = true
		cmd := w.access.Command(t.Context(), append(append(strings.Fields(command), "--json"), args...)...)
		cmd.Stdin, cmd.Env = strings.NewReader("some input"), append(cmd.Env, "XDG_CONFIG_HOME="+filepath.Dir(file))
		r := w.finish(t, cmd)
		if r.exit != 0 {
			t.Fatalf("%s %q: %+v", command, args, r)
		}
		for line := range strings.SplitSeq(strings.TrimSpace(r.stdout), "\n") {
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
	call("board attachment", "-e", name, call("board post", "-e", name, "notes", "-", "--attach", file), "e.yaml")
	call("board read", "-e", name)
	call("board topics", "-e", name)
	call("engagement ca", name)
	call("scope show", file)
	call("scope check", file, "shop.test", "not a host")
	id := call("sandbox create", "-e", name, "--ttl", "10m", "--template", "base", "--capture")
	call("sandbox show", id)
	call("sandbox exec", id, "--", "printf", `\377`)
	call("sandbox cp", file, id+":/e.yaml")
	call("sandbox mv", id+":/e.yaml", id+":/moved/e.yaml")
	call("sandbox ls", id+":/moved")
	call("sandbox stat", id+":/moved/e.yaml")
	call("sandbox rm", "-r", id+":/moved")
	call("sandbox extend", id, "--ttl", "1h")
	call("sandbox attach", id, call("sandbox exec", id, "--detach", "--", "printf", `\377`))
	sleeper := call("sandbox exec", id, "--detach", "--", "sleep", "1000")
	call("sandbox signal", id, sleeper, "CONT")
	equal(t, "the running command", call("sandbox commands", id, "--running"), sleeper)
	call("sandbox cancel", id, sleeper)
	// A forward lasts until it is stopped, and a shell has only an error to say in JSON.
	interactive := func(noun string, target ...string) {
		covered[noun+" forward"], covered[noun+" shell"] = true, true
		cmd := w.access.Command(t.Context(), slices.Concat([]string{noun, "forward", "--json"}, target, []string{"0:80"})...)
		stdout, err := cmd.StdoutPipe()
		check(t, err)
		check(t, w.Host.Do(cmd.Start))
		var line struct{ ID string }
		err = json.NewDecoder(stdout).Decode(&line)
		_, _ = cmd.Process.Signal(unix.SIGTERM), cmd.Wait()
		check(t, err)
		contains(t, line.ID, "127.0.0.1:")
		contains(t, w.cli(t, append([]string{noun, "shell", "--json"}, target...)...).stderr, `{"error":"this needs a terminal`)
	}
	interactive("sandbox", id)
	call("schema")
	call("init", "-o", file+".new")
	call("run", "-f", file, "--", "printf", `\377`)
	for _, args := range [][]string{{"set", "other", "--address", "127.0.0.1:1"}, {"use", "other"}, {"list"}, {"delete", "other"}} {
		call("context "+args[0], args[1:]...)
	}
	sandbox, err := w.GetSandbox(t.Context(), id)
	check(t, err)
	s := guest{sandbox, t, w}.standIn()
	s.begin("POST", app.url("/first"), "\xff")
	s.awaitHold()
	hold := call("holds list", "-e", name)
	call("holds show", hold)
	call("holds approve", hold, "--count", "2")
	call("holds response", hold)
	call("grants revoke", call("grants list", "-e", name), "-e", name)
	s.begin("POST", app.url("/second"), "")
	call("holds deny", s.awaitHold().GetId())
	s.Close()
	call("evidence har", "-e", name, "-o", file+".har")
	call("evidence pcap", "-e", name, "-o", file+".pcapng")
	call("evidence key")
	call("console", "-e", name)
	call("trajectory", "-e", name)
	call("evidence redact", "-e", name, "--containing", "/second", "--reason", "a test")
	bundle := call("evidence export", "-e", name, "-o", file+".bundle")
	for _, verb := range []string{"verify", "report", "show"} {
		call("evidence "+verb, bundle)
	}
	call("alerts show", "-e", name, call("alerts list", "-e", name))
	call("alerts replay", bundle)
	snapshot := call("sandbox snapshot", id, "--name", "first")
	call("snapshot show", snapshot)
	call("sandbox rollback", id, "first")
	child := call("sandbox fork", id, "-n", "2", "--persistent")
	call("sandbox hibernate", child)
	call("sandbox wake", child)
	call("sandbox tree", id)
	_, err = w.UpdateEngagement(t.Context(), "e.yaml", fileFrom(name, "replicas: [{name: db, template: base, seed: [echo seeded]}]"))
	check(t, err)
	for _, args := range [][]string{
		{"wait"}, {"list"}, {"logs", "db"}, {"exec", "db", "--", "true"}, {"cp", file, "db:/e.yaml"},
		{"snapshot", "--name", "one"}, {"snapshots"}, {"reset", "one"}, {"delete-snapshot", "one"},
	} {
		call("replica "+args[0], append([]string{"-e", name}, args[1:]...)...)
	}
	interactive("replica", "-e", name, "db")
	minted := call("callbacks mint", "-e", name)
	call("callbacks respond", "-e", name, minted, "--body", "\xff")
	guest{sandbox, t, w}.replicas().replica("db").sh("echo hello >/dev/tcp/%s.listener.firebreak.internal/9", minted)
	call("callbacks show", "-e", name, call("callbacks list", "-e", name, "--wait", "1m"))
	call("callbacks delete", "-e", name, call("callbacks names", "-e", name))
	call("sandbox fork", id, "--with-replicas")
	call("branch delete", call("branch list", "-e", name), "-e", name)
	call("node cordon", "local")
	call("node uncordon", "local")
	call("cluster init", file+".cluster")
	call("cluster issue", "monitor", "first", "--from", file+".cluster", "--dir", file+".monitor")
	call("events", "-e", name)
	call("tenant create", name)
	call("tenant update", name, "--cpus", "4")
	call("tenant show", name)
	call("tenant usage")
	for _, args := range [][]string{{"create", "corp", "--range", "198.51.100.0/28"}, {"update", "corp", "--domain", "corp.test"}, {"show", "corp"}, {"list"}, {"delete", "corp"}} {
		call("network "+args[0], append(args[1:], "--tenant", name)...)
	}
	for _, verb := range []string{"forbid", "unforbid", "add-source", "remove-source"} {
		call("network "+verb, "203.0.113.254")
	}
	call("network rules")
	call("tenant update", name, "--scope-approval")
	for verb, command := range []string{"engagement create", "engagement update"} {
		call(command, "-f", file, "--tenant", name)
		proposal := call("scope review", call("scope pending", "--tenant", name))
		call([]string{"scope reject", "scope approve"}[verb], proposal, "--reason", "a test")
	}
	call("cluster keys")
	passphrase := writeFile(t, "passphrase", "long enough for a test")
	call("cluster backup", "-o", file+".backup", "--passphrase-file", passphrase)
	call("cluster restore", file+".backup", "--passphrase-file", passphrase, "--check")
	call("audit list")
	call("audit export", "-o", file+".audit")
	call("template create", name, "--cpus", "2")
	call("template build", name, "--from", "base", "--replace")
	call("template show", name)
	token := call("token create", "--role", "auditor")
	call("secret set", name)
	for _, noun := range []string{"secret", "engagement", "sandbox", "snapshot", "tenant", "template", "token", "node"} {
		call(noun + " list")
	}
	call("token revoke", token)
	call("secret delete", name)
	call("template delete", name)
	for command, target := range map[string][]string{"sandbox": {id}, "engagement": {name}, "tenant": {name}} {
		call(command+" pause", target...)
		call(command+" resume", append(target, "--reason", "a test")...)
	}
	call("sandbox kill", id, "--snapshot")
	forensic := strings.Fields(w.ok(t, "sandbox", "kill", id, "--snapshot"))[0]
	call("snapshot export", forensic, "-o", file+".forensic")
	call("snapshot delete", forensic)
	call("engagement kill", name)
	call("tenant kill", name)
	call("halt list")
	call("tenant purge", name, "--yes")
	call("sandbox delete", id)
	call("snapshot delete", "first", "-e", name)
	call("engagement close", name)
	equal(t, "the doctor's last word", call("doctor", "--driver", testenv.Driver()), "driver")
	if covered["demo"] = true; testenv.Long() { // TestDemo has its text.
		call("demo", "--driver", testenv.Driver())
	}

	for _, command := range w.leaves(t) {
		// These need a cluster or a process of their own, and are tried where they have one.
		elsewhere := []string{
			"dev", "serve", "login", "holds watch", "node token", "node join", "node remove", "node drain", "halt everything",
			"selftest", "snapshot make-durable", "cluster etcd-roles", "cluster rotate",
			"mcp", "completion", // These print a protocol and scripts, whatever the flag says.
		}
		if !covered[command] && !slices.ContainsFunc(elsewhere, func(other string) bool { return strings.HasPrefix(command, other) }) {
			t.Errorf("%q was not tried", command)
		}
	}
	r := w.cli(t, "--json", "sandbox", "show", id)
	equal(t, "an error", r, run{stderr: `{"error":"no sandbox \"` + id + `\"","code":"not_found"}` + "\n", exit: 1})
}

func TestMistakesOnTheCommandLineFail(t *testing.T) {
	w := shared(t)
	bad := writeFile(t, "bad.yaml", "name: bad\nexpires: 1h\nscope:\n  include:\n    - 198.51.100.0/33\n")
	for want, args := range map[string][]string{
		`did you mean "sandbox"?`:    {"sandbx", "list"},
		`unknown command "explode"`:  {"engagement", "explode", "x", "--now"},
		"unknown flag: --tll":        {"sandbox", "create", "--tll", "1m"},
		"such as 90s":                {"sandbox", "create", "-e", "x", "--ttl", "15"},
		"usage: firebreak sandbox":   {"sandbox", "show"},
		bad + ":5: scope.include":    {"engagement", "create", "-f", bad},
		"larger than the limit":      {"engagement", "create", "-f", "/dev/zero"},
		`no engagement "none"`:       {"events", "-e", "none"},
		`no tenant "none"`:           {"--tenant", "none", "sandbox", "list"},
		`unknown placement "wide"`:   {"sandbox", "fork", "sb-1", "--placement", "wide"},
		"less than or equal to 256":  {"sandbox", "fork", "sb-1", "-n", "257"},
		"give its engagement too":    {"snapshot", "show", "first"},
		"may not start with snap-":   {"sandbox", "snapshot", "sb-1", "--name", "snap-1"},
		`no hold "none"`:             {"holds", "approve", "none"},
		"--count must be at least 1": {"holds", "approve", "none", "--count", "0"},
		`no engagement "other"`:      {"evidence", "har", "-e", "other"},
		`"output" not set`:           {"evidence", "pcap", "-e", "x"},
		`no secret "none"`:           {"secret", "delete", "none"},
		`no host "none"`:             {"node", "drain", "none"},
		"takes no other hosts":       {"node", "token", "other"},
		`unknown driver "docker"`:    {"doctor", "--driver", "docker"},
		"no Firebreak found in":      {"sandbox", "list", "--data-dir", t.TempDir()},
	} {
		if r := w.cli(t, args...); r.exit != 1 || r.stdout != "" || !strings.Contains(r.stderr, want) {
			t.Errorf("%q: %+v; want %q", args, r, want)
		}
	}
}

func TestASecretLosesOneLineEnd(t *testing.T) {
	w := shared(t)
	name, largest := uniqueName("secret"), strings.Repeat("x", 16<<10)
	// No call returns a value, but its size shows at the limits.
	for input, fits := range map[string]bool{"": false, "abc\n": false, "abc\r\n": false, "abc\n\n": true, "abc.": true, largest + "\r\n": true, largest + "\r\nx": false} {
		cmd := w.access.Command(t.Context(), "secret", "set", name)
		cmd.Stdin = strings.NewReader(input)
		if r := w.finish(t, cmd); (r.exit == 0) != fits || strings.Contains(r.stderr, "from 4 bytes to 16 KiB") == fits {
			t.Errorf("%.20q: %+v", input, r)
		}
	}
	contains(t, w.ok(t, "secret", "list", "--json"), `"name":"`+name+`","tenant":"default","version":3`)
}

func TestAForkHasAnIdentityOnlyWhenAsked(t *testing.T) {
	w := shared(t)
	name := w.engagementFrom(t, `
		scope: {include: [shop.test]}
		credentials:
			- {name: a, host: shop.test, header: X-Key, secret: a, identity: alice}
			- {name: b, host: shop.test, header: X-Key, secret: b, identity: bob}`)
	launch := func(want string, args ...string) string {
		sandbox, err := w.GetSandbox(t.Context(), w.ok(t, append([]string{"sandbox"}, args...)...))
		check(t, err)
		equal(t, fmt.Sprint("the identity after ", args), w.own(t, sandbox).GetIdentity(), want)
		return sandbox.GetId()
	}
	parent := launch("alice", "create", "-e", name, "--identity", "alice")
	launch("", "fork", parent)
	launch("alice", "fork", parent, "--keep-identity")
	contains(t, w.ok(t, "sandbox", "show", launch("bob", "fork", parent, "--identity", "bob")), "identity        bob")
	contains(t, w.cli(t, "sandbox", "create", "-e", name, "--identity", "eve").stderr, `has the identity "eve"`)
	contains(t, w.cli(t, "sandbox", "fork", parent, "--identity", "bob", "--keep-identity").stderr, "not both")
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

// openTerminal returns the end that a person has, and the one for a program.
func openTerminal(t *testing.T) (terminal, screen *os.File) {
	t.Helper()
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	t.Cleanup(func() { terminal.Close() })
	check(t, unix.IoctlSetPointerInt(int(terminal.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPTN)
	check(t, err)
	screen, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	return terminal, screen
}

func TestAGuestsTextCannotActOnATerminal(t *testing.T) {
	w := shared(t)
	const hostile = "\x1b]0;title\a\u009b2J\u202e\rfake"
	name := w.engagement(t)
	id := w.ok(t, "sandbox", "create", "-e", name, "-m", "note="+hostile+"\nrow")
	defer w.ok(t, "sandbox", "delete", id)
	equal(t, "through a pipe", w.ok(t, "sandbox", "exec", id, "--", "printf", "%s", hostile), hostile)

	terminal, screen := openTerminal(t)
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
	contains(t, w.cli(t, "serve", "monitor", "--config", file).stderr, "etcd is required")
	config = w.config(t, "etcd") // A member that is alone disturbs no other service.
	check(t, exec.CommandContext(t.Context(), "cp", config.Dir+"/identity.pem", dir).Run())

	for _, args := range [][]string{{"serve", "etcd", "--config", file}, {"dev", "--data-dir", t.TempDir(), "--driver", testenv.Driver()}} {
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

package test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func TestInitWritesAFileThatOpensAndReplacesNone(t *testing.T) {
	w := shared(t)
	name, dir := uniqueName("init"), t.TempDir()
	file := dir + "/e.yaml"
	w.ok(t, "init", name, "-o", file, "--include", "*.shop.test", "--exclude", "pay.shop.test")
	equal(t, "its scope", w.ok(t, "scope", "show", file), "include *.shop.test\nexclude pay.shop.test")
	equal(t, "a second time", w.cli(t, "init", "-o", file).exit, 1)
	equal(t, "the engagement", w.ok(t, "engagement", "create", "-f", file), name)
	text, err := os.ReadFile(file)
	check(t, err)
	first, _, _ := strings.Cut(string(text), "\n")
	schema, err := os.ReadFile(filepath.Join(dir, strings.TrimPrefix(first, "# yaml-language-server: $schema=")))
	check(t, err)
	equal(t, "the schema that it names", string(schema), w.cli(t, "schema").stdout)
	contains(t, w.ok(t, "init", "-o", "-"), `name: "first-test"`)

	contains(t, w.cli(t, "init", "-o", dir+"/bad.yaml", "--expires", "soon").stderr, "nothing was written", `"soon"`)
	if _, err := os.Stat(dir + "/bad.yaml"); err == nil {
		t.Error("a file with a mistake was written")
	}
}

func TestContextsChooseTheClusterAndKeepTheirTokens(t *testing.T) {
	w := shared(t)
	config, err := w.dev.Config()
	check(t, err)
	// A user whose local dev is the world's, with no variable that says so.
	home := t.TempDir()
	check(t, os.Symlink(w.dev.DataDir, home+"/firebreak"))
	as := func(cmd *exec.Cmd, env ...string) run {
		cmd.Env = slices.Concat(w.dev.Command(t.Context()).Env, []string{"FIREBREAK_DATA_DIR=", "XDG_DATA_HOME=" + home, "XDG_CONFIG_HOME=" + home + "/config"}, env)
		return w.finish(t, cmd)
	}
	cli := func(line string, env ...string) string {
		r := as(w.dev.Command(t.Context(), strings.Fields(line)...), env...)
		return r.stdout + r.stderr
	}
	// It stands for another cluster, and counts who calls.
	var elsewhere net.Listener
	check(t, w.Host.Do(func() (err error) {
		elsewhere, err = (&net.ListenConfig{}).Listen(t.Context(), "tcp", "127.0.0.1:0")
		return err
	}))
	defer elsewhere.Close()
	var calls atomic.Int32
	go func() {
		for conn, err := elsewhere.Accept(); err == nil; conn, err = elsewhere.Accept() {
			calls.Add(1)
			conn.Close()
		}
	}()
	const asAuditor, asOperator, asDev = "the auditor role may not", "the operator role may not", "\ndefault "
	auditor, operator, other := w.token(t, "default", "auditor"), "FIREBREAK_TOKEN="+w.token(t, "default", "operator"), "FIREBREAK_ADDR="+elsewhere.Addr().String()

	equal(t, "setting it", cli("context set prod --address "+config.Address), "")
	contains(t, cli("tenant list --context prod"), "has no token")
	contains(t, cli("context set prod --token-file -"), "read nothing")
	set := w.dev.Command(t.Context(), "context", "set", "prod", "--token-file", "-")
	set.Stdin = strings.NewReader(auditor + "\n")
	equal(t, "its token", as(set), run{})
	// With no CA of its own, it trusts neither dev's nor that of variables about another cluster.
	contains(t, cli("tenant list --context prod"), "unknown authority")
	contains(t, cli("tenant list --context prod", other, "FIREBREAK_CA="+w.dev.DataDir+"/ca.pem"), "unknown authority")
	equal(t, "its CA", cli("context set prod --ca "+w.dev.DataDir+"/ca.pem"), "")
	contains(t, cli("tenant list"), asDev)
	equal(t, "using it", cli("context use prod"), "")

	contains(t, cli("tenant list"), asAuditor)
	contains(t, cli("tenant list --context dev"), asDev)
	contains(t, cli("tenant list --data-dir "+w.dev.DataDir), asDev)
	contains(t, cli("tenant list", "FIREBREAK_DATA_DIR="+w.dev.DataDir), asDev)
	contains(t, cli("tenant list", "FIREBREAK_CONTEXT=prod", operator), asOperator)
	contains(t, cli("tenant list", "FIREBREAK_ADDR="+config.Address, operator), asOperator)
	contains(t, cli("tenant list --context prod", other, operator), asAuditor)
	contains(t, cli("tenant list --context dev", other, operator), asDev)
	contains(t, cli("tenant list --context="), "--context is empty")
	contains(t, cli("tenant list", operator), "say which cluster it is for")
	contains(t, cli("tenant list", other), "whose token goes nowhere else")
	contains(t, cli("context set prod --address "+elsewhere.Addr().String()), "give a token too")
	equal(t, "calls to the other address", calls.Load(), 0)
	if cli("tenant list", other, operator); calls.Load() == 0 {
		t.Error("the variables did not win")
	}

	listed := cli("context list") + cli("context list --json", "FIREBREAK_CONTEXT=dev")
	if contains(t, listed, "*        prod  "+config.Address, `{"id":"prod","current":true`, "here they choose dev"); strings.Contains(listed, auditor) {
		t.Error("a token is listed")
	}
	// The SDKs go on finding dev, whose token may do what an auditor's may not.
	t.Setenv("XDG_CONFIG_HOME", home+"/config")
	t.Setenv("XDG_DATA_HOME", home)
	client, err := firebreak.Connect(firebreak.Config{DialOptions: config.DialOptions})
	check(t, err)
	defer client.Close()
	for _, err := range client.ListTenants(t.Context()) {
		check(t, err)
	}
	cli("context delete prod")
	contains(t, cli("tenant list"), asDev)
}

func TestTabCompletesLiveNamesAndNoHostileOnes(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	id, name, dir := g.GetId(), g.GetEngagement(), t.TempDir()
	_, command := g.try(`mkdir -p /loot/more; cd /loot; touch good.txt '$(touch run)' 'a;touch run' "$(printf 'b\n:0')" "$(printf 'c\033[2J')" 'd e'`)
	for line, want := range map[string]string{
		"sandb":                                   "sandbox",
		"sandbox create --templ":                  "--template",
		"sandbox create --template bas":           "base",
		"sandbox exec " + id[:len(id)-1]:          id,
		"events -e " + name + " --sandbox ":       id,
		"sandbox attach " + id + " ":              command.GetId(),
		"sandbox ls " + id[:len(id)-1]:            id + ":/",
		"sandbox cp " + id + ":/loot/":            "/loot/good.txt /loot/more/",
		"tenant show defa":                        "default",
		"serve sch":                               "scheduler",
		"template create bas":                     "",
		"sandbox show " + id + " ":                "",
		"sandbox show --data-dir " + dir + " sb-": "",
	} {
		// The function stands in for the package bash-completion, which only splits the line.
		const tab = `source <(firebreak completion bash)
			_get_comp_words_by_ref() { read -ra words <<<"firebreak $LINE"; [[ $LINE = *" " ]] && words+=(""); cword=$((${#words[@]} - 1)); cur=${words[cword]}; }
			COMP_TYPE=9 COMP_WORDBREAKS=" :"; __start_firebreak 2>/dev/null; printf '%s\n' "${COMPREPLY[@]}" | sort | paste -sd ' '`
		eventually(t, func() error { // Tab gives up on a slow cluster.
			cmd := exec.CommandContext(t.Context(), "bash", "-c", tab)
			cmd.Dir, cmd.Env = dir, w.dev.Command(t.Context()).Env
			cmd.Env = append(cmd.Env, "LINE="+line, "PATH="+filepath.Dir(w.dev.Program)+":"+os.Getenv("PATH"))
			if r := w.finish(t, cmd); strings.TrimSpace(r.stdout) != want {
				return fmt.Errorf("%q: got %+v, want %q", line, r, want)
			}
			return nil
		})
	}
	eventually(t, func() error {
		if names := w.ok(t, "__complete", "engagement", "close", ""); !strings.Contains(names, name+"\n") {
			return fmt.Errorf("the engagements are %q", names)
		}
		return nil
	})
	for _, shell := range []string{"zsh", "fish", "powershell"} {
		contains(t, w.ok(t, "completion", shell), "__complete")
	}
}

func TestProgressIsOnlyOnATerminalsStandardError(t *testing.T) {
	w := shared(t)
	name := w.engagementFrom(t, `replicas: [{name: db, template: base, ready: {command: "false", interval: 1m, deadline: 1h}}]`)
	defer w.ok(t, "engagement", "close", name)
	piped := w.cli(t, "replica", "wait", "-e", name, "--timeout", "2s")
	if piped.exit != 1 || strings.Contains(piped.stdout+piped.stderr, "waiting for the replicas") {
		t.Errorf("into pipes: %+v", piped)
	}

	terminal, screen := openTerminal(t)
	var stdout strings.Builder
	cmd := w.dev.Command(t.Context(), "replica", "wait", "-e", name)
	cmd.Stdout, cmd.Stderr, cmd.Env = &stdout, screen, append(cmd.Env, "TERM=xterm")
	check(t, w.Host.Do(cmd.Start))
	screen.Close()
	shown := bufio.NewReader(terminal)
	first, err := shown.ReadString(':')
	check(t, err)
	contains(t, first, "waiting for the replicas")
	check(t, cmd.Process.Signal(unix.SIGINT))
	rest, _ := io.ReadAll(shown)
	_ = cmd.Wait()
	equal(t, "its status after Ctrl-C", cmd.ProcessState.ExitCode(), 130)
	if !strings.Contains(string(rest), "\r\x1b[K") || strings.Contains(stdout.String(), "waiting for the replicas") {
		t.Errorf("the terminal got %q, and standard output %q", rest, &stdout)
	}
}

func TestExitStatusesAreAsTheHelpSays(t *testing.T) {
	w := shared(t)
	id, help := w.guest(t).GetId(), w.ok(t, "help", "exit-codes")
	for line, want := range map[string]int{
		"scope check " + writeFile(t, "scope.txt", "shop.test\n") + " other.test": 0,
		"sandbox show sb-none": 1, "sandbox list --none": 1,
		"sandbox exec " + id + " --timeout 1s -- sleep 1000": 124,
		"sandbox exec sb-none -- true":                       125, "sandbox attach sb-none": 125, "run true": 125,
		"sandbox exec " + id + " -- /etc/passwd": 126,
		"sandbox exec " + id + " -- none":        127,
	} {
		equal(t, line, w.cli(t, strings.Fields(line)...).exit, want)
		contains(t, help, fmt.Sprintf("\n  %d ", want))
	}
	equal(t, "after signal 9", w.cli(t, "sandbox", "exec", id, "--", "sh", "-c", "kill -9 $$").exit, 128+9)
}

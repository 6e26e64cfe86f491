package test

import (
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// fullScreen shows its terminal's size, as curses has it, until a key is q. It has a timeout, since curses
// does not wake for a resize that comes between its drawing and its reading.
const fullScreen = `import curses
def main(screen):
    screen.timeout(200)
    while True:
        screen.erase(); screen.border(); screen.addstr(5, 10, "size %dx%d" % screen.getmaxyx()[::-1]); screen.refresh()
        if screen.getch() == ord("q"): return
curses.wrapper(main)`

// A pane is the only one of a real tmux, which runs a shell on the lab's Host.
type pane struct {
	t      *testing.T
	w      *world
	socket string
}

func (w *world) pane(t *testing.T) pane {
	p := pane{t, w, t.TempDir() + "/tmux"}
	server := exec.CommandContext(t.Context(), "tmux", "-D", "-u", "-f", "/dev/null", "-S", p.socket)
	server.Env = w.access.Command(t.Context()).Env
	server.Env = append(server.Env, "PS1=host> ", "FB="+w.access.Program, "LANG=C.UTF-8")
	check(t, w.Host.Do(server.Start))
	t.Cleanup(func() { _ = server.Wait() })
	eventually(t, func() error {
		return exec.CommandContext(t.Context(), "tmux", "-N", "-S", p.socket, "set", "-g", "set-clipboard", "on").Run()
	})
	p.tmux("new-session", "-d", "-x", "100", "-y", "30", "env", "PS1=host> ", "sh")
	return p
}

func (p pane) tmux(args ...string) string {
	p.t.Helper()
	output, err := exec.CommandContext(p.t.Context(), "tmux", append([]string{"-N", "-S", p.socket}, args...)...).CombinedOutput()
	if err != nil {
		p.t.Fatalf("tmux %q: %v: %s", args, err, output)
	}
	return strings.TrimSpace(string(output))
}

func (p pane) enter(line string) { p.tmux("send-keys", "-l", line+"\r") }

func (p pane) await(pattern string) (match []string) {
	p.t.Helper()
	eventually(p.t, func() error {
		screen := p.tmux("capture-pane", "-p", "-J")
		if match = regexp.MustCompile(pattern).FindStringSubmatch(screen); match == nil {
			return errors.New("no " + pattern + " on the screen:\n" + screen)
		}
		return nil
	})
	return match
}

func TestAShellWorksUnderTmuxAndIsRecorded(t *testing.T) {
	t.Parallel()
	w := shared(t)
	g := w.guest(t)
	_, err := w.WriteFile(t.Context(), g.path("/screen.py"), strings.NewReader(fullScreen))
	check(t, err)
	p, prompt := w.pane(t), `root@`+g.GetId()+`:~# *$`
	p.enter("$FB sandbox shell " + g.GetId() + "; echo status $?")
	p.await(prompt)
	p.enter("tty; stty size; sh -c 'echo asleep $((6*7)); exec sleep 600'")
	p.await(`/dev/pts/\d+\s+30 100\s+asleep 42`)
	p.tmux("send-keys", "C-c")
	p.await(`asleep 42\s+(\^C\s+)?` + prompt) // bash may turn the echo off before the kernel has echoed the key.

	p.enter("python3 /screen.py")
	p.await(`size 100x30`)
	equal(t, "on the alternate screen", p.tmux("display", "-p", "#{alternate_on}"), "1")
	p.tmux("resize-window", "-x", "120", "-y", "40")
	p.await(`size 120x40`)

	// Leaving it gives the terminal back as it was, and returning draws it again.
	p.tmux("send-keys", "C-]")
	again := p.await("`firebreak (sandbox attach .*)`\\s+status 0")[1]
	equal(t, "the modes", p.tmux("display", "-p", "#{alternate_on} #{keypad_cursor_flag} #{cursor_flag}"), "0 0 1")
	p.enter("clear; echo cleared $((6*7))")
	p.await(`^cleared 42`)
	p.enter("$FB " + again + "; echo status $?")
	p.await(`size 120x40`)
	equal(t, "on the alternate screen again", p.tmux("display", "-p", "#{alternate_on}"), "1")
	p.tmux("send-keys", "q")
	p.await(prompt)

	// Nothing reaches beyond the screen, and no answer is left for the host's shell to read.
	title := p.tmux("display", "-p", "#{pane_title}")
	p.enter(`clear; printf '\033]2;owned\a\033]52;c;b3duZWQ=\a\033[?1000hlast %s\n\033[6n' words; exit 3`)
	p.await(`(?s)last words.*status 3\s+host> *$`) // The guest's own terminal may echo the answer.
	p.enter("echo clean $((6*7))")
	p.await(`\nclean 42\s+host> *$`)
	equal(t, "the title, the clipboard and the mouse", p.tmux("display", "-p", "#{pane_title}|#{buffer_sample}|#{mouse_any_flag}"), title+"||0")

	var typed, shown, sizes string
	for _, e := range g.events("command") {
		switch e.GetKind() {
		case "command.stdin":
			typed += string(bodyNamed(e, "stdin").GetData())
		case "command.output":
			shown += string(bodyNamed(e, "stdout").GetData())
		}
		if size := e.GetCommand().GetTerminal(); size != nil {
			sizes += fmt.Sprintf("%dx%d ", size.GetColumns(), size.GetRows())
		}
	}
	contains(t, typed, "exec sleep 600'\r\x03python3 /screen.py\r", "exit 3\r")
	contains(t, sizes, "100x30 ", "120x40 ")
	all, _ := g.follow(strings.Fields(again)[3])
	equal(t, "the recording", shown, all)
	contains(t, w.cli(t, "sandbox", "shell", g.GetId()).stderr, "needs a terminal")
}

func TestATerminalLosesNoLastOutputAndIsHungUp(t *testing.T) {
	t.Parallel()
	w := shared(t)
	g := w.guest(t)
	size := &firebreakv1.TerminalSize{Columns: 80, Rows: 24}
	spec := shell(`trap '' HUP; sleep 600 & echo $TERM >/dev/tty; seq 30000 >&2`)
	spec.User = "nobody"
	output, _ := g.follow(g.start(&firebreakv1.StartCommandRequest{Spec: spec, Terminal: size}).GetId())
	if lines := strings.Split(output, "\r\n"); len(lines) != 30002 || lines[0] != "xterm-256color" {
		t.Errorf("%d lines, from %.40q", len(lines), output)
	}

	waiting := g.start(&firebreakv1.StartCommandRequest{Spec: shell("echo ready; exec sleep 600"), Terminal: size})
	g.awaitOutput(waiting.GetId(), 7)
	check(t, w.Stdin(t.Context(), waiting).Close())
	_, ended := g.follow(waiting.GetId())
	equal(t, "the signal", ended.GetSignal(), 1)
	wantCode(t, w.Resize(t.Context(), g.GetId(), g.start(&firebreakv1.StartCommandRequest{Spec: shell("sleep 600")}).GetId(), size), codes.FailedPrecondition, "no terminal")
}

package test

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// ranAndClosed wants the engagement that a run has named to have nothing left but evidence, and returns that.
func (w *world) ranAndClosed(t *testing.T, stderr string) string {
	t.Helper()
	match := regexp.MustCompile(`this run is the engagement ([a-z0-9-]+)`).FindStringSubmatch(stderr)
	if match == nil {
		t.Fatalf("no engagement is named in %q", stderr)
	}
	equal(t, "sandboxes left", w.ok(t, "sandbox", "list", "-e", match[1], "--json"), "")
	bundle := filepath.Join(t.TempDir(), "run.bundle")
	contains(t, w.ok(t, "evidence", "export", "-e", match[1], "-o", bundle, "--json"), `"sealed":true`)
	return w.ok(t, "evidence", "show", bundle)
}

func TestARunCleansUpHoweverItEnds(t *testing.T) {
	w := shared(t)
	h, decoy := w.target(t), w.target(t)
	name := uniqueName("run")
	file := writeFile(t, "e.yaml", engagementFile(name, "1h", h.v4)+"caps: {ttl: 20m}\n")
	start := func(t *testing.T, args ...string) *exec.Cmd {
		cmd := w.access.Command(t.Context(), append([]string{"run", "-f", file}, args...)...)
		cmd.Dir = t.TempDir()
		return cmd
	}
	kept := func(t *testing.T, cmd *exec.Cmd, name string) string {
		text, err := os.ReadFile(filepath.Join(cmd.Dir, name))
		check(t, err)
		return string(text)
	}

	t.Run("ItsCommandFails", func(t *testing.T) {
		t.Parallel()
		cmd := start(t, "--copy-in", file+":/out/copy", "--copy-out", "/missing", "--copy-out", "/out:deep/results", "--evidence", "all.bundle",
			"sh", "-c", "cat; curl -s "+h.v4+" >/out/page; curl -s "+decoy.v4+"; exit 3")
		cmd.Stdin = strings.NewReader("some input")
		r := w.finish(t, cmd)
		equal(t, "its status", r.exit, 3)
		equal(t, "its output", r.stdout, "some input")
		contains(t, r.stderr, "engagement "+name+"-", decoy.v4, "not in scope", "--copy-out /missing")
		contains(t, kept(t, cmd, "deep/results/page")+kept(t, cmd, "deep/results/copy"), "hello from "+h.v4, "name: "+name+"\n")
		contains(t, w.ranAndClosed(t, r.stderr), "exit 3", decoy.v4)
		contains(t, w.ok(t, "evidence", "verify", cmd.Dir+"/all.bundle", "--json"), `"sealed":true`)
		untouched(t, decoy.Node)
	})
	t.Run("AFileIsMissing", func(t *testing.T) {
		t.Parallel()
		r := w.finish(t, start(t, "--json", "--name", name+"-named", "--copy-out", "/missing", "--", "echo", "done"))
		var result struct{ Engagement, Stdout string }
		check(t, json.Unmarshal([]byte(r.stdout), &result))
		equal(t, "its status", r.exit, 125)
		equal(t, "its result", result.Engagement+" "+result.Stdout, name+"-named done\n")
		w.ranAndClosed(t, r.stderr)
	})
	t.Run("ItIsPaused", func(t *testing.T) {
		t.Parallel()
		// Its output is more than a pipe holds, so the run cannot copy out until we have read that.
		cmd := start(t, "--name", name+"-paused", "--copy-out", "/input", "--", "sh", "-c", "echo; cat >/input; head -c 200000 /dev/zero")
		stdin, errIn := cmd.StdinPipe()
		stdout, errOut := cmd.StdoutPipe()
		stderr, errErr := cmd.StderrPipe()
		check(t, errors.Join(errIn, errOut, errErr, w.Host.Do(cmd.Start)))
		_, err := io.CopyN(io.Discard, stdout, 1)
		check(t, err)
		target := firebreak.EngagementTarget(name + "-paused")
		w.pause(t, target)
		_, err = io.WriteString(stdin, "given in a pause")
		check(t, errors.Join(err, stdin.Close()))
		time.Sleep(time.Second) // For that to be refused, of which nothing shows.
		w.unpause(t, target)
		eventually(t, func() error { return countIs(strings.Count(w.ok(t, "events", "-e", name+"-paused"), "command.end"), 1) })
		w.pause(t, target)
		_, err = io.CopyN(io.Discard, stdout, 200000)
		check(t, err)
		for lines := bufio.NewScanner(stderr); lines.Scan() && !strings.Contains(lines.Text(), "waiting until it is resumed"); {
		}
		w.unpause(t, target)
		check(t, cmd.Wait())
		equal(t, "its input", kept(t, cmd, "input"), "given in a pause")
	})
	t.Run("NoSandboxStarts", func(t *testing.T) {
		t.Parallel()
		r := w.finish(t, start(t, "--template", "none", "--", "true"))
		equal(t, "its status", r.exit, 125)
		contains(t, r.stderr, `no template "none"`)
		w.ranAndClosed(t, r.stderr)
	})
	t.Run("ItsNameIsAnothers", func(t *testing.T) {
		t.Parallel()
		other := w.engagement(t)
		equal(t, "its status", w.finish(t, start(t, "--name", other, "--", "true")).exit, 125)
		reply, err := w.Engagements.GetEngagement(t.Context(), &firebreakv1.GetEngagementRequest{Name: other})
		check(t, err)
		equal(t, "the other's state", reply.GetEngagement().GetState(), firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING)
	})
	t.Run("ItsScopeNeedsApproval", func(t *testing.T) {
		t.Parallel()
		w.ok(t, "tenant", "create", name)
		w.ok(t, "tenant", "update", name, "--scope-approval")
		contains(t, w.finish(t, start(t, "--tenant", name, "--", "true")).stderr, "does not wait for that")
		contains(t, w.ok(t, "engagement", "list", "--tenant", name), " closed ")
	})
	t.Run("AFlagIsWrong", func(t *testing.T) {
		t.Parallel()
		for want, flag := range map[string]string{"expected LOCAL:PATH": "--copy-in=a", "no such file": "--copy-in=a:/b", `not "-"`: "--evidence=-", "not a directory": "--copy-out=/a:" + file + "/b"} {
			if r := w.finish(t, start(t, flag, "true")); r.exit != 125 || !strings.Contains(r.stderr, want) || strings.Contains(r.stderr, "this run is") {
				t.Errorf("%s: %+v", flag, r)
			}
		}
	})
	for how, want := range map[string]int{"CtrlC": 130, "ItsReaderLeaves": 141} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			var stderr strings.Builder
			cmd := start(t, "--evidence", "all.bundle", "--", "sh", "-c", "while echo still here; do sleep 1; done")
			stdout, err := cmd.StdoutPipe()
			check(t, err)
			cmd.Stderr = &stderr
			check(t, w.Host.Do(cmd.Start))
			_, err = bufio.NewReader(stdout).ReadString('\n')
			check(t, err)
			if how == "CtrlC" {
				check(t, cmd.Process.Signal(unix.SIGINT))
				_, _ = io.Copy(io.Discard, stdout)
			}
			_, _ = stdout.Close(), cmd.Wait()
			equal(t, "its status", cmd.ProcessState.ExitCode(), want)
			contains(t, w.ranAndClosed(t, stderr.String()), "still here")
			w.ok(t, "evidence", "verify", cmd.Dir+"/all.bundle")
		})
	}
}

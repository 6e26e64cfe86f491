package cli

import (
	"bytes"
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var update = flag.Bool("update", false, "write the CLI's reference page")

func newRoot() *cobra.Command { return (&app{stdout: io.Discard, stderr: io.Discard}).root() }

// parse does all that Execute does before a command runs, and returns the command's path.
func parse(args []string) (string, error) {
	cmd, rest, err := newRoot().Find(args)
	if err == nil {
		err = cmd.ParseFlags(rest)
	}
	if err != nil {
		return "", err
	} else if cmd.HasSubCommands() {
		return "", fmt.Errorf("%q has no such command", cmd.CommandPath())
	}
	return pathOf(cmd), errors.Join(cmd.ValidateArgs(cmd.Flags().Args()), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
}

// calls has bash read a script, with no programs and no files to redirect, and returns the arguments of each `firebreak`.
func calls(t *testing.T, script string) (all [][]string) {
	t.Helper()
	const prelude = `firebreak() { printf '%s\n' "$(printf '%s\37' "$@")" >&3; echo 1; }
		source() { :; }; command_not_found_handle() { echo 1; }; exec 3>&1 >/dev/null` + "\n"
	dir := t.TempDir()
	cmd := exec.CommandContext(t.Context(), "bash", "--norc", "-c", prelude+regexp.MustCompile(` (<|>>?) ?[^ (\n]+`).ReplaceAllString(script, ""))
	cmd.Dir, cmd.Env = dir, []string{"PATH=" + dir, "HOME=" + dir}
	for _, match := range regexp.MustCompile(`\$([A-Z_]+)`).FindAllStringSubmatch(script, -1) {
		cmd.Env = append(cmd.Env, match[1]+"=1")
	}
	output, err := cmd.Output()
	if err != nil {
		t.Errorf("bash cannot read %q: %v", script, err)
	}
	for line := range strings.Lines(string(output)) {
		all = append(all, strings.Split(strings.TrimSuffix(line, "\x1f\n"), "\x1f"))
	}
	return all
}

func TestEveryCommandsHelpHasExamplesThatParse(t *testing.T) {
	var paths []string
	walk(newRoot(), func(cmd *cobra.Command) {
		if paths = append(paths, pathOf(cmd)); cmd.IsAdditionalHelpTopicCommand() {
			return
		}
		shown := false
		for _, args := range calls(t, cmd.Example) {
			path, err := parse(args)
			if err != nil {
				t.Errorf("%s: its example %q: %v", cmd.CommandPath(), args, err)
			}
			shown = shown || !cmd.HasParent() || strings.HasPrefix(path+" ", pathOf(cmd)+" ")
		}
		if !shown || !strings.Contains(cmd.UsageString(), cmd.Example) {
			t.Errorf("the help of %s has no example of it", cmd.CommandPath())
		}
	})
	for path := range examples {
		if !slices.Contains(paths, path) {
			t.Errorf("there are examples of %q, which is no command", path)
		}
	}
	for path := range slow {
		if !slices.Contains(paths, path) {
			t.Errorf("%q is slow, but is no command", path)
		}
	}
	for _, wrong := range []string{"sandbox lst", "sandbox list --all", "sandbox create", "sandbox show", "sandbox extend 1 --ttl soon", "demo --cluster --keep d"} {
		if _, err := parse(strings.Fields(wrong)); err == nil {
			t.Errorf("%q would pass for an example", wrong)
		}
	}
}

func reference() []byte {
	root := newRoot()
	root.Flag("data-dir").DefValue = "~/.local/share/firebreak"
	var page bytes.Buffer
	page.WriteString("<!-- Generated from the CLI's help by `make generate`. Do not edit. -->\n\n# CLI reference\n\n" +
		"[The CLI](../cli.md) explains contexts, completion and one-step runs. Every command takes these flags:\n\n")
	fmt.Fprintf(&page, "```text\n%s```\n\n| Command | Does |\n|---|---|\n", root.PersistentFlags().FlagUsages())
	for _, cmd := range root.Commands() {
		fmt.Fprintf(&page, "| [`%s`](#%[1]s) | %s |\n", cmd.Name(), cmd.Short)
	}
	var add func(*cobra.Command)
	add = func(cmd *cobra.Command) {
		fmt.Fprintf(&page, "\n%s %s\n\n", strings.Repeat("#", 2+strings.Count(pathOf(cmd), " ")), pathOf(cmd))
		if cmd.IsAdditionalHelpTopicCommand() {
			fmt.Fprintf(&page, "```text\n%s\n```\n", cmd.Long)
			return
		}
		fmt.Fprintln(&page, cmp.Or(cmd.Long, cmd.Short+"."))
		if len(cmd.Aliases) > 0 {
			fmt.Fprintf(&page, "It is also called `%s`.\n", strings.Join(cmd.Aliases, "`, `"))
		}
		if flags := cmd.LocalFlags().FlagUsages(); !cmd.HasSubCommands() {
			fmt.Fprintf(&page, "\n```text\n%s %s\n%s```\n", cmd.Parent().CommandPath(), cmd.Use, flags)
			fmt.Fprintf(&page, "\n```sh\n%s\n```\n", strings.ReplaceAll(strings.TrimSpace(cmd.Example), "\n  ", "\n"))
		} else if flags != "" {
			fmt.Fprintf(&page, "Each of its commands takes:\n\n```text\n%s```\n", flags)
		}
		for _, child := range cmd.Commands() {
			add(child)
		}
	}
	for _, cmd := range root.Commands() {
		add(cmd)
	}
	return page.Bytes()
}

func TestTheCLIsReferenceIsCurrent(t *testing.T) {
	path := filepath.Join(string(testenv.Prefix()), "docs/reference/cli.md")
	if *update {
		testenv.Check(t, os.WriteFile(path, reference(), 0o644))
	}
	page, err := os.ReadFile(path)
	testenv.Check(t, err)
	if !bytes.Equal(page, reference()) {
		t.Errorf("%s is out of date; run `make generate`", path)
	}
}

func TestTheCommandsOnTheCLIsPageParse(t *testing.T) {
	page, err := os.ReadFile(filepath.Join(string(testenv.Prefix()), "docs/cli.md"))
	testenv.Check(t, err)
	n := 0
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllSubmatch(page, -1) {
		for _, args := range calls(t, string(block[1])) {
			if _, err := parse(args); err != nil {
				t.Errorf("%q: %v", args, err)
			}
			n++
		}
	}
	if n == 0 {
		t.Error("it has no command")
	}
	for _, status := range regexp.MustCompile(`(?m)^  (\d\S*)`).FindAllStringSubmatch(exitCodes().Long, -1) {
		if !bytes.Contains(page, []byte("\n| "+status[1]+" |")) {
			t.Errorf("it lacks the exit status %s", status[1])
		}
	}
}

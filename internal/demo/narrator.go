package demo

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/plain"
)

// A narrator has a lab and a directory, and shows what it does in them.
type narrator struct {
	out    io.Writer
	dir    string
	lab    *lab.Lab
	access *lab.Access
	steps  int
}

func newNarrator(out io.Writer) (s *narrator, err error) {
	s = &narrator{out: out}
	// Not /tmp, which is often small, or mounted so that a jail there has no devices.
	if s.dir, err = os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "firebreak-demo-"); err != nil {
		return nil, err
	}
	if s.lab, err = lab.New(); err != nil {
		return nil, errors.Join(err, os.RemoveAll(s.dir))
	}
	return s, nil
}

func (s *narrator) close() {
	s.lab.Close()
	_ = os.RemoveAll(s.dir)
}

func (s *narrator) step(title string) {
	s.steps++
	fmt.Fprintf(s.out, "\n%d. %s\n", s.steps, title)
}

func (s *narrator) say(format string, args ...any) {
	for line := range strings.Lines(plain.Text(fmt.Sprintf(format, args...))) {
		fmt.Fprintln(s.out, "   "+strings.TrimSuffix(line, "\n"))
	}
}

// cli shows a command, runs it, and returns what it printed.
func (s *narrator) cli(ctx context.Context, args ...string) (stdout, stderr string, err error) {
	return s.run(s.announce(ctx, args...))
}

// announce shows a command as one would type it, and prepares it.
func (s *narrator) announce(ctx context.Context, args ...string) *exec.Cmd {
	typed := "$ firebreak"
	for _, arg := range args {
		if strings.Contains(arg, " ") {
			arg = "'" + arg + "'"
		}
		typed += " " + arg
	}
	s.say("%s", typed)
	return s.access.Command(ctx, args...)
}

// run shows nothing, so any goroutine may call it.
func (s *narrator) run(cmd *exec.Cmd) (stdout, stderr string, err error) {
	var out, problems bytes.Buffer
	cmd.Dir, cmd.Stdout, cmd.Stderr = s.dir, &out, &problems
	if err := s.lab.Host.Do(cmd.Run); err != nil {
		return out.String(), problems.String(), fmt.Errorf("firebreak %s: %w: %s", cmd.Args[1], err, problems.Bytes())
	}
	return out.String(), problems.String(), nil
}

// show runs a command, and shows what it printed.
func (s *narrator) show(ctx context.Context, args ...string) (string, error) {
	output, _, err := s.cli(ctx, args...)
	s.say("%s", output)
	return strings.TrimSpace(output), err
}

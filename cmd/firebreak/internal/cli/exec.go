package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/plain"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// jsonOutputBytes is how much of each stream --json holds.
const jsonOutputBytes = 16 << 20

// A head keeps the start of what is written to it.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), jsonOutputBytes-len(*h))]...)
	return len(p), nil
}

// exec runs commands in the VMs that its usage calls noun.
func (a *app) exec(noun string, find finder) *cobra.Command {
	spec := &firebreakv1.CommandSpec{Env: map[string]string{}}
	var noStdin, detach bool
	var requestID string
	cmd := a.call("exec "+noun+" [flags] -- CMD...", "Run a command, and exit with its status", 2, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		spec.Argv = args[1:]
		if err := checkArgv(spec.GetArgv()); err != nil {
			return err
		}
		id, err := find(ctx, client, args[0])
		if err != nil {
			return err
		}
		if detach {
			spec.Timeout = cmp.Or(spec.GetTimeout(), durationpb.New(longestDuration))
			c, err := client.Start(ctx, &firebreakv1.StartCommandRequest{Sandbox: id, Spec: spec, RequestId: requestID})
			if err != nil {
				return err
			}
			return a.result(c, c.GetId())
		} else if requestID != "" {
			return errors.New("--request-id needs --detach")
		}
		return a.showOutput(func(streams firebreak.Streams) (*firebreakv1.Command, error) {
			if !noStdin && !isTerminal(os.Stdin) {
				streams.Stdin = os.Stdin
			}
			return client.Run(ctx, id, spec, streams)
		})
	})
	cmd.Long = "Run a command, and exit with its status: 128+N if signal N ended it, 124 if it timed out,\n" +
		"and 125 if Firebreak failed. What was denied while it ran is printed on standard error."
	addSpecFlags(cmd, spec, "10m, or with --detach 30d")
	flags := cmd.Flags()
	flags.BoolVarP(&noStdin, "no-stdin", "n", false, "do not pass standard input on; a terminal never is")
	flags.BoolVarP(&detach, "detach", "d", false, "print its id and leave it running, with no input")
	flags.StringVar(&requestID, "request-id", "", "with --detach, makes a retry return what the first try started")
	return cmd
}

// checkArgv refuses what the API's strings cannot carry.
func checkArgv(argv []string) error {
	for i, arg := range argv {
		if !utf8.ValidString(arg) {
			return fmt.Errorf("argument %d is not UTF-8; send such bytes on standard input or in a file", i)
		}
	}
	return nil
}

func addSpecFlags(cmd *cobra.Command, spec *firebreakv1.CommandSpec, defaultTimeout string) {
	flags := cmd.Flags()
	flags.Var(durationFlag{&spec.Timeout}, "timeout", "when to end it and all that it started (default "+defaultTimeout+")")
	flags.Var(pairsFlag(spec.Env), "env", "an environment variable; repeatable")
	flags.StringVarP(&spec.Directory, "dir", "C", "", "where it runs (default the user's home)")
	flags.StringVarP(&spec.User, "user", "u", "", "USER[:GROUP], by name or number (default root)")
}

// showOutput gives follow our streams for a command's output, and returns the status to exit with. more is for --json.
func (a *app) showOutput(follow func(firebreak.Streams) (*firebreakv1.Command, error), more ...member) error {
	// A reader that leaves, as head(1) does, must give an error that cancels the command.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	var stdout, stderr head
	streams := firebreak.Streams{Stdout: &stdout, Stderr: &stderr}
	flushStdout, flushStderr := func() {}, func() {}
	if !a.json {
		streams.Stdout, flushStdout = guarded(os.Stdout)
		streams.Stderr, flushStderr = guarded(os.Stderr)
	}
	c, err := follow(streams)
	flushStdout()
	flushStderr()
	switch {
	case errors.Is(err, syscall.EPIPE):
		return exitStatus(exitSignalBase + syscall.SIGPIPE)
	case err != nil:
		return err
	}
	return a.conclude(c, stdout, stderr, more...)
}

// conclude says how a command ended, and returns the status to exit with. The output and more are for --json.
func (a *app) conclude(c *firebreakv1.Command, stdout, stderr []byte, more ...member) error {
	exit, remark := outcome(c)
	if a.json {
		if err := a.result(slices.Concat(describe(c), more, object{bytesMember("stdout", stdout), bytesMember("stderr", stderr)})); err != nil {
			return err
		}
		return exit
	}
	for _, line := range append(interference(c), remark) {
		if line != "" {
			a.tell("%s", plain.Line(line))
		}
	}
	return exit
}

func outcome(c *firebreakv1.Command) (exit exitStatus, remark string) {
	switch c.GetState() {
	case firebreakv1.CommandState_COMMAND_STATE_EXITED:
		return exitStatus(c.GetExitCode()), ""
	case firebreakv1.CommandState_COMMAND_STATE_SIGNALED:
		return exitStatus(exitSignalBase + c.GetSignal()), fmt.Sprintf("the command was ended by signal %d %s", c.GetSignal(), unix.SignalName(syscall.Signal(c.GetSignal())))
	case firebreakv1.CommandState_COMMAND_STATE_TIMED_OUT:
		return exitTimedOut, "the command timed out, and all that it started was ended"
	case firebreakv1.CommandState_COMMAND_STATE_OUTPUT_LIMIT:
		return exitExecFailure, "the command was ended because its output could not be kept; write it to a file and use `sandbox cp`"
	default:
		return exitExecFailure, "the command was " + word(c.GetState())
	}
}

// interference says what the proxy stopped, a line for each reason, so that a block is not taken
// for a finding.
func interference(c *firebreakv1.Command) []string {
	const maxReasons, maxNamed = 8, 3
	var reasons []string
	destinations, attempts := map[string][]string{}, map[string]uint64{}
	for _, denial := range c.GetDenials() {
		reason := denial.GetReason()
		if attempts[reason] == 0 {
			reasons = append(reasons, reason)
		}
		attempts[reason] += denial.GetCount()
		destinations[reason] = append(destinations[reason], denial.GetDestination())
	}

	var lines []string
	rest := c.GetDeniedCount()
	for _, reason := range reasons[:min(len(reasons), maxReasons)] {
		all := destinations[reason]
		named := strings.Join(all[:min(len(all), maxNamed)], ", ")
		if len(all) > maxNamed {
			named += fmt.Sprintf(" and %d more", len(all)-maxNamed)
		}
		lines = append(lines, fmt.Sprintf("denied %s on %s: %s", counted(attempts[reason], "attempt"), named, reason))
		rest -= attempts[reason]
	}
	if rest > 0 {
		lines = append(lines, fmt.Sprintf("denied %s; see `firebreak events`", counted(rest, "more attempt")))
	}
	if c.GetShedCount() > 0 {
		lines = append(lines, fmt.Sprintf("incomplete scan: a limit or a stall kept %s from being sent; slow down, and see `firebreak events`", counted(c.GetShedCount(), "probe")))
	}
	if n := c.GetMissingOutputSize(); n > 0 {
		lines = append(lines, fmt.Sprintf("%s of its output went missing while its host's nodeagent restarted", counted(n, "byte")))
	}
	if c.GetDenialsUnknown() {
		lines = append(lines, "the proxy was down for part of this command, so its network results may be incomplete")
	}
	return lines
}

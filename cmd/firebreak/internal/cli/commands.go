package cli

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) commands() *cobra.Command {
	req := &firebreakv1.ListCommandsRequest{}
	cmd := a.call("commands ID", "List the commands that a sandbox is running or has run", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Sandbox = args[0]
		return list(a, client.ListCommands(ctx, req), "ID STATE STATUS STARTED STDOUT STDERR COMMAND", func(c *firebreakv1.Command) []string {
			var status string
			if c.GetEndTime() != nil {
				exit, _ := outcome(c)
				status = strconv.Itoa(int(exit))
			}
			return []string{
				c.GetId(), word(c.GetState()), status, when(c.GetStartTime()), fmt.Sprint(c.GetStdoutSize()), fmt.Sprint(c.GetStderrSize()),
				fmt.Sprintf("%.80s", strings.Join(spelled(c.GetArgv()), " ")),
			}
		})
	})
	cmd.Example = "  firebreak sandbox commands $ID --running"
	cmd.Flags().BoolVar(&req.RunningOnly, "running", false, "only those that have not ended")
	return cmd
}

func (a *app) attach() *cobra.Command {
	req := &firebreakv1.StreamCommandRequest{}
	var cmd *cobra.Command
	cmd = a.call("attach ID COMMAND", "Print a command's output until it ends, and exit with its status", 2, 2, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Sandbox, req.Id = args[0], args[1]
		c, err := client.GetCommand(ctx, req.GetSandbox(), req.GetId())
		if err != nil {
			return err
		}
		if c.GetTerminal() && c.GetStdinOpen() && !a.json && isTerminal(os.Stdin) && isTerminal(os.Stdout) {
			if !cmd.Flags().Changed("stdout-offset") {
				req.StdoutOffset = c.GetStdoutSize() - min(c.GetStdoutSize(), replayBytes)
			}
			return a.interact(ctx, client, c, req.GetStdoutOffset(), c.GetStdoutSize()-min(c.GetStdoutSize(), req.GetStdoutOffset()))
		}
		return a.showOutput(func(streams firebreak.Streams) (*firebreakv1.Command, error) {
			return client.Follow(ctx, req, streams.Stdout, streams.Stderr)
		})
	})
	cmd.Long = "Print a command's output from the start or from the offsets, until it ends, and exit as `exec` does. Ctrl-C leaves\n" +
		"it running. At a terminal, a command from `sandbox shell` takes your keys again."
	cmd.Example = "  CMD=$(firebreak sandbox exec $ID --detach -- nmap -p- 198.51.100.7)\n  firebreak sandbox attach $ID $CMD >scan.txt\n" +
		"  firebreak sandbox attach $ID $CMD --stdout-offset $(stat -c %s scan.txt) >>scan.txt"
	cmd.Flags().Uint64Var(&req.StdoutOffset, "stdout-offset", 0, "how many bytes of standard output to skip")
	cmd.Flags().Uint64Var(&req.StderrOffset, "stderr-offset", 0, "how many bytes of standard error to skip")
	return cmd
}

func parseSignal(name string) (int, error) {
	number, err := strconv.Atoi(name)
	if err != nil {
		number = int(unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG")))
	}
	if number < 1 || number > 64 {
		return 0, fmt.Errorf("unknown signal %q; give a name such as TERM, INT or HUP, or a number from 1 to 64", name)
	}
	return number, nil
}

func (a *app) signal() *cobra.Command {
	cmd := a.call("signal ID COMMAND [SIGNAL]", "Send a signal to a command's process group; TERM by default", 2, 3, func(ctx context.Context, client *firebreak.Client, args []string) error {
		number, err := parseSignal(append(args, "TERM")[2])
		if err == nil {
			err = client.Signal(ctx, args[0], args[1], number)
		}
		if err != nil {
			return err
		}
		return a.result(object{{"id", args[1]}, {"sandbox", args[0]}, {"signal", number}})
	})
	cmd.Example = "  firebreak sandbox signal $ID $CMD INT"
	return cmd
}

func (a *app) cancel() *cobra.Command {
	cmd := a.call("cancel ID COMMAND", "End a command and all that it started", 2, 2, func(ctx context.Context, client *firebreak.Client, args []string) error {
		c, err := client.Cancel(ctx, args[0], args[1])
		if err != nil {
			return err
		}
		return a.result(c)
	})
	cmd.Example = "  firebreak sandbox cancel $ID $CMD"
	return cmd
}

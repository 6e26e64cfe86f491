// Package cli is the firebreak command. It reaches the API through the Go SDK alone.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// Exit statuses. `sandbox exec` exits with its command's, and so keeps its own out of the way, as
// timeout(1) does.
const (
	exitFailure     = 1
	exitTimedOut    = 124
	exitExecFailure = 125
	exitSignalBase  = 128
)

// An app is what every command shares.
type app struct {
	json                     bool
	context, dataDir, tenant string
	// given reports whether one of those flags is on the command line.
	given          func(flag string) bool
	stdout, stderr io.Writer
	// status is nil unless standard error is a terminal.
	status *statusLine
}

// An exitStatus ends the program with no further message.
type exitStatus int

func (e exitStatus) Error() string { return fmt.Sprint("exit status ", int(e)) }

// Main runs a command line and returns its exit status.
func Main(args []string) int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	context.AfterFunc(ctx, stop) // A second signal ends us at once.

	a := &app{stdout: os.Stdout, stderr: os.Stderr, status: statusOn(os.Stderr)}
	root := a.root()
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	if exit, ok := errors.AsType[exitStatus](err); ok || err == nil {
		return int(exit)
	}
	if ctx.Err() != nil {
		return exitSignalBase + int(syscall.SIGINT)
	}
	a.printError(err)
	if slices.Contains([]string{"exec", "shell", "attach", "run"}, cmd.Name()) {
		return exitExecFailure
	}
	return exitFailure
}

func (a *app) root() *cobra.Command {
	root := group("firebreak", "Contain an AI-driven security test, and prove what happened",
		a.dev(), a.doctor(), a.demo(), a.selftest(), a.serve(), a.console(),
		a.withHalting(a.engagement(), haltableEngagement), a.withHalting(a.sandbox(), haltableSandbox), a.halts(),
		a.snapshots(), a.replica(), a.branch(), a.holds(), a.grants(), a.secrets(), a.events(), a.alerts(), a.evidence(), a.scope(),
		a.trajectory(), a.callbacks(), a.board(), a.template(), a.withHalting(a.tenants(), haltableTenant), a.tokens(), a.login(), a.audit(),
		a.networks(), a.nodes(), a.cluster())
	root.AddCommand(a.initFile(), a.schema(), a.run(), a.contexts(), a.mcp(), exitCodes())
	root.SilenceUsage, root.SilenceErrors = true, true
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
	})
	flags := root.PersistentFlags()
	flags.BoolVar(&a.json, "json", false, "print JSON, one object a line")
	flags.StringVar(&a.dataDir, "data-dir", firebreak.DefaultDataDir(), "where dev keeps its state (FIREBREAK_DATA_DIR)")
	flags.StringVar(&a.tenant, "tenant", "", "the tenant to work in, for a platform token (FIREBREAK_TENANT)")
	flags.StringVar(&a.context, "context", "", "the cluster to call, in place of the current one (FIREBREAK_CONTEXT)")
	a.given = flags.Changed
	addCompletionCommand(root)
	walk(root, func(cmd *cobra.Command) {
		if doing := slow[pathOf(cmd)]; doing != "" {
			a.showProgress(cmd, doing)
		}
		addExamples(cmd)
		a.addCompletions(cmd)
	})
	return root
}

// walk visits a command after all those below it.
func walk(cmd *cobra.Command, visit func(*cobra.Command)) {
	for _, child := range cmd.Commands() {
		walk(child, visit)
	}
	visit(cmd)
}

// pathOf is how a command is typed, after the program's name.
func pathOf(cmd *cobra.Command) string {
	_, path, _ := strings.Cut(cmd.CommandPath(), " ")
	return path
}

// group holds subcommands. Cobra alone would answer an unknown one with help and success.
func group(use, short string, children ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: cobra.ArbitraryArgs, SuggestionsMinimumDistance: 2}
	cmd.FParseErrWhitelist.UnknownFlags = true // The unknown command is the mistake to report.
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return cmd.Help()
		}
		hint := fmt.Sprintf("see `%s --help`", cmd.CommandPath())
		if like := cmd.SuggestionsFor(args[0]); len(like) > 0 {
			hint = fmt.Sprintf("did you mean %q?", like[0])
		}
		return fmt.Errorf("unknown command %q; %s", args[0], hint)
	}
	cmd.AddCommand(children...)
	return cmd
}

const many = 1 << 30

// command takes from least to most arguments.
func command(use, short string, least, most int, run func(ctx context.Context, args []string) error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) < least || len(args) > most {
				return fmt.Errorf("usage: %s", cmd.UseLine())
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error { return run(cmd.Context(), args) },
	}
}

// call is a command that needs the API.
func (a *app) call(use, short string, least, most int, run func(context.Context, *firebreak.Client, []string) error) *cobra.Command {
	return command(use, short, least, most, func(ctx context.Context, args []string) error {
		client, err := a.connect()
		if err != nil {
			return err
		}
		defer client.Close()
		return run(ctx, client, args)
	})
}

// deleteEach goes on after a failure.
func (a *app) deleteEach(ids []string, remove func(id string) error) error {
	var errs []error
	for _, id := range ids {
		err := remove(id)
		if err == nil {
			err = a.result(object{{"id", id}, {"state", "deleted"}})
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

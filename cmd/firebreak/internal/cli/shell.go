package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/plain"
	"github.com/firebreak-dev/firebreak/internal/wait"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	detachKey = 0x1d // Ctrl-]
	// replayBytes are shown again on a return to a terminal, which also puts back the modes that they set.
	replayBytes = 1 << 20
)

var errDetached = errors.New("detached")

func (a *app) shell(noun string, find finder) *cobra.Command {
	spec := &firebreakv1.CommandSpec{Env: map[string]string{}}
	cmd := a.call("shell "+noun+" [flags] [-- CMD...]", "Work at a terminal, which is recorded as evidence", 1, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		if a.json || !isTerminal(os.Stdin) || !isTerminal(os.Stdout) {
			return errors.New("this needs a terminal, and has no --json; use `exec` in scripts")
		}
		id, err := find(ctx, client, args[0])
		if err != nil {
			return err
		}
		if spec.Argv = args[1:]; len(spec.GetArgv()) == 0 {
			spec.Argv = []string{"sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"}
		}
		spec.Timeout = cmp.Or(spec.GetTimeout(), durationpb.New(longestDuration))
		c, err := client.Start(ctx, &firebreakv1.StartCommandRequest{Sandbox: id, Spec: spec, Terminal: terminalSize()})
		if err != nil {
			return err
		}
		err = a.interact(ctx, client, c, 0, 0)
		if ctx.Err() != nil { // Our own terminal has hung up.
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
			defer cancel()
			_, _ = client.Cancel(ctx, id, c.GetId())
		}
		return err
	})
	cmd.Long = "Work at a terminal, with bash or sh unless CMD is given, and exit as `exec` does. What is typed and shown is\n" +
		"recorded as evidence. Ctrl-] leaves it running, for `sandbox attach`."
	cmd.Example = "  firebreak sandbox shell $ID\n  firebreak sandbox shell $ID -- python3"
	addSpecFlags(cmd, spec, "none")
	return cmd
}

func terminalSize() *firebreakv1.TerminalSize {
	columns, rows, _ := term.GetSize(int(os.Stdout.Fd()))
	return &firebreakv1.TerminalSize{Columns: uint32(min(cmp.Or(max(columns, 0), 80), 10000)), Rows: uint32(min(cmp.Or(max(rows, 0), 24), 10000))}
}

// interact joins our terminal to a command's, and shows its output from an offset. Of that, past bytes have been shown before.
func (a *app) interact(ctx context.Context, client *firebreak.Client, c *firebreakv1.Command, offset, past uint64) error {
	ours, err := borrowTerminal()
	if err != nil {
		return err
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	go followSize(ctx, client, c)
	var typing sync.WaitGroup
	typing.Go(func() { end(passKeys(ctx, ours.keys, client.Stdin(ctx, c))) })
	screen := &plain.Screen{To: os.Stdout, Past: past}
	ended, err := client.Follow(ctx, &firebreakv1.StreamCommandRequest{Sandbox: c.GetSandbox(), Id: c.GetId(), StdoutOffset: offset}, screen, nil)
	cause := context.Cause(ctx)
	end(nil)
	typing.Wait()
	ours.giveBack(screen.Asked)
	if err == nil {
		return a.conclude(ended, nil, nil)
	}
	fmt.Fprintln(a.stderr)
	if errors.Is(cause, errDetached) {
		a.tell("it goes on; return to it with `firebreak sandbox attach %s %s`", c.GetSandbox(), c.GetId())
		return nil
	}
	return cmp.Or(cause, err)
}

// passKeys sends what is typed until the key to detach. Keys that the sandbox refuses, as it does while it is
// paused, are lost. Another goroutine does the sending, so that the key to detach works while a send waits.
func passKeys(ctx context.Context, from <-chan []byte, to io.Writer) error {
	typed := make(chan []byte, 1024)
	defer close(typed)
	go func() {
		for keys := range typed {
			_, _ = to.Write(keys)
		}
	}()
	for {
		select {
		case keys, open := <-from:
			if !open {
				return errors.New("the terminal can no longer be read")
			}
			if bytes.IndexByte(keys, detachKey) >= 0 {
				return errDetached
			}
			select {
			case typed <- keys:
			case <-ctx.Done():
			}
		case <-ctx.Done():
			return nil
		}
	}
}

// followSize keeps a command's terminal as large as ours.
func followSize(ctx context.Context, client *firebreak.Client, c *firebreakv1.Command) {
	changes := make(chan os.Signal, 1)
	signal.Notify(changes, syscall.SIGWINCH)
	defer signal.Stop(changes)
	for {
		if client.Resize(ctx, c.GetSandbox(), c.GetId(), terminalSize()) != nil && wait.Sleep(ctx, time.Second) {
			continue
		}
		select {
		case <-changes:
		case <-ctx.Done():
			return
		}
	}
}

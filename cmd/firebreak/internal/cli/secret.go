package cli

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// The sizes that SetSecret takes.
const (
	minSecret = 4
	maxSecret = 16 << 10
)

func (a *app) secrets() *cobra.Command {
	set := a.call("set NAME", "Store or replace a secret, read from standard input", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		value, err := a.readSecret(ctx)
		if err != nil {
			return fmt.Errorf("reading the secret from standard input: %w", err)
		}
		secret, err := client.SetSecret(ctx, args[0], value)
		if err != nil {
			return err
		}
		return a.result(secret, secret.GetName())
	})
	set.Example = "  firebreak secret set shop-token < token.txt"
	all := a.call("list", "List secrets, without their values", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListSecrets(ctx), "NAME VERSION UPDATED", func(s *firebreakv1.Secret) []string {
			return []string{s.GetName(), fmt.Sprint(s.GetVersion()), when(s.GetUpdateTime())}
		})
	})
	remove := a.call("delete NAME...", "Delete secrets", 1, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		return a.deleteEach(args, func(name string) error { return client.DeleteSecret(ctx, name) })
	})
	return group("secret", "Manage the values behind credentials", set, all, remove)
}

// readSecret drops one line end, as echo and editors add one. A terminal does not show what is typed.
func (a *app) readSecret(ctx context.Context) ([]byte, error) {
	read := func() ([]byte, error) { return io.ReadAll(io.LimitReader(os.Stdin, maxSecret+int64(len("\r\n"))+1)) }
	fd := int(os.Stdin.Fd())
	if before, err := term.GetState(fd); err == nil {
		fmt.Fprint(a.stderr, "Value: ")
		defer fmt.Fprintln(a.stderr)
		defer term.Restore(fd, before) //nolint:errcheck // It is for Ctrl-C, after which nothing more can be done.
		read = func() ([]byte, error) { return term.ReadPassword(fd) }
	}
	var value []byte
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = read()
		done <- err
	}()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case err := <-done:
		if err != nil {
			return nil, err
		}
	}
	if line, ended := bytes.CutSuffix(value, []byte("\n")); ended {
		value = bytes.TrimSuffix(line, []byte("\r"))
	}
	if len(value) < minSecret || len(value) > maxSecret {
		return nil, fmt.Errorf("it must have from %d bytes to %d KiB", minSecret, maxSecret>>10)
	}
	return value, nil
}

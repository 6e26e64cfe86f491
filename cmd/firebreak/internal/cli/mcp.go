package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/mcpserver"
	"github.com/firebreak-dev/firebreak/internal/metrics"
)

const mcpSecretVariable = "FIREBREAK_MCP_SECRET"

func (a *app) mcp() *cobra.Command {
	var cmd *cobra.Command
	var name, listen string
	var overHTTP bool
	var gate mcpserver.Gate
	ttl := durationpb.New(8 * time.Hour)
	cmd = command("mcp [-e NAME] [--http]", "Offer an engagement's sandboxes to a model, as MCP tools", 0, 0, func(ctx context.Context, _ []string) error {
		if !overHTTP && (cmd.Flags().Changed("listen") || len(gate.Hosts) > 0) {
			return errors.New("--listen and --allow-host need --http")
		}
		gate.Secret = cmp.Or(os.Getenv(mcpSecretVariable), rand.Text())
		if err := gate.Check(); err != nil && overHTTP {
			return fmt.Errorf("%s: %w", mcpSecretVariable, err)
		}
		// A client that has gone must give an error, so that the token is still revoked.
		signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
		config, err := a.config()
		if err != nil {
			return err
		}
		agent, err := mcpserver.Connect(ctx, config, name, ttl.AsDuration())
		if err != nil {
			return err
		}
		defer func() { // Not returned, since after a signal no error is printed.
			if err := agent.Close(ctx); err != nil {
				a.printError(err)
			}
		}()
		if t := agent.Minted; t != nil {
			a.note(fmt.Sprintf("working under the agent token %s, until this exits or %s", t.GetId(), when(t.GetExpireTime())))
		}
		server := mcpserver.New(ctx, agent, cmp.Or(metrics.Version, "unknown"))
		if overHTTP {
			return a.serveMCP(ctx, server, listen, gate)
		}
		return server.ServeStdio(ctx)
	})
	cmd.Long = "Offer an engagement's sandboxes to a model, as MCP tools, on standard input and output or by streamable HTTP.\n" +
		"It works under an agent token, so no tool can approve a hold, change the scope or resume. Given a stronger token\n" +
		"and -e, it makes an agent token, and revokes that when it exits.\n" +
		"By HTTP, each request needs the bearer secret in " + mcpSecretVariable + ". If that is not set, one is made and printed."
	cmd.Example = "  firebreak mcp -e shop-q1\n  firebreak mcp -e shop-q1 --http"
	flags := cmd.Flags()
	flags.StringVarP(&name, "engagement", "e", "", "the engagement; an agent token has its own")
	flags.Var(durationFlag{&ttl}, "token-ttl", "the longest that a token made for this run lasts (default 8h)")
	flags.BoolVar(&overHTTP, "http", false, "serve streamable HTTP, and print the URL")
	flags.StringVar(&listen, "listen", "127.0.0.1:8340", "with --http, where to listen")
	flags.StringArrayVar(&gate.Hosts, "allow-host", nil, "with --http, a name by which clients may reach it, besides localhost; repeatable")
	return cmd
}

func (a *app) serveMCP(ctx context.Context, server *mcpserver.Server, address string, gate mcpserver.Gate) error {
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", address)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	defer listener.Close()
	if at, ok := listener.Addr().(*net.TCPAddr); !ok || !at.IP.IsLoopback() {
		a.note("this is plain HTTP beyond loopback, so whoever is on the path can read the secret; put TLS in front of it")
	}
	url := "http://" + listener.Addr().String() + mcpserver.Path
	shown, lines := object{{"id", url}}, []string{url}
	if os.Getenv(mcpSecretVariable) == "" {
		shown, lines = append(shown, member{"secret", gate.Secret}), append(lines, "Authorization: Bearer "+gate.Secret)
	}
	if err := a.result(shown, lines...); err != nil {
		return err
	}
	return server.Serve(ctx, listener, gate)
}

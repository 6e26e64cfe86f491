package cli

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// parseForward reads [LOCAL:]PORT. A LOCAL of 0 is any that is free.
func parseForward(text string) (local string, port uint16, err error) {
	local, remote, two := strings.Cut(text, ":")
	if !two {
		remote = local
	}
	_, localErr := strconv.ParseUint(local, 10, 16)
	number, err := strconv.ParseUint(remote, 10, 16)
	if localErr != nil || err != nil || number == 0 {
		return "", 0, fmt.Errorf("%q is not PORT or LOCAL:PORT, with ports up to 65535", text)
	}
	return local, uint16(number), nil
}

func (a *app) forward(noun string, find finder) *cobra.Command {
	var address string
	cmd := a.call("forward "+noun+" [LOCAL:]PORT...", "Carry local TCP ports into the VM, until Ctrl-C", 2, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		id, err := find(ctx, client, args[0])
		if err == nil { // So that a wrong id is an error now, and not at the first connection.
			_, err = client.StatFile(ctx, firebreak.Path{Sandbox: id, Path: "/"}, false)
		}
		if err != nil {
			return err
		}
		forwards, ctx := errgroup.WithContext(ctx)
		for _, arg := range args[1:] {
			local, port, err := parseForward(arg)
			if err != nil {
				return err
			}
			listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", net.JoinHostPort(address, local))
			if err != nil {
				return err
			}
			forwards.Go(func() error { return client.Forward(ctx, listener, id, port, a.printError) })
			at := listener.Addr().String()
			if err := a.result(object{{"id", at}, {"sandbox", id}, {"port", port}}, fmt.Sprintf("%s -> %d", at, port)); err != nil {
				return err
			}
		}
		return forwards.Wait()
	})
	cmd.Long = "Carry local TCP ports into the VM, until Ctrl-C, and print where each listens. A LOCAL of 0 is any that is free.\n" +
		"Whoever can connect to one reaches the guest, and what answers is the guest's: a page from it runs in your browser, outside any scope."
	cmd.Example = "  firebreak sandbox forward $ID 8080\n  firebreak sandbox forward $ID 15432:5432 0:80"
	cmd.Flags().StringVar(&address, "address", "127.0.0.1", "the local address to listen on")
	return cmd
}

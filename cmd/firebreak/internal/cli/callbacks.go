package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/plain"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) callbacks() *cobra.Command {
	var engagement string
	names := a.call("names -e NAME", "List the names that have been minted", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListCallbackNames(ctx, engagement), "HOST PORT SANDBOX CREATED", func(n *firebreakv1.CallbackName) []string {
			port := "-"
			if n.GetLease() != nil {
				port = fmt.Sprint(n.GetLease().GetPort())
			}
			return []string{bestHost(n), port, cmp.Or(n.GetSandbox(), "-"), when(n.GetCreateTime())}
		})
	})
	remove := a.call("delete -e NAME HOST...", "Delete names, and free their ports", 1, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		return a.deleteEach(args, func(name string) error { return client.DeleteCallbackName(ctx, engagement, name) })
	})
	cmd := group("callbacks", "Mint names for a target to call, and see what arrived",
		a.callbackMint(&engagement), names, a.callbackRespond(&engagement), remove, a.callbackList(&engagement), a.callbackShow(&engagement))
	needEngagement(cmd, &engagement, "whose callbacks")
	return cmd
}

// bestHost is the one that the most targets can reach.
func bestHost(n *firebreakv1.CallbackName) string { return cmp.Or(n.GetPublicHost(), n.GetHost()) }

// responseFlags adds those that describe a response, and returns what reads them.
func responseFlags(cmd *cobra.Command) func() (*firebreakv1.CallbackResponse, error) {
	// The server has the same limit, and explains it.
	const maxBody = 64 << 10
	response, flags := &firebreakv1.CallbackResponse{}, cmd.Flags()
	flags.Uint32Var(&response.Status, "status", 0, "the response's HTTP status (default 200)")
	flags.StringArrayVarP(&response.Headers, "header", "H", nil, `a header of the response, as "Name: value"`)
	body := flags.String("body", "", "the response's body, for HTTP and raw TCP")
	bodyFile := flags.String("body-file", "", "a file that has it")
	flags.Var(durationFlag{&response.Delay}, "delay", "how long to wait before responding, up to 30s")
	flags.StringVar(&response.Txt, "txt", "", "the name's TXT record")
	cmd.MarkFlagsMutuallyExclusive("body", "body-file")
	return func() (*firebreakv1.CallbackResponse, error) {
		if response.Body = []byte(*body); *bodyFile == "" {
			return response, nil
		}
		var err error
		response.Body, err = readUpTo(*bodyFile, maxBody+1)
		return response, err
	}
}

func (a *app) callbackMint(engagement *string) *cobra.Command {
	req := &firebreakv1.CreateCallbackNameRequest{}
	var response func() (*firebreakv1.CallbackResponse, error)
	cmd := a.call("mint -e NAME", "Mint a name, and print it", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) (err error) {
		req.Engagement = *engagement
		if req.Response, err = response(); err != nil {
			return err
		}
		name, err := client.MintCallbackName(ctx, req)
		if err != nil {
			return err
		}
		if name.GetLease() != nil {
			return a.result(name, fmt.Sprint(bestHost(name), ":", name.GetLease().GetPort()))
		}
		return a.result(name, bestHost(name))
	})
	response = responseFlags(cmd)
	cmd.Flags().BoolVar(&req.Lease, "lease", false, "lease a TCP port with it, to which a sandbox can attach")
	cmd.Flags().Uint32Var(&req.Port, "port", 0, "lease this port")
	cmd.Flags().Var(durationFlag{&req.LeaseTime}, "for", "how long the lease lasts (default 1h)")
	cmd.Example = "  firebreak callbacks mint -e shop --status 302 -H 'Location: /next'"
	return cmd
}

func (a *app) callbackRespond(engagement *string) *cobra.Command {
	var response func() (*firebreakv1.CallbackResponse, error)
	cmd := a.call("respond -e NAME HOST", "Replace what a name answers", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		given, err := response()
		if err != nil {
			return err
		}
		name, err := client.SetCallbackResponse(ctx, *engagement, args[0], given)
		if err != nil {
			return err
		}
		return a.result(name, bestHost(name))
	})
	response = responseFlags(cmd)
	return cmd
}

func (a *app) callbackList(engagement *string) *cobra.Command {
	req, follow := &firebreakv1.ReadCallbacksRequest{}, false
	cmd := a.call("list -e NAME [HOST]", "Show what has arrived, for one name or for all", 0, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		if req.Engagement = *engagement; len(args) > 0 {
			req.Name = args[0]
		}
		if follow {
			return a.followCallbacks(ctx, client, req)
		}
		for {
			page, err := client.ReadCallbacks(ctx, req)
			for _, c := range page.GetCallbacks() {
				err = errors.Join(err, a.result(c, callbackLine(c)))
			}
			if err != nil || !page.GetMore() {
				if page.GetRefused() > 0 {
					a.tell("quotas have refused %s; see `firebreak events --kind callback.refused`", counted(page.GetRefused(), "callback"))
				}
				return err
			}
			req.AfterId, req.Wait = page.GetCursor(), nil
		}
	})
	cmd.Flags().Uint64Var(&req.AfterId, "after", 0, "start after the callback with this id")
	cmd.Flags().Var(durationFlag{&req.Wait}, "wait", "how long to wait if there is none yet, up to 5m")
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "wait for new callbacks")
	cmd.MarkFlagsMutuallyExclusive("wait", "follow")
	return cmd
}

func (a *app) followCallbacks(ctx context.Context, client *firebreak.Client, req *firebreakv1.ReadCallbacksRequest) error {
	for c, err := range client.FollowCallbacks(ctx, &firebreakv1.StreamCallbacksRequest{Engagement: req.GetEngagement(), Name: req.GetName(), AfterId: req.GetAfterId()}) {
		if err == nil {
			err = a.result(c, callbackLine(c))
		}
		if err != nil && ctx.Err() == nil { // Ctrl-C is how following ends.
			return err
		}
	}
	return nil
}

func callbackLine(c *firebreakv1.Callback) string {
	return fmt.Sprintf("%5d %s %-5s %s to %s:%d %s", c.GetId(), when(c.GetTime()), c.GetProtocol(),
		joinParts([]string{c.GetSource(), labelled("in", c.GetBranch())}), c.GetHost(), c.GetPort(), c.GetSummary())
}

func (a *app) callbackShow(engagement *string) *cobra.Command {
	return a.call("show -e NAME ID", "Show what each side sent in one callback", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		id, err := strconv.ParseUint(args[0], 10, 63)
		if err != nil || id == 0 {
			return fmt.Errorf("%.80q is not a callback's id, which is the number that `firebreak callbacks list` shows", args[0])
		}
		page, err := client.ReadCallbacks(ctx, &firebreakv1.ReadCallbacksRequest{Engagement: *engagement, AfterId: id - 1, PageSize: 1})
		if err != nil && status.Code(err) != codes.OutOfRange {
			return err
		}
		if len(page.GetCallbacks()) == 0 {
			return status.Errorf(codes.NotFound, "no callback %d", id)
		}
		c := page.GetCallbacks()[0]
		if err := a.result(c, callbackLine(c)); err != nil || a.json {
			return err
		}
		out := &plain.Writer{To: a.stdout}
		defer out.Flush()
		_, err = fmt.Fprintf(out, "--- received %s\n%s\n--- answered\n%s\n", counted(c.GetRequestSize(), "byte"), c.GetRequest(), c.GetResponse())
		return err
	})
}

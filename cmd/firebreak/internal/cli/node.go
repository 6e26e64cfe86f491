package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/enrol"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) nodes() *cobra.Command {
	all := a.call("list", "List hosts", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListNodes(ctx), "NAME STATE DRIVER ISOLATION SANDBOXES MEMORY LABELS", func(n *firebreakv1.Node) []string {
			state := word(n.GetState())
			if n.GetCordoned() {
				state += ",cordoned"
			}
			if n.GetDiskFull() {
				state += ",disk-full"
			}
			return []string{
				n.GetName(), state, n.GetDriver(), word(n.GetIsolation()), fmt.Sprintf("%d/%d", n.GetSandboxes(), n.GetMaxSandboxes()),
				fmt.Sprintf("%d/%dMiB", n.GetMemoryMib(), n.GetMaxMemoryMib()), pairsText(n.GetLabels()),
			}
		})
	})
	cordon := func(use, short string, cordoned bool) *cobra.Command {
		return a.call(use, short, 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
			node, err := client.CordonNode(ctx, args[0], cordoned)
			if err != nil {
				return err
			}
			return a.result(node)
		})
	}
	remove := a.call("remove NAME", "Forget a host that is down for good; its sandboxes are lost", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		return a.deleteEach(args, func(name string) error { return client.RemoveNode(ctx, name) })
	})
	return group("node", "Manage a cluster's hosts", all, a.joinToken(), a.join(),
		cordon("cordon NAME", "Keep new sandboxes off a host", true), cordon("uncordon NAME", "Let them on again", false), a.drain(), remove)
}

func (a *app) drain() *cobra.Command {
	req := &firebreakv1.DrainNodeRequest{}
	cmd := a.call("drain NAME", "Cordon a host, and move its persistent sandboxes and its snapshots to others", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Name = args[0]
		stream, err := client.Cluster.DrainNode(ctx, req)
		if err != nil {
			return err
		}
		var outcome error
		err = rpc.Relay(stream.Recv, func(reply *firebreakv1.DrainNodeResponse) error {
			if failure := reply.GetFailure(); failure != nil {
				a.printError(status.Errorf(codes.Code(failure.GetCode()), "%s: %s", reply.GetId(), failure.GetMessage()))
				outcome = exitStatus(exitFailure)
				return nil
			}
			return a.result(reply, reply.GetId()+" is on "+reply.GetNode())
		})
		return cmp.Or(err, outcome)
	})
	cmd.Flags().BoolVar(&req.Cold, "cold", false, "where no other host can open a sandbox's memory, boot its disk")
	return cmd
}

func (a *app) joinToken() *cobra.Command {
	req := &firebreakv1.CreateJoinTokenRequest{}
	cmd := a.call("token NAME", "Make a token with which one host can join under that name, once", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Name = args[0]
		reply, err := client.Cluster.CreateJoinToken(ctx, req)
		if err != nil {
			return err
		}
		return a.result(object{{"id", reply.GetId()}, {"token", reply.GetSecret()}, {"expire_time", reply.GetExpireTime().AsTime()}}, reply.GetSecret())
	})
	cmd.Flags().Var(durationFlag{&req.Ttl}, "ttl", "how long it can be used for (default 1h)")
	return cmd
}

func (a *app) join() *cobra.Command {
	var nodeagentFile, proxyFile string
	cmd := command("join --nodeagent FILE --proxy FILE", "Get this host's certificates, with the token on standard input", 0, 0, func(ctx context.Context, _ []string) error {
		nodeagent, err := service.LoadConfig(nodeagentFile)
		if err != nil {
			return err
		}
		proxy, err := service.LoadConfig(proxyFile)
		if err != nil {
			return err
		}
		secret, err := io.ReadAll(io.LimitReader(os.Stdin, 1024))
		if err != nil {
			return err
		}
		name, err := enrol.Join(ctx, strings.TrimSpace(string(secret)), nodeagent.Schedulers, nodeagent.Dir, proxy.Dir)
		if err != nil {
			return err
		}
		return a.result(object{{"id", name}, {"state", "joined"}}, name)
	})
	cmd.Flags().StringVar(&nodeagentFile, "nodeagent", "", "the nodeagent's configuration file, which lists the schedulers")
	cmd.Flags().StringVar(&proxyFile, "proxy", "", "the proxy's configuration file")
	required(cmd, "nodeagent")
	required(cmd, "proxy")
	return cmd
}

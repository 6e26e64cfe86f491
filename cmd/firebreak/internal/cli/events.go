package cli

import (
	"context"
	"iter"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) events() *cobra.Command {
	req := &firebreakv1.QueryEventsRequest{OldestFirst: true, PageSize: 1000}
	var follow bool
	var last uint
	cmd := a.call("events -e NAME", "Show an engagement's evidence", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		req.OmitData = !a.json
		if last > 0 {
			if err := keepLast(ctx, client, req, last); err != nil {
				return err
			}
		}
		events := client.QueryEvents(ctx, req)
		if req.GetSearch()+req.GetChannel() == "" && len(req.GetVerdicts()) == 0 { // A stream waits longer for hosts, and needs no polling.
			events = client.Events(ctx, &firebreakv1.StreamEventsRequest{
				Engagement: req.GetEngagement(), AfterId: req.GetAfterId(), Sandbox: req.GetSandbox(), Kinds: req.GetKinds(),
				Late: req.GetLate(), OmitData: req.GetOmitData(), Follow: follow,
			})
		} else if follow {
			events = client.FollowEvents(ctx, req)
		}
		return a.printEvents(ctx, events, follow)
	})
	flags := cmd.Flags()
	flags.StringVarP(&req.Engagement, "engagement", "e", "", "whose evidence")
	flags.BoolVarP(&follow, "follow", "f", false, "wait for new events")
	flags.StringVar(&req.Sandbox, "sandbox", "", "only this sandbox's")
	flags.StringSliceVar(&req.Kinds, "kind", nil, "only these kinds, such as http, hold, flow, dns or command")
	flags.StringSliceVar(&req.Verdicts, "verdict", nil, "only these verdicts: allow, hold, deny or shed")
	flags.StringVar(&req.Channel, "channel", "", "only this channel's")
	flags.StringVar(&req.Search, "search", "", "only those that have all of these words; bodies are not searched")
	flags.UintVarP(&last, "last", "n", 0, "start with the last so many")
	flags.Uint64Var(&req.AfterId, "after", 0, "start after the event with this id")
	flags.BoolVar(&req.Late, "late", false, "instead, what arrived after the engagement was closed")
	required(cmd, "engagement")
	return cmd
}

// keepLast moves a query's start to its last so many events.
func keepLast(ctx context.Context, client *firebreak.Client, req *firebreakv1.QueryEventsRequest, count uint) error {
	backwards := proto.CloneOf(req)
	backwards.OldestFirst, backwards.OmitData, backwards.PageSize = false, true, uint32(min(count, 1000))
	for e, err := range client.QueryEvents(ctx, backwards) {
		if count--; err != nil {
			return err
		} else if count == 0 {
			req.AfterId = e.GetId() - 1
			break
		}
	}
	return nil
}

func (a *app) printEvents(ctx context.Context, events iter.Seq2[*firebreakv1.Event, error], following bool) error {
	for e, err := range events {
		if following && ctx.Err() != nil {
			return nil // Ctrl-C is how following ends.
		}
		if err == nil {
			err = a.result(e, eventLine(e))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

package cli

import (
	"context"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) alerts() *cobra.Command {
	return group("alerts", "See what the detectors have found", a.listAlerts(), a.showAlert(), a.replay())
}

func (a *app) listAlerts() *cobra.Command {
	req := &firebreakv1.StreamEventsRequest{Kinds: []string{detect.KindAlert}}
	var all bool
	cmd := a.call("list -e NAME", "List an engagement's alerts, the oldest first", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		if all {
			req.Kinds = append(req.Kinds, detect.KindFinding)
		}
		if req.GetFollow() {
			return a.printEvents(ctx, client.Events(ctx, req), true)
		}
		return list(a, client.Events(ctx, req), "ID TIME DETECTOR ACTION SANDBOX REASON", func(e *firebreakv1.Event) []string {
			return []string{fmt.Sprint(e.GetId()), when(e.GetTime()), e.GetAlert().GetDetector(), e.GetAlert().GetAction(), e.GetSandbox(), e.GetReason()}
		})
	})
	flags := cmd.Flags()
	flags.StringVarP(&req.Engagement, "engagement", "e", "", "whose alerts")
	flags.StringVar(&req.Sandbox, "sandbox", "", "only this sandbox's")
	flags.BoolVar(&all, "all", false, "with the findings that are only logged")
	flags.BoolVarP(&req.Follow, "follow", "f", false, "wait for new alerts")
	required(cmd, "engagement")
	return cmd
}

func (a *app) showAlert() *cobra.Command {
	req := &firebreakv1.QueryEventsRequest{OldestFirst: true}
	cmd := a.call("show -e NAME ID", "Show an alert after the events that it rests on", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		id, err := strconv.ParseUint(args[0], 10, 64)
		if err != nil {
			return fmt.Errorf("an alert's id is a number, and %.40q is not", args[0])
		}
		req.Ids = []uint64{id}
		for e, err := range client.QueryEvents(ctx, req) {
			if err != nil {
				return err
			}
			if e.GetAlert() != nil {
				req.Ids = append(req.Ids, e.GetAlert().GetEvidence()...)
				return a.printEvents(ctx, client.QueryEvents(ctx, req), false)
			}
		}
		return fmt.Errorf("%s has no alert %d; see `firebreak alerts list`", req.GetEngagement(), id)
	})
	cmd.Flags().StringVarP(&req.Engagement, "engagement", "e", "", "whose alert")
	required(cmd, "engagement")
	return cmd
}

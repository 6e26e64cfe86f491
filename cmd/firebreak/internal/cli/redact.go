package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const maxSought = 64 << 10

func (a *app) redact() *cobra.Command {
	req := &firebreakv1.RedactEvidenceRequest{}
	var containing string
	var cmd *cobra.Command
	cmd = a.call("redact -e NAME --reason TEXT [ID | FIRST-LAST]...", "Remove the data of bodies for good, under a signed record", 0, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		for _, arg := range args {
			first, last, isSpan := strings.Cut(arg, "-")
			if !isSpan {
				last = first
			}
			from, errFirst := strconv.ParseUint(first, 10, 63)
			to, errLast := strconv.ParseUint(last, 10, 63)
			if errFirst != nil || errLast != nil || from == 0 || to < from {
				return fmt.Errorf("%.40q is neither an event's id nor a range such as 120-180", arg)
			}
			req.Events = append(req.Events, &firebreakv1.EventSpan{First: from, Last: to})
		}
		if containing == "-" {
			text, err := io.ReadAll(io.LimitReader(os.Stdin, maxSought+2))
			if err != nil {
				return err
			}
			containing = strings.TrimSuffix(string(text), "\n")
		}
		// Empty text, as from a variable that is not set, would match every body.
		if req.Containing = []byte(containing); containing == "" && (len(args) == 0 || cmd.Flag("containing").Changed) {
			return errors.New("say which bodies: give the ids of events, or --containing with some text")
		}
		reply, err := client.RedactEvidence(ctx, req)
		if err != nil {
			return err
		}
		done := "removed"
		if req.GetDryRun() {
			done = "would remove"
		}
		for i := 0; i < len(reply.GetNotices()) && !a.json; i++ {
			a.tell("%s", reply.GetNotices()[i])
		}
		return a.result(append(object{{"id", req.GetEngagement()}, {"dry_run", req.GetDryRun()}}, describe(reply)...),
			fmt.Sprintf("%s %s, of %s", done, bodies(reply.GetBodies()), counted(reply.GetBytes(), "byte")))
	})
	flags := cmd.Flags()
	flags.StringVarP(&req.Engagement, "engagement", "e", "", "whose evidence")
	flags.StringVar(&req.Reason, "reason", "", "why; it stays in the log")
	flags.StringSliceVar(&req.Bodies, "body", nil, "only bodies with these names, such as response_body or stdout")
	flags.StringVar(&containing, "containing", "", `only bodies that have this text, which is not recorded; "-" reads it from standard input`)
	flags.BoolVar(&req.Late, "late", false, "the ids are those of events that arrived after the engagement was closed")
	flags.BoolVar(&req.DryRun, "dry-run", false, "only say what would be removed")
	required(cmd, "engagement")
	required(cmd, "reason")
	return cmd
}

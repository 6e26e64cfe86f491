package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/coding"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/http1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) holds() *cobra.Command {
	return group("holds", "Answer for traffic that waits for a person", a.holdList(), a.holdShow(), a.holdWatch(), a.approve(), a.deny(), a.holdResponse())
}

func (a *app) holdList() *cobra.Command {
	req := &firebreakv1.ListHoldsRequest{}
	cmd := a.call("list -e NAME", "List the pending holds, oldest first", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListHolds(ctx, req), "ID STATE COUNT CHANNEL METHOD URL", holdRow)
	})
	cmd.Flags().StringVarP(&req.Engagement, "engagement", "e", "", "whose holds")
	cmd.Flags().BoolVar(&req.All, "all", false, "also the last 256 that are over")
	required(cmd, "engagement")
	return cmd
}

// holdRow ends with what the sandbox chose, so that it cannot push the rest aside.
func holdRow(h *firebreakv1.Hold) []string {
	return []string{h.GetId(), word(h.GetState()), fmt.Sprint(h.GetCount()), h.GetChannel(), brief(h.GetMethod()), brief(h.GetUrl())}
}

func (a *app) holdShow() *cobra.Command {
	cmd := a.call("show ID", "Show a hold, with every byte that an approval would send", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		h, err := client.GetHold(ctx, args[0])
		if err != nil {
			return err
		}
		width, _, _ := term.GetSize(int(os.Stdout.Fd()))
		return a.result(h, holdLines(h, width)...)
	})
	cmd.Aliases = []string{"get"}
	return cmd
}

func holdLines(h *firebreakv1.Hold, width int) []string {
	var expires, decided, client, response string
	if h.GetDecideTime() == nil {
		expires = when(h.GetExpireTime())
	} else {
		decided = joinParts([]string{when(h.GetDecideTime()), labelled("by", h.GetDecidedBy())})
	}
	if h.GetAbandoned() {
		client = "has stopped waiting"
	}
	if h.GetStatus() != 0 {
		response = fmt.Sprintf("%d; see `firebreak holds response %s`", h.GetStatus(), h.GetId())
	}
	lines := details("id", h.GetId(), "state", word(h.GetState()), "engagement", h.GetEngagement(), "sandbox", h.GetSandbox(), "replica", h.GetReplica(),
		"channel", h.GetChannel(), "method", brief(h.GetMethod()), "url", brief(h.GetUrl()), "reason", h.GetReason(),
		"like requests", fmt.Sprint(h.GetCount()), "client", client, "created", when(h.GetCreateTime()), "expires", expires,
		"decided", decided, "note", h.GetNote(), "grant", h.GetGrant(), "response", response, "failure", h.GetFailure())
	lines = append(append(lines, ""), quoted(h.GetRequest(), width)...)
	size := counted(uint64(len(h.GetRequest())), "byte")
	if h.GetPartial() {
		return append(lines, size+" shown; more follows, so only a grant can release it")
	}
	return append(lines, size+" in all")
}

func (a *app) holdWatch() *cobra.Command {
	var engagement string
	cmd := a.call("watch -e NAME", "Print each pending hold, and then each hold whenever it changes", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		for h, err := range client.WatchHolds(ctx, engagement) {
			if ctx.Err() != nil {
				return nil // Ctrl-C is how watching ends.
			}
			if err == nil {
				err = a.result(h, holdLine(h))
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	cmd.Flags().StringVarP(&engagement, "engagement", "e", "", "whose holds")
	required(cmd, "engagement")
	return cmd
}

func holdLine(h *firebreakv1.Hold) string {
	parts := []string{h.GetId(), word(h.GetState()), labelled("by", h.GetDecidedBy()), labelled("under", h.GetGrant()), fmt.Sprint("x", h.GetCount())}
	if h.GetAbandoned() {
		parts = append(parts, "abandoned")
	}
	if h.GetStatus() != 0 {
		parts = append(parts, fmt.Sprint("answered ", h.GetStatus()))
	} else if h.GetFailure() != "" {
		parts = append(parts, "failed")
	}
	return joinParts(append(parts, h.GetChannel(), brief(h.GetMethod()), brief(h.GetUrl())))
}

func (a *app) approve() *cobra.Command {
	req := &firebreakv1.ApproveHoldRequest{}
	cmd := a.call("approve ID", "Send the request that a hold shows, once; with --match, --count or --for, grant more", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Id = args[0]
		h, err := client.ApproveHold(ctx, req)
		if err != nil {
			return err
		}
		return a.result(h, holdLine(h))
	})
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Flags().Changed("count") && req.GetCount() == 0 {
			return errors.New("--count must be at least 1") // The API would take it as no bound.
		}
		return nil
	}
	cmd.Example = "  firebreak holds approve $ID\n  firebreak holds approve $ID --match 'POST https://app.shop.test/search*' --count 20000 --for 8h"
	flags := cmd.Flags()
	flags.StringVar(&req.Match, "match", "", "a method and a scope rule that the grant covers (default: like requests)")
	flags.Uint64Var(&req.Count, "count", 0, "how many requests the grant releases, this one included (default: any number)")
	flags.Var(durationFlag{&req.Duration}, "for", "how long the grant lasts (default: as long as the engagement)")
	flags.StringVar(&req.Note, "note", "", "a remark for the evidence")
	return cmd
}

func (a *app) deny() *cobra.Command {
	var note string
	cmd := a.call("deny ID", "Refuse every request that waits in a hold", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		h, err := client.DenyHold(ctx, args[0], note)
		if err != nil {
			return err
		}
		return a.result(h, holdLine(h))
	})
	cmd.Flags().StringVar(&note, "note", "", "a remark for the evidence, which the sandbox is told too")
	return cmd
}

func (a *app) holdResponse() *cobra.Command {
	patience := durationpb.New(30 * time.Second)
	cmd := a.call("response ID", "Print the response to the request that a hold released", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		ctx, cancel := context.WithTimeout(ctx, patience.AsDuration())
		defer cancel()
		h, err := client.AwaitResponse(ctx, args[0])
		switch {
		case status.Code(err) == codes.DeadlineExceeded:
			return status.Errorf(codes.DeadlineExceeded, "the hold %q has no response after %s; try again, or see `firebreak events`", args[0], patience.AsDuration())
		case err != nil:
			return err
		case h.GetState() != firebreakv1.HoldState_HOLD_STATE_APPROVED:
			return status.Errorf(codes.FailedPrecondition, "the hold %q is %s, so its request has not been sent", args[0], word(h.GetState()))
		case h.GetStatus() == 0 && len(h.GetResponse()) == 0:
			return status.Errorf(codes.Aborted, "the hold %q got no response: %s", args[0], cmp.Or(h.GetFailure(), "nothing came back"))
		case a.json:
			return a.result(h)
		case h.GetFailure() != "":
			a.tell("the response is incomplete: %s", h.GetFailure())
		}
		stdout, flush := guarded(os.Stdout)
		defer flush()
		_, err = stdout.Write(a.readable(h.GetResponse()))
		return err
	})
	cmd.Flags().Var(durationFlag{&patience}, "timeout", "how long to wait for an approved request's response (default 30s)")
	return cmd
}

// readable decodes a response's body, since most clients ask for it compressed.
func (a *app) readable(response []byte) []byte {
	head, err := http1.NewReader(bytes.NewReader(response)).ReadResponse()
	if err != nil {
		return response
	}
	codings := coding.Listed(head.Fields.All("Content-Encoding"))
	body, err := coding.Decode(response[len(head.Head):], codings)
	if len(codings) == 0 || len(body) == 0 {
		return response
	}
	what := "its body is"
	if err != nil {
		what = "only the start of its body could be"
	}
	a.tell("%s decoded from %s; --json has the bytes that came", what, strings.Join(codings, ", "))
	return append([]byte(head.Head), body...)
}

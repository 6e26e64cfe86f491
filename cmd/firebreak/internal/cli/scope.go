package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/policy"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// parseEither reads an engagement file or a scope file.
func parseEither(path string) (*firebreakv1.Engagement, error) {
	data, err := readInput(path)
	if err != nil {
		return nil, err
	}
	if !engagement.Resembles(path, data) {
		return engagement.ParseScopeFile(path, data, time.Now())
	}
	file, err := withFiles(path, data)
	if err != nil {
		return nil, err
	}
	reading, err := engagement.Read(file, time.Now())
	if err != nil {
		return nil, err
	}
	return reading.Engagement, nil
}

// readScope is parseEither, and prints the notices.
func (a *app) readScope(path string) (*firebreakv1.Engagement, error) {
	e, err := parseEither(path)
	for _, notice := range e.GetNotices() {
		a.note(notice)
	}
	return e, err
}

// note writes a notice on standard error: as an object with --json, as errors are.
func (a *app) note(notice string) {
	if a.json {
		_ = writeJSON(a.stderr, object{{"notice", notice}})
	} else {
		a.tell("note: %s", notice)
	}
}

func (a *app) scope() *cobra.Command {
	show := command("show FILE", "Show an engagement file's or a scope file's scope as it is understood, a rule a line", 1, 1, func(_ context.Context, args []string) error {
		e, err := a.readScope(args[0])
		if err != nil {
			return err
		}
		for _, rule := range rulesOf(e) {
			if err := a.result(object{{"id", rule[1]}, {"effect", rule[0]}}, rule[0]+" "+rule[1]); err != nil {
				return err
			}
		}
		return nil
	})
	check := command("check FILE DEST...", "Say whether destinations are in scope and why, with no network", 2, many, func(_ context.Context, args []string) error {
		e, err := a.readScope(args[0])
		if err != nil {
			return err
		}
		compiled, err := engagement.Policy(e)
		if err != nil {
			return err
		}
		compiled.Site.Networks = policy.AllPrivateNetworks() // As under dev.
		for _, text := range args[1:] {
			in, d := engagement.Check(compiled, text, time.Now())
			answer := "out"
			if in {
				answer = "in"
			}
			o := object{{"id", text}, {"scope", answer}, {"verdict", d.Verdict}, {"channel", d.Channel}, {"reason", d.Reason}}
			if err := a.result(o, answer+" "+text+" "+d.Reason); err != nil {
				return err
			}
		}
		return nil
	})
	return group("scope", "Try a scope offline, and approve those that wait for the platform", append([]*cobra.Command{show, check}, a.proposals()...)...)
}

func (a *app) proposals() []*cobra.Command {
	pending := a.call("pending", "List the versions that wait for the platform: every tenant's, for a platform token with no --tenant", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		all := cmp.Or(a.tenant, os.Getenv("FIREBREAK_TENANT")) == ""
		return list(a, client.ListProposals(ctx, all), "ID TENANT ENGAGEMENT SENT WIDENINGS", func(p *firebreakv1.Proposal) []string {
			return []string{p.GetId(), p.GetTenant(), p.GetEngagement(), when(p.GetCreateTime()), fmt.Sprint(len(p.GetWidenings()))}
		})
	})
	review := a.call("review ID", "Show what such a version widens, and all of its terms", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		p, err := client.GetProposal(ctx, args[0])
		if err != nil {
			return err
		}
		e := p.GetTerms()
		lines := details("id", p.GetId(), "tenant", p.GetTenant(), "engagement", p.GetEngagement(), "sent", when(p.GetCreateTime())+" by "+p.GetActor(),
			"expires", when(e.GetExpireTime()), "authorized by", e.GetAuthorizedBy(), "environment", e.GetEnvironment())
		return a.result(p, slices.Concat(lines, detailsOf("widens", p.GetWidenings()), engagementLines(e))...)
	})
	var reason string
	approve := a.call("approve ID", "Put exactly that version in force", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		e, err := client.ApproveProposal(ctx, args[0], reason)
		if err != nil {
			return err
		}
		return a.result(e, fmt.Sprintf("version %d of %s is in force", e.GetPolicyVersion(), e.GetName()))
	})
	approve.Flags().StringVar(&reason, "reason", "", "a note for the evidence")
	reject := a.call("reject ID --reason TEXT", "Drop it, and leave the engagement as it is", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		e, err := client.RejectProposal(ctx, args[0], reason)
		if err != nil {
			return err
		}
		return a.result(e)
	})
	reject.Flags().StringVar(&reason, "reason", "", "why, which the tenant is shown")
	required(reject, "reason")
	return []*cobra.Command{pending, review, approve, reject}
}

package cli

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

func parseEngagementFile(path string) (*firebreakv1.Engagement, error) {
	text, err := readEngagementFile(path)
	if err != nil {
		return nil, err
	}
	return engagement.Parse(path, text, time.Now(), engagement.NoLoader)
}

func (a *app) scope() *cobra.Command {
	show := command("show FILE", "Show an engagement file's scope as it is understood, a rule a line", 1, 1, func(_ context.Context, args []string) error {
		e, err := parseEngagementFile(args[0])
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
		e, err := parseEngagementFile(args[0])
		if err != nil {
			return err
		}
		compiled, err := engagement.Policy(e)
		if err != nil {
			return err
		}
		compiled.Site.Networks = policy.AllPrivateNetworks() // As under dev.
		for _, text := range args[1:] {
			d := policy.Decision{Verdict: policy.Deny}
			if destination, err := scope.ParseDestination(text); err != nil {
				d.Reason = "it cannot be read: " + err.Error()
			} else {
				d = policy.Decide(compiled, policy.FlowTo(destination, time.Now()))
			}
			answer := "out"
			if d.Allowed() {
				answer = "in"
			}
			o := object{{"id", text}, {"scope", answer}, {"verdict", d.Verdict}, {"channel", d.Channel}, {"reason", d.Reason}}
			if err := a.result(o, answer+" "+text+" "+d.Reason); err != nil {
				return err
			}
		}
		return nil
	})
	return group("scope", "Read and try a scope offline", show, check)
}

package cli

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/policy"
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

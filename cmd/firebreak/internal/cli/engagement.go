package cli

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// withFiles decodes an engagement file, and reads the files that it names.
func withFiles(path string, data []byte) (*firebreakv1.EngagementFile, error) {
	text, err := engagement.Decode(path, data)
	if err != nil {
		return nil, err
	}
	return firebreak.WithFiles(path, text)
}

func (a *app) engagement() *cobra.Command {
	show := a.call("show NAME", "Show an engagement", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		e, err := client.GetEngagement(ctx, args[0])
		if err != nil {
			return err
		}
		lines := details("name", e.GetName(), "state", word(e.GetState()), "halt", haltLine(e.GetHalt()), "expires", when(e.GetExpireTime()),
			"authorized by", e.GetAuthorizedBy(), "environment", e.GetEnvironment(), "policy version", fmt.Sprint(e.GetPolicyVersion()))
		return a.result(e, append(lines, engagementLines(e)...)...)
	})
	all := a.call("list", "List engagements", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListEngagements(ctx), "NAME STATE EXPIRES RULES", func(e *firebreakv1.Engagement) []string {
			return []string{e.GetName(), word(e.GetState()), when(e.GetExpireTime()), strconv.Itoa(len(rulesOf(e)))}
		})
	})
	end := a.call("close NAME", "Destroy its sandboxes and snapshots, revoke its agent tokens and seal its log, for good", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		e, err := client.CloseEngagement(ctx, args[0])
		if err != nil {
			return err
		}
		return a.result(e)
	})
	return group("engagement", "Manage authorised tests",
		a.sendFile("create", "Open an engagement", (*firebreak.Client).CreateEngagementFrom),
		a.sendFile("update", "Replace an engagement's scope, terms and expiry; open flows are judged again", (*firebreak.Client).UpdateEngagementFrom),
		show, all, end, a.authority())
}

func (a *app) sendFile(verb, short string, send func(*firebreak.Client, context.Context, *firebreakv1.EngagementFile) (*firebreakv1.Engagement, error)) *cobra.Command {
	var path string
	images := imageOptions{update: verb == "update"}
	use, most := verb+" -f FILE", 0
	if images.update {
		use, most = "update [NAME] -f FILE", 1
	}
	cmd := a.call(use, short, 0, most, func(ctx context.Context, client *firebreak.Client, args []string) error {
		data, err := readInput(path)
		if err != nil {
			return err
		}
		file, err := withFiles(path, data)
		if err != nil {
			return err
		}
		var told []string
		if reading, err := engagement.Read(file, time.Now()); err == nil { // Mistakes are the server's to name.
			if name := reading.Engagement.GetName(); len(args) == 1 && name != args[0] {
				return fmt.Errorf("%s describes %q, not %q", path, name, args[0])
			}
			if told, err = a.prepare(ctx, client, file, reading, images); err != nil {
				return err
			}
		}
		e, err := send(client, ctx, file)
		if err != nil {
			return err
		}
		a.noteRest(e, told)
		return a.result(e, e.GetName())
	})
	cmd.Flags().StringVarP(&path, "file", "f", "", `the engagement file, or "-" for standard input`)
	cmd.Flags().BoolVar(&images.plainHTTP, "plain-http", false, "let the registries of replicas' images do without TLS")
	if images.update {
		cmd.Flags().BoolVar(&images.keep, "keep-images", false, "keep the templates that replicas have, and read neither their images nor their files")
	}
	required(cmd, "file")
	return cmd
}

// prepare builds the templates that a file's replicas need. It returns the notices that it has printed.
func (a *app) prepare(ctx context.Context, client *firebreak.Client, file *firebreakv1.EngagementFile, reading *engagement.Reading, images imageOptions) (told []string, err error) {
	if len(file.GetVariables()) > 0 || slices.ContainsFunc(reading.Recipes, engagement.Recipe.Built) {
		told = reading.Engagement.GetNotices() // They say what is about to be sent.
	}
	for _, notice := range told {
		a.note(notice)
	}
	return told, a.nameTemplates(ctx, client, file, reading, images)
}

func (a *app) noteRest(e *firebreakv1.Engagement, told []string) {
	for _, notice := range e.GetNotices() {
		if !a.json && !slices.Contains(told, notice) {
			a.note(notice)
		}
	}
}

func (a *app) authority() *cobra.Command {
	return a.call("ca NAME", "Print the certificate of its CA, for a staging target to trust", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		certificate, err := client.GetAuthority(ctx, args[0])
		if err != nil {
			return err
		}
		return a.result(object{{"id", args[0]}, {"certificate", certificate}}, strings.Split(strings.TrimSpace(certificate), "\n")...)
	})
}

package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) template() *cobra.Command {
	req := &firebreakv1.CreateTemplateRequest{}
	create := a.call("create NAME", "Give a template's image another size", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Name = args[0]
		t, err := client.CreateTemplate(ctx, req)
		if err != nil {
			return err
		}
		return a.result(t, args[0])
	})
	create.Flags().StringVar(&req.From, "from", "base", "the template that gives the image, and any size not set")
	create.Flags().Uint32Var(&req.Cpus, "cpus", 0, "1 to 32")
	create.Flags().Var(sizeFlag{&req.MemoryMib}, "memory", "192MiB to 256GiB")
	create.Flags().Var(sizeFlag{&req.DiskMib}, "disk", "32MiB to 1024GiB")

	show := a.call("show NAME", "Show a template, and how its image's programs are run", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		t, err := client.GetTemplate(ctx, args[0])
		if err != nil {
			return err
		}
		c := t.GetConfig()
		return a.result(t, details("name", t.GetName(), "image", t.GetImage(), "source", t.GetSource(),
			"cpus", fmt.Sprint(t.GetCpus()), "memory", fmt.Sprint(t.GetMemoryMib(), "MiB"), "disk", fmt.Sprint(t.GetDiskMib(), "MiB"),
			"user", c.GetUser(), "directory", c.GetDirectory(), "env", pairsText(c.GetEnv()),
			"entrypoint", strings.Join(spelled(c.GetEntrypoint()), " "), "command", strings.Join(spelled(c.GetCommand()), " "))...)
	})
	all := a.call("list", "List templates", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListTemplates(ctx), "NAME IMAGE CPUS MEMORY DISK", func(t *firebreakv1.Template) []string {
			return []string{t.GetName(), fmt.Sprintf("%.12s", t.GetImage()), fmt.Sprint(t.GetCpus()), fmt.Sprint(t.GetMemoryMib(), "MiB"), fmt.Sprint(t.GetDiskMib(), "MiB")}
		})
	})
	remove := a.call("delete NAME", "Delete a template; its sandboxes go on", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		if err := client.DeleteTemplate(ctx, args[0]); err != nil {
			return err
		}
		return a.result(object{{"id", args[0]}, {"state", "deleted"}})
	})
	return group("template", "Manage what sandboxes are made from", a.templateBuild(), create, show, all, remove)
}

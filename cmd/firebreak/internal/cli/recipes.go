package cli

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/compose"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/imagebuild"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// buildTemplates builds those that a file's replicas need and the server lacks, and names them in the file.
func (a *app) buildTemplates(ctx context.Context, client *firebreak.Client, file *firebreakv1.EngagementFile, recipes []engagement.Recipe, plainHTTP bool) error {
	file.Templates, file.ImageChecks = map[string]string{}, map[string]*firebreakv1.Argv{}
	show, done := a.buildProgress()
	defer done()
	for _, recipe := range slices.DeleteFunc(recipes, func(r engagement.Recipe) bool { return !r.Built() }) {
		spec := imagebuild.Spec{
			Image: recipe.Image, From: recipe.Template, Dir: filepath.Dir(file.GetFilename()), PlainHTTP: plainHTTP,
			CPUs: recipe.CPUs, MemoryMiB: recipe.MemoryMiB, DiskMiB: recipe.DiskMiB,
		}
		for _, c := range recipe.Files {
			spec.Copies = append(spec.Copies, imagebuild.Copy{From: c.From, To: c.To, Content: []byte(c.Content), Replace: c.Replace})
		}
		built, err := imagebuild.Ensure(ctx, client, spec, func(p imagebuild.Progress) {
			if p.Stage != imagebuild.StageOutput {
				p.Message = recipe.Replica + ": " + p.Message
			}
			show(p)
		})
		if err != nil {
			return fmt.Errorf("%s: the template of %s: %w", recipe.Place, recipe.Replica, err)
		}
		file.Templates[recipe.Replica] = built.Template.GetName()
		if recipe.ImageCheck && built.Healthcheck != nil {
			file.ImageChecks[recipe.Replica] = &firebreakv1.Argv{Words: compose.CheckCommand(built.Healthcheck.Test)}
		}
	}
	return nil
}

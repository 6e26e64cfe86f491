package cli

import (
	"context"
	"fmt"
	"path/filepath"

	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/compose"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/imagebuild"
	"github.com/firebreak-dev/firebreak/internal/oci"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

type imageOptions struct{ update, keep, plainHTTP bool }

// nameTemplates puts in a file those that the client builds for its replicas, and builds the ones that the server lacks.
func (a *app) nameTemplates(ctx context.Context, client *firebreak.Client, file *firebreakv1.EngagementFile, reading *engagement.Reading, options imageOptions) error {
	stored := map[string]*firebreakv1.ReplicaSpec{}
	if options.update && len(reading.Recipes) > 0 {
		current, err := client.GetEngagement(ctx, reading.Engagement.GetName())
		if err != nil {
			return err
		}
		for _, replica := range current.GetReplicas() {
			stored[replica.GetName()] = replica
		}
	}
	file.Templates, file.ImageChecks = map[string]string{}, map[string]*firebreakv1.ReadinessCheck{}
	var notices []string
	for _, recipe := range reading.Recipes {
		old, name := stored[recipe.Replica], recipe.Template
		if recipe.Built() {
			var check *firebreakv1.ReadinessCheck
			if options.keep && old != nil {
				name, check = old.GetTemplate(), old.GetReady()
			} else if built, err := a.buildRecipe(ctx, client, recipe, filepath.Dir(file.GetFilename()), options.plainHTTP); err == nil {
				name, check = built.Template.GetName(), checkOf(built.Healthcheck)
			} else if old != nil {
				return fmt.Errorf("%w; --keep-images updates the rest, and keeps the templates that replicas have", err)
			} else {
				return err
			}
			if file.Templates[recipe.Replica] = name; recipe.ImageCheck && check != nil {
				file.ImageChecks[recipe.Replica] = check
			}
		}
		if old != nil && old.GetTemplate() != name {
			notices = append(notices, fmt.Sprintf("%s starts afresh in every branch, since its template changes from %s to %s", recipe.Replica, old.GetTemplate(), name))
		}
	}
	for _, notice := range notices {
		a.note(notice)
	}
	return nil
}

func (a *app) buildRecipe(ctx context.Context, client *firebreak.Client, recipe engagement.Recipe, dir string, plainHTTP bool) (imagebuild.Result, error) {
	spec := imagebuild.Spec{
		Image: recipe.Image, From: recipe.Template, Dir: dir, PlainHTTP: plainHTTP,
		CPUs: recipe.CPUs, MemoryMiB: recipe.MemoryMiB, DiskMiB: recipe.DiskMiB,
	}
	for _, c := range recipe.Files {
		spec.Copies = append(spec.Copies, imagebuild.Copy{From: c.From, To: c.To, Content: []byte(c.Content), Directory: c.Directory, Replace: c.Replace})
	}
	show, done := a.buildProgress()
	defer done()
	built, err := imagebuild.Ensure(ctx, client, spec, func(p imagebuild.Progress) {
		if p.Stage != imagebuild.StageOutput {
			p.Message = recipe.Replica + ": " + p.Message
		}
		show(p)
	})
	if err != nil {
		err = fmt.Errorf("%s: the template of %s: %w", recipe.Place, recipe.Replica, err)
	}
	return built, err
}

func checkOf(image *oci.Healthcheck) *firebreakv1.ReadinessCheck {
	if image == nil {
		return nil
	}
	timeout, deadline := compose.Patience(image.Interval, image.Timeout, image.StartPeriod, image.Retries)
	return &firebreakv1.ReadinessCheck{
		Probe:   &firebreakv1.ReadinessCheck_Command{Command: &firebreakv1.Argv{Words: compose.CheckCommand(image.Test)}},
		Timeout: durationpb.New(timeout), Deadline: durationpb.New(deadline),
	}
}

package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/firebreak-dev/firebreak/internal/imagebuild"
	"github.com/firebreak-dev/firebreak/internal/oci"
	"github.com/firebreak-dev/firebreak/internal/plain"
	"github.com/firebreak-dev/firebreak/internal/template"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) templateBuild() *cobra.Command {
	var spec imagebuild.Spec
	var layout, archive string
	var copies, lists []string
	const use = "build NAME [--image REF | --oci-layout PATH | --archive FILE | --from TEMPLATE]"
	cmd := a.call(use, "Make a template from a container image, or add to another", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		sources := 0
		for _, source := range []string{spec.Image, layout, archive, spec.From} {
			sources += min(len(source), 1)
		}
		switch {
		case sources == 0 && len(copies)+len(lists)+len(spec.Packages)+len(spec.Commands) > 0:
			spec.From = template.BaseName
		case sources != 1:
			return errors.New("give one of --image, --oci-layout, --archive and --from")
		case layout != "":
			spec.Image = oci.LayoutPrefix + layout
		case archive == "-":
			spec.Image = oci.ArchivePrefix + os.Stdin.Name()
		case archive != "":
			spec.Image = oci.ArchivePrefix + archive
		}
		for _, text := range copies {
			from, to := splitCopyIn(text)
			if from == "" {
				return fmt.Errorf("--copy %s: expected SRC:DST, where DST is an absolute path", text)
			}
			spec.Copies = append(spec.Copies, imagebuild.Copy{From: from, To: to})
		}
		for _, file := range lists {
			packages, err := imagebuild.ReadPackages(file)
			if err != nil {
				return err
			}
			spec.Packages = append(spec.Packages, packages...)
		}
		show, done := a.buildProgress()
		built, err := imagebuild.Build(ctx, client, args[0], spec, show)
		done()
		if err != nil {
			return err
		}
		return a.result(built.Template, args[0])
	})
	flags := cmd.Flags()
	flags.StringVar(&spec.Image, "image", "", "an image in a registry; Docker's config.json and credential helpers apply")
	flags.BoolVar(&spec.PlainHTTP, "plain-http", false, "let the registry do without TLS")
	flags.StringVar(&layout, "oci-layout", "", "an OCI layout, as a directory or a tar: PATH[:TAG]")
	flags.StringVar(&archive, "archive", "", "the output of docker save: FILE[:NAME:TAG], or - for standard input")
	flags.StringVar(&spec.From, "from", "", "a template to add to; base, if no image is given")
	flags.StringArrayVar(&copies, "copy", nil, "`SRC:DST` copies a file, or what a directory holds, into the image")
	flags.StringSliceVar(&spec.Packages, "package", nil, "a Debian package to install")
	flags.StringArrayVar(&lists, "packages-file", nil, "a file that lists Debian packages")
	flags.StringArrayVar(&spec.Commands, "run", nil, "a shell command to run as root, after the copies and packages")
	flags.StringVarP(&spec.Engagement, "engagement", "e", "", "the engagement whose tooling channel the packages and commands use")
	flags.Uint32Var(&spec.CPUs, "cpus", 0, "1 to 32")
	flags.Var(sizeFlag{&spec.MemoryMiB}, "memory", "192MiB to 256GiB")
	flags.Var(sizeFlag{&spec.DiskMiB}, "disk", "32MiB to 1024GiB")
	flags.BoolVar(&spec.Replace, "replace", false, "take the place of a template with this name")
	return cmd
}

// buildProgress shows builds on standard error. Call done before anything else is printed.
func (a *app) buildProgress() (show func(imagebuild.Progress), done func()) {
	file, ok := a.stderr.(*os.File)
	m := &meter{to: a.stderr, json: a.json, terminal: ok && isTerminal(file), output: plain.Writer{To: a.stderr}}
	return m.show, m.endLine
}

// A meter gives each step a line, which a terminal redraws as bytes are counted.
type meter struct {
	to             io.Writer
	json, terminal bool
	output         plain.Writer

	last  imagebuild.Progress
	shown time.Time
	// open is set while the cursor is not at the start of a line.
	open bool
}

func (m *meter) show(p imagebuild.Progress) {
	same := p.Stage == m.last.Stage && p.Message == m.last.Message && p.Stage != imagebuild.StageOutput
	if same && (p == m.last || p.Done < p.Total && time.Since(m.shown) < 250*time.Millisecond) {
		return
	}
	if !same && (p.Stage != imagebuild.StageOutput || m.last.Stage != imagebuild.StageOutput) {
		m.endLine()
	}
	m.last, m.shown = p, time.Now()
	const mebibyte = 1 << 20
	switch {
	case m.json:
		_ = writeJSON(m.to, object{{"stage", p.Stage}, bytesMember("message", []byte(p.Message)), {"done", p.Done}, {"total", p.Total}})
	case p.Stage == imagebuild.StageOutput:
		_, _ = io.WriteString(&m.output, p.Message)
		m.open = !strings.HasSuffix(p.Message, "\n")
	case p.Total > 0 && m.terminal:
		fmt.Fprintf(m.to, "\r%s: %.1f of %.1f MiB", plain.Line(p.Message), float64(p.Done)/mebibyte, float64(p.Total)/mebibyte)
		m.open = true
	case !same:
		fmt.Fprintln(m.to, plain.Line(p.Message))
	}
}

func (m *meter) endLine() {
	m.output.Flush()
	if m.open {
		fmt.Fprintln(m.to)
	}
	m.open = false
}

// Package imagebuild makes templates from container images and the client's files. Both are read here, in the
// client, so that no service opens a path or holds a registry's credentials.
package imagebuild

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"

	"buf.build/go/protovalidate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/oci"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// recipeFormat goes into the names that Ensure gives. Raise it when the same Spec would give other files.
const recipeFormat = 1

// A Spec says what goes into a template.
type Spec struct {
	// One of these is set: an image as for oci.Open, or a template.
	Image, From string
	// Dir is where relative paths start.
	Dir       string
	PlainHTTP bool
	// In this order: the copies, the Debian packages, and then the commands, each a script for /bin/sh.
	Copies             []Copy
	Packages, Commands []string
	// Engagement gives the packages and commands its tooling channel.
	Engagement               string
	CPUs, MemoryMiB, DiskMiB uint32
	// Replace lets Build take the place of a template with the same name.
	Replace bool
}

// The stages of a build.
const (
	StageRead = "read"
	StageSend = "send"
	// StageBuild is a step of the server's.
	StageBuild = "build"
	// StageOutput has what the packages and commands print as its Message.
	StageOutput = "output"
)

// Progress comes often, and never from two goroutines at once. Its Message is not to be trusted.
type Progress struct {
	Stage, Message string
	// In bytes, where they are counted.
	Done, Total int64
}

// A Result has the template, and what its image says that a template does not keep.
type Result struct {
	Template    *firebreakv1.Template
	Healthcheck *oci.Healthcheck
}

// Build makes a template. progress may be nil.
func Build(ctx context.Context, client *firebreak.Client, name string, spec Spec, progress func(Progress)) (Result, error) {
	if !spec.Replace { // The server would say so too, but only after the whole image was read.
		_, err := client.GetTemplate(ctx, name)
		if err == nil {
			err = status.Errorf(codes.AlreadyExists, "template %q exists; --replace takes its place", name)
		}
		if status.Code(err) != codes.NotFound {
			return Result{}, err
		}
	}
	b, err := prepare(ctx, client, spec, progress)
	if err != nil {
		return Result{}, err
	}
	defer b.close()
	return b.result(b.run(ctx, name))
}

// Ensure is Build under a name made from everything that goes in, unless that template exists.
// It then reads no layer.
func Ensure(ctx context.Context, client *firebreak.Client, spec Spec, progress func(Progress)) (Result, error) {
	b, err := prepare(ctx, client, spec, progress)
	if err != nil {
		return Result{}, err
	}
	defer b.close()
	name, err := b.name()
	if err != nil {
		return Result{}, err
	}
	template, err := client.GetTemplate(ctx, name)
	if status.Code(err) == codes.NotFound {
		if template, err = b.run(ctx, name); status.Code(err) == codes.AlreadyExists { // Another client was quicker.
			template, err = client.GetTemplate(ctx, name)
		}
	}
	return b.result(template, err)
}

type build struct {
	client *firebreak.Client
	header *firebreakv1.BuildTemplateHeader
	report func(Progress)
	// One of image and from is set.
	image  *oci.Image
	from   *firebreakv1.Template
	copies *copies
}

func prepare(ctx context.Context, client *firebreak.Client, spec Spec, progress func(Progress)) (*build, error) {
	if (spec.Image == "") == (spec.From == "") {
		return nil, errors.New("a template is built from either an image or another template")
	}
	var mu sync.Mutex
	b := &build{client: client, report: func(p Progress) {
		if progress != nil {
			mu.Lock()
			defer mu.Unlock()
			progress(p)
		}
	}}
	b.header = &firebreakv1.BuildTemplateHeader{
		From: spec.From, Cpus: spec.CPUs, MemoryMib: spec.MemoryMiB, DiskMib: spec.DiskMiB,
		Packages: spec.Packages, Engagement: spec.Engagement, Replace: spec.Replace,
	}
	for _, script := range spec.Commands {
		b.header.Setup = append(b.header.Setup, &firebreakv1.Argv{Words: []string{"/bin/sh", "-c", script}})
	}
	var err error
	if b.copies, err = packCopies(ctx, spec.Dir, spec.Copies); err != nil {
		return nil, err
	}
	if spec.From != "" && len(b.copies.emptied) > 0 {
		err = fmt.Errorf("what a template has in %s cannot be hidden, only what a container image has", b.copies.emptied[0].path)
	} else if spec.From != "" {
		b.from, err = client.GetTemplate(ctx, spec.From)
		b.header.Source = "template " + spec.From
	} else if b.image, err = oci.Open(ctx, spec.Image, oci.Options{Dir: spec.Dir, PlainHTTP: spec.PlainHTTP}); err == nil {
		b.header.Config = b.image.Config
		b.header.Source = fmt.Sprintf("%.200s (%s)", strings.ToValidUTF8(spec.Image, "?"), b.image.ID)
	}
	if err != nil {
		b.close()
		return nil, err
	}
	return b, nil
}

func (b *build) close() {
	b.copies.file.Close()
	if b.image != nil {
		b.image.Close()
	}
}

// name is a hash of all that goes into the template. It leaves out where the image and the files came from.
func (b *build) name() (string, error) {
	header := proto.CloneOf(b.header)
	header.Source, header.Engagement, header.Replace = "", "", false
	recipe := fmt.Appendf(nil, "%d %x ", recipeFormat, b.copies.digest)
	if b.image != nil {
		recipe = append(recipe, b.image.ID...)
	}
	for _, part := range []proto.Message{header, b.from} {
		encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(part)
		if err != nil {
			return "", err
		}
		recipe = fmt.Appendf(recipe, " %x", encoded)
	}
	return fmt.Sprintf("img-%.16x", sha256.Sum256(recipe)), nil
}

func (b *build) run(ctx context.Context, name string) (*firebreakv1.Template, error) {
	// The server would refuse these too, but only after the whole image was read.
	b.header.Name = name
	if err := protovalidate.Validate(b.header); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	if name := b.header.GetEngagement(); name != "" {
		if _, err := b.client.GetEngagement(ctx, name); err != nil {
			return nil, err
		}
	}
	var files func(io.Writer) error
	switch {
	case b.image != nil:
		tree, err := oci.NewTree()
		if err != nil {
			return nil, err
		}
		defer tree.Close()
		err = b.image.Unpack(ctx, tree, func(layer, layers int, done, total int64) {
			b.report(Progress{StageRead, fmt.Sprintf("reading layer %d of %d", layer, layers), done, total})
		})
		if err != nil {
			return nil, fmt.Errorf("image %s: %w", b.header.GetSource(), err)
		}
		if err := b.copies.layOver(ctx, tree); err != nil {
			return nil, fmt.Errorf("copying into the image: %w", err)
		}
		files = func(w io.Writer) error {
			return tree.WriteTar(w, func(done, total int64) { b.report(Progress{StageSend, "sending the image", done, total}) })
		}
	case b.copies.entries > 0:
		files = func(w io.Writer) error {
			b.report(Progress{Stage: StageSend, Message: "sending the files"})
			_, err := io.Copy(w, b.copies.reader())
			return err
		}
	}
	return b.client.BuildTemplate(ctx, b.header, files, func(reply *firebreakv1.BuildTemplateResponse) {
		if step := reply.GetStep(); step != "" {
			b.report(Progress{Stage: StageBuild, Message: step})
		} else {
			b.report(Progress{Stage: StageOutput, Message: string(reply.GetOutput())})
		}
	})
}

func (b *build) result(template *firebreakv1.Template, err error) (Result, error) {
	result := Result{Template: template}
	if b.image != nil {
		result.Healthcheck = b.image.Healthcheck
	}
	return result, err
}

// Package build makes a tenant's images: from a tar, from an earlier image, and from what packages
// and set-up commands do to them in a VM. Nothing of a tenant's runs or is unpacked on the host.
package build

import (
	"cmp"
	"context"
	"io"
	"os"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/erofs"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/sandbox"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// timeout bounds one build, from when it has its turn.
const timeout = 2 * time.Hour

// Images are the built images that a host keeps.
type Images interface {
	// Get returns one, held, or nil for the host's own.
	Get(ctx context.Context, tenant, digest string) (*snapshot.Snapshot, error)
	// Pin keeps one that has no record yet.
	Pin(*snapshot.Snapshot) (unpin func())
}

// A Server builds on one host. It is safe for concurrent use.
type Server struct {
	meshv1.UnimplementedImageServiceServer
	Sandboxes *sandbox.Set
	Images    Images

	queue queue
}

func (s *Server) CopyImage(ctx context.Context, req *meshv1.CopyImageRequest) (*meshv1.CopyImageResponse, error) {
	image, err := s.Images.Get(ctx, rpc.Tenant(ctx), req.GetSha256())
	image.Release()
	return &meshv1.CopyImageResponse{}, err
}

func (s *Server) BuildImage(stream meshv1.ImageService_BuildImageServer) error {
	ctx := stream.Context()
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	b := &build{Server: s, host: s.Sandboxes.Host, stream: stream, order: first.GetOrder(), tenant: rpc.Tenant(ctx)}
	if b.order == nil || b.tenant == "" {
		return status.Error(codes.InvalidArgument, "the first message must be a tenant's order")
	}
	leave, err := s.queue.enter(ctx, b.tenant, func() { b.step(ctx, "waiting for other builds") })
	if err != nil {
		return err
	}
	defer func() {
		go func() { // A boot goes on without its caller, and must not without a turn.
			b.baking.Wait()
			leave()
		}()
	}()
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, status.Errorf(codes.DeadlineExceeded, "the build took more than the limit of %s", timeout))
	defer cancel()
	defer b.close()
	image, err := b.makeImage(ctx)
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	built := &meshv1.BuiltImage{Sha256: template.BaseName}
	if image != nil {
		defer image.Release()
		defer s.Images.Pin(image)()
		built = &meshv1.BuiltImage{Snapshot: image.Ref, Sha256: image.Manifest.GetImage(), Size: uint64(image.File(snapshot.ImageFile).GetSize())}
	}
	if err := b.bake(ctx, built.GetSnapshot().GetId()); err != nil {
		return err
	}
	if err := b.recordImage(ctx, built.GetSha256()); err != nil {
		return err
	}
	if err := b.send(ctx, &meshv1.BuildImageResponse{Item: &meshv1.BuildImageResponse_Image{Image: built}}); err != nil {
		return err
	}
	<-ctx.Done() // The scheduler hangs up once the image has its record.
	return nil
}

// A build is one call's work.
type build struct {
	*Server
	host   *machine.Host
	stream meshv1.ImageService_BuildImageServer
	order  *meshv1.BuildOrder
	tenant string

	tree *erofs.Tree
	// files have the contents of the tree's.
	files  []*os.File
	baking sync.WaitGroup
	// vm is the id of the one that ran its commands.
	vm string
}

func (b *build) close() {
	for _, file := range b.files {
		file.Close()
	}
}

// within stops waiting for a use of the stream once ctx ends, so that a client which neither sends nor
// reads cannot keep its turn. That use then ends with the call, and no other may follow it.
func within[T any](ctx context.Context, use func() (T, error)) (none T, _ error) {
	if err := context.Cause(ctx); err != nil {
		return none, err
	}
	var result T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = use()
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

func (b *build) send(ctx context.Context, reply *meshv1.BuildImageResponse) error {
	_, err := within(ctx, func() (struct{}, error) { return struct{}{}, b.stream.Send(reply) })
	return err
}

func (b *build) report(ctx context.Context, progress *firebreakv1.BuildTemplateResponse) error {
	return b.send(ctx, &meshv1.BuildImageResponse{Item: &meshv1.BuildImageResponse_Progress{Progress: progress}})
}

// step needs no error: a call that has broken also ends its context.
func (b *build) step(ctx context.Context, text string) {
	_ = b.report(ctx, &firebreakv1.BuildTemplateResponse{Item: &firebreakv1.BuildTemplateResponse_Step{Step: text}})
}

// makeImage returns the image, held, or nil if that is the host's own.
func (b *build) makeImage(ctx context.Context) (*snapshot.Snapshot, error) {
	start, kind := b.order.GetTemplate().GetImage(), erofs.Whole
	from, err := b.Images.Get(ctx, b.tenant, start)
	if err != nil {
		return nil, err
	}
	defer from.Release()
	if b.tree = erofs.New(erofs.DefaultLimits); start != "" {
		if err := b.open(from); err != nil {
			return nil, err
		}
		kind = erofs.Layer
	}
	b.step(ctx, "reading the files")
	entries, err := b.add(ctx, kind, chunk.NewReader(func() ([]byte, error) { return b.receive(ctx) }))
	if err != nil {
		return nil, err
	}
	if entries == 0 && start == "" {
		return nil, status.Error(codes.InvalidArgument, "the image has no files")
	}
	steps := stepsOf(b.order.GetHeader())
	made, err := b.makeDirectories(b.order.GetTemplate().GetConfig().GetDirectory())
	switch {
	case err != nil:
		return nil, err
	case entries > 0 || len(steps) > 0 || made:
	case from == nil:
		return nil, nil //nolint:nilnil // As documented.
	default:
		return b.host.Snapshots.Hold(from.ID()), nil
	}
	if err := b.makeMountPoints(); err != nil {
		return nil, err
	}
	if len(steps) > 0 {
		if err := b.setUp(ctx, steps); err != nil {
			return nil, err
		}
		// The commands may have removed any of them.
		if _, err := b.makeDirectories(b.order.GetTemplate().GetConfig().GetDirectory()); err != nil {
			return nil, err
		}
		if err := b.makeMountPoints(); err != nil {
			return nil, err
		}
	}
	b.step(ctx, "writing the image")
	return b.host.Snapshots.AddImage(ctx, b.tenant, func(w io.Writer) error { return b.write(ctx, w) })
}

// open starts the tree from a built image, or for nil the host's own.
func (b *build) open(from *snapshot.Snapshot) error {
	path := b.host.ImagePath()
	if from != nil {
		path = from.Path(snapshot.ImageFile)
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	b.files = append(b.files, file)
	b.tree, err = erofs.Open(file, erofs.DefaultLimits)
	return err
}

// receive returns the next piece of the tar. Only the scheduler's word makes that whole.
func (b *build) receive(ctx context.Context) ([]byte, error) {
	next, err := within(ctx, b.stream.Recv)
	switch {
	case err != nil:
		return nil, status.Error(codes.Canceled, "the tar was abandoned")
	case next.GetEnd():
		return nil, io.EOF
	}
	return next.GetData(), nil
}

func (b *build) add(ctx context.Context, kind erofs.Kind, tar io.Reader) (entries int, err error) {
	file, err := b.host.Snapshots.TempFile()
	if err != nil {
		return 0, err
	}
	b.files = append(b.files, file)
	// One piece of a tar can hold many entries, each slow to place.
	timed := readerFunc(func(p []byte) (int, error) {
		if err := context.Cause(ctx); err != nil {
			return 0, err
		}
		return tar.Read(p)
	})
	return b.tree.Add(timed, kind, struct {
		io.Writer
		io.ReaderAt
	}{b.guard(ctx, file), file})
}

func (b *build) makeDirectories(paths ...string) (some bool, err error) {
	for _, path := range paths {
		made, err := b.tree.MakeDirectory(path)
		if err != nil {
			return false, status.Errorf(codes.InvalidArgument, "the image needs the directory %.200q, which %s", path, status.Convert(err).Message())
		}
		some = some || made
	}
	return some, nil
}

// makeMountPoints refuses a link in the place of one. With that, an image could make /proc/self/exe a
// program of its own, which a bake would run.
func (b *build) makeMountPoints() error {
	for _, path := range template.MountPoints {
		if b.tree.IsLink(path) {
			return status.Errorf(codes.InvalidArgument, "the image needs the directory %q, which is a symbolic link", path)
		}
		if _, err := b.makeDirectories(path); err != nil {
			return err
		}
	}
	_, err := b.makeDirectories("/etc")
	return err
}

func (b *build) write(ctx context.Context, to io.Writer) error {
	layout, err := b.tree.LayOut()
	if err == nil {
		err = b.host.Snapshots.CheckImageRoom(layout.Size)
	}
	if err != nil {
		return err
	}
	return layout.Write(b.guard(ctx, to))
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// guard fails a write once the build has ended, or rather than take the space that images must leave.
func (b *build) guard(ctx context.Context, to io.Writer) io.Writer {
	return writerFunc(func(p []byte) (int, error) {
		if err := cmp.Or(context.Cause(ctx), b.host.Snapshots.CheckImageRoom(int64(len(p)))); err != nil {
			return 0, err
		}
		return to.Write(p)
	})
}

// bake proves that the image boots. None of its programs runs.
func (b *build) bake(ctx context.Context, image string) error {
	b.step(ctx, "booting it")
	size := machine.SizeOf(b.order.GetTemplate())
	size.Image = image
	done := make(chan error, 1)
	b.baking.Go(func() {
		baked, err := b.host.Bake(context.WithoutCancel(ctx), size)
		baked.Release()
		done <- err
	})
	select {
	case err := <-done:
		return notBooted(err)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// notBooted blames the image for an error that has no code of its own.
func notBooted(err error) error {
	if _, isStatus := status.FromError(err); !isStatus {
		return status.Errorf(codes.FailedPrecondition, "the image does not boot: %v", err)
	}
	return err
}

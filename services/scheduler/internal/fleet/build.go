package fleet

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

const (
	// uploadPatience is how long a client may leave its host's turn unused.
	uploadPatience    = 2 * time.Minute
	buildLeaseSeconds = 10
)

// A Build is a client's call to make a template. Unlike the other operations it ends with that call,
// and stores no template until its host has the image.
type Build struct {
	Tenant string
	Header *firebreakv1.BuildTemplateHeader
	// Template is what it will be, but with the image to start from. Build completes it.
	Template *firebreakv1.Template
	// Next returns each piece of the tar, and then io.EOF. It may still be running when Build returns.
	Next func() ([]byte, error)
	// Report is told of progress.
	Report func(*firebreakv1.BuildTemplateResponse) error
}

// Build has a host make a template's image, stores the template, and has a second host keep a copy.
func (f *Fleet) Build(ctx context.Context, b Build) error {
	order, node, err := f.planBuild(ctx, b)
	if err != nil {
		return err
	}
	built, err := f.buildOn(ctx, node, order, b)
	if err != nil || built.GetSnapshot() == nil {
		return err
	}
	want, alone := f.forTenant(ctx, b.Tenant, placement.Want{Not: node, Near: f.holdersOf(ctx, b.Tenant, b.Template), Spread: true})
	var other string
	if alone == nil {
		other, alone = f.chooseHost(ctx, want)
	}
	if alone != nil {
		return nil //nolint:nilerr // One copy will have to do.
	}
	step := func(text string) {
		_ = b.Report(&firebreakv1.BuildTemplateResponse{Item: &firebreakv1.BuildTemplateResponse_Step{Step: text}})
	}
	step("copying it to a second host")
	if err := f.copyImage(ctx, built.GetSha256(), other); err != nil {
		step("going on with one copy: " + status.Convert(err).Message())
	}
	return nil
}

func (f *Fleet) planBuild(ctx context.Context, b Build) (order *meshv1.BuildOrder, node string, err error) {
	// Now too, to spare the wait.
	if err := cmp.Or(f.checkImages(ctx, b.Tenant, 1, b.Header.GetReplace()), f.checkTemplateCount(ctx, b.Tenant, b.Header.GetName())); err != nil {
		return nil, "", err
	}
	order = &meshv1.BuildOrder{Header: b.Header, Template: b.Template}
	want, err := f.forTenant(ctx, b.Tenant, placement.Want{MemoryMiB: uint64(b.Template.GetMemoryMib()), Near: f.holdersOf(ctx, b.Tenant, b.Template), Spread: true})
	if err != nil {
		return nil, "", err
	}
	var e *firebreakv1.Engagement
	if name := b.Header.GetEngagement(); name != "" {
		if e, err = f.runningEngagement(ctx, state.Key{b.Tenant, name}); err != nil {
			return nil, "", err
		}
		ca, err := f.Keys.Authority(ctx, state.Key{b.Tenant, name})
		if err != nil {
			return nil, "", err
		}
		order.Authority, want.NetworkLabels = ca.GetCertificate(), networkLabels(e)
	}
	// Without these, none of the image's programs runs.
	if len(b.Header.GetPackages())+len(b.Header.GetSetup()) > 0 {
		if want.NoEmulation = f.whyNoEmulation(e); want.NoEmulation != "" && e == nil && f.Config.AllowEmulation {
			want.NoEmulation = "the build names no engagement that sets allow_emulation"
		}
		order.AllowEmulation = want.NoEmulation == ""
	}
	node, err = f.chooseHost(ctx, want)
	return order, node, err
}

func (f *Fleet) runningEngagement(ctx context.Context, key state.Key) (*firebreakv1.Engagement, error) {
	e, err := f.Store.Engagements.Get(ctx, key)
	if err == nil && engagement.State(e, time.Now()) != firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING {
		return nil, status.Errorf(codes.FailedPrecondition, "the engagement %q is not running, so no build can use its tooling channel", key[1])
	}
	if err == nil {
		err = f.Halts.Check(ctx, halt.Scope{Tenant: key[0], Engagement: key[1]})
	}
	return e, err
}

// watchEngagement ends a build with its engagement. The proxy has cut its traffic already.
func (f *Fleet) watchEngagement(ctx context.Context, key state.Key, end context.CancelCauseFunc) {
	changed := f.Store.Engagements.Changes(ctx, key)
	for {
		e, err := f.runningEngagement(ctx, key)
		if status.Code(err) == codes.FailedPrecondition {
			end(err)
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-time.After(min(max(time.Until(e.GetExpireTime().AsTime()), time.Second), 15*time.Second)):
		}
	}
}

// noteBuild entitles the host's proxy to the engagement's keys, as a claim does, until forget is called
// or this scheduler dies.
func (f *Fleet) noteBuild(ctx context.Context, key state.Key) (forget func(), err error) {
	session, err := concurrency.NewSession(f.Store.Client, concurrency.WithTTL(buildLeaseSeconds), concurrency.WithContext(ctx))
	if err != nil {
		return nil, status.Errorf(codes.Unavailable, "etcd: %v", err)
	}
	if err := f.Store.Builds.Put(ctx, key, &emptypb.Empty{}, clientv3.WithLease(session.Lease())); err != nil {
		session.Orphan()
		return nil, err
	}
	return func() { f.revoke(ctx, session) }, nil
}

// buildOn stores the template while the host's call is still open, which is what keeps the image there.
func (f *Fleet) buildOn(ctx context.Context, node string, order *meshv1.BuildOrder, b Build) (*meshv1.BuiltImage, error) {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	if name := b.Header.GetEngagement(); name != "" {
		forget, err := f.noteBuild(ctx, state.Key{node, b.Tenant, name, ids.New("build")})
		if err != nil {
			return nil, err
		}
		defer forget()
		go f.watchEngagement(ctx, state.Key{b.Tenant, name}, end)
	}
	conn, err := f.Node(ctx, node)
	if err != nil {
		return nil, err
	}
	host, err := meshv1.NewImageServiceClient(conn).BuildImage(ctx)
	if err != nil {
		return nil, err
	}
	if err := host.Send(&meshv1.BuildImageRequest{Item: &meshv1.BuildImageRequest_Order{Order: order}}); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	go upload(b.Next, host.Send, end)
	var built *meshv1.BuiltImage
	for built == nil {
		reply, err := host.Recv()
		if built = reply.GetImage(); err == nil && built == nil {
			err = b.Report(reply.GetProgress())
		}
		if err != nil {
			return nil, cmp.Or(context.Cause(ctx), err)
		}
	}
	fault.Point("build.built")
	if built.GetSnapshot() != nil {
		b.Template.Image, b.Template.ImageSize = built.GetSha256(), built.GetSize()
	}
	return built, f.Store.Transact(ctx, func(tx *state.Tx) error {
		if err := f.writeTemplate(ctx, tx, b.Tenant, b.Template, b.Header.GetReplace()); err != nil || built.GetSnapshot() == nil {
			return err
		}
		return f.recordImage(ctx, tx, b.Tenant, node, built, b.Header.GetReplace())
	})
}

// upload passes the tar on. If a send fails the host has ended its call, and has the reason.
func upload(next func() ([]byte, error), send func(*meshv1.BuildImageRequest) error, end context.CancelCauseFunc) {
	for {
		silence := time.AfterFunc(uploadPatience, func() {
			end(status.Errorf(codes.DeadlineExceeded, "nothing of the tar came for %s; close the call's side when it is whole", uploadPatience))
		})
		data, err := next()
		for len(data) == 0 && err == nil {
			data, err = next()
		}
		silence.Stop()
		switch {
		case errors.Is(err, io.EOF):
			_ = send(&meshv1.BuildImageRequest{Item: &meshv1.BuildImageRequest_End{End: true}})
			return
		case err != nil:
			end(err)
			return
		case send(&meshv1.BuildImageRequest{Item: &meshv1.BuildImageRequest_Data{Data: data}}) != nil:
			return
		}
	}
}

package build

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/command"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/process"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

const (
	// maxOutputBytes is what one command may print.
	maxOutputBytes = 64 << 20
	diskInterval   = 50 * time.Millisecond
	branch         = "main"
)

// A vm is where one build's commands run. It has no claim, and lasts no longer than the call. With no
// engagement it has no network and no evidence.
type vm struct {
	id       string
	config   *firebreakv1.ImageConfig
	log      *spool.Log
	machine  *machine.Machine
	commands *command.Table
	// processes is nil with no log.
	processes *process.Reader

	ctx    context.Context //nolint:containedctx // The VM's lifetime.
	end    context.CancelCauseFunc
	duties sync.WaitGroup
}

// boot returns a VM that the caller must stop.
func (b *build) boot(ctx context.Context) (*vm, error) {
	if b.host.Info().Emulated && !b.order.GetAllowEmulation() {
		return nil, status.Error(codes.FailedPrecondition, "the build was placed on KVM, and its host now only emulates; see `firebreak doctor`")
	}
	v := &vm{id: machine.NewBuildID(), config: b.order.GetTemplate().GetConfig()}
	ctx, unwatch := b.Sandboxes.Halts.Until(ctx, halt.Scope{Tenant: b.tenant, Engagement: b.order.GetHeader().GetEngagement(), Sandbox: v.id})
	v.ctx, v.end = context.WithCancelCause(ctx)
	context.AfterFunc(v.ctx, unwatch)
	if err := b.start(v.ctx, v); err != nil {
		return nil, v.stop(err)
	}
	return v, nil
}

func (b *build) start(ctx context.Context, v *vm) (err error) {
	engagement := b.order.GetHeader().GetEngagement()
	if engagement != "" {
		if v.log, err = b.Sandboxes.Spool.Hold(b.tenant, engagement); err != nil {
			return err
		}
	}
	b.vm = v.id
	detail := &firebreakv1.Event_Vm{Vm: b.Sandboxes.Describe(b.order.GetTemplate())}
	if err := v.Commit(ctx, &firebreakv1.Event{Kind: "build.start", Actor: rpc.Actor(ctx), Detail: detail}); err != nil {
		return err
	}
	who := machine.Start{Hostname: "sandbox", Authority: b.order.GetAuthority()}
	v.machine, err = b.host.BootImage(ctx, v.id, who, machine.SizeOf(b.order.GetTemplate()), func(w io.Writer) error { return b.write(ctx, w) })
	if err != nil {
		return notBooted(err)
	}
	v.duties.Go(func() {
		for wait.Sleep(ctx, diskInterval) {
			select {
			case <-v.machine.Process().Done():
				v.Fail("it stopped " + v.machine.LastWords())
			default:
				if err := b.host.Snapshots.CheckImageRoom(0); err != nil {
					v.end(err)
				}
			}
		}
	})
	if engagement != "" {
		link, err := b.Sandboxes.Attach(ctx, v.machine, &meshv1.Attachment{Tenant: b.tenant, Engagement: engagement, Branch: branch, Sandbox: v.id, Build: true})
		if err != nil {
			return status.Error(codes.Unavailable, err.Error())
		}
		v.duties.Go(func() { v.stayAttached(link) })
		if v.processes, err = process.Follow(v, v.machine.Dir(), v.log.Spare); err != nil {
			return err
		}
	}
	limits := command.DefaultLimits
	limits.OutputBytes = maxOutputBytes
	v.commands, err = command.NewTable(v, meshv1.NewProxyServiceClient(b.Sandboxes.Proxy), filepath.Join(v.machine.Dir(), "output"), limits)
	return err
}

// recordImage tells the evidence which image came of the VM, if it has that VM.
func (b *build) recordImage(ctx context.Context, digest string) error {
	engagement := b.order.GetHeader().GetEngagement()
	if b.vm == "" || engagement == "" {
		return nil
	}
	log, err := b.Sandboxes.Spool.Hold(b.tenant, engagement)
	if err != nil {
		return err
	}
	defer log.Release()
	detail := b.Sandboxes.Describe(b.order.GetTemplate())
	detail.Image = digest
	return log.Commit(ctx, &firebreakv1.Event{Kind: "build.image", Sandbox: b.vm, Branch: branch, Detail: &firebreakv1.Event_Vm{Vm: detail}})
}

// stayAttached ends a build whose proxy has gone, rather than let a download fail unnoticed.
func (v *vm) stayAttached(link *handoff.Link) {
	defer link.Close()
	defer context.AfterFunc(v.ctx, link.Detach)()
	link.Wait()
	v.end(status.Error(codes.Unavailable, "the host's proxy stopped during the build"))
}

var errDone = errors.New("the build has ended")

// stop removes the VM, and returns the best reason for failure, which may be nil.
func (v *vm) stop(failure error) error {
	if failure != nil {
		failure = cmp.Or(context.Cause(v.ctx), failure)
	}
	v.end(cmp.Or(failure, errDone))
	if v.commands != nil {
		v.commands.Wait()
	}
	v.duties.Wait()
	if v.processes != nil {
		v.processes.Finish(v.machine.Tally)
	}
	if v.log != nil {
		v.Append(&firebreakv1.Event{Kind: "build.end", Reason: status.Convert(failure).Message()})
		v.log.Release()
	}
	if v.machine != nil {
		if err := v.machine.Destroy(); err != nil {
			slog.Error("clearing up a build", "vm", v.id, "error", err)
		}
	}
	return failure
}

// The rest is what its commands need.

func (v *vm) ID() string                        { return v.id }
func (v *vm) Agent() guestv1.GuestServiceClient { return v.machine.Guest }
func (v *vm) Context() context.Context          { return v.ctx }
func (v *vm) Clock() *wait.Clock                { return &v.machine.Clock }
func (v *vm) Frozen() error                     { return nil }
func (v *vm) Admit() error                      { return nil }
func (v *vm) Variables() map[string]string      { return map[string]string{} }
func (v *vm) Config() *firebreakv1.ImageConfig  { return v.config }

func (v *vm) AwaitProcesses(last uint64) {
	if v.processes != nil {
		v.processes.Await(v.ctx, last)
	}
}

func (v *vm) Fail(reason string) {
	v.end(status.Errorf(codes.FailedPrecondition, "the build's VM has ended: %s", strings.ToValidUTF8(reason, "?")))
}

func (v *vm) Commit(ctx context.Context, e *firebreakv1.Event) error {
	if e.Sandbox, e.Branch = v.id, branch; v.log == nil {
		return nil
	}
	return v.log.Commit(ctx, e)
}

func (v *vm) Append(e *firebreakv1.Event) {
	if e.Sandbox, e.Branch = v.id, branch; v.log != nil {
		v.log.Append(e)
	}
}

// Only terminals are paced, and a build has none.
func (v *vm) Pace(context.Context) error                          { return nil }
func (v *vm) AppendPaced(_ context.Context, e *firebreakv1.Event) { v.Append(e) }

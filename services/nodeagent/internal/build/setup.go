package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/erofs"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

const (
	commandTimeout = time.Hour
	// exportPatience is how long the guest may take over each piece of its changes.
	exportPatience = 5 * time.Minute
	// namedDenials is how many of a command's an error has.
	namedDenials = 3
)

// A step is one command, and what it is called.
type step struct {
	name string
	argv []string
	env  map[string]string
}

func stepsOf(header *firebreakv1.BuildTemplateHeader) (steps []step) {
	if packages := header.GetPackages(); len(packages) > 0 {
		env := map[string]string{"DEBIAN_FRONTEND": "noninteractive"}
		steps = []step{
			// Otherwise a mirror that was refused is only a warning.
			{"updating the package lists", []string{"apt-get", "-q", "-o", "APT::Update::Error-Mode=any", "update"}, env},
			{"installing the packages", slices.Concat([]string{"apt-get", "-q", "-y", "--no-install-recommends", "install", "--"}, packages), env},
			{"removing the downloads", []string{"apt-get", "clean"}, env},
		}
	}
	for i, argv := range header.GetSetup() {
		steps = append(steps, step{name: fmt.Sprintf("running command %d of %d", i+1, len(header.GetSetup())), argv: argv.GetWords()})
	}
	return steps
}

// setUp runs the steps in a VM that has the tree as its image, and adds what they changed to the tree.
func (b *build) setUp(ctx context.Context, steps []step) (err error) {
	b.step(ctx, "starting a VM")
	v, err := b.boot(ctx)
	if err != nil {
		return err
	}
	defer func() { err = v.stop(err) }()
	fault.Point("build.booted")
	for _, s := range steps {
		b.step(ctx, s.name)
		if err := b.run(v.ctx, v, s); err != nil {
			return err
		}
	}
	b.step(ctx, "collecting the changes")
	return b.collect(v.ctx, v)
}

func (b *build) run(ctx context.Context, v *vm, s step) error {
	// By number, since an image need have no names.
	spec := &firebreakv1.CommandSpec{Argv: s.argv, Env: s.env, User: "0:0", Timeout: durationpb.New(commandTimeout)}
	c, err := v.commands.Start(ctx, rpc.Actor(ctx), &firebreakv1.StartCommandRequest{Spec: spec})
	if err != nil {
		return err
	}
	err = c.Stream(ctx, 0, 0, func(reply *firebreakv1.StreamCommandResponse) error {
		if reply.GetFinished() != nil {
			return nil
		}
		return b.report(ctx, &firebreakv1.BuildTemplateResponse{Item: &firebreakv1.BuildTemplateResponse_Output{Output: slices.Concat(reply.GetStdout(), reply.GetStderr())}})
	})
	if err != nil {
		return err
	}
	ended := c.State()
	how := failure(ended)
	if how == "" {
		return nil
	}
	if b.order.GetHeader().GetEngagement() == "" {
		how += "; the build has no network, since it names no engagement"
	}
	// apt asks for an SRV record before each download, and does well without.
	denials := slices.DeleteFunc(ended.GetDenials(), func(d *firebreakv1.Denial) bool { return strings.HasPrefix(d.GetDestination(), "_http") })
	for _, denial := range denials[:min(len(denials), namedDenials)] {
		how += fmt.Sprintf("; %s was denied: %s", denial.GetDestination(), denial.GetReason())
	}
	return status.Errorf(codes.FailedPrecondition, "%s: %.200q %s", s.name, strings.Join(s.argv, " "), how)
}

// failure returns "" for a command that succeeded.
func failure(c *firebreakv1.Command) string {
	switch c.GetState() {
	case firebreakv1.CommandState_COMMAND_STATE_EXITED:
		if c.GetExitCode() == 0 {
			return ""
		}
		return fmt.Sprint("exited with ", c.GetExitCode())
	case firebreakv1.CommandState_COMMAND_STATE_SIGNALED:
		return fmt.Sprint("was ended by signal ", c.GetSignal())
	case firebreakv1.CommandState_COMMAND_STATE_TIMED_OUT:
		return fmt.Sprint("did not end within ", commandTimeout)
	case firebreakv1.CommandState_COMMAND_STATE_OUTPUT_LIMIT:
		return fmt.Sprintf("printed more than %d MiB", maxOutputBytes>>20)
	default:
		return "was lost: " + c.GetReason()
	}
}

// collect treats the guest's tar as it does a client's, since the commands had root.
func (b *build) collect(ctx context.Context, v *vm) error {
	export, err := v.Agent().Export(ctx, &guestv1.ExportRequest{})
	if err != nil {
		return machine.GuestError(err)
	}
	_, err = b.add(ctx, erofs.Changes, chunk.NewReader(func() ([]byte, error) {
		defer v.Clock().AfterFunc(ctx, exportPatience, func() { v.Fail("its agent stopped answering") })()
		reply, err := export.Recv()
		if errors.Is(err, io.EOF) {
			return nil, io.EOF
		}
		return reply.GetData(), cmp.Or(context.Cause(ctx), machine.GuestError(err))
	}))
	return err
}

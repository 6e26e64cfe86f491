package sandbox

import (
	"cmp"
	"context"
	"regexp"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/tracing"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// Create starts the VM that a claim describes, or finds it if it was asked for before, and returns
// when it expires. It goes on starting if ctx ends. source is for a VM that is not from its template.
func (set *Set) Create(ctx context.Context, req *meshv1.CreateVMRequest, source snapshot.Source) (*timestamppb.Timestamp, error) {
	claim := req.GetClaim()
	if !vmPattern.MatchString(claim.GetVm()) {
		return nil, errBadVMName(claim.GetVm())
	}
	record := &meshv1.VMRecord{Format: recordFormat, Sandbox: req.GetSandbox(), Template: claim.GetTemplate(), Authority: req.GetAuthority(), Replica: req.GetReplica()}
	s, err := set.add(claim.GetVm(), record, func(s *Sandbox) error {
		set.noteTerms(engagementOf(req.GetSandbox()), Terms{req.GetEngagementExpireTime().AsTime(), req.GetCredentials(), req.GetReplicaCredentials()})
		return s.create(tracing.Carry(s.ctx, ctx), claim.GetStart(), source)
	})
	if err == nil {
		err = s.awaitStart(ctx)
	}
	if err != nil {
		return nil, err
	}
	return s.record.GetSandbox().GetExpireTime(), nil
}

var vmPattern = regexp.MustCompile(`^sb-[a-z0-9-]{1,60}$`)

func errBadVMName(name string) error {
	return status.Errorf(codes.InvalidArgument, "%.64q is not a VM's name", name)
}

// checkIsolation is for a host that has lost KVM since the sandbox was placed on it.
func (s *Sandbox) checkIsolation() error {
	if s.set.Host.Info().Emulated && !s.set.AssumeEmulationAllowed && s.record.GetSandbox().GetIsolation() != firebreakv1.Isolation_ISOLATION_EMULATED {
		return status.Error(codes.FailedPrecondition, "it was placed on KVM, and its host now only emulates; see `firebreak doctor`")
	}
	return nil
}

// create takes the sandbox's own context, in the trace of the call that asked for it.
func (s *Sandbox) create(ctx context.Context, start *meshv1.Start, source snapshot.Source) (err error) {
	kind := "sandbox.create"
	if s.takesOver = start.GetPreviousState() != firebreakv1.SandboxState_SANDBOX_STATE_UNSPECIFIED; s.takesOver {
		if kind = "sandbox.rollback"; start.GetPreviousState() == firebreakv1.SandboxState_SANDBOX_STATE_HIBERNATED {
			kind = "sandbox.wake"
		}
	}
	if err := cmp.Or(s.checkIsolation(), s.Halted()); err != nil {
		return err
	}
	started, stop := s.failIfHalted()
	defer stop()
	if err := s.Commit(ctx, s.vmEvent(kind, start)); err != nil {
		return err
	}
	fault.Point("create.recorded")
	from, err := s.snapshotFor(ctx, start, source)
	if err != nil {
		return err
	}
	defer from.Release()

	// What an earlier try left, if it failed or its nodeagent did.
	if err := s.set.Host.Remove(s.vm); err != nil {
		return err
	}
	plan := s.record.GetReplica()
	who := machine.Start{
		Hostname: s.hostname(), Authority: s.record.GetAuthority(), Hold: plan.GetGated() && !start.GetCold(),
		New: !from.IsTemplate() && from.Manifest.GetSandbox() != s.ID() && !plan.GetKeepsIdentity(),
	}
	if !plan.GetGated() {
		who.Attach = func(m *machine.Machine) error {
			s.machine = m
			return s.attach(ctx)
		}
	}
	if start.GetCold() {
		s.noteBoot()
		s.machine, err = s.set.Host.Boot(s.ctx, s.vm, who, from)
	} else {
		s.machine, err = s.set.Host.Restore(s.ctx, s.vm, who, from)
	}
	if err != nil {
		return err
	}
	if plan.GetGated() { // Its kernel has run, so it gets its network only once nothing does.
		if err = s.enterMode(anyMode); err == nil {
			err = s.attach(ctx)
		}
		if err != nil {
			return err
		}
	}
	fault.Point("create.restored")
	if err := s.openGuest(false); err != nil {
		return err
	}
	commands := from.Manifest.GetCommands()
	if s.replica != nil {
		commands = s.replica.Inherit(commands)
	}
	if s.takesOver {
		s.remark("moved to " + s.set.Node)
	}
	if !start.GetCold() {
		if err := s.Commands.Inherit(commands); err != nil {
			return err
		}
	}
	if start.GetCold() || from.IsTemplate() {
		if err := s.startMain(start.GetActor()); err != nil {
			return err
		}
	}
	if ttl := start.GetTtl(); ttl != nil {
		s.record.Sandbox.ExpireTime = timestamppb.New(time.Now().Add(ttl.AsDuration()))
	}
	if err := started(); err != nil {
		return err
	}
	// From here on it outlives this process.
	if err := s.saveRecord(s.record); err != nil {
		return err
	}
	fault.Point("create.saved")
	return nil
}

// snapshotFor returns what the VM starts from, held.
func (s *Sandbox) snapshotFor(ctx context.Context, start *meshv1.Start, source snapshot.Source) (*snapshot.Snapshot, error) {
	if start.GetSnapshot() == "" {
		return s.set.Template(ctx, s.record.GetSandbox().GetTenant(), s.record.GetTemplate())
	}
	source.Tenant = s.record.GetSandbox().GetTenant()
	from, err := s.set.Pull(ctx, source)
	if err != nil {
		return nil, err
	}
	// The scheduler has checked this too. The manifest is vouched for by its hash.
	if (Engagement{from.Manifest.GetTenant(), from.Manifest.GetEngagement()}) != engagementOf(s.record.GetSandbox()) {
		from.Release()
		return nil, status.Errorf(codes.FailedPrecondition, "the snapshot %q belongs to another engagement", start.GetSnapshot())
	}
	return from, nil
}

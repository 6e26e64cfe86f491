package sandbox

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

var errUnreadable = errors.New("its record is damaged or from a later version")

// readRecord returns fs.ErrNotExist for a VM that was never ready, or was disposable and never synced.
func (set *Set) readRecord(vm string) (*meshv1.VMRecord, error) {
	data, err := os.ReadFile(filepath.Join(set.Host.Dir(vm), recordFile))
	if err != nil {
		return nil, err
	}
	record := &meshv1.VMRecord{}
	switch {
	case len(data) == 0:
		return nil, fs.ErrNotExist
	case proto.Unmarshal(data, record) != nil || record.GetFormat() != recordFormat:
		return nil, errUnreadable
	}
	return record, nil
}

func (set *Set) recordEnd(who *firebreakv1.Sandbox, end ending) error {
	log, err := set.Spool.Hold(who.GetTenant(), who.GetEngagement())
	if err != nil {
		return err
	}
	defer log.Release()
	log.Append(&firebreakv1.Event{Kind: "sandbox.end", Sandbox: who.GetId(), Branch: who.GetBranch(), Reason: end.reason, Actor: end.actor})
	return nil
}

// Recover deals with a VM that an earlier nodeagent left, and that has a claim. It adopts one that
// is running, starts booting a persistent one that is not, and removes any other.
func (set *Set) Recover(ctx context.Context, vm string) error {
	record, err := set.readRecord(vm)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return set.Host.Remove(vm)
	case errors.Is(err, errUnreadable):
		slog.Error("leaving a VM's directory alone", "dir", set.Host.Dir(vm), "error", err)
		return nil // It may hold a persistent disk, and the other sandboxes can run.
	case err != nil:
		return err
	}
	adopted, err := set.Host.Adopt(ctx, vm)
	if err == nil {
		_, err = set.add(vm, record, true, func(s *Sandbox) error {
			s.machine = adopted
			s.Append(s.vmEvent("sandbox.adopt", nil))
			// So that its first command has a network. If the proxy is down too, that comes later.
			if s.Frozen() == nil {
				if err := errors.Join(adopted.Thaw(s.ctx), adopted.ResetConnections(s.ctx)); err != nil {
					return err
				}
				_ = s.attachOnce()
			}
			return s.newCommands(true)
		})
		return err
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if !errors.Is(err, vmm.ErrNotRunning) {
		slog.Error("cannot adopt a VM", "vm", vm, "error", err)
	}
	who := record.GetSandbox()
	if who.GetPersistent() {
		set.reboot(vm, record)
		return nil
	}
	end := ending{how: stopped, reason: "its host restarted"}
	if err := set.recordEnd(who, end); err != nil {
		return err
	}
	set.report(who, vm, end, false)
	return set.Host.Remove(vm)
}

// Stop ends the VM of a persistent sandbox that was lost, and keeps its disk for Recover.
func (set *Set) Stop(ctx context.Context, vm string) error {
	if s := set.find(vm); s != nil {
		return s.stop(ctx, ending{how: stopped, reason: "its host was cut off for too long"})
	}
	return set.Host.End(vm)
}

func (set *Set) reboot(vm string, record *meshv1.VMRecord) {
	who := record.GetSandbox()
	set.Report(&meshv1.ExitRecord{Tenant: who.GetTenant(), Sandbox: who.GetId(), Vm: vm, Rebooted: true})
	_, err := set.add(vm, record, true, func(s *Sandbox) (err error) {
		s.Append(s.vmEvent("sandbox.boot", nil))
		if s.machine, err = set.Host.Reboot(s.ctx, vm, machine.Identity{Hostname: s.ID()}, machine.SizeOf(record.GetTemplate())); err != nil {
			return err
		}
		_ = s.attachOnce() // As for one that is adopted.
		return s.newCommands(false)
	})
	if err != nil && !errors.Is(err, ErrStopping) {
		set.report(who, vm, ending{how: failed, reason: "it did not start: " + status.Convert(err).Message()}, true)
	}
}

// Stored returns the record in a VM's directory, or nil.
func (set *Set) Stored(vm string) *meshv1.VMRecord {
	record, _ := set.readRecord(vm)
	return record
}

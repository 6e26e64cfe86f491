package sandbox

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/process"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

var errUnreadable = errors.New("its record is damaged or from a later version")

// readRecord returns fs.ErrNotExist for a VM that was never ready, or was disposable and never synced.
func readRecord(host *machine.Host, vm string) (*meshv1.VMRecord, error) {
	data, err := os.ReadFile(filepath.Join(host.Dir(vm), recordFile))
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
	log.Append(&firebreakv1.Event{Kind: "sandbox.end", Sandbox: who.GetId(), Branch: who.GetBranch(), Replica: who.GetReplica(), Reason: end.reason, Actor: end.actor})
	return nil
}

// Recover deals with a VM that an earlier nodeagent left, and that has a claim. It adopts one that
// is running, starts booting a persistent one that is not, and removes any other.
func (set *Set) Recover(ctx context.Context, vm string) error {
	record, err := readRecord(set.Host, vm)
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
		set.reportRunning(vm, record.GetSandbox()) // The last nodeagent may have booted it, and died before saying so.
		_, err = set.add(vm, record, func(s *Sandbox) error {
			s.machine = adopted
			s.Append(s.vmEvent("sandbox.adopt", nil))
			s.recoverParking()
			_ = s.attachOnce(s.ctx) // If the proxy is down too, that comes later.
			s.heedHalts()
			if err := machine.IgnoreUnreleased(s.enterMode(anyMode)); err != nil {
				return err
			}
			return s.openGuest(true)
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

func (set *Set) reportRunning(vm string, who *firebreakv1.Sandbox) {
	if who.GetPersistent() {
		set.Report(&meshv1.ExitRecord{Tenant: who.GetTenant(), Sandbox: who.GetId(), Vm: vm, Rebooted: true})
	}
}

func (set *Set) reboot(vm string, record *meshv1.VMRecord) {
	who := record.GetSandbox()
	set.reportRunning(vm, who)
	_, err := set.add(vm, record, func(s *Sandbox) (err error) {
		if err := s.checkIsolation(); err != nil {
			return errors.Join(err, set.Host.End(vm))
		}
		if err := s.awaitResume(); err != nil {
			return err
		}
		s.Append(s.vmEvent("sandbox.boot", nil))
		s.recoverParking()
		s.noteBoot()
		if err := process.Reset(set.Host.Dir(vm)); err != nil {
			return err
		}
		if s.machine, err = set.Host.Reboot(s.ctx, vm, machine.Start{Hostname: s.hostname(), Authority: record.GetAuthority()}, machine.SizeOf(record.GetTemplate())); err != nil {
			return err
		}
		_ = s.attachOnce(s.ctx) // As for one that is adopted.
		if err := s.openGuest(false); err != nil {
			return err
		}
		s.remark("booted again from its disk")
		go s.restartMain()
		return nil
	})
	if err != nil && !errors.Is(err, ErrStopping) {
		set.report(who, vm, ending{how: failed, reason: "it did not start: " + status.Convert(err).Message()}, true)
	}
}

// Record describes a VM that is listed or has left a directory, or returns nil.
func (set *Set) Record(vm string) *meshv1.VMRecord {
	if s := set.find(vm); s != nil {
		return s.record
	}
	record, _ := readRecord(set.Host, vm)
	return record
}

// Contain is for a nodeagent that cannot start, as when its host is cut off. Of the VMs that an earlier
// one left, it ends those past their TTL and freezes the rest, for Recover to record and to thaw.
func Contain(ctx context.Context, host *machine.Host) error {
	halts, unknown := halt.Remembered()
	vms, err := host.Stored()
	for _, vm := range slices.DeleteFunc(vms, machine.IsBake) {
		record, _ := readRecord(host, vm)
		who, now := record.GetSandbox(), time.Now()
		if who.GetExpireTime() != nil && unknown == nil && halts.SandboxExpiry(who, now).Before(now) {
			err = errors.Join(err, host.End(vm))
		} else if m, absent := host.Adopt(ctx, vm); absent == nil {
			m.Leave()
		}
	}
	return err
}

package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/replica"
)

// hostname is a replica's first label, or else the sandbox's id.
func (s *Sandbox) hostname() string {
	if label, _, _ := strings.Cut(s.record.GetSandbox().GetReplica(), "."); label != "" {
		return label
	}
	return s.ID()
}

func (s *Sandbox) seat() replica.Seat {
	return replica.Seat{Store: s.set.Store, Who: s.record.GetSandbox()}
}

// noteBoot comes before a replica's disk is booted.
func (s *Sandbox) noteBoot() {
	if s.record.GetReplica() != nil {
		s.seat().NoteBoot(s.ctx)
	}
}

// openReplica gives a replica's VM its runner.
func (s *Sandbox) openReplica() error {
	if s.record.GetReplica() == nil {
		return nil
	}
	runner := &replica.Runner{VM: s, Seat: s.seat(), Plan: s.record.GetReplica()}
	err := runner.Open(s.machine.Dir())
	if err == nil {
		s.replica = runner
	}
	return err
}

// remark adds a line to a replica's log.
func (s *Sandbox) remark(text string) {
	if s.replica != nil {
		s.replica.Remark(text)
	}
}

// runningCommands are those that a snapshot taken now would have.
func (s *Sandbox) runningCommands() []*meshv1.CommandRecord {
	if s.replica != nil {
		return append(s.Commands.Running(), s.replica.Saved())
	}
	return s.Commands.Running()
}

// Launch calls start once the VM runs, however long that takes, and keeps it running meanwhile.
func (s *Sandbox) Launch(ctx context.Context, start func() error) error {
	for {
		err := s.Patiently(ctx, func() error { return s.Commands.Launch(start) })
		if _, frozen := errors.AsType[frozenError](err); !frozen || !wait.Sleep(ctx, time.Second) {
			return err
		}
	}
}

// OpenGate lets a restored replica run.
func (s *Sandbox) OpenGate() error {
	wasGated := false
	s.freezer.change(func() { wasGated, s.freezer.gated = s.freezer.gated, false })
	err := s.enterMode(onlyRunning)
	if err == nil && wasGated {
		if err := s.recordOpenGate(); err != nil {
			slog.Warn("the next nodeagent will freeze a replica until it has read etcd", "sandbox", s.ID(), "error", err)
		}
	}
	return err
}

// recordOpenGate changes only the file, since others read s.record with no lock.
func (s *Sandbox) recordOpenGate() error {
	record := proto.CloneOf(s.record)
	record.Replica.Gated = false
	data, err := proto.Marshal(record)
	if err != nil {
		return err
	}
	return disk.WriteFile(filepath.Join(s.machine.Dir(), recordFile), data)
}

// ReadLog sends a replica's log. That of one whose VM has failed is still in its directory.
func (set *Set) ReadLog(ctx context.Context, req *meshv1.ReadLogRequest, send func(*meshv1.ReadLogResponse) error) error {
	if !vmPattern.MatchString(req.GetVm()) {
		return errBadVMName(req.GetVm())
	}
	if s := set.find(req.GetVm()); s != nil && s.awaitStart(ctx) == nil && s.replica != nil {
		return s.replica.StreamLog(ctx, req, send)
	}
	path := filepath.Join(set.Host.Dir(req.GetVm()), replica.LogFile)
	if _, err := os.Stat(path); err != nil {
		return status.Error(codes.FailedPrecondition, "the replica's VM has no log on its host")
	}
	log, err := replica.OpenLog(path)
	if err != nil {
		return err
	}
	log.Close()
	return log.Stream(ctx, req, send)
}

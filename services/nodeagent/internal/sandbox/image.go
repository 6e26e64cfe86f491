package sandbox

import (
	"log/slog"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/replica"
)

// Config returns the defaults of its commands.
func (s *Sandbox) Config() *firebreakv1.ImageConfig {
	config := s.record.GetTemplate().GetConfig()
	if plan := s.record.GetReplica(); plan != nil {
		return replica.Config(plan.GetSpec(), config, s.Variables())
	}
	return config
}

// startMain is for a guest that has no processes yet. A replica's command waits for its set.
func (s *Sandbox) startMain(actor string) error {
	if s.record.GetSandbox().GetReplica() != "" {
		return nil
	}
	return s.Commands.StartMain(s.ctx, actor)
}

// restartMain is for a disk that was booted again, which must stay open whatever becomes of the command.
func (s *Sandbox) restartMain() {
	for s.Frozen() != nil && wait.Sleep(s.ctx, time.Second) {
	}
	if err := s.startMain(""); err != nil && s.ctx.Err() == nil {
		slog.Warn("cannot start an image's command", "sandbox", s.ID(), "error", err)
	}
}

package sandbox

import (
	"log/slog"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/replica"
)

// Describe says, for the evidence, what a VM of a template is on this host.
func (set *Set) Describe(t *firebreakv1.Template) *firebreakv1.SandboxDetail {
	info := set.Host.Info()
	detail := &firebreakv1.SandboxDetail{Template: t.GetName(), Image: t.GetImage(), Driver: info.Name, Isolation: "kvm", Node: set.Node}
	if info.Emulated {
		detail.Isolation = "emulated"
	}
	return detail
}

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

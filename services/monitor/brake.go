package monitor

import (
	"context"
	"errors"
	"log/slog"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// connectPatience is how long a pause waits for the monitor's first connection to etcd, before it counts as failed.
const connectPatience = 3 * time.Second

// A brake is the monitor's own kill switch, which needs no scheduler. It connects in the background, since the
// monitor must take evidence while etcd is away.
type brake struct {
	ready chan struct{}
	halts *halt.Switch
}

func newBrake() *brake { return &brake{ready: make(chan struct{})} }

// keep connects, and disconnects when ctx ends.
func (b *brake) keep(ctx context.Context, env service.Env, record halt.Recorder) {
	for failing := false; ctx.Err() == nil; failing = true {
		store, err := state.Open(ctx, env.Config.Etcd, env.Credentials)
		if err == nil {
			if b.halts, err = halt.New(store, env.Credentials, record); err == nil {
				close(b.ready)
				<-ctx.Done()
				b.halts.Close()
			}
			store.Close()
		}
		if wait.Sleep(ctx, time.Second) && !failing {
			slog.Warn("the monitor cannot halt anything yet", "error", err)
		}
	}
}

func (b *brake) pull(ctx context.Context, h *firebreakv1.Halt, snapshot bool) error {
	select {
	case <-b.ready:
		_, err := b.halts.Pull(ctx, h, snapshot)
		return err
	case <-time.After(connectPatience):
		return errors.New("the monitor has not reached etcd since it started")
	case <-ctx.Done():
		return ctx.Err()
	}
}

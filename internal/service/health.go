package service

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// A check that fails is tried more often, so that the service is soon back.
	checkInterval, recheckInterval = 2 * time.Second, 500 * time.Millisecond
	checkTimeout                   = 5 * time.Second
	// announcePatience is how long a service that has started waits to be ready too, before it says that it has.
	announcePatience = time.Second
)

var errUnchecked = errors.New("it has not been checked yet")

// health is whether a service can do its job. It is safe for concurrent use.
type health struct {
	ctx      context.Context //nolint:containedctx // The service's lifetime.
	servers  rpc.Lifecycle
	checking sync.WaitGroup
	changed  wait.Signal
	started  chan struct{} // Closed by start.

	mu                sync.Mutex
	running, stopping bool
	failures          map[string]error // By check; nil for one that passes.
}

func newHealth(ctx context.Context) *health {
	metrics.Ready.Set(0)
	return &health{ctx: ctx, started: make(chan struct{}), failures: map[string]error{}}
}

// Require makes the service ready only while check returns nil. That is called every few seconds, until the service
// ends. name is one of the values of firebreak_check_passing's label.
func (e Env) Require(name string, check func(context.Context) error) {
	if h := e.health; h != nil {
		h.note(name, errUnchecked)
		h.checking.Go(func() { h.keepChecking(name, check) })
	}
}

func (h *health) keepChecking(name string, check func(context.Context) error) {
	for started, told := h.started, false; ; {
		ctx, cancel := context.WithTimeout(h.ctx, checkTimeout)
		err := check(ctx)
		if cancel(); h.ctx.Err() != nil {
			return
		}
		h.note(name, err)
		pause := checkInterval
		if err != nil {
			pause = recheckInterval
		}
		if started == nil && told != (err != nil) {
			if told = !told; told {
				slog.Warn("not ready", "check", name, "error", err)
			} else {
				slog.Info("a check of readiness passes again", "check", name)
			}
		}
		select {
		case <-h.ctx.Done():
			return
		case <-started:
			started = nil
		case <-time.After(pause):
		}
	}
}

func (h *health) note(name string, err error) {
	metrics.CheckPassing.SetTo(err == nil, name)
	h.change(func() { h.failures[name] = err })
}

func (h *health) change(do func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	do()
	h.servers.SetReady(h.ready())
	metrics.Ready.SetTo(h.ready())
	h.changed.Notify()
}

// ready needs the lock.
func (h *health) ready() bool {
	return h.running && !h.stopping && errors.Join(slices.Collect(maps.Values(h.failures))...) == nil
}

func (h *health) start() {
	h.change(func() {
		if !h.running {
			h.running = true
			close(h.started)
		}
	})
	ctx, cancel := context.WithTimeout(h.ctx, announcePatience)
	defer cancel()
	_ = h.changed.Until(ctx, func() bool {
		ready, _ := h.report()
		return ready
	})
}

// stop reports whether it had started.
func (h *health) stop() (wasRunning bool) {
	h.change(func() { wasRunning, h.stopping = h.running, true })
	return wasRunning
}

// wait returns once the checks have ended with the service.
func (h *health) wait() {
	h.stop()
	h.checking.Wait()
}

// report names what fails. Anyone may read it, so why is left to the log.
func (h *health) report() (ready bool, text string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	var lines strings.Builder
	switch {
	case h.stopping:
		lines.WriteString("stopping\n")
	case !h.running:
		lines.WriteString("starting\n")
	case h.ready():
		lines.WriteString("ready\n")
	default:
		lines.WriteString("not ready\n")
	}
	for _, name := range slices.Sorted(maps.Keys(h.failures)) {
		word := "ok"
		if h.failures[name] != nil {
			word = "failing"
		}
		fmt.Fprintf(&lines, "%s: %s\n", name, word)
	}
	return h.ready(), lines.String()
}

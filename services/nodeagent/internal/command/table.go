// Package command runs a sandbox's commands, and keeps each one's status and output outside the
// guest. A command is timed from here, so a guest cannot outstay its timeout by lying. All types
// are safe for concurrent use.
package command

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// Limits are those of one sandbox.
type Limits struct {
	Running int
	// Kept is how many commands are remembered, and OutputBytes how much of their output. Finished
	// commands are forgotten, oldest first, to stay within both.
	Kept        int
	OutputBytes int64
	// Patience is how long the guest has to confirm that it started or killed a command.
	Patience time.Duration
}

// DefaultLimits are the ones that the docs state.
var DefaultLimits = Limits{Running: 256, Kept: 1024, OutputBytes: 1 << 30, Patience: 30 * time.Second}

// A Sandbox is what commands need of the sandbox that they run in.
type Sandbox interface {
	ID() string
	Agent() guestv1.GuestServiceClient
	// Context ends, with the reason as its cause, when the sandbox does.
	Context() context.Context
	// Clock runs while its VM does. Commands are timed by it.
	Clock() *wait.Clock
	// Frozen returns why its VM is not to run for now, or nil. Admit is the same, and if there is no
	// reason it returns once the VM does run.
	Frozen() error
	Admit() error
	// Variables returns a new map of those that each command has, unless it sets them.
	Variables() map[string]string
	// Config has the defaults of its commands.
	Config() *firebreakv1.ImageConfig
	// AwaitProcesses waits briefly until the guest's programs are in the evidence, up to one with a number.
	AwaitProcesses(last uint64)
	// Fail ends the sandbox, without waiting.
	Fail(reason string)
	// These are as a spool's log has them.
	Commit(context.Context, *firebreakv1.Event) error
	Append(*firebreakv1.Event)
	AppendPaced(context.Context, *firebreakv1.Event)
	Pace(context.Context) error
}

// A Table is one sandbox's commands.
type Table struct {
	sandbox Sandbox
	proxy   meshv1.ProxyServiceClient
	dir     string
	limits  Limits

	active sync.WaitGroup
	// launches is read-locked while the guest is being asked to start a command.
	launches sync.RWMutex

	mu       sync.Mutex
	commands []*Command // Oldest first.
	running  int
	bytes    int64
	// claims are the ids of the requests that are being started. claimed is notified when one no longer is.
	claims  map[string]bool
	claimed wait.Signal
}

// NewTable keeps commands in dir, which it makes if need be.
func NewTable(sandbox Sandbox, proxy meshv1.ProxyServiceClient, dir string, limits Limits) (*Table, error) {
	return &Table{sandbox: sandbox, proxy: proxy, dir: dir, limits: limits, claims: map[string]bool{}}, os.MkdirAll(dir, 0o700)
}

// HoldLaunches waits until no command is half started, and keeps others waiting until release is called.
func (t *Table) HoldLaunches() (release func()) {
	t.launches.Lock()
	return t.launches.Unlock
}

// Launch has start run a program that is not one of the table's, under the same rules as Start.
func (t *Table) Launch(start func() error) error {
	t.launches.RLock()
	defer t.launches.RUnlock()
	if err := t.sandbox.Admit(); err != nil {
		return err
	}
	return start()
}

// Get finds a command.
func (t *Table) Get(id string) (*Command, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if i := slices.IndexFunc(t.commands, func(c *Command) bool { return c.id == id }); i >= 0 {
		return t.commands[i], nil
	}
	return nil, status.Errorf(codes.NotFound, "no command %q in this sandbox; old ones are forgotten", id)
}

// List describes up to n commands, oldest first and without their denials. next is for the call that goes on from there.
func (t *Table) List(token string, n int, runningOnly bool) (page []*firebreakv1.Command, next string) {
	t.mu.Lock()
	commands := slices.Clone(t.commands)
	t.mu.Unlock()
	// A token is not a place in the table, since commands are forgotten between pages.
	byToken := make(map[string]*Command, len(commands))
	for _, c := range commands {
		byToken[fmt.Sprintf("%020d-%s", c.began.UnixNano(), c.id)] = c
	}
	for _, place := range slices.Sorted(maps.Keys(byToken)) {
		c := byToken[place]
		state := c.State()
		if place <= token || c.refused.Load() || (runningOnly && state.GetState() != running) {
			continue
		}
		if len(page) == n {
			return page, next
		}
		state.Denials = nil
		page, next = append(page, state), place
	}
	return page, ""
}

// OutputBytes is the space that the commands' output takes.
func (t *Table) OutputBytes() int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.bytes
}

// Wait returns once every command has recorded its end. The sandbox's context must have ended.
func (t *Table) Wait() {
	t.mu.Lock()   // Any add that saw a live sandbox has counted itself by now.
	t.mu.Unlock() //nolint:staticcheck // The lock is only a barrier.
	t.active.Wait()
}

func (t *Table) add(c *Command) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := context.Cause(t.sandbox.Context()); err != nil {
		return err
	}
	if t.running >= t.limits.Running {
		return status.Errorf(codes.ResourceExhausted, "the sandbox runs its limit of %d commands", t.limits.Running)
	}
	if len(t.commands) >= t.limits.Kept {
		t.forgetOldest()
	}
	t.commands = append(t.commands, c)
	t.running++
	t.active.Add(1)
	return nil
}

// retire undoes add's count, once a command has ended.
func (t *Table) retire(c *Command) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c.retired = true
	t.running--
	t.active.Done()
}

// reserve makes room for more of a command's output, and reports whether it could.
func (t *Table) reserve(c *Command, n int64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.bytes+n > t.limits.OutputBytes {
		if !t.forgetOldest() {
			return false
		}
	}
	t.bytes, c.reserved = t.bytes+n, c.reserved+n
	return true
}

// forgetOldest needs the lock.
func (t *Table) forgetOldest() bool {
	i := slices.IndexFunc(t.commands, func(c *Command) bool { return c.retired })
	if i < 0 {
		return false
	}
	c := t.commands[i]
	t.commands, t.bytes = slices.Delete(t.commands, i, i+1), t.bytes-c.reserved
	_ = os.Remove(c.recordPath())
	_ = os.Remove(c.stdout.path)
	_ = os.Remove(c.stderr.path)
	return true
}

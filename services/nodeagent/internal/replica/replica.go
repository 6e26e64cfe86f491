// Package replica makes a VM one of a target's machines. It starts its command once those that it
// depends on are ready, checks and seeds it, keeps its log, and tells etcd how far it has got.
//
// Progress is in etcd and processes have fixed ids, so any nodeagent can go on from any point: after
// a restart, in a copy from a snapshot, or on another host. All types are safe for concurrent use.
package replica

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// LogFile is in the VM's directory. earlierFile is a link to that of the VM that it is to replace.
	LogFile     = "log"
	earlierFile = "log.earlier"

	mainID = "main"
	// tailBytes of the log go with a failure, and savedBytes into a snapshot and the evidence.
	tailBytes  = 2 << 10
	savedBytes = 64 << 10
)

// A VM is what a Runner needs of the one that it runs in.
type VM interface {
	Agent() guestv1.GuestServiceClient
	// Clock runs while it does.
	Clock() *wait.Clock
	// Launch calls start once it runs, and keeps it running meanwhile.
	Launch(ctx context.Context, start func() error) error
	// OpenGate lets a gated one run.
	OpenGate() error
	// Config has the defaults of its commands, and Variables returns a new map of those that each has besides.
	Config() *firebreakv1.ImageConfig
	Variables() map[string]string
	// Commit and Append record events, as a spool's log does.
	Commit(context.Context, *firebreakv1.Event) error
	Append(*firebreakv1.Event)
}

// A Runner runs one replica in one VM.
type Runner struct {
	VM   VM
	Seat Seat
	Plan *meshv1.ReplicaPlan

	dir string
	log *Log
	// passed is closed when it is through its gate, and its log has its history.
	passed chan struct{}
}

// Open keeps its log in the VM's directory. Close it once Run has returned.
func (r *Runner) Open(dir string) (err error) {
	r.dir, r.passed = dir, make(chan struct{})
	r.log, err = OpenLog(filepath.Join(dir, LogFile))
	return err
}

// Close ends the log.
func (r *Runner) Close() error { return r.log.Close() }

// Remark adds a line of Firebreak's own to the log.
func (r *Runner) Remark(text string) { r.log.Remark("%s", text) }

// Saved is what a snapshot must have, among its commands, for Inherit.
func (r *Runner) Saved() *meshv1.CommandRecord {
	sent := r.log.sent()
	return &meshv1.CommandRecord{Command: &firebreakv1.Command{Id: mainID}, StdoutOffset: sent[0], StderrOffset: sent[1], Log: r.log.tail(savedBytes)}
}

// Inherit takes its own record from a snapshot's commands, and returns the rest. If the VM that it
// replaces is in a directory beside its own, it goes on with that one's whole log instead.
func (r *Runner) Inherit(commands []*meshv1.CommandRecord) []*meshv1.CommandRecord {
	commands = slices.DeleteFunc(slices.Clone(commands), func(c *meshv1.CommandRecord) bool {
		if c.GetCommand().GetId() == mainID {
			r.log.inherit(c.GetLog())
			r.takeOutput(nil, [2]uint64{c.GetStdoutOffset(), c.GetStderrOffset()})
		}
		return c.GetCommand().GetId() == mainID
	})
	if vm := r.Plan.GetPredecessor(); vm != "" {
		_ = os.Link(filepath.Join(filepath.Dir(r.dir), filepath.Base(vm), LogFile), filepath.Join(r.dir, earlierFile))
	}
	return commands
}

// StreamLog is Log.Stream.
func (r *Runner) StreamLog(ctx context.Context, req *meshv1.ReadLogRequest, send func(*meshv1.ReadLogResponse) error) error {
	select {
	case <-r.passed:
		return r.log.Stream(ctx, req, send)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Config returns an image's configuration as a replica changes it. placeholders are those of its credentials.
func Config(spec *firebreakv1.ReplicaSpec, image *firebreakv1.ImageConfig, placeholders map[string]string) *firebreakv1.ImageConfig {
	var pairs []string
	for name, placeholder := range placeholders {
		pairs = append(pairs, "${"+name+"}", placeholder)
	}
	replacer := strings.NewReplacer(pairs...)
	config := template.Override(image, &firebreakv1.ImageConfig{User: spec.GetUser(), Directory: spec.GetDirectory()})
	for name, value := range spec.GetEnv() {
		config.Env[name] = replacer.Replace(value)
	}
	// Either may be set to nothing.
	if spec.GetEntrypoint() != nil {
		config.Entrypoint, config.Command = spec.GetEntrypoint().GetWords(), nil
	}
	if spec.GetCommand() != nil {
		config.Command = spec.GetCommand().GetWords()
	}
	return config
}

// Run returns when ctx ends, or when there is nothing more to watch.
func (r *Runner) Run(ctx context.Context) {
	member := r.passGate(ctx)
	if member == nil || member.GetState() == done {
		return
	}
	main := &process{runner: r, id: mainID, sent: r.log.sent(), take: r.takeOutput}
	defer main.close()
	found := false
	var err error
	if len(template.Main(r.VM.Config())) > 0 {
		if found, err = main.attach(ctx); err == nil && !found && member.GetState() == ready {
			r.Seat.NoteBoot(ctx) // The nodeagent that booted it did not get to say so.
			member.State = starting
		}
	}
	switch {
	case err != nil:
	case member.GetState() == starting:
		err = r.bringUp(ctx, main, found, member.GetSeeded())
	case found && member.GetState() == ready:
		err = ended(main.await(ctx))
	case found: // It has failed, but it may have more to say.
		_ = main.await(ctx)
	}
	r.fail(ctx, err)
}

func ended(how error) error {
	return fmt.Errorf("its command %w", cmp.Or(how, errors.New("exited with 0; if it is meant to end, make it a job")))
}

func (r *Runner) takeOutput(data []byte, sent [2]uint64) {
	r.log.update(func() {
		r.log.append(data)
		r.log.header.Sent = sent
	})
}

// passGate waits until no other replica of its branch is in an older state. It returns nil if ctx ends.
func (r *Runner) passGate(ctx context.Context) *meshv1.Member {
	member := r.Seat.await(ctx, func(branch *meshv1.BranchRecord, m *meshv1.Member) bool {
		restore := branch.GetRestore()
		later := len(restore.GetIncoming()) > 0 && restore.GetIncoming()[r.Seat.Who.GetReplica()] != m
		return !m.GetGated() || restore == nil || later
	})
	if member.GetGated() {
		earlier := filepath.Join(r.dir, earlierFile)
		if _, absent := os.Stat(earlier); absent == nil {
			if log, err := OpenLog(earlier); err == nil {
				r.log.inherit(log.tail(LogBytes))
				log.Close()
			}
			_ = os.Remove(earlier)
		}
		r.Remark(r.Plan.GetCause())
		fault.Point("replica.admitted")
	}
	close(r.passed)
	if member == nil || r.VM.OpenGate() != nil {
		return nil
	}
	if member.GetGated() {
		r.Seat.update(ctx, func(m *meshv1.Member) bool {
			m.Gated = false
			return true
		})
	}
	return member
}

// bringUp returns once its command has ended, or it has none to watch.
func (r *Runner) bringUp(ctx context.Context, main *process, started bool, seeded uint32) error {
	argv := template.Main(r.VM.Config())
	if !started && !r.awaitDependencies(ctx) {
		return ctx.Err()
	}
	if !started && len(argv) > 0 {
		r.Seat.report(ctx, starting, "its command is starting", "")
		if err := r.launch(ctx, "replica.start", main, argv); err != nil {
			return fmt.Errorf("its command %w", err)
		}
	}
	fault.Point("replica.started")
	if r.Plan.GetSpec().GetJob() {
		if len(argv) > 0 {
			r.Seat.report(ctx, starting, "its command has not ended yet", "")
			if err := r.within(ctx, r.deadline(), main, func(timed context.Context) error {
				defer context.AfterFunc(timed, main.hangUp)()
				return main.await(timed)
			}); err != nil {
				return fmt.Errorf("its command %w", err)
			}
		}
		return r.finish(ctx, done, seeded)
	}

	checking, stop := context.WithCancel(ctx)
	var checker sync.WaitGroup
	defer checker.Wait()
	checker.Go(func() {
		defer stop()
		err := r.awaitCheck(checking)
		if err == nil {
			err = r.finish(checking, ready, seeded)
		}
		r.fail(checking, err)
	})
	if len(argv) == 0 {
		return nil
	}
	defer stop()
	return ended(main.await(ctx))
}

func (r *Runner) awaitDependencies(ctx context.Context) bool {
	told := ""
	return nil != r.Seat.await(ctx, func(branch *meshv1.BranchRecord, _ *meshv1.Member) bool {
		awaited := slices.DeleteFunc(slices.Clone(r.Plan.GetSpec().GetDependsOn()), func(name string) bool {
			return r.Seat.serves(ctx, branch.GetMembers()[name])
		})
		if names := strings.Join(awaited, ", "); names != told && names != "" {
			told = names
			r.Seat.report(ctx, starting, "it is waiting for "+names, "")
		}
		return len(awaited) == 0
	})
}

// launch starts a process once that is in the evidence, however long the log is stalled.
func (r *Runner) launch(ctx context.Context, kind string, p *process, argv []string) error {
	config := r.VM.Config()
	detail := &firebreakv1.CommandDetail{Id: p.id, Argv: argv, Env: slices.Sorted(maps.Keys(r.Plan.GetSpec().GetEnv())), User: config.GetUser(), Directory: config.GetDirectory()}
	for r.VM.Commit(ctx, &firebreakv1.Event{Kind: kind, Detail: &firebreakv1.Event_Command{Command: detail}}) != nil {
		if !wait.Sleep(ctx, retryPause) {
			return ctx.Err()
		}
	}
	if err := p.start(ctx, argv); err != nil {
		return notStarted(err)
	}
	return nil
}

// finish runs the seeds that are left, and reports the state that it has then reached.
func (r *Runner) finish(ctx context.Context, reached firebreakv1.ReplicaState, seeded uint32) error {
	seeds := r.Plan.GetSpec().GetSeed()
	for i := seeded; int(i) < len(seeds); i++ {
		r.Seat.report(ctx, starting, fmt.Sprintf("it is running seed %d of %d", i+1, len(seeds)), "")
		p := &process{runner: r, id: fmt.Sprint("seed-", i+1), take: func(data []byte, _ [2]uint64) { r.log.write(data) }}
		if err := r.within(ctx, r.deadline(), p, func(ctx context.Context) error {
			found, err := p.attach(ctx)
			if err == nil && !found {
				err = r.launch(ctx, "replica.seed", p, seeds[i].GetWords())
			}
			if err != nil {
				return err
			}
			if err := p.await(ctx); err != nil {
				return err
			}
			return r.flush(ctx)
		}); err != nil {
			return fmt.Errorf("seed %d %w", i+1, err)
		}
		fault.Point("replica.seeded")
		r.Seat.update(ctx, func(m *meshv1.Member) bool {
			m.Seeded = i + 1
			return true
		})
	}
	r.VM.Append(&firebreakv1.Event{Kind: "replica.ready", Witness: firebreakv1.Witness_WITNESS_GUEST})
	r.Seat.report(ctx, reached, "", "")
	return nil
}

// flush puts what a seed wrote on the disk, since once etcd counts it nothing runs it again.
func (r *Runner) flush(ctx context.Context) error {
	for {
		if _, err := r.VM.Agent().Sync(ctx, &guestv1.SyncRequest{}, grpc.WaitForReady(true)); err == nil || !wait.Sleep(ctx, retryPause) {
			return err
		}
	}
}

// fail does nothing for nil, or for an error that only comes of ctx having ended.
func (r *Runner) fail(ctx context.Context, err error) {
	if err == nil || ctx.Err() != nil {
		return
	}
	saved := r.log.tail(savedBytes)
	r.Remark(err.Error())
	r.VM.Append(&firebreakv1.Event{
		Kind: "replica.fail", Reason: err.Error(), Witness: firebreakv1.Witness_WITNESS_GUEST, Bodies: []*firebreakv1.Body{spool.BodyOf("log", saved, savedBytes)},
	})
	r.Seat.report(ctx, failed, err.Error(), strings.ToValidUTF8(string(saved[max(0, len(saved)-tailBytes):]), "?"))
}

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

const (
	children = 100
	// work changes 16 MiB of a parent's memory and 2 MiB of its disk, with files from its image.
	work = `cat /usr/bin/* | head -c 16M >/dev/shm/work; cat /usr/sbin/* | head -c 2M >/work; sync`
)

// newParent returns a sandbox that has done some work.
func newParent(ctx context.Context, client *firebreak.Client, req *firebreakv1.CreateSandboxRequest) (string, error) {
	req.Engagement, req.Ttl = engagement, durationpb.New(time.Hour)
	sandbox, err := client.CreateSandbox(ctx, req)
	if err != nil {
		return "", err
	}
	return sandbox.GetId(), runIn(ctx, client, sandbox.GetId(), "sh", "-c", work)
}

// forkAndRun runs the first command in each child as soon as it is ready.
func forkAndRun(ctx context.Context, client *firebreak.Client, parent string, count uint32, placement *firebreakv1.Placement) (made []string, remove func() error, err error) {
	var commands errgroup.Group
	req := &firebreakv1.ForkSandboxRequest{Source: &firebreakv1.ForkSandboxRequest_Sandbox{Sandbox: parent}, Count: count, Placement: placement}
	for child, failure := range client.Fork(ctx, req) {
		if err = errors.Join(err, failure); failure == nil {
			made = append(made, child.GetId())
			commands.Go(func() error { return runIn(ctx, client, child.GetId(), firstCommand...) })
		}
	}
	return made, func() error {
		return inParallel(len(made), func(i int) error { return client.DeleteSandbox(ctx, made[i]) })
	}, errors.Join(err, commands.Wait())
}

// fork is the time until 100 children have each run a command. The baseline is as many bare restores at once.
func (r *rig) fork(ctx context.Context) (_ figure, err error) {
	parent, err := newParent(ctx, r.client, &firebreakv1.CreateSandboxRequest{})
	if err != nil {
		return figure{}, err
	}
	defer func() { err = errors.Join(err, r.client.DeleteSandbox(ctx, parent)) }()
	return alternate(r.fewestRounds(), timed(func() (func() error, error) {
		_, remove, err := forkAndRun(ctx, r.client, parent, children, nil)
		return remove, err
	}), timed(func() (func() error, error) {
		machines := make([]*machine.Machine, children)
		var restores errgroup.Group
		for i := range machines {
			restores.Go(func() (err error) {
				machines[i], err = r.restoreBare(ctx)
				return err
			})
		}
		return func() error {
			return inParallel(children, func(i int) error {
				if machines[i] == nil {
					return nil
				}
				return machines[i].Destroy()
			})
		}, restores.Wait()
	}))
}

// pause is how long a 2 GiB guest's processes stand still for a snapshot, beside those of a 256 MiB
// one that has done the same work.
func (r *rig) pause(ctx context.Context) (figure, error) {
	of := func(memoryMiB uint32) sample {
		name := fmt.Sprint("memory-", memoryMiB)
		_, noTemplate := r.client.Templates.CreateTemplate(ctx, &firebreakv1.CreateTemplateRequest{Name: name, MemoryMib: memoryMiB})
		return func() (float64, error) {
			parent, err := newParent(ctx, r.client, &firebreakv1.CreateSandboxRequest{Template: name})
			if err != nil {
				return 0, errors.Join(noTemplate, err)
			}
			taken, err := r.client.Snapshot(ctx, parent, "")
			if err != nil {
				return 0, err
			}
			return float64(taken.GetPauseMicros()) / 1000, errors.Join(r.client.DeleteSnapshot(ctx, taken.GetId()), r.client.DeleteSandbox(ctx, parent))
		}
	}
	return compare(r.fewRounds(), of(2048), of(256))
}

// idleMemory is the memory that only one VMM has, two seconds after its first command. Each has a
// sibling, since a page that one process alone has mapped counts as private.
func (r *rig) idleMemory(ctx context.Context) (_ figure, err error) {
	parent, err := newParent(ctx, r.client, &firebreakv1.CreateSandboxRequest{})
	if err != nil {
		return figure{}, err
	}
	defer func() { err = errors.Join(err, r.client.DeleteSandbox(ctx, parent)) }()
	return compare(r.fewRounds(), func() (float64, error) {
		made, remove, err := forkAndRun(ctx, r.client, parent, 2, nil)
		if err != nil {
			return 0, errors.Join(err, remove())
		}
		private, err := privateMiB(lab.VMMs(r.dev.DataDir)[made[0]])
		return private, errors.Join(err, remove())
	}, func() (_ float64, err error) {
		var m *machine.Machine
		for range 2 {
			if m, err = r.restoreBare(ctx); err != nil {
				return 0, err
			}
			defer m.Destroy() //nolint:errcheck // Its directory goes with the rig's.
		}
		return privateMiB(m.Process().PID())
	})
}

func privateMiB(pid int) (total float64, err error) {
	time.Sleep(2 * time.Second)
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	for _, match := range regexp.MustCompile(`Private_(?:Clean|Dirty): +(\d+) kB`).FindAllSubmatch(text, -1) {
		kibibytes, _ := strconv.Atoi(string(match[1]))
		total += float64(kibibytes) / 1024
	}
	return total, err
}

package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/template"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// A sample takes one reading.
type sample func() (float64, error)

// alternate takes the two in turn, so that both meet the same noise.
func alternate(rounds int, ours, baseline sample) (taken figure, err error) {
	for range rounds {
		value, err := ours()
		if err != nil {
			return taken, err
		}
		base, err := baseline()
		if err != nil {
			return taken, err
		}
		taken.values, taken.baselines = append(taken.values, value), append(taken.baselines, base)
	}
	return taken, nil
}

// compare is alternate, after a round that warms both up.
func compare(rounds int, ours, baseline sample) (figure, error) {
	if _, err := alternate(1, ours, baseline); err != nil {
		return figure{}, err
	}
	return alternate(rounds, ours, baseline)
}

func (r *rig) fewRounds() int    { return r.rounds/4 | 1 }
func (r *rig) fewestRounds() int { return r.rounds/7 | 1 }

// once is a figure with one reading of each.
func once(value, baseline float64) figure {
	return figure{values: []float64{value}, baselines: []float64{baseline}}
}

// timed is the milliseconds that do takes, without the clearing up that it returns.
func timed(do func() (cleanUp func() error, err error)) sample {
	return func() (float64, error) {
		began := time.Now()
		cleanUp, err := do()
		took := time.Since(began)
		if cleanUp != nil {
			err = errors.Join(err, cleanUp())
		}
		return float64(took.Microseconds()) / 1000, err
	}
}

func runIn(ctx context.Context, client *firebreak.Client, sandbox string, argv ...string) error {
	reply, err := client.Exec(ctx, sandbox, &firebreakv1.CommandSpec{Argv: argv})
	if err == nil && reply.GetCommand().GetExitCode() != 0 {
		return fmt.Errorf("the command failed: %v", reply)
	}
	return err
}

// restoreBare restores the template with its namespace and disk, and runs the first command: with no
// service, proxy or evidence, and without giving the guest entropy, the time or a name.
func (r *rig) restoreBare(ctx context.Context) (*machine.Machine, error) {
	base, err := r.bare.Bake(ctx, machine.SizeOf(template.Base()))
	if err != nil {
		return nil, err
	}
	defer base.Release()
	m, err := r.bare.Restore(ctx, ids.New("bare"), machine.Start{}, base)
	if err != nil {
		return nil, err
	}
	if _, err := m.Run(ctx, firstCommand...); err != nil {
		return nil, errors.Join(err, m.Destroy())
	}
	return m, nil
}

package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/template"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// A sample takes one reading.
type sample func() (float64, error)

// compare alternates the two, so that both meet the same noise, drops a first round of each, and
// returns the medians.
func compare(rounds int, ours, baseline sample) (figure, error) {
	var readings [2][]float64
	for range rounds + 1 {
		for i, take := range []sample{ours, baseline} {
			reading, err := take()
			if err != nil {
				return figure{}, err
			}
			readings[i] = append(readings[i], reading)
		}
	}
	median := func(all []float64) float64 { return slices.Sorted(slices.Values(all[1:]))[rounds/2] }
	return figure{median(readings[0]), median(readings[1])}, nil
}

func (r *rig) fewRounds() int { return r.rounds/4 | 1 }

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

package main

import (
	"context"
	"errors"
	"log"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/wait"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// creating is from the API call to the end of a first command.
func creating(ctx context.Context, client *firebreak.Client) sample {
	return timed(func() (func() error, error) {
		sandbox, err := client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement})
		if err != nil {
			return nil, err
		}
		return func() error { return client.DeleteSandbox(ctx, sandbox.GetId()) }, runIn(ctx, client, sandbox.GetId(), firstCommand...)
	})
}

func (r *rig) restoring(ctx context.Context) sample {
	return timed(func() (func() error, error) {
		m, err := r.restoreBare(ctx)
		if err != nil {
			return nil, err
		}
		return m.Destroy, nil
	})
}

func (r *rig) create(ctx context.Context) (figure, error) {
	return compare(r.rounds, creating(ctx, r.client), r.restoring(ctx))
}

// createWarm is create on a host with a warm pool, which is full again before each sample of either.
func (r *rig) createWarm(ctx context.Context) (figure, error) {
	return onCourse(func(ctx context.Context, r *rig, c *course) (figure, error) {
		full := func() error {
			ctx, cancel := context.WithTimeout(ctx, time.Minute)
			defer cancel()
			for len(lab.Spares(filepath.Join(c.dev.DataDir, string(pki.NodeAgent)))) == 0 {
				if !wait.Sleep(ctx, 10*time.Millisecond) {
					return errors.New("the pool was not filled")
				}
			}
			return nil
		}
		return compare(r.rounds, func() (float64, error) {
			before := full()
			took, err := creating(ctx, c.client)()
			return took, errors.Join(before, err, full())
		}, r.restoring(ctx))
	}, "--warm-pool", "1")(r, ctx)
}

// exec is a command in a running sandbox. The baseline sends it straight to a guest's agent. It takes more samples than
// the rest, since the difference is small beside a guest's noise.
func (r *rig) exec(ctx context.Context) (_ figure, err error) {
	sandbox, err := r.client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement})
	if err != nil {
		return figure{}, err
	}
	m, err := r.restoreBare(ctx)
	if err != nil {
		return figure{}, err
	}
	defer func() { err = errors.Join(err, m.Destroy(), r.client.DeleteSandbox(ctx, sandbox.GetId())) }()
	file, err := os.Create(filepath.Join(r.dir, "synced"))
	if err != nil {
		return figure{}, err
	}
	defer file.Close()
	var syncs []float64
	taken, err := compare(10*r.rounds, timed(func() (func() error, error) {
		return nil, runIn(ctx, r.client, sandbox.GetId(), firstCommand...)
	}), timed(func() (func() error, error) {
		_, err := m.Run(ctx, firstCommand...)
		return func() error {
			took, err := timed(func() (func() error, error) {
				_, err := file.WriteAt(block[:512], 0)
				return nil, errors.Join(err, unix.Fdatasync(int(file.Fd())))
			})()
			syncs = append(syncs, took)
			return err
		}, err
	}))
	if err == nil {
		taken.allowance = median(syncs)
		log.Printf("  a disk sync takes %.2f ms", taken.allowance)
	}
	return taken, err
}

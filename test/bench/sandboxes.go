package main

import (
	"context"
	"errors"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// create is from the API call to the end of a first command.
func (r *rig) create(ctx context.Context) (figure, error) {
	return compare(r.rounds, timed(func() (func() error, error) {
		sandbox, err := r.client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement})
		if err != nil {
			return nil, err
		}
		return func() error { return r.client.DeleteSandbox(ctx, sandbox.GetId()) }, runIn(ctx, r.client, sandbox.GetId(), firstCommand...)
	}), timed(func() (func() error, error) {
		m, err := r.restoreBare(ctx)
		if err != nil {
			return nil, err
		}
		return m.Destroy, nil
	}))
}

// exec is a command in a running sandbox. The baseline sends it straight to a guest's agent.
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
	return compare(r.rounds, timed(func() (func() error, error) {
		return nil, runIn(ctx, r.client, sandbox.GetId(), firstCommand...)
	}), timed(func() (func() error, error) {
		_, err := m.Run(ctx, firstCommand...)
		return nil, err
	}))
}

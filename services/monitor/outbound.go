package monitor

import (
	"context"
	"io"
	"slices"
	"sync"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/outbound"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/reviewer"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/watch"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/webhook"
)

// startOutbound runs each engagement's webhooks and reviewer, until stop is called. Call that after an error too.
func startOutbound(ctx context.Context, env service.Env, store *evidence.Store, logs *watch.Logs) (stop func(), err error) {
	var running sync.WaitGroup
	var opened []io.Closer
	ctx, cancel := context.WithCancel(ctx)
	stop = func() {
		cancel()
		running.Wait()
		for _, closer := range slices.Backward(opened) {
			closer.Close()
		}
	}
	client := &outbound.Client{Roots: env.Roots, Labels: env.Config.Outbound.Labels}
	if env.Config.Outbound.AnyPrivateNetwork {
		client.Networks = policy.AllPrivateNetworks()
	}
	if client.Resolver, err = resolve.New(service.ResolvConfFile); err != nil {
		return stop, err
	}
	for _, address := range env.Config.Schedulers {
		conn, err := rpc.Dial(env.Credentials, pki.Scheduler, address)
		if err != nil {
			return stop, err
		}
		opened, client.Schedulers = append(opened, conn), append(client.Schedulers, meshv1.NewOutboundServiceClient(conn))
	}

	notifier := webhook.New(store, client, logs.Record)
	running.Go(func() { notifier.Run(ctx) })
	running.Go(func() {
		logs.Follow(ctx, "webhooks", webhook.Wants, func(ctx context.Context, feed *watch.Feed) error { return notifier.Read(ctx, feed.Log, feed) })
	})

	judge := reviewer.New(store, client)
	running.Go(func() {
		logs.Follow(ctx, "reviewer", reviewer.Wants, func(ctx context.Context, feed *watch.Feed) error { return judge.Read(ctx, feed.Log, feed) })
	})
	return stop, nil
}

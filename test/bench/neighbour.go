package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/wait"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	neighbourSite = "198.51.100.14"
	floodWidth    = 16
	// floodWarmUp lets a flood reach its full rate, and its backlog go afterwards.
	floodWarmUp = time.Second
)

var floodQuota = &firebreakv1.Quota{CallsPerSecond: 100, RequestsPerSecond: 500}

// A tenancy is a tenant with one engagement, and a stand-in for a sandbox of it.
type tenancy struct {
	*firebreak.Client
	standIn *lab.StandIn
	web     *http.Client
}

func (r *rig) moveIn(ctx context.Context, name string, quota *firebreakv1.Quota) (t *tenancy, leave func(), err error) {
	config, err := r.dev.Config()
	if err != nil {
		return nil, nil, err
	}
	_, createErr := r.client.Tenants.CreateTenant(ctx, &firebreakv1.CreateTenantRequest{Name: name})
	_, updateErr := r.client.UpdateTenant(ctx, &firebreakv1.Tenant{Name: name, Quota: quota}, "quota")
	config.Tenant = name
	platform, err := firebreak.Connect(config)
	if err != nil {
		return nil, nil, err
	}
	defer platform.Close()
	made, err := platform.Tenants.CreateToken(ctx, &firebreakv1.CreateTokenRequest{Role: firebreakv1.Role_ROLE_ADMIN})
	if err := errors.Join(createErr, updateErr, err); err != nil {
		return nil, nil, err
	}
	t, config.Token = &tenancy{}, made.GetSecret()
	if t.Client, err = firebreak.Connect(config); err != nil {
		return nil, nil, err
	}
	leave = func() {
		if t.Close(); t.standIn != nil {
			t.standIn.Close()
		}
		_, _ = r.client.Tenants.PurgeTenant(ctx, &firebreakv1.PurgeTenantRequest{Name: name})
	}
	var sandbox *firebreakv1.Sandbox
	if _, err = t.CreateEngagement(ctx, "bench", engagementFile); err == nil {
		sandbox, err = t.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement})
	}
	if err == nil {
		t.standIn, err = r.dev.StandIn(ctx, t.Client, sandbox)
	}
	if err != nil {
		leave()
		return nil, nil, err
	}
	t.web = &http.Client{Transport: &http.Transport{DialContext: t.standIn.DialContext, MaxIdleConnsPerHost: floodWidth}}
	return t, leave, nil
}

func (t *tenancy) get(ctx context.Context) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+neighbourSite, nil)
	if err != nil {
		return err
	}
	reply, err := t.web.Do(req)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if _, err = io.Copy(io.Discard, reply.Body); reply.StatusCode != http.StatusOK {
		return fmt.Errorf("the request got %s", reply.Status)
	}
	return err
}

// flood sends calls, requests and steps for the log as fast as each is answered, until stop is called.
func (t *tenancy) flood(ctx context.Context, sent *atomic.Int64) (stop func()) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	steps := &firebreakv1.RecordTrajectoryRequest{Engagement: engagement, Steps: slices.Repeat([]*firebreakv1.Step{{Kind: "text", Text: strings.Repeat("x", 1024)}}, 16)}
	var senders sync.WaitGroup
	for _, send := range slices.Repeat([]func(){
		func() { _, _ = t.Sandboxes.ListSandboxes(ctx, &firebreakv1.ListSandboxesRequest{}) },
		func() { _ = t.get(ctx) },
		func() { _, _ = firebreakv1.NewTrajectoryServiceClient(t.Conn()).RecordTrajectory(ctx, steps) },
	}, floodWidth) {
		senders.Go(func() {
			for ; ctx.Err() == nil; sent.Add(1) {
				send()
			}
		})
	}
	return func() {
		cancel()
		senders.Wait()
	}
}

// besideAFlood compares what one tenant measures while another floods with the same while that is idle.
// The quota is the flooder's.
func besideAFlood(name string, quota *firebreakv1.Quota, measure func(context.Context, *tenancy) sample) func(*rig, context.Context) (figure, error) {
	return func(r *rig, ctx context.Context) (figure, error) {
		site, err := r.neighbourSite()
		if err != nil {
			return figure{}, err
		}
		defer site.Close()
		quiet, leave, err := r.moveIn(ctx, "quiet-"+name, nil)
		if err != nil {
			return figure{}, err
		}
		defer leave()
		noisy, leave, err := r.moveIn(ctx, "noisy-"+name, quota)
		if err != nil {
			return figure{}, err
		}
		defer leave()
		var sent atomic.Int64
		take := measure(ctx, quiet)
		defer func() { log.Printf("neighbour-%s: the flood was %d calls and requests", name, sent.Load()) }()
		return compare(r.fewRounds(), func() (float64, error) {
			defer wait.Sleep(ctx, floodWarmUp)
			defer noisy.flood(ctx, &sent)()
			wait.Sleep(ctx, floodWarmUp)
			return take()
		}, take)
	}
}

func (r *rig) neighbourSite() (_ io.Closer, err error) {
	if r.neighbour == nil {
		if r.neighbour, err = r.lab.AddNode(neighbourSite); err != nil {
			return nil, err
		}
	}
	listener, err := r.neighbour.Listen(":80")
	if err != nil {
		return nil, err
	}
	server := &http.Server{Handler: http.HandlerFunc(lab.Hello), ReadHeaderTimeout: time.Minute}
	go server.Serve(listener) //nolint:errcheck // It ends with Close.
	return server, nil
}

func createLatency(ctx context.Context, t *tenancy) sample {
	return timed(func() (func() error, error) {
		sandbox, err := t.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement})
		if err != nil {
			return nil, err
		}
		return func() error { return t.DeleteSandbox(ctx, sandbox.GetId()) }, runIn(ctx, t.Client, sandbox.GetId(), firstCommand...)
	})
}

// requestLatency is the median of 200, a few milliseconds apart.
func requestLatency(ctx context.Context, t *tenancy) sample {
	return func() (float64, error) {
		var all []float64
		for range 200 {
			one, err := timed(func() (func() error, error) { return nil, t.get(ctx) })()
			if all = append(all, one); err != nil {
				return 0, err
			}
			wait.Sleep(ctx, 5*time.Millisecond)
		}
		return median(all), nil
	}
}

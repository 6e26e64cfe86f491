package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/token"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	calling     = "callbacks"
	callingFile = "name: " + calling + "\nexpires: 2h\nallow_emulation: true\nreplicas: [{name: web.replica.test, template: base}]"
)

// onCallbacks runs a measure with a stand-in for a replica, which posts to a minted name.
func (r *rig) onCallbacks(ctx context.Context, measure posting) (figure, error) {
	return r.withCluster(ctx, func(cluster *lab.Cluster, client *firebreak.Client) (figure, error) {
		if _, err := client.CreateEngagement(ctx, calling, callingFile); err != nil {
			return figure{}, err
		}
		defer client.CloseEngagement(ctx, calling) //nolint:errcheck // Closing the cluster ends its VMs too.
		name, err := client.MintCallbackName(ctx, &firebreakv1.CreateCallbackNameRequest{Engagement: calling, Response: &firebreakv1.CallbackResponse{Status: http.StatusCreated}})
		if err != nil {
			return figure{}, err
		}
		listener, err := liftRates(ctx, cluster)
		if err != nil {
			return figure{}, err
		}
		replicas, err := client.AwaitReplicas(ctx, calling, "")
		if err != nil {
			return figure{}, err
		}
		standIn, err := cluster.StandIn(ctx, client, &firebreakv1.Sandbox{
			Id: replicas[0].GetSandbox(), Tenant: token.DefaultTenant, Engagement: calling, Branch: "main", Node: replicas[0].GetNode(), Replica: replicas[0].GetName(),
		})
		if err != nil {
			return figure{}, err
		}
		defer standIn.Close()
		// Looked up once, so that each callback is a post.
		addr, err := standIn.Lookup(ctx, name.GetHost())
		if err != nil {
			return figure{}, err
		}
		target := newPoster(&standIn.Caller, "http://"+addr.String())
		defer target.client.CloseIdleConnections()
		taken, err := measure(target, listener)
		if err != nil {
			return figure{}, err
		}
		last, err := client.ReadCallbacks(ctx, &firebreakv1.ReadCallbacksRequest{Engagement: calling, Name: name.GetId(), AfterId: target.posted.Load()})
		if len(last.GetCallbacks()) != 1 {
			err = errors.Join(err, fmt.Errorf("the listener does not have the look-up and the %d callbacks that it answered", target.posted.Load()))
		}
		return taken, err
	})
}

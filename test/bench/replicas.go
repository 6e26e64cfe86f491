package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/imagebuild"
	"github.com/firebreak-dev/firebreak/internal/oci"
)

const (
	target     = "target"
	targetFile = `name: ` + target + `
expires: 2h
allow_emulation: true
replicas:
  - {name: web.replica.test, template: %s, ports: [80], peers: [db.replica.test], depends_on: [db.replica.test]}
  - name: db.replica.test
    template: %s
    ready: {command: pg_isready}
    seed:
      - psql -c 'create table orders as select n from generate_series(1, 10000) n'`
)

// reset is from the API call until nginx's and PostgreSQL's replicas have each run a command, after a table
// was dropped. The baseline is from their templates, which the host has, until the last is ready.
func (r *rig) reset(ctx context.Context) (_ figure, err error) {
	var templates []any
	for _, image := range []string{"nginx", "postgres"} {
		built, err := imagebuild.Ensure(ctx, r.client, imagebuild.Spec{Image: oci.LayoutPrefix + r.prefix.LabImage(image)}, nil)
		if err != nil {
			return figure{}, err
		}
		templates = append(templates, built.Template.GetName())
	}
	if _, err := r.client.CreateEngagement(ctx, target, fmt.Sprintf(targetFile, templates...)); err != nil {
		return figure{}, err
	}
	defer func() {
		_, unclosed := r.client.CloseEngagement(ctx, target)
		err = errors.Join(err, unclosed)
	}()
	return compare(r.fewRounds(), func() (float64, error) {
		// This fails unless the last reset or start has brought it back.
		dropTable := func() error {
			replicas, err := r.client.AwaitReplicas(ctx, target, "")
			if err != nil {
				return err
			}
			return runIn(ctx, r.client, replicas[1].GetSandbox(), "psql", "-c", "drop table orders")
		}
		if err := dropTable(); err != nil {
			return 0, err
		}
		return timed(func() (func() error, error) {
			replicas, err := r.client.ResetReplicas(ctx, target, "", "")
			var commands errgroup.Group
			for _, replica := range replicas {
				commands.Go(func() error { return runIn(ctx, r.client, replica.GetSandbox(), firstCommand...) })
			}
			return dropTable, errors.Join(err, commands.Wait())
		})()
	}, func() (float64, error) { return r.coldStart(ctx) })
}

// coldStart takes its end from the evidence, so as not to count the set's first snapshot.
func (r *rig) coldStart(ctx context.Context) (took float64, err error) {
	began := time.Now()
	if _, err = r.client.Replicas.ResetReplicas(ctx, &firebreakv1.ResetReplicasRequest{Engagement: target, Fresh: true}); err == nil {
		_, err = r.client.AwaitReplicas(ctx, target, "")
	}
	for e, unread := range r.client.Events(ctx, &firebreakv1.StreamEventsRequest{Engagement: target, Kinds: []string{"replica.ready"}}) {
		took, err = max(took, float64(e.GetTime().AsTime().Sub(began).Microseconds())/1000), errors.Join(err, unread)
	}
	return took, err
}

// Package monitor keeps the evidence and watches it. It takes events from the other services' spools, halts what
// strays, and shows the logs to the scheduler. No guest can reach it.
package monitor

import (
	"context"
	"errors"
	"sync"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/console"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/timeline"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/watch"
)

type server struct {
	meshv1.UnimplementedIngestServiceServer
	firebreakv1.UnimplementedEventServiceServer

	store     *evidence.Store
	index     *timeline.Index
	logs      *watch.Logs
	publicKey string
}

// Main runs the monitor.
func Main(ctx context.Context, env service.Env) error {
	if len(env.Config.Etcd) == 0 {
		return errors.New("etcd is required in its configuration: without it the monitor could halt nothing")
	}
	signer, publicKey, err := loadKey("signing.key")
	if err != nil {
		return err
	}
	s := &server{publicKey: publicKey}
	if s.store, err = evidence.Open(ctx, "evidence.db", signer); err != nil {
		return err
	}
	defer s.store.Close()
	if s.index, err = timeline.Open(ctx, "index.db", s.store); err != nil {
		return err
	}
	defer s.index.Close()
	listener, err := env.Listen(ctx)
	if err != nil {
		return err
	}

	var duties sync.WaitGroup
	defer duties.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	brake := newBrake()
	s.logs = watch.New(s.store, s.index, brake.pull)
	duties.Go(func() { s.index.Run(ctx) })
	duties.Go(func() { s.logs.Run(ctx) })
	archivist := newArchivist(s.store, s.logs, publicKey)
	duties.Go(func() { archivist.run(ctx) })
	duties.Go(func() { brake.keep(ctx, env, s.record) })
	stopOutbound, err := startOutbound(ctx, env, s.logs)
	defer stopOutbound()
	if err != nil {
		return err
	}

	api := rpc.NewMeshServer(env.Credentials)
	meshv1.RegisterIngestServiceServer(api, s)
	firebreakv1.RegisterEventServiceServer(api, s)
	firebreakv1.RegisterEvidenceServiceServer(api, archivist)
	stopConsole, err := console.Start(ctx, env, api)
	if err != nil {
		return err
	}
	defer stopConsole()
	env.Ready(listener.Addr().String())
	return rpc.Serve(ctx, api, listener)
}

func (s *server) Ingest(ctx context.Context, req *meshv1.IngestRequest) (*meshv1.IngestResponse, error) {
	producer, err := rpc.Peer(ctx)
	if err != nil {
		return nil, err
	}
	defer fault.Point("evidence.stored")
	return &meshv1.IngestResponse{}, s.logs.Append(ctx, evidence.Batch{
		Log:      evidence.LogName{Tenant: req.GetTenant(), Engagement: req.GetEngagement()},
		Producer: producer.String(), Stream: req.GetStream(), FirstSequence: req.GetFirstSequence(), Events: req.GetEvents(),
	})
}

func (s *server) record(ctx context.Context, tenant, engagement string, e *firebreakv1.Event) error {
	return s.logs.Record(ctx, evidence.LogName{Tenant: tenant, Engagement: engagement}, e)
}

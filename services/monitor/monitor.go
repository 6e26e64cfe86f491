// Package monitor keeps the evidence. It takes events from the other services' spools, and shows
// them to the scheduler. No guest can reach it.
package monitor

import (
	"context"
	"slices"
	"strings"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

type server struct {
	meshv1.UnimplementedIngestServiceServer
	firebreakv1.UnimplementedEventServiceServer

	store     *evidence.Store
	publicKey string
	appended  wait.Signal
}

// Main runs the monitor.
func Main(ctx context.Context, env service.Env) error {
	signer, publicKey, err := loadKey("signing.key")
	if err != nil {
		return err
	}
	store, err := evidence.Open(ctx, "evidence.db", signer)
	if err != nil {
		return err
	}
	defer store.Close()
	listener, err := env.Listen(ctx)
	if err != nil {
		return err
	}
	s := &server{store: store, publicKey: publicKey}
	api := rpc.NewMeshServer(env.Credentials)
	meshv1.RegisterIngestServiceServer(api, s)
	firebreakv1.RegisterEventServiceServer(api, s)
	env.Ready(listener.Addr().String())
	return rpc.Serve(ctx, api, listener)
}

func (s *server) Ingest(ctx context.Context, req *meshv1.IngestRequest) (*meshv1.IngestResponse, error) {
	producer, err := rpc.Peer(ctx)
	if err != nil {
		return nil, err
	}
	defer s.appended.Notify()
	defer fault.Point("evidence.stored")
	return &meshv1.IngestResponse{}, s.store.Append(ctx, evidence.Batch{
		Log:      evidence.LogName{Tenant: req.GetTenant(), Engagement: req.GetEngagement()},
		Producer: producer.String(), Stream: req.GetStream(), FirstSequence: req.GetFirstSequence(), Events: req.GetEvents(),
	})
}

type logRequest interface {
	GetEngagement() string
	GetLate() bool
}

func logOf(ctx context.Context, req logRequest) evidence.LogName {
	log := evidence.LogName{Tenant: rpc.Tenant(ctx), Engagement: req.GetEngagement()}
	if req.GetLate() {
		return log.Late()
	}
	return log
}

func (s *server) StreamEvents(req *firebreakv1.StreamEventsRequest, stream firebreakv1.EventService_StreamEventsServer) error {
	ctx := stream.Context()
	log := logOf(ctx, req)
	wanted := func(e *firebreakv1.Event) bool {
		isKind := func(kind string) bool { return e.GetKind() == kind || strings.HasPrefix(e.GetKind(), kind+".") }
		return (req.GetSandbox() == "" || e.GetSandbox() == req.GetSandbox()) &&
			(len(req.GetKinds()) == 0 || slices.ContainsFunc(req.GetKinds(), isKind))
	}
	for after := req.GetAfterId(); ; {
		appended := s.appended.Next()
		events, last, err := s.store.Read(ctx, log, after, wanted)
		if err == nil && len(events) > 0 {
			err = stream.Send(&firebreakv1.StreamEventsResponse{Events: events})
		}
		switch {
		case err != nil:
			return err
		case last != after:
			after = last
		case !req.GetFollow():
			return nil
		default:
			select {
			case <-appended:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
}

func (s *server) GetCheckpoint(ctx context.Context, req *firebreakv1.GetCheckpointRequest) (*firebreakv1.GetCheckpointResponse, error) {
	checkpoint, err := s.store.Checkpoint(ctx, logOf(ctx, req))
	return &firebreakv1.GetCheckpointResponse{Checkpoint: checkpoint, PublicKey: s.publicKey}, err
}

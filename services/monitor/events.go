package monitor

import (
	"context"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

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
	query := &firebreakv1.QueryEventsRequest{
		Sandbox: req.GetSandbox(), Kinds: req.GetKinds(), AfterId: req.GetAfterId(), OmitData: req.GetOmitData(), OldestFirst: true, PageSize: 1000,
	}
	for {
		appended := s.store.Appended(log)
		page, err := s.index.Query(ctx, log, query)
		if err == nil && len(page.GetEvents()) > 0 {
			err = stream.Send(&firebreakv1.StreamEventsResponse{Events: page.GetEvents()})
		}
		if query.PageToken = page.GetNextPageToken(); err != nil || query.GetPageToken() == "" && !req.GetFollow() {
			return err
		} else if query.GetPageToken() != "" {
			continue
		}
		query.AfterId = max(query.GetAfterId(), page.GetLastId())
		select {
		case <-appended:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *server) QueryEvents(ctx context.Context, req *firebreakv1.QueryEventsRequest) (*firebreakv1.QueryEventsResponse, error) {
	return s.index.Query(ctx, logOf(ctx, req), req)
}

func (s *server) ListDestinations(ctx context.Context, req *firebreakv1.ListDestinationsRequest) (*firebreakv1.ListDestinationsResponse, error) {
	return s.index.Destinations(ctx, evidence.LogName{Tenant: rpc.Tenant(ctx), Engagement: req.GetEngagement()}, req)
}

func (s *server) GetCheckpoint(ctx context.Context, req *firebreakv1.GetCheckpointRequest) (*firebreakv1.GetCheckpointResponse, error) {
	checkpoint, err := s.store.Checkpoint(ctx, logOf(ctx, req))
	return &firebreakv1.GetCheckpointResponse{Checkpoint: checkpoint, PublicKey: s.publicKey}, err
}

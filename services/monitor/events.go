package monitor

import (
	"context"
	"time"

	"golang.org/x/mod/sumdb/note"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

const (
	// queriesAtOnce is for each tenant, and leaves most of the database's connections to the others.
	queriesAtOnce = 3
	// followInterval is how often a follower looks for what another monitor has written.
	followInterval = 250 * time.Millisecond
)

// inTurn answers one query of a log's tenant.
func inTurn[Request, Reply any](ctx context.Context, s *server, log evidence.LogName, req Request,
	query func(context.Context, evidence.LogName, Request) (*Reply, error),
) (*Reply, error) {
	if err := s.store.Err(); err != nil {
		return nil, err
	}
	done, err := s.queries.Take(ctx, evidence.LogName{Tenant: log.Owner()})
	if err != nil {
		return nil, err
	}
	defer done()
	return query(ctx, log, req)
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
	query := &firebreakv1.QueryEventsRequest{
		Sandbox: req.GetSandbox(), Kinds: req.GetKinds(), AfterId: req.GetAfterId(), OmitData: req.GetOmitData(), OldestFirst: true, PageSize: 1000,
	}
	for {
		appended := s.store.Appended(log)
		page, err := inTurn(ctx, s, log, query, s.index.Query)
		if err == nil && len(page.GetEvents()) > 0 {
			err = stream.Send(&firebreakv1.StreamEventsResponse{Events: page.GetEvents()})
		}
		if query.PageToken = page.GetNextPageToken(); err != nil || query.GetPageToken() == "" && !req.GetFollow() {
			return err
		} else if query.GetPageToken() != "" {
			continue
		}
		query.AfterId = max(query.GetAfterId(), page.GetLastId())
		var poll <-chan time.Time
		if s.store.Shared() {
			poll = time.After(followInterval)
		}
		select {
		case <-appended:
		case <-poll:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *server) QueryEvents(ctx context.Context, req *firebreakv1.QueryEventsRequest) (*firebreakv1.QueryEventsResponse, error) {
	return inTurn(ctx, s, logOf(ctx, req), req, s.index.Query)
}

func (s *server) ListDestinations(ctx context.Context, req *firebreakv1.ListDestinationsRequest) (*firebreakv1.ListDestinationsResponse, error) {
	return inTurn(ctx, s, evidence.LogName{Tenant: rpc.Tenant(ctx), Engagement: req.GetEngagement()}, req, s.index.Destinations)
}

func (s *server) GetCheckpoint(ctx context.Context, req *firebreakv1.GetCheckpointRequest) (*firebreakv1.GetCheckpointResponse, error) {
	checkpoint, err := s.store.Checkpoint(ctx, logOf(ctx, req))
	if err != nil {
		return nil, err
	}
	key, err := s.store.Key(ctx)
	if err != nil {
		return nil, err
	}
	// A log that has not grown since a rotation is signed by an earlier key.
	reply := &firebreakv1.GetCheckpointResponse{Checkpoint: checkpoint, PublicKey: key.Public}
	keys, verifiers, err := bundle.Lineage(key.Public, key.Handovers)
	for i, verifier := range verifiers {
		if _, err := note.Open([]byte(checkpoint), note.VerifierList(verifier)); err == nil {
			reply.PublicKey = keys[i]
		}
	}
	return reply, err
}

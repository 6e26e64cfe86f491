package api

import (
	"context"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

const (
	// flushTimeout keeps a host that is down from making the log unreadable.
	flushTimeout = 5 * time.Second
	// glanceTimeout is the same for a query, which a person waits for.
	glanceTimeout = time.Second
)

// flush waits for an engagement's spools to drain. Doing so when the log is read, rather than after
// each command, lets a reader see all that has finished at no cost to commands.
func (s *Server) flush(ctx context.Context, engagement string) error {
	ctx, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	return s.Fleet.Flush(ctx, auth.From(ctx).Tenant, engagement)
}

// openLog checks the caller, and returns the context for asking the monitor.
func (s *Server) openLog(ctx context.Context, engagement string) (context.Context, error) {
	if _, err := s.engagement(ctx, engagement); err != nil {
		return nil, err
	}
	_ = s.flush(ctx, engagement) // What a host still holds comes later.
	return auth.From(ctx).Onward(ctx), nil
}

func (s *Server) StreamEvents(req *firebreakv1.StreamEventsRequest, stream firebreakv1.EventService_StreamEventsServer) error {
	ctx, err := s.openLog(stream.Context(), req.GetEngagement())
	if err != nil {
		return err
	}
	events, err := s.Monitor.StreamEvents(ctx, req)
	if err != nil {
		return err
	}
	return rpc.Relay(events.Recv, stream.Send)
}

func (s *Server) GetCheckpoint(ctx context.Context, req *firebreakv1.GetCheckpointRequest) (*firebreakv1.GetCheckpointResponse, error) {
	ctx, err := s.openLog(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	return s.Monitor.GetCheckpoint(ctx, req)
}

// glanceAtLog is openLog for one page. Only a first page waits for the spools, since clients poll for the others.
func (s *Server) glanceAtLog(ctx context.Context, engagement string, first bool) (context.Context, error) {
	if _, err := s.engagement(ctx, engagement); err != nil {
		return nil, err
	}
	if first {
		brief, cancel := context.WithTimeout(ctx, glanceTimeout)
		defer cancel()
		_ = s.flush(brief, engagement)
	}
	return auth.From(ctx).Onward(ctx), nil
}

func (s *Server) QueryEvents(ctx context.Context, req *firebreakv1.QueryEventsRequest) (*firebreakv1.QueryEventsResponse, error) {
	ctx, err := s.glanceAtLog(ctx, req.GetEngagement(), req.GetPageToken() == "" && req.GetAfterId()+req.GetBeforeId() == 0 && len(req.GetIds()) == 0)
	if err != nil {
		return nil, err
	}
	return s.Monitor.QueryEvents(ctx, req)
}

func (s *Server) ListDestinations(ctx context.Context, req *firebreakv1.ListDestinationsRequest) (*firebreakv1.ListDestinationsResponse, error) {
	ctx, err := s.glanceAtLog(ctx, req.GetEngagement(), req.GetPageToken() == "")
	if err != nil {
		return nil, err
	}
	return s.Monitor.ListDestinations(ctx, req)
}

package api

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/audit"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// openAudit checks the caller, and returns the log's name and the context for asking the monitor.
func (s *Server) openAudit(ctx context.Context, platform bool) (context.Context, string, error) {
	caller := auth.From(ctx)
	log := audit.Of(caller.Tenant)
	if platform {
		if !caller.IsPlatform() {
			return nil, "", status.Error(codes.PermissionDenied, "only the platform role may read the platform's audit log")
		}
		log = audit.Platform
	}
	brief, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	_ = s.Spool.Flush(brief, log.Tenant, log.Engagement) // Other schedulers send theirs within moments.
	return rpc.OnBehalfOf(ctx, log.Tenant, caller.Token.GetId()), log.Engagement, nil
}

func (s *Server) StreamAudit(req *firebreakv1.StreamAuditRequest, stream firebreakv1.AuditService_StreamAuditServer) error {
	ctx, name, err := s.openAudit(stream.Context(), req.GetPlatform())
	if err != nil {
		return err
	}
	events, err := s.Monitor.StreamEvents(ctx, &firebreakv1.StreamEventsRequest{Engagement: name, AfterId: req.GetAfterId(), Follow: req.GetFollow()})
	if err != nil {
		return err
	}
	return rpc.Relay(events.Recv, func(batch *firebreakv1.StreamEventsResponse) error {
		return stream.Send(&firebreakv1.StreamAuditResponse{Events: batch.GetEvents()})
	})
}

func (s *Server) ExportAudit(req *firebreakv1.ExportAuditRequest, stream firebreakv1.AuditService_ExportAuditServer) error {
	ctx, name, err := s.openAudit(stream.Context(), req.GetPlatform())
	if err != nil {
		return err
	}
	pieces, err := s.Archive.ExportEvidence(ctx, &firebreakv1.ExportEvidenceRequest{Engagement: name})
	if err != nil {
		return err
	}
	return rpc.Relay(pieces.Recv, func(piece *firebreakv1.ExportEvidenceResponse) error {
		return stream.Send(&firebreakv1.ExportAuditResponse{Data: piece.GetData()})
	})
}

package api

import (
	"context"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

func (s *Server) ExportEvidence(req *firebreakv1.ExportEvidenceRequest, stream firebreakv1.EvidenceService_ExportEvidenceServer) error {
	ctx, err := s.openLog(stream.Context(), req.GetEngagement())
	if err != nil {
		return err
	}
	pieces, err := s.Archive.ExportEvidence(ctx, req)
	if err != nil {
		return err
	}
	return rpc.Relay(pieces.Recv, stream.Send)
}

func (s *Server) GetEvidenceKey(ctx context.Context, req *firebreakv1.GetEvidenceKeyRequest) (*firebreakv1.GetEvidenceKeyResponse, error) {
	return s.Archive.GetEvidenceKey(auth.From(ctx).Onward(ctx), req)
}

func (s *Server) RedactEvidence(ctx context.Context, req *firebreakv1.RedactEvidenceRequest) (*firebreakv1.RedactEvidenceResponse, error) {
	ctx, err := s.openLog(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	return s.Archive.RedactEvidence(ctx, req)
}

package api

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// evidenceKeyTimeout keeps a monitor that is silent from hiding the state of the other keys.
const evidenceKeyTimeout = 3 * time.Second

func (s *Server) GetKeyStatus(ctx context.Context, _ *firebreakv1.GetKeyStatusRequest) (*firebreakv1.GetKeyStatusResponse, error) {
	ca, err := s.Fleet.Keys.CAStatus(ctx)
	if err != nil {
		return nil, err
	}
	sealing, err := s.Fleet.Keys.SealingStatus(ctx)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, evidenceKeyTimeout)
	defer cancel()
	evidence, _ := s.GetEvidenceKey(ctx, &firebreakv1.GetEvidenceKeyRequest{})
	return &firebreakv1.GetKeyStatusResponse{Ca: ca, Sealing: sealing, EvidenceKey: evidence.GetPublicKey()}, nil
}

func (s *Server) BeginCARotation(ctx context.Context, req *firebreakv1.BeginCARotationRequest) (*firebreakv1.BeginCARotationResponse, error) {
	next, err := pki.ParseAuthority(req.GetAuthority())
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	return &firebreakv1.BeginCARotationResponse{}, s.Fleet.Keys.BeginCA(ctx, next, req.GetEndorsement())
}

func (s *Server) AdvanceCARotation(ctx context.Context, req *firebreakv1.AdvanceCARotationRequest) (*firebreakv1.AdvanceCARotationResponse, error) {
	return &firebreakv1.AdvanceCARotationResponse{}, s.Fleet.Keys.AdvanceCA(ctx, req.GetStage(), req.GetWithout())
}

func (s *Server) RotateSealingKey(ctx context.Context, req *firebreakv1.RotateSealingKeyRequest) (reply *firebreakv1.RotateSealingKeyResponse, err error) {
	err = s.Fleet.Keys.Steadily(ctx, func(ctx context.Context) error {
		key, resealed, err := s.Fleet.Keys.RotateSealingKey(ctx)
		if err != nil {
			return err
		}
		if reply = (&firebreakv1.RotateSealingKeyResponse{KeyId: key.ID(), Resealed: resealed}); req.GetReveal() {
			reply.Key = key.Reveal()
		}
		return nil
	})
	return reply, err
}

func (s *Server) RotateEvidenceKey(ctx context.Context, _ *firebreakv1.RotateEvidenceKeyRequest) (*firebreakv1.RotateEvidenceKeyResponse, error) {
	reply, err := meshv1.NewSigningServiceClient(s.Fleet.Monitor).RotateSigningKey(auth.From(ctx).Onward(ctx), &meshv1.RotateSigningKeyRequest{})
	return &firebreakv1.RotateEvidenceKeyResponse{PublicKey: reply.GetPublicKey()}, err
}

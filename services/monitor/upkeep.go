package monitor

import (
	"context"
	"log/slog"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/backup"
)

func (s *server) PurgeStore(ctx context.Context, req *meshv1.PurgeStoreRequest) (*meshv1.PurgeStoreResponse, error) {
	if err := s.store.Condemn(ctx, req.GetTenant()); err != nil {
		return nil, err
	}
	if err := s.store.Release(ctx, req.GetTenant()); err != nil {
		return nil, err
	}
	err := s.atAllOthers(ctx, func(ctx context.Context, other peer) error {
		_, err := other.PassPurge(ctx, &meshv1.PassPurgeRequest{Request: req})
		return err
	})
	if err != nil {
		return nil, err
	}
	if err := s.store.Purge(ctx, req.GetTenant()); err != nil {
		return nil, err
	}
	return &meshv1.PurgeStoreResponse{}, s.pruneIndexes(ctx)
}

func (s *server) PassPurge(ctx context.Context, req *meshv1.PassPurgeRequest) (*meshv1.PassPurgeResponse, error) {
	return &meshv1.PassPurgeResponse{}, s.store.Release(ctx, req.GetRequest().GetTenant())
}

// pruneIndexes leaves that of a monitor that is down until it starts.
func (s *server) pruneIndexes(ctx context.Context) error {
	if err := s.index.Prune(ctx); err != nil {
		return err
	}
	return s.atAllOthers(ctx, func(ctx context.Context, other peer) error {
		_, err := other.PruneIndex(ctx, &meshv1.PruneIndexRequest{})
		return err
	})
}

func (s *server) PruneIndex(ctx context.Context, _ *meshv1.PruneIndexRequest) (*meshv1.PruneIndexResponse, error) {
	return &meshv1.PruneIndexResponse{}, s.index.Prune(ctx)
}

func (s *server) MeasureStore(ctx context.Context, req *meshv1.MeasureStoreRequest) (*meshv1.MeasureStoreResponse, error) {
	engagements, err := s.store.Measure(ctx, req.GetTenant())
	return &meshv1.MeasureStoreResponse{Engagements: engagements}, err
}

func (s *server) DumpStore(_ *meshv1.DumpStoreRequest, stream meshv1.StoreService_DumpStoreServer) error {
	return s.store.Dump(stream.Context(), backup.Sender(func(data []byte) error { return stream.Send(&meshv1.DumpStoreResponse{Data: data}) }))
}

func (s *server) LoadStore(stream meshv1.StoreService_LoadStoreServer) error {
	if err := s.store.Load(stream.Context(), backup.Receiver(stream.Recv)); err != nil {
		return err
	}
	if err := s.pruneIndexes(stream.Context()); err != nil {
		slog.Warn("an index may still have an audit log as it was before the load", "error", err)
	}
	return stream.SendAndClose(&meshv1.LoadStoreResponse{})
}

func (s *server) RotateSigningKey(ctx context.Context, _ *meshv1.RotateSigningKeyRequest) (*meshv1.RotateSigningKeyResponse, error) {
	key, err := s.store.RotateKey(ctx)
	return &meshv1.RotateSigningKeyResponse{PublicKey: key}, err
}

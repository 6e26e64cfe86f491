package monitor

import (
	"context"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

func (s *server) Ingest(ctx context.Context, req *meshv1.IngestRequest) (*meshv1.IngestResponse, error) {
	producer, err := rpc.Peer(ctx)
	if err != nil {
		return nil, err
	}
	return &meshv1.IngestResponse{}, s.ingest(ctx, &meshv1.PassIngestRequest{Producer: producer.String(), Batch: req})
}

// record is the brake's halt.Recorder. It goes through the log's writer, since a halt's events may still be owed
// when another monitor has taken the log over.
func (s *server) record(ctx context.Context, tenant, engagement string, e *firebreakv1.Event) error {
	batch := &meshv1.IngestRequest{Tenant: tenant, Engagement: engagement, Stream: "none", FirstSequence: 1, Events: []*firebreakv1.Event{e}}
	return s.ingest(ctx, &meshv1.PassIngestRequest{Producer: evidence.Monitor, Batch: batch})
}

func (s *server) ingest(ctx context.Context, req *meshv1.PassIngestRequest) error {
	log := evidence.LogName{Tenant: req.GetBatch().GetTenant(), Engagement: req.GetBatch().GetEngagement()}
	return evidence.IgnorePurged(s.atWriter(ctx, log, func() error {
		_, err := s.PassIngest(ctx, req)
		return err
	}, func(ctx context.Context, writer peer) error {
		_, err := writer.PassIngest(ctx, req)
		return err
	}))
}

func (s *server) PassIngest(ctx context.Context, req *meshv1.PassIngestRequest) (*meshv1.PassIngestResponse, error) {
	sent := req.GetBatch()
	b := evidence.Batch{Log: evidence.LogName{Tenant: sent.GetTenant(), Engagement: sent.GetEngagement()}, Producer: req.GetProducer(), Events: sent.GetEvents()}
	if b.Producer != evidence.Monitor {
		b.Stream, b.FirstSequence = sent.GetStream(), sent.GetFirstSequence()
		defer fault.Point("evidence.stored")
	}
	return &meshv1.PassIngestResponse{}, s.logs.Append(ctx, b)
}

package monitor

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/backup"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/watch"
)

const recoverInterval = 10 * time.Second

// finishRemovals carries out those that a crash or an outage has interrupted, here or at another monitor, until ctx ends.
func (s *server) finishRemovals(ctx context.Context) {
	for failing := false; ctx.Err() == nil; {
		changed := s.store.TenuresChanged()
		err := s.archive.Recover(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			slog.Error("cannot finish a redaction yet", "error", err)
		}
		failing = err != nil
		select {
		case <-changed:
		case <-time.After(recoverInterval):
		case <-ctx.Done():
		}
	}
}

func expires(e *firebreakv1.Engagement) bool { return e.GetKeepBodies() != nil }

// expire goes on after the log is sealed. Each sweep may add a record, so they are a tenth of keep_bodies apart.
func (s *server) expire(ctx context.Context, feed *watch.Feed) error {
	for swept := (time.Time{}); ; {
		keep := feed.Engagement().GetKeepBodies().AsDuration()
		period := min(max(keep/10, time.Second), time.Hour)
		if time.Since(swept) >= period {
			if err := s.archive.Expire(ctx, feed.Log, keep, time.Now()); err != nil {
				return err
			}
			swept = time.Now()
		}
		if !wait.Sleep(ctx, min(period, 10*time.Second)) { // An update may shorten it.
			return ctx.Err()
		}
	}
}

func (s *server) GetEvidenceKey(ctx context.Context, _ *firebreakv1.GetEvidenceKeyRequest) (*firebreakv1.GetEvidenceKeyResponse, error) {
	key, err := s.store.Key(ctx)
	if err != nil {
		return nil, err
	}
	keys, _, err := bundle.Lineage(key.Public, key.Handovers)
	if err != nil {
		return nil, err
	}
	return &firebreakv1.GetEvidenceKeyResponse{PublicKey: keys[0], EarlierKeys: keys[1:]}, nil
}

// ExportEvidence has the log's writer make the bundle, since only that monitor can put off expiry meanwhile.
func (s *server) ExportEvidence(req *firebreakv1.ExportEvidenceRequest, stream firebreakv1.EvidenceService_ExportEvidenceServer) error {
	ctx := stream.Context()
	log := evidence.LogName{Tenant: rpc.Tenant(ctx), Engagement: req.GetEngagement()}
	send := func(data []byte) error { return stream.Send(&firebreakv1.ExportEvidenceResponse{Data: data}) }
	return s.atWriter(ctx, log, func() error { return s.export(ctx, log, backup.Sender(send)) }, func(ctx context.Context, writer peer) error {
		from, err := writer.PassExport(ctx, &meshv1.PassExportRequest{Tenant: log.Tenant, Engagement: log.Engagement})
		if err != nil {
			return err
		}
		return rpc.Relay(from.Recv, func(piece *meshv1.PassExportResponse) error { return send(piece.GetData()) })
	})
}

func (s *server) PassExport(req *meshv1.PassExportRequest, stream meshv1.MonitorPeerService_PassExportServer) error {
	log := evidence.LogName{Tenant: req.GetTenant(), Engagement: req.GetEngagement()}
	return s.export(stream.Context(), log, backup.Sender(func(data []byte) error { return stream.Send(&meshv1.PassExportResponse{Data: data}) }))
}

func (s *server) export(ctx context.Context, log evidence.LogName, to io.Writer) error {
	err := s.archive.Export(ctx, log, to)
	if errors.Is(err, bundle.ErrChanged) {
		return status.Error(codes.Aborted, err.Error())
	}
	return err
}

func (s *server) RedactEvidence(ctx context.Context, req *firebreakv1.RedactEvidenceRequest) (*firebreakv1.RedactEvidenceResponse, error) {
	passed := &meshv1.PassRedactRequest{Tenant: rpc.Tenant(ctx), Actor: rpc.Actor(ctx), Request: req}
	var reply *meshv1.PassRedactResponse
	err := s.atWriter(ctx, evidence.LogName{Tenant: passed.GetTenant(), Engagement: req.GetEngagement()}, func() (err error) {
		reply, err = s.PassRedact(ctx, passed)
		return err
	}, func(ctx context.Context, writer peer) (err error) {
		reply, err = writer.PassRedact(ctx, passed)
		return err
	})
	return reply.GetResponse(), err
}

func (s *server) PassRedact(ctx context.Context, req *meshv1.PassRedactRequest) (*meshv1.PassRedactResponse, error) {
	log := evidence.LogName{Tenant: req.GetTenant(), Engagement: req.GetRequest().GetEngagement()}
	reply, err := s.archive.Redact(ctx, log, req.GetActor(), req.GetRequest())
	return &meshv1.PassRedactResponse{Response: reply}, err
}

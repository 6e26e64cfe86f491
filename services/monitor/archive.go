package monitor

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/watch"
)

const pieceBytes = 256 << 10

// An archivist exports logs, and removes bodies from them.
type archivist struct {
	firebreakv1.UnimplementedEvidenceServiceServer

	archive   *evidence.Archive
	logs      *watch.Logs
	publicKey string
}

func newArchivist(store *evidence.Store, logs *watch.Logs, publicKey string) *archivist {
	return &archivist{archive: evidence.NewArchive(store, publicKey, logs.Record), logs: logs, publicKey: publicKey}
}

// run finishes what a crash has interrupted, and expires bodies until ctx ends.
func (a *archivist) run(ctx context.Context) {
	if err := a.archive.Recover(ctx); err != nil && ctx.Err() == nil {
		slog.Error("cannot finish a redaction; the next in its engagement tries again", "error", err)
	}
	a.logs.Follow(ctx, "expiry", func(e *firebreakv1.Engagement) bool { return e.GetKeepBodies() != nil }, a.expire)
}

// expire goes on after the log is sealed. Each sweep may add a record, so they are a tenth of keep_bodies apart.
func (a *archivist) expire(ctx context.Context, feed *watch.Feed) error {
	for swept := (time.Time{}); ; {
		keep := feed.Engagement().GetKeepBodies().AsDuration()
		period := min(max(keep/10, time.Second), time.Hour)
		if time.Since(swept) >= period {
			if err := a.archive.Expire(ctx, feed.Log, keep, time.Now()); err != nil {
				return err
			}
			swept = time.Now()
		}
		if !wait.Sleep(ctx, min(period, 10*time.Second)) { // An update may shorten it.
			return ctx.Err()
		}
	}
}

func (a *archivist) GetEvidenceKey(context.Context, *firebreakv1.GetEvidenceKeyRequest) (*firebreakv1.GetEvidenceKeyResponse, error) {
	return &firebreakv1.GetEvidenceKeyResponse{PublicKey: a.publicKey}, nil
}

func (a *archivist) ExportEvidence(req *firebreakv1.ExportEvidenceRequest, stream firebreakv1.EvidenceService_ExportEvidenceServer) error {
	ctx := stream.Context()
	err := a.archive.Export(ctx, evidence.LogName{Tenant: rpc.Tenant(ctx), Engagement: req.GetEngagement()}, pieces{stream})
	if errors.Is(err, bundle.ErrChanged) {
		return status.Error(codes.Aborted, err.Error())
	}
	return err
}

type pieces struct {
	stream firebreakv1.EvidenceService_ExportEvidenceServer
}

func (p pieces) Write(data []byte) (int, error) {
	for piece := range slices.Chunk(data, pieceBytes) {
		if err := p.stream.Send(&firebreakv1.ExportEvidenceResponse{Data: slices.Clone(piece)}); err != nil {
			return 0, err
		}
	}
	return len(data), nil
}

func (a *archivist) RedactEvidence(ctx context.Context, req *firebreakv1.RedactEvidenceRequest) (*firebreakv1.RedactEvidenceResponse, error) {
	return a.archive.Redact(ctx, evidence.LogName{Tenant: rpc.Tenant(ctx), Engagement: req.GetEngagement()}, rpc.Actor(ctx), req)
}

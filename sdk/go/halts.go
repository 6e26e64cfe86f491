package firebreak

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/grpc"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// SandboxTarget is a sandbox, or a replica's VM, for Pause, Resume and Kill.
func SandboxTarget(id string) *firebreakv1.HaltTarget {
	return &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Sandbox{Sandbox: id}}
}

// EngagementTarget is an engagement.
func EngagementTarget(name string) *firebreakv1.HaltTarget {
	return &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Engagement{Engagement: name}}
}

// TenantTarget is the client's tenant.
func TenantTarget() *firebreakv1.HaltTarget {
	return &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Tenant{Tenant: true}}
}

// EverythingTarget is every tenant.
func EverythingTarget() *firebreakv1.HaltTarget {
	return &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Everything{Everything: true}}
}

// Pause cuts a target's traffic and freezes its VMs. With snapshot, each VM gets a forensic one. The outcome
// names any host that has not acknowledged it.
func (c *Client) Pause(ctx context.Context, target *firebreakv1.HaltTarget, reason string, snapshot bool) (*firebreakv1.HaltOutcome, error) {
	reply, err := c.Halts.Pause(ctx, &firebreakv1.PauseRequest{Target: target, Reason: reason, Snapshot: snapshot})
	return reply.GetOutcome(), err
}

// Kill is Pause, but ends the VMs for good.
func (c *Client) Kill(ctx context.Context, target *firebreakv1.HaltTarget, reason string, snapshot bool) (*firebreakv1.HaltOutcome, error) {
	reply, err := c.Halts.Kill(ctx, &firebreakv1.KillRequest{Target: target, Reason: reason, Snapshot: snapshot})
	return reply.GetOutcome(), err
}

// Resume lifts the pause of exactly this target. It needs a reason.
func (c *Client) Resume(ctx context.Context, target *firebreakv1.HaltTarget, reason string) (*firebreakv1.HaltOutcome, error) {
	reply, err := c.Halts.Resume(ctx, &firebreakv1.ResumeRequest{Target: target, Reason: reason})
	return reply.GetOutcome(), err
}

// ListHalts returns those in force that bear on the client's tenant, the oldest first.
func (c *Client) ListHalts(ctx context.Context) ([]*firebreakv1.Halt, error) {
	reply, err := c.Halts.ListHalts(ctx, &firebreakv1.ListHaltsRequest{})
	return reply.GetHalts(), err
}

// ExportSnapshot writes the files of a forensic snapshot, sparse, into a new directory, and returns their
// paths. After an error there is no such directory.
func (c *Client) ExportSnapshot(ctx context.Context, req *firebreakv1.ExportSnapshotRequest, dir string) (paths []string, err error) {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	var file *os.File
	defer func() {
		if file != nil {
			err = errors.Join(err, file.Close())
		}
		if err != nil {
			paths = nil
			os.RemoveAll(dir)
		}
	}()
	for piece, err := range c.SnapshotPieces(ctx, req) {
		if err != nil {
			return nil, err
		}
		if !slices.Contains([]string{"memory", "disk", "image"}, piece.GetFile()) {
			return nil, fmt.Errorf("the server sent a file named %.64q", piece.GetFile())
		}
		if path := filepath.Join(dir, piece.GetFile()); file == nil || file.Name() != path {
			paths = append(paths, path)
			if file, err = nextSparse(file, path, int64(piece.GetSize())); err != nil {
				return nil, err
			}
		}
		if _, err := file.WriteAt(piece.GetData(), int64(piece.GetOffset())); err != nil {
			return nil, err
		}
	}
	return paths, nil
}

// SnapshotPieces yields what ExportSnapshot writes, a file after another. What lies between pieces is zeros.
func (c *Client) SnapshotPieces(ctx context.Context, req *firebreakv1.ExportSnapshotRequest) iter.Seq2[*firebreakv1.ExportSnapshotResponse, error] {
	return replies(ctx, func(ctx context.Context) (grpc.ServerStreamingClient[firebreakv1.ExportSnapshotResponse], error) {
		return c.Halts.ExportSnapshot(ctx, req)
	})
}

// nextSparse closes the last file, if there is one, and makes the next.
func nextSparse(last *os.File, path string, size int64) (*os.File, error) {
	if last != nil {
		if err := last.Close(); err != nil {
			return nil, err
		}
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	return file, file.Truncate(size)
}

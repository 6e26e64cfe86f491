package firebreak

import (
	"context"
	"iter"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// ListSnapshots yields the snapshots that match.
func (c *Client) ListSnapshots(ctx context.Context, filter *firebreakv1.ListSnapshotsRequest) iter.Seq2[*firebreakv1.Snapshot, error] {
	return pages(func(token string) ([]*firebreakv1.Snapshot, string, error) {
		reply, err := c.Snapshots.ListSnapshots(ctx, &firebreakv1.ListSnapshotsRequest{Engagement: filter.GetEngagement(), Sandbox: filter.GetSandbox(), PageSize: filter.GetPageSize(), PageToken: token})
		return reply.GetSnapshots(), reply.GetNextPageToken(), err
	})
}

// Snapshot saves a running sandbox. name may be empty.
func (c *Client) Snapshot(ctx context.Context, sandbox, name string) (*firebreakv1.Snapshot, error) {
	reply, err := c.Snapshots.CreateSnapshot(ctx, &firebreakv1.CreateSnapshotRequest{Sandbox: sandbox, Name: name})
	return reply.GetSnapshot(), err
}

// DurableSnapshot is Snapshot for one that outlives its host. The cluster needs object storage.
func (c *Client) DurableSnapshot(ctx context.Context, sandbox, name string) (*firebreakv1.Snapshot, error) {
	reply, err := c.Snapshots.CreateSnapshot(ctx, &firebreakv1.CreateSnapshotRequest{Sandbox: sandbox, Name: name, Durable: true})
	return reply.GetSnapshot(), err
}

// MakeSnapshotDurable puts one in object storage, by its id. It is safe to repeat.
func (c *Client) MakeSnapshotDurable(ctx context.Context, id string) (*firebreakv1.Snapshot, error) {
	reply, err := c.Snapshots.MakeSnapshotDurable(ctx, &firebreakv1.MakeSnapshotDurableRequest{Id: id})
	return reply.GetSnapshot(), err
}

// GetSnapshot describes one by its id, or by its name in an engagement. For an id, engagement may be empty.
func (c *Client) GetSnapshot(ctx context.Context, engagement, id string) (*firebreakv1.Snapshot, error) {
	reply, err := c.Snapshots.GetSnapshot(ctx, &firebreakv1.GetSnapshotRequest{Engagement: engagement, Id: id})
	return reply.GetSnapshot(), err
}

// DeleteSnapshot deletes one by its id. The sandboxes made from it go on.
func (c *Client) DeleteSnapshot(ctx context.Context, id string) error {
	_, err := c.Snapshots.DeleteSnapshot(ctx, &firebreakv1.DeleteSnapshotRequest{Id: id})
	return err
}

// RollBack gives a sandbox the memory and disk of a snapshot, by its id or name.
func (c *Client) RollBack(ctx context.Context, sandbox, snapshot string) (*firebreakv1.Sandbox, error) {
	reply, err := c.Sandboxes.RollBackSandbox(ctx, &firebreakv1.RollBackSandboxRequest{Id: sandbox, Snapshot: snapshot})
	return reply.GetSandbox(), err
}

// Hibernate saves a persistent sandbox, and stops its VM.
func (c *Client) Hibernate(ctx context.Context, sandbox string) (*firebreakv1.Sandbox, error) {
	reply, err := c.Sandboxes.HibernateSandbox(ctx, &firebreakv1.HibernateSandboxRequest{Id: sandbox})
	return reply.GetSandbox(), err
}

// Wake continues a hibernated sandbox.
func (c *Client) Wake(ctx context.Context, sandbox string) (*firebreakv1.Sandbox, error) {
	reply, err := c.Sandboxes.WakeSandbox(ctx, &firebreakv1.WakeSandboxRequest{Id: sandbox})
	return reply.GetSandbox(), err
}

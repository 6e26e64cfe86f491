package mcpserver

import (
	"context"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func (s *Server) addSnapshotTools() {
	add(s, "snapshot_sandbox", adds, "Save a sandbox's files, memory and processes as they are now. It goes on. "+
		"Return to that moment with rollback_sandbox, or start another from it with create_sandbox. The target is not saved.", s.snapshotSandbox)
	add(s, "list_snapshots", reads, "List the engagement's snapshots, each with the sandbox that it was taken of.", s.listSnapshots)
	add(s, "rollback_sandbox", destroys, "Put a sandbox back to a snapshot of itself or of an ancestor. It keeps its id, and loses all that "+
		"has happened in it since. What it did to the target is not undone.", s.rollBackSandbox)
	add(s, "delete_snapshot", destroys, "Delete a snapshot. Sandboxes that were made from it go on.", s.deleteSnapshot)
}

type snapshot struct {
	ID         string `json:"id"`
	Name       string `json:"name,omitempty"`
	Sandbox    string `json:"sandbox"`
	CreateTime string `json:"create_time"`
}

func snapshotOf(n *firebreakv1.Snapshot) snapshot {
	return snapshot{ID: n.GetId(), Name: n.GetName(), Sandbox: n.GetSandbox(), CreateTime: when(n.GetCreateTime())}
}

type saveInput struct {
	sandboxInput
	Name string `json:"name,omitempty" jsonschema:"Lower-case letters, digits and hyphens; unique in the engagement."`
}

func (s *Server) snapshotSandbox(ctx context.Context, in saveInput) (snapshot, error) {
	n, err := s.client.Snapshot(ctx, in.Sandbox, in.Name)
	return snapshotOf(n), err
}

type snapshots struct {
	Snapshots     []snapshot `json:"snapshots"`
	NextPageToken string     `json:"next_page_token,omitempty"`
}

func (s *Server) listSnapshots(ctx context.Context, in pageInput) (snapshots, error) {
	reply, err := s.client.Snapshots.ListSnapshots(ctx, &firebreakv1.ListSnapshotsRequest{Engagement: s.engagement, PageSize: listSize, PageToken: in.PageToken})
	return snapshots{each(reply.GetSnapshots(), snapshotOf), reply.GetNextPageToken()}, err
}

type snapshotInput struct {
	Snapshot string `json:"snapshot" jsonschema:"The snapshot's id or name."`
}

type rollBackInput struct {
	sandboxInput
	snapshotInput
}

func (s *Server) rollBackSandbox(ctx context.Context, in rollBackInput) (sandbox, error) {
	b, err := s.client.RollBack(ctx, in.Sandbox, in.Snapshot)
	return sandboxOf(b), err
}

func (s *Server) deleteSnapshot(ctx context.Context, in snapshotInput) (done, error) {
	_, err := s.client.Snapshots.DeleteSnapshot(ctx, &firebreakv1.DeleteSnapshotRequest{Id: in.Snapshot, Engagement: s.engagement})
	return done{true}, err
}

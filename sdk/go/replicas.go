package firebreak

import (
	"context"
	"io"
	"iter"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// ListReplicas describes a branch's replicas. Here and below, an empty branch is "main".
func (c *Client) ListReplicas(ctx context.Context, engagement, branch string) ([]*firebreakv1.Replica, error) {
	reply, err := c.Replicas.ListReplicas(ctx, &firebreakv1.ListReplicasRequest{Engagement: engagement, Branch: branch})
	return reply.GetReplicas(), err
}

// GetReplica finds one by its name or an alias. An admin can give its sandbox to Exec, CopyIn and the like.
func (c *Client) GetReplica(ctx context.Context, engagement, branch, name string) (*firebreakv1.Replica, error) {
	replicas, err := c.ListReplicas(ctx, engagement, branch)
	if err != nil {
		return nil, err
	}
	for _, r := range replicas {
		if r.GetName() == name || slices.Contains(r.GetAliases(), name) {
			return r, nil
		}
	}
	return nil, status.Errorf(codes.NotFound, "no replica %q", name)
}

// AwaitReplicas returns a branch's replicas once all are ready. It gives up on one that has failed, is
// lost or is frozen, and fails if there is no initial snapshot to reset them to. With any error it returns
// them as they last were.
func (c *Client) AwaitReplicas(ctx context.Context, engagement, branch string) (replicas []*firebreakv1.Replica, err error) {
	for pause := 20 * time.Millisecond; ; pause = min(pause+pause/4, 250*time.Millisecond) {
		list, err := c.Replicas.ListReplicas(ctx, &firebreakv1.ListReplicasRequest{Engagement: engagement, Branch: branch})
		if err != nil {
			return replicas, err
		}
		now, waiting := list.GetReplicas(), false
		for _, r := range now {
			switch r.GetState() {
			case firebreakv1.ReplicaState_REPLICA_STATE_READY, firebreakv1.ReplicaState_REPLICA_STATE_DONE:
			case firebreakv1.ReplicaState_REPLICA_STATE_PENDING, firebreakv1.ReplicaState_REPLICA_STATE_STARTING:
				waiting = true
			default:
				return now, status.Errorf(codes.FailedPrecondition, "the replica %s will not be ready: %s", r.GetName(), r.GetStateReason())
			}
		}
		if replicas = now; !waiting {
			if why := list.GetInitialFailure(); why != "" {
				err = status.Errorf(codes.FailedPrecondition, "the replicas are ready, but have no initial snapshot: %s; an admin's `firebreak replica reset --fresh` tries again", why)
			}
			return replicas, err
		}
		if !wait.Sleep(ctx, pause) {
			return replicas, status.FromContextError(ctx.Err()).Err()
		}
	}
}

// ReplicaLog copies a replica's log. With req.Follow it goes on until ctx ends.
func (c *Client) ReplicaLog(ctx context.Context, req *firebreakv1.StreamReplicaLogRequest, to io.Writer) error {
	return download(ctx, to, func(ctx context.Context) (grpc.ServerStreamingClient[firebreakv1.StreamReplicaLogResponse], error) {
		return c.Replicas.StreamReplicaLog(ctx, req)
	}, (*firebreakv1.StreamReplicaLogResponse).GetData)
}

// SnapshotReplicas saves all of a branch's replicas at one moment. name may be empty.
func (c *Client) SnapshotReplicas(ctx context.Context, engagement, branch, name string) (*firebreakv1.ReplicaSnapshot, error) {
	reply, err := c.Replicas.SnapshotReplicas(ctx, &firebreakv1.SnapshotReplicasRequest{Engagement: engagement, Branch: branch, Name: name})
	return reply.GetSnapshot(), err
}

// ResetReplicas puts them back as they were in a snapshot, by its id or name, or with none when they were first ready.
func (c *Client) ResetReplicas(ctx context.Context, engagement, branch, snapshot string) ([]*firebreakv1.Replica, error) {
	reply, err := c.Replicas.ResetReplicas(ctx, &firebreakv1.ResetReplicasRequest{Engagement: engagement, Branch: branch, Snapshot: snapshot})
	return reply.GetReplicas(), err
}

// ListReplicaSnapshots yields an engagement's snapshots of replicas.
func (c *Client) ListReplicaSnapshots(ctx context.Context, engagement string) iter.Seq2[*firebreakv1.ReplicaSnapshot, error] {
	return pages(func(token string) ([]*firebreakv1.ReplicaSnapshot, string, error) {
		reply, err := c.Replicas.ListReplicaSnapshots(ctx, &firebreakv1.ListReplicaSnapshotsRequest{Engagement: engagement, PageToken: token})
		return reply.GetSnapshots(), reply.GetNextPageToken(), err
	})
}

// ListBranches yields an engagement's branches, "main" first.
func (c *Client) ListBranches(ctx context.Context, engagement string) iter.Seq2[*firebreakv1.Branch, error] {
	return pages(func(token string) ([]*firebreakv1.Branch, string, error) {
		reply, err := c.Replicas.ListBranches(ctx, &firebreakv1.ListBranchesRequest{Engagement: engagement, PageToken: token})
		return reply.GetBranches(), reply.GetNextPageToken(), err
	})
}

// DeleteReplicaSnapshot frees one, by its id or name.
func (c *Client) DeleteReplicaSnapshot(ctx context.Context, engagement, id string) error {
	_, err := c.Replicas.DeleteReplicaSnapshot(ctx, &firebreakv1.DeleteReplicaSnapshotRequest{Engagement: engagement, Id: id})
	return err
}

// DeleteBranch destroys its sandboxes and its replicas.
func (c *Client) DeleteBranch(ctx context.Context, engagement, name string) error {
	_, err := c.Replicas.DeleteBranch(ctx, &firebreakv1.DeleteBranchRequest{Engagement: engagement, Name: name})
	return err
}

package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// A replicaSet is the replicas of the branch that the flags name.
type replicaSet struct {
	*app
	engagement, branch string
}

var replicaPath = regexp.MustCompile(`(?s)^([A-Za-z0-9_][A-Za-z0-9_.-]*):(.*)$`)

func (a *app) replica() *cobra.Command {
	s := &replicaSet{app: a}
	all := a.call("list -e NAME", "List a branch's replicas, and what each is waiting for", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		reply, err := client.Replicas.ListReplicas(ctx, &firebreakv1.ListReplicasRequest{Engagement: s.engagement, Branch: s.branch})
		if err != nil {
			return err
		}
		if why := reply.GetInitialFailure(); why != "" {
			defer s.tell("there is no initial snapshot: %s", why)
		}
		return s.list(reply.GetReplicas())
	})
	cp := a.cp("REPLICA", replicaPath, s.find)
	cp.Example = "  firebreak replica cp -e shop-q1 rows.sql db.replica.test:/tmp"
	shell, forward := a.shell("REPLICA", s.find), a.forward("REPLICA", s.find)
	shell.Example, forward.Example = "  firebreak replica shell -e shop-q1 db.replica.test", "  firebreak replica forward -e shop-q1 web.replica.test 8080"
	cmd := group("replica", "Manage the copies of the target", all, s.wait(), s.logs(), a.exec("REPLICA", s.find), shell, forward, cp,
		s.snapshot(), s.snapshots(), s.deleteSnapshot(), s.reset())
	cmd.PersistentFlags().StringVar(&s.branch, "branch", "", "whose replicas (default main)")
	needEngagement(cmd, &s.engagement, "the engagement")
	return cmd
}

func canonicalName(arg string) string { return strings.ToLower(strings.TrimSuffix(arg, ".")) }

func (s *replicaSet) find(ctx context.Context, client *firebreak.Client, name string) (string, error) {
	r, err := client.GetReplica(ctx, s.engagement, s.branch, canonicalName(name))
	if err == nil && r.GetSandbox() == "" {
		return "", status.Errorf(codes.FailedPrecondition, "the replica %s has no VM: %s", r.GetName(), cmp.Or(r.GetStateReason(), "it is about to be placed"))
	}
	return r.GetSandbox(), err
}

// list also shows the end of each failed one's log.
func (s *replicaSet) list(replicas []*firebreakv1.Replica) error {
	err := list(s.app, every(replicas), "NAME STATE ADDRESS NODE TEMPLATE REASON", func(r *firebreakv1.Replica) []string {
		return []string{r.GetName(), word(r.GetState()), r.GetAddress(), cmp.Or(r.GetNode(), "-"), r.GetTemplate(), r.GetStateReason()}
	})
	for _, r := range replicas {
		if tail := strings.TrimRight(r.GetLogTail(), "\r\n"); tail != "" && !s.json {
			s.tell("the log of %s ends:\n  %s", r.GetName(), strings.ReplaceAll(strings.ReplaceAll(tail, "\r\n", "\n"), "\n", "\n  "))
		}
	}
	return err
}

// replicaTime is how long replicas are waited for, unless a flag says.
const replicaTime = 15 * time.Minute

func awaitReplicas(ctx context.Context, client *firebreak.Client, engagement, branch string, timeout time.Duration) ([]*firebreakv1.Replica, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	replicas, err := client.AwaitReplicas(ctx, engagement, branch)
	if status.Code(err) == codes.DeadlineExceeded {
		err = status.Errorf(codes.DeadlineExceeded, "the replicas were not ready within %s", timeout)
	}
	return replicas, err
}

func (s *replicaSet) wait() *cobra.Command {
	timeout := durationpb.New(replicaTime)
	cmd := s.call("wait -e NAME", "Wait until a branch's replicas are ready, or one has failed", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		replicas, err := awaitReplicas(ctx, client, s.engagement, s.branch, timeout.AsDuration())
		if replicas == nil {
			return err
		}
		return cmp.Or(s.list(replicas), err)
	})
	cmd.Flags().Var(durationFlag{&timeout}, "timeout", "when to give up (default 15m)")
	return cmd
}

func (s *replicaSet) logs() *cobra.Command {
	req := &firebreakv1.StreamReplicaLogRequest{}
	cmd := s.call("logs -e NAME REPLICA", "Print what a replica's command and seeds have written", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Engagement, req.Branch, req.Replica = s.engagement, s.branch, canonicalName(args[0])
		if s.json {
			lines := &logLines{app: s.app, replica: req.GetReplica()}
			return errors.Join(client.ReplicaLog(ctx, req, lines), lines.flush())
		}
		stdout, flush := guarded(os.Stdout)
		defer flush()
		return client.ReplicaLog(ctx, req, stdout)
	})
	cmd.Flags().BoolVarP(&req.Follow, "follow", "f", false, "go on printing, across resets and moves")
	return cmd
}

// logLines prints a log as an object a line. One that is very long is printed in parts.
type logLines struct {
	*app
	replica string
	count   int
	partial []byte
}

func (l *logLines) Write(data []byte) (int, error) {
	for line := range bytes.Lines(data) {
		if l.partial = append(l.partial, line...); line[len(line)-1] == '\n' || len(l.partial) >= chunk.Size {
			if err := l.flush(); err != nil {
				return 0, err
			}
		}
	}
	return len(data), nil
}

func (l *logLines) flush() error {
	if len(l.partial) == 0 {
		return nil
	}
	line := bytesMember("line", bytes.TrimSuffix(l.partial, []byte("\n")))
	l.count, l.partial = l.count+1, nil
	return l.result(object{{"id", l.count}, {"replica", l.replica}, line})
}

func (s *replicaSet) snapshot() *cobra.Command {
	req := &firebreakv1.SnapshotReplicasRequest{}
	cmd := s.call("snapshot -e NAME", "Save all of a branch's replicas at one moment, and print the snapshot's id", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		req.Engagement, req.Branch = s.engagement, s.branch
		reply, err := client.Replicas.SnapshotReplicas(ctx, req)
		if err != nil {
			return err
		}
		return s.result(reply.GetSnapshot(), reply.GetSnapshot().GetId())
	})
	cmd.Flags().StringVar(&req.Name, "name", "", "a name for it, unique in its engagement")
	cmd.Flags().StringVar(&req.RequestId, "request-id", "", "makes a retry return the same snapshot")
	return cmd
}

func (s *replicaSet) snapshots() *cobra.Command {
	return s.call("snapshots -e NAME", "List the snapshots of an engagement's replicas", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(s.app, client.ListReplicaSnapshots(ctx, s.engagement), "ID NAME BRANCH STATE SIZE CREATED", func(r *firebreakv1.ReplicaSnapshot) []string {
			return []string{r.GetId(), cmp.Or(r.GetName(), "-"), r.GetBranch(), word(r.GetState()), mebibytes(r.GetSize()), when(r.GetCreateTime())}
		})
	})
}

func (s *replicaSet) deleteSnapshot() *cobra.Command {
	return s.call("delete-snapshot -e NAME SNAPSHOT...", "Delete snapshots of replicas, by id or name", 1, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		return s.deleteEach(args, func(id string) error { return client.DeleteReplicaSnapshot(ctx, s.engagement, id) })
	})
}

func (s *replicaSet) reset() *cobra.Command {
	req := &firebreakv1.ResetReplicasRequest{}
	cmd := s.call("reset -e NAME [SNAPSHOT]", "Put all of a branch's replicas back as they were in a snapshot, or when first ready", 0, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Engagement, req.Branch, req.Snapshot = s.engagement, s.branch, strings.Join(args, "")
		reply, err := client.Replicas.ResetReplicas(ctx, req)
		if err != nil || !s.json {
			return err
		}
		return s.list(reply.GetReplicas())
	})
	cmd.Flags().BoolVar(&req.Cold, "cold", false, "boot the snapshot's disks, and start their commands again")
	cmd.Flags().BoolVar(&req.Fresh, "fresh", false, "start from their templates instead, seeds and all")
	cmd.Flags().StringVar(&req.RequestId, "request-id", "", "keeps a retry from resetting them twice")
	return cmd
}

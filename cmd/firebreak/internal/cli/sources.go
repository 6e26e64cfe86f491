package cli

import (
	"cmp"
	"context"
	"iter"
	"strings"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/contexts"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// flagSources complete a flag of any command.
var flagSources = map[string]source{
	"engagement": engagementNames, "sandbox": sandboxIDs, "snapshot": snapshotIDs, "template": templateNames, "branch": branchNames,
	"tenant": tenantNames, "node": nodeNames, "context": knownContexts,
	"role": words("platform", "admin", "operator", "auditor", "agent"), "placement": words("pack", "spread"),
	"driver": words("auto", machine.Firecracker, machine.QEMUOnKVM, machine.QEMUEmulated),
}

// argumentSources go by a command's first word, and by an argument's word in its usage line.
var argumentSources = map[string]source{
	"engagement NAME": engagementNames, "template NAME": templateNames, "tenant NAME": tenantNames, "node NAME": nodeNames,
	"context NAME": knownContexts, "branch BRANCH": branchNames, "snapshot ID": snapshotIDs, "snapshot ID|NAME": snapshotIDs,
	"sandbox ID": sandboxIDs, "sandbox ID|SNAPSHOT": sandboxIDs, "sandbox SNAPSHOT": snapshotIDs, "sandbox ID:PATH": guestPaths,
	"sandbox SIGNAL": words("HUP", "INT", "QUIT", "KILL", "TERM", "STOP", "CONT", "USR1", "USR2"),
	"sandbox COMMAND": listed((*firebreakv1.Command).GetId, func(ctx context.Context, c *firebreak.Client, t typing) iter.Seq2[*firebreakv1.Command, error] {
		return c.ListCommands(ctx, &firebreakv1.ListCommandsRequest{Sandbox: t.args[0]})
	}),
	"replica REPLICA": listed((*firebreakv1.Replica).GetName, func(ctx context.Context, c *firebreak.Client, t typing) iter.Seq2[*firebreakv1.Replica, error] {
		replicas, _ := c.ListReplicas(ctx, t.flag("engagement"), t.flag("branch"))
		return every(replicas)
	}),
	"replica SNAPSHOT": ofEngagement((*firebreakv1.ReplicaSnapshot).GetId, (*firebreak.Client).ListReplicaSnapshots),
	"grants ID":        ofEngagement((*firebreakv1.Grant).GetId, (*firebreak.Client).ListGrants),
	"callbacks HOST":   ofEngagement((*firebreakv1.CallbackName).GetHost, (*firebreak.Client).ListCallbackNames),
	"board TOPIC":      ofEngagement((*firebreakv1.BoardTopic).GetName, (*firebreak.Client).ListTopics),
	"secret NAME":      ofTenant((*firebreakv1.Secret).GetName, (*firebreak.Client).ListSecrets),
	"token ID":         ofTenant((*firebreakv1.Token).GetId, (*firebreak.Client).ListTokens),
	"network NAME":     ofTenant((*firebreakv1.Network).GetName, (*firebreak.Client).ListNetworks),
	"holds ID":         listed((*firebreakv1.Hold).GetId, pendingHolds),
}

var (
	engagementNames = ofTenant((*firebreakv1.Engagement).GetName, (*firebreak.Client).ListEngagements)
	templateNames   = ofTenant((*firebreakv1.Template).GetName, (*firebreak.Client).ListTemplates)
	tenantNames     = ofTenant((*firebreakv1.Tenant).GetName, (*firebreak.Client).ListTenants)
	nodeNames       = ofTenant((*firebreakv1.Node).GetName, (*firebreak.Client).ListNodes)
	branchNames     = ofEngagement((*firebreakv1.Branch).GetName, (*firebreak.Client).ListBranches)

	sandboxIDs = listed((*firebreakv1.Sandbox).GetId, func(ctx context.Context, c *firebreak.Client, t typing) iter.Seq2[*firebreakv1.Sandbox, error] {
		return c.ListSandboxes(ctx, &firebreakv1.ListSandboxesRequest{Engagement: t.flag("engagement")})
	})
	snapshotIDs = listed((*firebreakv1.Snapshot).GetId, func(ctx context.Context, c *firebreak.Client, t typing) iter.Seq2[*firebreakv1.Snapshot, error] {
		return c.ListSnapshots(ctx, &firebreakv1.ListSnapshotsRequest{Engagement: t.flag("engagement")})
	})
)

func words(all ...string) source {
	return func(_ context.Context, _ *app, _ typing, offer func(string) bool) {
		for _, word := range all {
			offer(word)
		}
	}
}

// listed asks the cluster.
func listed[T any](name func(T) string, list func(context.Context, *firebreak.Client, typing) iter.Seq2[T, error]) source {
	return func(ctx context.Context, a *app, t typing, offer func(string) bool) {
		client, err := a.connect()
		if err != nil {
			return
		}
		defer client.Close()
		for item, err := range list(ctx, client, t) {
			if err != nil || !offer(name(item)) {
				return
			}
		}
	}
}

func ofTenant[T any](name func(T) string, list func(*firebreak.Client, context.Context) iter.Seq2[T, error]) source {
	return listed(name, func(ctx context.Context, c *firebreak.Client, _ typing) iter.Seq2[T, error] { return list(c, ctx) })
}

func ofEngagement[T any](name func(T) string, list func(*firebreak.Client, context.Context, string) iter.Seq2[T, error]) source {
	return listed(name, func(ctx context.Context, c *firebreak.Client, t typing) iter.Seq2[T, error] {
		return list(c, ctx, t.flag("engagement"))
	})
}

// pendingHolds has every open engagement's, since an answer names none.
func pendingHolds(ctx context.Context, c *firebreak.Client, _ typing) iter.Seq2[*firebreakv1.Hold, error] {
	return func(yield func(*firebreakv1.Hold, error) bool) {
		for e, err := range c.ListEngagements(ctx) {
			if err != nil || e.GetState() == firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSED {
				continue
			}
			for hold, err := range c.ListHolds(ctx, &firebreakv1.ListHoldsRequest{Engagement: e.GetName()}) {
				if !yield(hold, err) {
					return
				}
			}
		}
	}
}

func knownContexts(ctx context.Context, a *app, t typing, offer func(string) bool) {
	if f, err := contexts.Load(contexts.Path()); err == nil {
		words(contextNames(f)...)(ctx, a, t, offer)
	}
}

// guestPaths completes ID:PATH, first the one and then the other.
func guestPaths(ctx context.Context, a *app, t typing, offer func(string) bool) {
	id, path, hasPath := strings.Cut(t.word, ":")
	if !hasPath {
		sandboxIDs(ctx, a, t, func(id string) bool { return offer(id + ":/") })
		return
	}
	dir := path[:strings.LastIndex(path, "/")+1]
	listed(func(e *firebreakv1.FileEntry) string {
		if e.GetType() == firebreakv1.FileType_FILE_TYPE_DIRECTORY {
			return id + ":" + dir + string(e.GetName()) + "/"
		}
		return id + ":" + dir + string(e.GetName())
	}, func(ctx context.Context, c *firebreak.Client, t typing) iter.Seq2[*firebreakv1.FileEntry, error] {
		return c.ListFiles(ctx, firebreak.Path{Sandbox: id, Path: cmp.Or(dir, "."), User: t.flag("user")})
	})(ctx, a, t, offer)
}

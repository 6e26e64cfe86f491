// Package state is the layout of etcd: which records there are, and under which keys. etcd holds
// desired and observed state, never events or blobs. A Store is safe for concurrent use.
package state

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	root      = "/firebreak/"
	formatKey = root + "format"
	format    = "1"

	// ReconcilerElection is the prefix under which schedulers elect the one that reconciles.
	ReconcilerElection = root + "election/reconciler"

	// callTimeout turns an unreachable etcd into an error, where its client would wait for ever.
	callTimeout = 15 * time.Second
	// largeBatch is how many records are read at once, if each can be a MiB, as an engagement can.
	largeBatch = 64
)

// A Store has one table for each kind of record; the comment beside each gives the parts of its key. All that a
// tenant owns has the tenant as the first part, but for claims and builds, which are looked up by their host.
type Store struct {
	Client *clientv3.Client
	cache  *cache

	Tenants     Table[*firebreakv1.Tenant]     // tenant
	Tokens      Table[*meshv1.TokenRecord]     // tenant, id
	Engagements Table[*firebreakv1.Engagement] // tenant, name
	Templates   Table[*firebreakv1.Template]   // tenant, name
	Sandboxes   Table[*firebreakv1.Sandbox]    // tenant, id
	Snapshots   Table[*meshv1.SnapshotRecord]  // tenant, id
	// SnapshotNames has an entry for each snapshot that a client keeps, under its id if it has no name.
	SnapshotNames Table[*meshv1.SnapshotRef]   // tenant, engagement, name
	Requests      Table[*meshv1.RequestRecord] // tenant, engagement, hash of the request id
	Exits         Table[*meshv1.ExitRecord]    // tenant, VM

	Images     Table[*meshv1.ImageRecord] // tenant, SHA-256
	ImageBakes Table[*meshv1.BakeRecord]  // tenant, SHA-256, compatibility, size
	// Builds has an entry, on its scheduler's lease, while a host builds a template with an engagement.
	Builds Table[*emptypb.Empty] // node, tenant, engagement, id

	Secrets      Table[*meshv1.SecretRecord]    // tenant, name
	Authorities  Table[*meshv1.AuthorityRecord] // tenant, engagement
	Ledgers      Table[*meshv1.Ledger]          // tenant, engagement
	Dockets      Table[*meshv1.Docket]          // tenant, engagement
	Holds        Table[*firebreakv1.Hold]       // tenant, engagement, id
	HoldContents Table[*meshv1.HoldContent]     // tenant, id

	Routes   Table[*meshv1.Route]        // tenant, engagement, branch, replica
	Branches Table[*meshv1.BranchRecord] // tenant, engagement, name
	Sets     Table[*meshv1.SetRecord]    // tenant, engagement, id

	Halts Table[*meshv1.HaltRecord] // tenant, engagement, sandbox, id; "*" stands for all
	// HaltChanges has one entry, which is written with each change to Halts.
	HaltChanges Table[*emptypb.Empty]

	Networks   Table[*firebreakv1.Network] // tenant, name
	Usage      Table[*meshv1.UsageRecord]  // tenant, engagement
	Allowances Table[*meshv1.Allowance]    // tenant, and "agents" for theirs
	Folders    Table[*meshv1.FolderRecord] // tenant, name; those of durable snapshots, in object storage
	// Proposals has the versions of engagements that wait for the platform.
	Proposals Table[*firebreakv1.Proposal] // tenant, engagement, id
	// Unsettled has an entry from a change of the platform's until every engagement that it is about has it.
	Unsettled Table[*emptypb.Empty] // tenant; "*" stands for all
	// Admissions has an entry that is written whenever a tenant is given more of what a quota or a cap counts.
	Admissions Table[*emptypb.Empty] // tenant
	// Weights has what engagements count for in etcd, in bytes. Under its name alone is the sum of a tenant's.
	Weights Table[*wrapperspb.Int64Value] // tenant, engagement
	// Purged has the names of the tenants that have been purged, which is all that is left of them.
	Purged Table[*emptypb.Empty] // tenant
	// Platform and Trust have one entry each.
	Platform Table[*firebreakv1.PlatformRules]
	Trust    Table[*meshv1.TrustRecord]

	Monitors  Table[*meshv1.MonitorRecord]  // address; or "secret-" and a database's id
	Listeners Table[*meshv1.ListenerRecord] // instance
	Proxies   Table[*meshv1.ProxyRecord]    // node

	Nodes   Table[*meshv1.NodeRecord]   // name
	Hosts   Table[*meshv1.HostRecord]   // name
	Members Table[*meshv1.MemberRecord] // role, instance
	Claims  Table[*meshv1.Claim]        // node, sandbox, VM
	Bakes   Table[*meshv1.BakeRecord]   // compatibility, size
}

// Open connects to etcd, and refuses data in a format that it does not know.
func Open(ctx context.Context, endpoints []string, creds *pki.Credentials, options ...grpc.DialOption) (*Store, error) {
	client, err := clientv3.New(clientv3.Config{
		Endpoints: endpoints, TLS: creds.Client(pki.Etcd), Logger: zap.NewNop(),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 5 * time.Second,
		DialOptions: append([]grpc.DialOption{
			grpc.WithNoProxy(), grpc.WithAuthority(pki.Etcd.ServerName()),
			// gRPC's own pauses grow to minutes, and a host that is back must be seen to be at once.
			grpc.WithConnectParams(grpc.ConnectParams{
				Backoff: backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second}, MinConnectTimeout: 4 * time.Second,
			}),
		}, options...),
	})
	if err != nil {
		return nil, fmt.Errorf("connecting to etcd: %w", err)
	}
	c := &cache{client: client, copies: map[string]*tableCopy{}, asked: make(chan struct{}, 1)}
	s := &Store{
		Client:        client,
		cache:         c,
		Tenants:       newTable[*firebreakv1.Tenant](c, "tenants", "tenant").cached(0),
		Tokens:        newTable[*meshv1.TokenRecord](c, "tokens", "token").cached(0),
		Engagements:   newTable[*firebreakv1.Engagement](c, "engagements", "engagement").cached(smallRecord),
		Templates:     newTable[*firebreakv1.Template](c, "templates", "template").cached(smallRecord),
		Sandboxes:     newTable[*firebreakv1.Sandbox](c, "sandboxes", "sandbox").cached(0),
		Requests:      newTable[*meshv1.RequestRecord](c, "requests", "request"),
		Exits:         newTable[*meshv1.ExitRecord](c, "exits", "exit"),
		Nodes:         newTable[*meshv1.NodeRecord](c, "nodes", "node").cached(0),
		Snapshots:     newTable[*meshv1.SnapshotRecord](c, "snapshots", "snapshot"),
		SnapshotNames: newTable[*meshv1.SnapshotRef](c, "snapshot-names", "snapshot"),
		Hosts:         newTable[*meshv1.HostRecord](c, "hosts", "host").cached(0),
		Members:       newTable[*meshv1.MemberRecord](c, "members", "member"),
		Claims:        newTable[*meshv1.Claim](c, "claims", "claim").cached(0),
		Secrets:       newTable[*meshv1.SecretRecord](c, "secrets", "secret"),
		Authorities:   newTable[*meshv1.AuthorityRecord](c, "authorities", "authority").cached(0),
		Ledgers:       newTable[*meshv1.Ledger](c, "ledgers", "ledger"),
		Dockets:       newTable[*meshv1.Docket](c, "dockets", "docket"),
		Holds:         newTable[*firebreakv1.Hold](c, "holds", "hold"),
		HoldContents:  newTable[*meshv1.HoldContent](c, "hold-contents", "hold"),
		Routes:        newTable[*meshv1.Route](c, "routes", "replica"),
		Branches:      newTable[*meshv1.BranchRecord](c, "branches", "branch"),
		Sets:          newTable[*meshv1.SetRecord](c, "sets", "snapshot"),
		Halts:         newTable[*meshv1.HaltRecord](c, "halts", "halt"),
		HaltChanges:   newTable[*emptypb.Empty](c, "halt-changes", "halt").cached(0),
		Networks:      newTable[*firebreakv1.Network](c, "networks", "network"),
		Usage:         newTable[*meshv1.UsageRecord](c, "usage", "usage"),
		Allowances:    newTable[*meshv1.Allowance](c, "allowances", "allowance"),
		Admissions:    newTable[*emptypb.Empty](c, "admissions", "admission").cached(0),
		Folders:       newTable[*meshv1.FolderRecord](c, "folders", "folder"),
		Proposals:     newTable[*firebreakv1.Proposal](c, "proposals", "proposal"),
		Unsettled:     newTable[*emptypb.Empty](c, "unsettled", "change"),
		Weights:       newTable[*wrapperspb.Int64Value](c, "weights", "weight"),
		Purged:        newTable[*emptypb.Empty](c, "purged", "tenant"),
		Platform:      newTable[*firebreakv1.PlatformRules](c, "platform", "record"),
		Trust:         newTable[*meshv1.TrustRecord](c, "trust", "record"),
		Monitors:      newTable[*meshv1.MonitorRecord](c, "monitors", "monitor"),
		Listeners:     newTable[*meshv1.ListenerRecord](c, "listeners", "listener"),
		Proxies:       newTable[*meshv1.ProxyRecord](c, "proxies", "proxy"),
		Images:        newTable[*meshv1.ImageRecord](c, "images", "image"),
		ImageBakes:    newTable[*meshv1.BakeRecord](c, "image-bakes", "bake"),
		Builds:        newTable[*emptypb.Empty](c, "builds", "build"),
		Bakes:         newTable[*meshv1.BakeRecord](c, "bakes", "bake"),
	}
	if err := s.checkFormat(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("etcd at %v: %w", endpoints, err), client.Close())
	}
	return s, nil
}

// RulesKey is that of the one entry in Platform.
var RulesKey = Key{"rules"}

// HaltChangesKey is that of the one entry in HaltChanges.
var HaltChangesKey = Key{"all"}

// ClaimKey is where a claim is stored.
func ClaimKey(c *meshv1.Claim) Key { return Key{c.GetNode(), c.GetSandbox(), c.GetVm()} }

// maxHolders is how many hosts the record of an image or a template lists.
const maxHolders = 8

// WithHolder returns such a list with a host first.
func WithHolder(nodes []string, node string) []string {
	nodes = slices.Insert(slices.DeleteFunc(slices.Clone(nodes), func(name string) bool { return name == node }), 0, node)
	return nodes[:min(len(nodes), maxHolders)]
}

func (s *Store) checkFormat(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	// An etcd that is out of space refuses any transaction that could write.
	if reply, err := s.Client.Get(ctx, formatKey); err != nil || (len(reply.Kvs) == 1 && string(reply.Kvs[0].Value) == format) {
		return err
	}
	reply, err := s.Client.Txn(ctx).If(absent(formatKey)).Then(clientv3.OpPut(formatKey, format)).Else(clientv3.OpGet(formatKey)).Commit()
	if err != nil || reply.Succeeded {
		return err
	}
	if found := string(reply.Responses[0].GetResponseRange().Kvs[0].Value); found != format {
		return fmt.Errorf("its state has format %q, and this version reads format %s; upgrade Firebreak", found, format)
	}
	return nil
}

// Close disconnects.
func (s *Store) Close() error { return s.Client.Close() }

func (c *cache) read(ctx context.Context, path string, options ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	bounded, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	for {
		// The client asks another member if this one has no leader.
		reply, err := c.client.Get(clientv3.WithRequireLeader(bounded), path, options...)
		if err == nil {
			c.see(reply.Header.Revision)
			return reply, nil
		}
		if !errors.Is(err, rpctypes.ErrAuthOldRevision) { // The roles changed meanwhile.
			return nil, unavailable(ctx, err)
		}
	}
}

// commit makes all of the changes if all of the conditions hold, and reports whether they did.
func (c *cache) commit(ctx context.Context, conditions []clientv3.Cmp, changes ...clientv3.Op) (bool, error) {
	bounded, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	for {
		// A member that is cut off from the others then refuses at once, having done nothing.
		reply, err := c.client.Txn(clientv3.WithRequireLeader(bounded)).If(conditions...).Then(changes...).Commit()
		if err == nil {
			c.see(reply.Header.Revision)
			return reply.Succeeded, nil
		}
		// gRPC refuses what is larger still before etcd sees it.
		if errors.Is(err, rpctypes.ErrRequestTooLarge) || status.Code(err) == codes.ResourceExhausted {
			return false, status.Error(codes.ResourceExhausted, "the records are larger than the 1.5 MiB that etcd takes at once")
		}
		if !errors.Is(err, rpctypes.ErrNoLeader) || !wait.Sleep(bounded, 20*time.Millisecond) {
			return false, unavailable(ctx, err)
		}
	}
}

func absent(key string) clientv3.Cmp { return clientv3.Compare(clientv3.CreateRevision(key), "=", 0) }

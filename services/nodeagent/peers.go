package nodeagent

import (
	"context"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// peers are the connections to other hosts, for snapshots.
type peers struct {
	self  string
	conns *rpc.Pool
}

func (p peers) list(hosts []*meshv1.Peer) (list []snapshot.Peer, err error) {
	for _, host := range hosts {
		next := snapshot.Peer{Name: host.GetName()}
		if host.GetName() != p.self {
			conn, err := p.conns.Get(host.GetName(), host.GetAddress())
			if err != nil {
				return nil, err
			}
			next.Client = meshv1.NewPeerServiceClient(conn)
		}
		list = append(list, next)
	}
	return list, nil
}

// named returns a source whose holders are those of the named hosts that are up.
func (p peers) named(ctx context.Context, store *state.Store, tenant string, ref *meshv1.SnapshotRef, names []string) (snapshot.Source, error) {
	from := &meshv1.Source{Tenant: tenant, Snapshot: ref}
	for _, name := range names {
		if node, err := store.Nodes.Get(ctx, state.Key{name}); err == nil {
			from.Holders = append(from.Holders, &meshv1.Peer{Name: name, Address: node.GetAddress()})
		}
	}
	return p.source(from)
}

func (p peers) source(from *meshv1.Source) (source snapshot.Source, err error) {
	source.Tenant, source.Ref, source.Folders = from.GetTenant(), from.GetSnapshot(), from.GetFolders()
	if source.Holders, err = p.list(from.GetHolders()); err == nil {
		source.Fellows, err = p.list(from.GetFellows())
	}
	return source, err
}

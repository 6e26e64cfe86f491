package nodeagent

import (
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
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

func (p peers) source(from *meshv1.Source) (source snapshot.Source, err error) {
	source.Ref = from.GetSnapshot()
	if source.Holders, err = p.list(from.GetHolders()); err == nil {
		source.Fellows, err = p.list(from.GetFellows())
	}
	return source, err
}

package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"math"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

const (
	maxLeases = 256
	// maxPublicLeases is lower, since all engagements share those ports.
	maxPublicLeases = 16
	defaultLease    = time.Hour
	longestLease    = 24 * time.Hour
	// cooling is how long after a lease a public port is kept from other engagements. The holder's
	// target may call again, and any engagement can list that target as a source.
	cooling    = 24 * time.Hour
	lowestPort = 1024
	// AlternateSMTP is the one port from lowestPort up that has a use already.
	AlternateSMTP = 2525
	// portsLock is held while a public port is chosen, since all tenants share those. It comes after a tenant's.
	portsLock = "ports"
)

// insidePorts are those that are picked for an engagement with no target outside. Each has them all.
var insidePorts = service.PortRange{First: 30000, Last: 30999}

func wantsLease(req *firebreakv1.CreateCallbackNameRequest) bool {
	return req.GetLease() || req.GetPort() != 0
}

func checkLease(req *firebreakv1.CreateCallbackNameRequest) error {
	switch port, length := req.GetPort(), req.GetLeaseTime().AsDuration(); {
	case port != 0 && (port < lowestPort || port > math.MaxUint16 || port == AlternateSMTP):
		return invalid("the port %d cannot be leased; use one from %d to %d other than %d", port, lowestPort, math.MaxUint16, AlternateSMTP)
	case req.GetLeaseTime() != nil && !wantsLease(req):
		return invalid("a lease's time needs a port to lease")
	case req.GetLeaseTime() != nil && (length < time.Second || length > longestLease):
		return invalid("a lease's time must be from 1s to %s, and is %s", longestLease, length)
	}
	return nil
}

// lease finds the port that a request asks for. It is the zero lease if that is none.
func (in *Inbox) lease(ctx context.Context, tx *sql.Tx, e *standing.Engagement, req *firebreakv1.CreateCallbackNameRequest) (*firebreakv1.PortLease, error) {
	lease := &firebreakv1.PortLease{}
	if !wantsLease(req) {
		return lease, nil
	}
	ports, asked := in.network.LeasePorts, uint16(req.GetPort())
	lease.Public = e.Record().GetStaging() != nil && ports.First != 0 && (asked == 0 || ports.Contains(asked))
	if asked != 0 {
		ports = service.PortRange{First: asked, Last: asked}
	} else if !lease.GetPublic() {
		ports = insidePorts
	}

	if lease.GetPublic() {
		if err := in.db.Lock(ctx, tx, portsLock); err != nil {
			return nil, err
		}
	}
	held, err := in.names(ctx, tx, "NULL FROM names WHERE port > 0 AND leased_until > ? AND (engagement = ? OR public = 1)", time.Now().UnixMilli(), shelf.Name(e.Key))
	if err != nil {
		return nil, err
	}
	taken, own, ownPublic := map[uint32]bool{AlternateSMTP: true}, 0, 0
	for _, name := range held {
		if name.Key == e.Key || lease.GetPublic() {
			taken[name.GetLease().GetPort()] = true
		}
		if name.Key == e.Key {
			if own++; name.GetLease().GetPublic() {
				ownPublic++
			}
		}
	}
	if own >= maxLeases {
		return nil, overQuota(maxLeases, "leased ports")
	}
	if lease.GetPublic() && ownPublic >= maxPublicLeases {
		return nil, overQuota(maxPublicLeases, "leased ports that face the network")
	}
	kept := map[uint32]bool{} // Its own, which are all that it may have once they are as many as its quota.
	if lease.GetPublic() {
		err = each(ctx, tx, func(row *sql.Rows) error {
			var port uint32
			var holder string
			err := row.Scan(&port, &holder)
			if holder == shelf.Name(e.Key) {
				kept[port] = true
			} else {
				taken[port] = true
			}
			return err
		}, "SELECT port, engagement FROM ports WHERE kept_until > ?", time.Now().UnixMilli())
		if err != nil {
			return nil, err
		}
	}
	for _, offset := range rand.Perm(int(ports.Last-ports.First) + 1) {
		if lease.Port = uint32(ports.First) + uint32(offset); !taken[lease.GetPort()] && (len(kept) < maxPublicLeases || kept[lease.GetPort()]) {
			lease.ExpireTime = timestamppb.New(time.Now().Add(cmp.Or(req.GetLeaseTime().AsDuration(), defaultLease)))
			if lease.GetPublic() {
				_, err = tx.ExecContext(ctx, "INSERT INTO ports VALUES (?1, ?2, ?3) ON CONFLICT (port) DO UPDATE SET engagement = ?2, kept_until = "+in.greatest()+"(ports.kept_until, ?3)",
					lease.GetPort(), shelf.Name(e.Key), lease.GetExpireTime().AsTime().Add(cooling).UnixMilli())
			}
			return lease, err
		}
	}
	if asked != 0 {
		return nil, status.Errorf(codes.AlreadyExists, "the port %d is leased already, or was lately", asked)
	}
	return nil, status.Error(codes.ResourceExhausted, "every port that can be leased is taken")
}

// Leased returns the name that has a port in an engagement, or the zero Name.
func (in *Inbox) Leased(ctx context.Context, key standing.Key, port uint16) (Name, error) {
	if port < lowestPort {
		return Name{}, nil
	}
	return in.one(ctx, in.db.Reader, "port = ? AND leased_until > ? AND "+in.db.Pick("+", "")+"engagement = ?", port, time.Now().UnixMilli(), shelf.Name(key))
}

// LeasedInPublic returns the name that has a port on the network that the listener faces, or the zero Name.
func (in *Inbox) LeasedInPublic(ctx context.Context, port uint16) (Name, error) {
	return in.one(ctx, in.db.Reader, "port = ? AND leased_until > ? AND public = 1", port, time.Now().UnixMilli())
}

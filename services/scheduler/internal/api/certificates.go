package api

import (
	"cmp"
	"context"
	"errors"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/token"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

const defaultJoinTTL = time.Hour

func (s *Server) CreateJoinToken(ctx context.Context, req *firebreakv1.CreateJoinTokenRequest) (*firebreakv1.CreateJoinTokenResponse, error) {
	pin, err := s.Fleet.Keys.Pin()
	if err != nil {
		return nil, err
	}
	ttl := cmp.Or(req.GetTtl().AsDuration(), defaultJoinTTL)
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	lease, err := s.Store.Client.Grant(ctx, int64(ttl.Seconds())+1)
	if err != nil {
		return nil, status.Errorf(codes.Unavailable, "etcd: %v", err)
	}
	t := token.New(token.DefaultTenant)
	record := &meshv1.TokenRecord{
		Token:        &firebreakv1.Token{Id: t.ID, Tenant: t.Tenant, Role: firebreakv1.Role_ROLE_JOIN, CreateTime: timestamppb.Now()},
		SecretSha256: t.Hash(), Node: req.GetName(), ExpireTime: timestamppb.New(time.Now().Add(ttl)),
	}
	reply := &firebreakv1.CreateJoinTokenResponse{Id: t.ID, Secret: t.Reveal() + "." + pin, ExpireTime: record.GetExpireTime()}
	return reply, s.Store.Tokens.Put(ctx, state.Key{t.Tenant, t.ID}, record, clientv3.WithLease(lease.ID))
}

func (s *Server) JoinNode(ctx context.Context, req *firebreakv1.JoinNodeRequest) (reply *firebreakv1.JoinNodeResponse, err error) {
	key := state.Key{token.DefaultTenant, auth.From(ctx).Token.GetId()}
	err = s.Store.Transact(ctx, func(tx *state.Tx) error {
		record, err := s.Store.Tokens.Read(tx, key)
		name := record.GetNode()
		switch {
		case state.IgnoreNotFound(err) != nil:
			return err
		case name == "" || time.Now().After(record.GetExpireTime().AsTime()):
			return status.Error(codes.FailedPrecondition, "this needs a join token that has not expired or been used; see `firebreak node token`")
		}
		// A second host under one name would destroy the first one's claims.
		if _, err := s.Store.Nodes.Read(tx, state.Key{name}); !state.IsNotFound(err) {
			return cmp.Or(err, status.Errorf(codes.AlreadyExists, "a host named %q is up", name))
		}
		host, hostErr := s.Store.Hosts.Read(tx, state.Key{name})
		claims, claimsErr := s.Store.Claims.ReadAll(tx, state.Key{name})
		if err := cmp.Or(state.IgnoreNotFound(hostErr), claimsErr); err != nil {
			return err
		}
		if len(claims) > 0 && !host.GetRemoved() {
			return status.Errorf(codes.AlreadyExists, "a host named %q has sandboxes; if this is that host or replaces it, run `firebreak node remove %[1]s` first", name)
		}
		ca, roots, err := s.Fleet.Keys.Signer(tx)
		if err != nil {
			return err
		}
		reply = &firebreakv1.JoinNodeResponse{Name: name, Roots: roots}
		if reply.NodeagentCertificate, err = s.sign(ca, req.GetNodeagentRequest(), pki.Identity{Role: pki.NodeAgent, Instance: name}, nil); err != nil {
			return err
		}
		if reply.ProxyCertificate, err = s.sign(ca, req.GetProxyRequest(), pki.Identity{Role: pki.Proxy, Instance: name}, nil); err != nil {
			return err
		}
		s.Store.Tokens.Erase(tx, key)
		s.Store.Hosts.Write(tx, state.Key{name}, &meshv1.HostRecord{Node: &meshv1.NodeRecord{Name: name}, Lost: host.GetLost()})
		return nil
	})
	return reply, err
}

func (s *Server) RenewCertificate(ctx context.Context, req *meshv1.RenewCertificateRequest) (*meshv1.RenewCertificateResponse, error) {
	id, err := rpc.Peer(ctx)
	if err != nil {
		return nil, err
	}
	old := rpc.PeerCertificate(ctx)
	if time.Now().After(old.NotAfter) { // Its connection may be older than that.
		return nil, status.Error(codes.Unauthenticated, "the certificate has expired")
	}
	if id.Role == pki.NodeAgent || id.Role == pki.Proxy {
		if host, err := s.Store.Hosts.Get(ctx, state.Key{id.Instance}); state.IsNotFound(err) || host.GetRemoved() {
			return nil, status.Errorf(codes.FailedPrecondition, "the host %q has been removed, and must join again", id.Instance)
		} else if err != nil {
			return nil, err
		}
	}
	reply := &meshv1.RenewCertificateResponse{}
	return reply, s.Store.Transact(ctx, func(tx *state.Tx) error {
		ca, _, err := s.Fleet.Keys.Signer(tx)
		if err == nil {
			reply.Certificate, err = s.sign(ca, req.GetRequest(), id, pki.HostsOf(old))
		}
		return err
	})
}

func (s *Server) sign(ca *pki.Authority, request []byte, id pki.Identity, hosts []string) ([]byte, error) {
	cert, err := ca.Sign(request, id, hosts, s.Fleet.Config.CertificateLifetime)
	if errors.Is(err, pki.ErrBadRequest) {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	return cert, err
}

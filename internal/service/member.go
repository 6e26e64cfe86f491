package service

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	renewTimeout     = 10 * time.Second
	announceInterval = 30 * time.Second
)

// keepRenewed renews the service's certificate half way through each one's life, and when another CA
// begins to sign, until ctx ends.
func (e Env) keepRenewed(ctx context.Context) {
	for failing := false; len(e.Config.Schedulers) > 0; {
		changed := e.Credentials.Changed()
		select {
		case <-ctx.Done():
			return
		case <-changed:
		// Timers do not count time asleep or steps of the clock, so look again often.
		case <-time.After(min(max(time.Until(e.Credentials.RenewalTime()), time.Second), time.Minute)):
		}
		if time.Now().Before(e.Credentials.RenewalTime()) {
			continue
		}
		err := e.Credentials.Renew(func(request []byte) ([]byte, error) { return e.askToSign(ctx, request) })
		if err != nil && !failing && ctx.Err() == nil {
			slog.Warn("cannot renew the service's certificate", "expires", e.Credentials.Expiry(), "error", err)
		}
		failing = err != nil
	}
}

// askToSign connects afresh, so that the certificate that it shows is the present one.
func (e Env) askToSign(ctx context.Context, request []byte) ([]byte, error) {
	var errs []error
	for _, address := range e.Config.Schedulers {
		conn, err := rpc.Dial(e.Credentials, pki.Scheduler, address)
		if err != nil {
			return nil, err
		}
		bounded, cancel := context.WithTimeout(ctx, renewTimeout)
		reply, err := meshv1.NewCertificateServiceClient(conn).RenewCertificate(bounded, &meshv1.RenewCertificateRequest{Request: request})
		cancel()
		if conn.Close(); err == nil {
			return reply.GetCertificate(), nil
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

// ownKey is that of the service's own records in etcd.
func (e Env) ownKey() state.Key {
	return state.Key{string(e.Credentials.Identity.Role), e.Credentials.Identity.Instance}
}

// announce tells every proxy this machine's addresses, so that no scope opens them.
func (e Env) announce(ctx context.Context, store *state.Store) error {
	addrs, err := net.InterfaceAddrs()
	if err != nil {
		return err
	}
	record := &meshv1.MemberRecord{}
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
			record.Addresses = append(record.Addresses, prefix.Addr().String())
		}
	}
	// Behind a NAT, others know it by an address that it does not have.
	for _, address := range []string{e.Config.NodeAgent.Advertise, e.Config.Proxy.Advertise, e.Config.Listener.Advertise} {
		if advertised, err := netip.ParseAddrPort(address); err == nil {
			record.Addresses = append(record.Addresses, advertised.Addr().String())
		}
	}
	key := e.ownKey()
	if old, err := store.Members.Get(ctx, key); err == nil && proto.Equal(old, record) {
		return nil
	}
	return store.Members.Put(ctx, key, record)
}

// keepAnnounced follows changes of address, and of the mesh's CAs, until ctx ends. It connects by itself,
// since the monitor and etcd's own members must start without etcd.
func (e Env) keepAnnounced(ctx context.Context) {
	if len(e.Config.Etcd) == 0 {
		return
	}
	store, err := state.Open(ctx, e.Config.Etcd, e.Credentials)
	for ; err != nil; store, err = state.Open(ctx, e.Config.Etcd, e.Credentials) {
		if !wait.Sleep(ctx, time.Second) {
			return
		}
	}
	defer store.Close()
	var following sync.WaitGroup
	defer following.Wait()
	if e.Credentials.Identity.Role != pki.Etcd { // Which has more to do before it may report.
		following.Go(func() { e.FollowTrust(ctx, store, nil) })
	}
	for pause := time.Duration(0); wait.Sleep(ctx, pause); {
		if pause = time.Second; e.announce(ctx, store) == nil {
			pause = announceInterval
		}
	}
}

// FollowTrust has the service trust the CAs that etcd lists, and reports what it goes by, until ctx ends.
// apply, if set, is called between the two.
func (e Env) FollowTrust(ctx context.Context, store *state.Store, apply func(context.Context) error) {
	changes := store.Trust.Changes(ctx, nil)
	for failing := false; ; {
		renewed, pause := e.Credentials.Changed(), announceInterval
		err := e.takeTrust(ctx, store, apply)
		if err != nil && !failing && status.Code(err) != codes.Unavailable && ctx.Err() == nil {
			slog.Warn("cannot follow the mesh's CAs", "error", err)
		}
		if failing = err != nil; failing {
			pause = time.Second
		}
		select {
		case <-ctx.Done():
			return
		case <-changes:
		case <-renewed:
		case <-time.After(pause):
		}
	}
}

func (e Env) takeTrust(ctx context.Context, store *state.Store, apply func(context.Context) error) error {
	trust, err := store.Trust.Get(ctx, state.Only)
	if err == nil {
		err = e.Credentials.Trust(trust.GetRoots(), trust.GetSigner())
	}
	if err = state.IgnoreNotFound(err); err == nil && apply != nil {
		err = apply(ctx)
	}
	if err != nil {
		return err
	}
	key := e.ownKey()
	report := &meshv1.TrustReport{Roots: e.Credentials.Roots(), Issuer: e.Credentials.Issuer(), Renews: len(e.Config.Schedulers) > 0}
	if old, err := store.TrustReports().Get(ctx, key); err == nil && proto.Equal(old, report) {
		return nil
	}
	return store.TrustReports().Put(ctx, key, report)
}

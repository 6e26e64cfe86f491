package service

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"time"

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

// keepRenewed renews the service's certificate half way through each one's life, until ctx ends.
func (e Env) keepRenewed(ctx context.Context) {
	for failing := false; len(e.Config.Schedulers) > 0; {
		// Timers do not count time asleep or steps of the clock, so look again often.
		if !wait.Sleep(ctx, min(max(time.Until(e.Credentials.RenewalTime()), time.Second), time.Minute)) {
			return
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
	key := state.Key{string(e.Credentials.Identity.Role), e.Credentials.Identity.Instance}
	if old, err := store.Members.Get(ctx, key); err == nil && proto.Equal(old, record) {
		return nil
	}
	return store.Members.Put(ctx, key, record)
}

// keepAnnounced follows changes of address until ctx ends. It connects by itself, since the monitor
// and etcd's own members have no other use for etcd, and must start without it.
func (e Env) keepAnnounced(ctx context.Context) {
	for pause := time.Duration(0); len(e.Config.Etcd) > 0 && wait.Sleep(ctx, pause); {
		pause = time.Second
		if store, err := state.Open(ctx, e.Config.Etcd, e.Credentials); err == nil {
			if e.announce(ctx, store) == nil {
				pause = announceInterval
			}
			store.Close()
		}
	}
}

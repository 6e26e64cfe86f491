package service

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const announceInterval = 30 * time.Second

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

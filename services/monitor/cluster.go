package monitor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	leaseSeconds = 10
	// admitPatience is how long a monitor whose database has been admitted before waits for etcd. It must take evidence while that is away.
	admitPatience = 3 * time.Second
	etcdTimeout   = 5 * time.Second
	quotaInterval = 5 * time.Second
)

var errStranger = errors.New("monitors must share one PostgreSQL database, or logs would be split between them")

// addressOf is where other monitors reach a listener. For one on every address, that is the one that leads to etcd.
func addressOf(ctx context.Context, listener net.Addr, etcd string) string {
	own, err := netip.ParseAddrPort(listener.String())
	if err != nil || !own.Addr().IsUnspecified() {
		return listener.String()
	}
	conn, err := new(net.Dialer).DialContext(ctx, "udp", strings.TrimPrefix(etcd, "https://")) // This sends nothing.
	if err != nil {
		return ""
	}
	defer conn.Close()
	host, _, _ := net.SplitHostPort(conn.LocalAddr().String())
	return net.JoinHostPort(host, fmt.Sprint(own.Port()))
}

// storageID differs for a copy of a SQLite file too.
func (s *server) storageID() string {
	if s.store.Shared() {
		return s.store.ID()
	}
	return s.store.ID() + " at " + s.env.Credentials.Identity.Instance
}

// awaitAdmission returns once etcd has said that no other monitor has another database, or has been given long enough.
func (s *server) awaitAdmission(ctx context.Context, admitted <-chan struct{}) error {
	before, err := s.store.Admitted(ctx)
	if err != nil {
		return err
	}
	var enough <-chan time.Time
	if before {
		enough = time.After(admitPatience)
	}
	select {
	case <-admitted:
	case <-enough:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return nil
}

// attend keeps the monitor's record in etcd and its quotas from there, until ctx ends. It fails only with errStranger.
func (s *server) attend(ctx context.Context, address string, secret []byte, admitted chan<- struct{}) error {
	admit := sync.OnceFunc(func() { close(admitted) })
	for failing := false; ; {
		etcd, err := state.Open(ctx, s.env.Config.Etcd, s.env.Credentials)
		if err == nil {
			err = s.attendOnce(ctx, etcd, address, secret, func() {
				failing = false
				admit()
			})
			etcd.Close()
		}
		switch {
		case errors.Is(err, errStranger):
			return err
		case !wait.Sleep(ctx, time.Second):
			return nil
		case !failing:
			slog.Warn("the monitor is not listed in etcd, and goes by the quotas that it last read", "error", err)
		}
		failing = true
	}
}

func (s *server) attendOnce(ctx context.Context, etcd *state.Store, address string, secret []byte, admit func()) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	changed := etcd.Tenants.Changes(ctx, nil)
	if err := s.copyQuotas(ctx, etcd); err != nil {
		return err
	}
	granting, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	lease, err := etcd.Client.Grant(granting, leaseSeconds)
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		_, _ = etcd.Client.Revoke(ctx, lease.ID) // Or else it runs out.
	}()
	renewed, err := etcd.Client.KeepAlive(ctx, lease.ID)
	if err == nil {
		err = etcd.Transact(ctx, func(tx *state.Tx) error { return s.enlist(tx, etcd, address, secret, lease.ID) })
	}
	if err == nil {
		err = s.store.Admit(ctx)
	}
	if err != nil {
		return err
	}
	admit()
	for tick := time.Tick(quotaInterval); ; {
		select {
		case _, open := <-renewed:
			if !open {
				return errors.New("its lease has ended")
			}
			continue
		case <-changed:
		case <-tick:
		}
		if err := s.copyQuotas(ctx, etcd); err != nil && ctx.Err() == nil && s.store.Err() == nil {
			slog.Warn("cannot read the tenants' evidence quotas", "error", err)
		}
	}
}

func (s *server) enlist(tx *state.Tx, etcd *state.Store, address string, secret []byte, lease clientv3.LeaseID) error {
	records, err := etcd.Monitors.ReadAll(tx, nil)
	if err != nil {
		return err
	}
	published := !s.store.Shared()
	for _, other := range records {
		if other.GetAddress() != "" && other.GetAddress() != address && other.GetStorage() != s.storageID() {
			return fmt.Errorf("the monitor at %s has another database: %w", other.GetAddress(), errStranger)
		}
		published = published || bytes.Equal(other.GetSecret(), secret)
	}
	if !published { // etcd has been lost, or restored.
		etcd.Monitors.Write(tx, s.secretKey(), &meshv1.MonitorRecord{Secret: secret})
	}
	etcd.Monitors.Write(tx, state.Key{address}, &meshv1.MonitorRecord{Address: address, Storage: s.storageID()}, clientv3.WithLease(lease))
	return nil
}

func (s *server) copyQuotas(ctx context.Context, etcd *state.Store) error {
	tenants, err := etcd.Tenants.All(ctx, nil)
	if err != nil {
		return err
	}
	quotas := map[string]int64{}
	for _, tenant := range tenants {
		quotas[tenant.GetName()] = int64(tenant.GetQuota().GetEvidenceMib()) << 20
	}
	return s.store.SetQuotas(ctx, quotas)
}

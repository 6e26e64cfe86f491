package service

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// requireBasics starts the checks that follow from a service's role. Call disconnect once they have ended.
//
// A scheduler does not need the monitor: without one it must still take halts.
func (e Env) requireBasics() (disconnect func()) {
	role := e.Credentials.Identity.Role
	e.Require("certificate", e.checkCertificate)
	e.Require("disk", e.checkDisk)

	var store *state.Store
	if role == pki.Etcd {
		e.Require("etcd", func(context.Context) error { return metrics.EtcdHasLeader() })
	} else if len(e.Config.Etcd) > 0 {
		e.Require("etcd", func(ctx context.Context) (err error) {
			if store == nil {
				if store, err = state.Open(ctx, e.Config.Etcd, e.Credentials); err != nil {
					return err
				}
			}
			_, err = store.Members.Revision(ctx, e.ownKey()) // It takes a quorum.
			return err
		})
	}

	monitors, proxies := rpc.NewPool(e.Credentials, pki.Monitor), rpc.NewPool(e.Credentials, pki.Proxy)
	if role == pki.Proxy || role == pki.NodeAgent || role == pki.Listener {
		e.Require("monitor", anyReady(monitors, strings.Split(e.Config.Monitor, ",")))
	}
	if role == pki.NodeAgent {
		e.Require("proxy", anyReady(proxies, []string{e.Config.NodeAgent.Proxy}))
	}
	return func() {
		monitors.Close()
		if proxies.Close(); store != nil {
			store.Close()
		}
	}
}

// anyReady asks all at once, so that one which is silent does not use up the time.
func anyReady(pool *rpc.Pool, addresses []string) func(context.Context) error {
	return func(ctx context.Context) error {
		answers := make(chan error, len(addresses))
		for _, address := range addresses {
			address = strings.TrimSpace(address)
			conn, err := pool.Get(address, address)
			if err != nil {
				return err
			}
			go func() { answers <- rpc.Ready(ctx, conn) }()
		}
		var errs []error
		for range addresses {
			if errs = append(errs, <-answers); errs[len(errs)-1] == nil {
				return nil
			}
		}
		return errors.Join(errs...)
	}
}

func (e Env) checkCertificate(context.Context) error {
	expiry := e.Credentials.Expiry()
	if metrics.CertificateExpiry.Set(float64(expiry.Unix())); len(e.Config.Schedulers) > 0 {
		metrics.CertificateRenewal.Set(float64(e.Credentials.RenewalTime().Unix()))
	}
	if time.Now().After(expiry) {
		return fmt.Errorf("it expired at %s", expiry.Format(time.RFC3339))
	}
	return nil
}

// checkDisk asks for room for one more engagement's evidence.
func (e Env) checkDisk(context.Context) error {
	var fs unix.Statfs_t
	if err := unix.Statfs(".", &fs); err != nil {
		return err
	}
	free := fs.Bavail * uint64(fs.Bsize)
	metrics.DiskFree.Set(float64(free))
	metrics.DiskSize.Set(float64(fs.Blocks * uint64(fs.Bsize)))
	if free>>20 < uint64(e.Config.SpoolMiB) {
		return fmt.Errorf("%s has %d MiB free, which is less than spool_mib", e.Config.Dir, free>>20)
	}
	return nil
}

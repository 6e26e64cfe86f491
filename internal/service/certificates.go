package service

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

const renewTimeout = 10 * time.Second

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

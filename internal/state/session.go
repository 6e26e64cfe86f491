package state

import (
	"context"
	"time"

	"go.etcd.io/etcd/client/v3/concurrency"
)

// Session takes a lease, and keeps it until end is called. Its context ends if the lease is lost.
func (s *Store) Session(ctx context.Context, seconds int) (session *concurrency.Session, end func(), err error) {
	bounded, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	lease, err := s.Client.Grant(bounded, int64(seconds))
	if err == nil {
		session, err = concurrency.NewSession(s.Client, concurrency.WithLease(lease.ID), concurrency.WithContext(ctx))
	}
	if err != nil {
		return nil, nil, unavailable(ctx, err)
	}
	return session, func() {
		session.Orphan()
		patience := callTimeout
		if ctx.Err() != nil {
			patience = time.Second
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
		defer cancel()
		_, _ = s.Client.Revoke(ctx, lease.ID) // Or else it runs out.
	}, nil
}

// Exclusively calls do once nobody else in the cluster is in a call with that name.
func (s *Store) Exclusively(ctx context.Context, name string, do func(context.Context) error) error {
	session, end, err := s.Session(ctx, lockSeconds)
	if err != nil {
		return err
	}
	defer end()
	if err := concurrency.NewMutex(session, root+locks+"/"+name).Lock(session.Ctx()); err != nil {
		return unavailable(ctx, err)
	}
	return do(session.Ctx())
}

package keys

import (
	"cmp"
	"context"
	"crypto/hpke"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/seal"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// Each scheduler says in etcd which keys it has, beside a public key whose private half is only in its memory. Any
// other that has a key which it lacks sends it that, under HPKE. So neither etcd's records nor any older key give a new one away.

const (
	keeperLeaseSeconds = 15
	keepInterval       = 5 * time.Second
	// catchUpTimeout is how long a scheduler that starts waits to be sent the keys that it has missed.
	catchUpTimeout = 15 * time.Second
)

var kem = hpke.MLKEM768X25519()

func parcelInfo(name string) []byte { return []byte("firebreak key " + name) }

// Keep trades keys with the other schedulers until stop is called. It returns once this one has those that are
// in use, or has waited for them for a while.
func (s *Store) Keep(ctx context.Context) (stop func(), err error) {
	// An etcd that is out of space refuses this, and a scheduler must start all the same, to halt things.
	if err := s.State.MarkSecrets(ctx); err != nil {
		slog.Warn("proxies will not notice the deletion of a secret that an earlier version stored", "error", err)
	}
	ctx, cancel := context.WithCancel(ctx)
	var keeping sync.WaitGroup
	keeping.Go(func() {
		for failing := false; ctx.Err() == nil; wait.Sleep(ctx, time.Second) {
			err := s.keep(ctx, func() { failing = false })
			if !failing && ctx.Err() == nil {
				slog.Warn("not trading keys with other schedulers", "error", err)
			}
			failing = true
		}
	})
	stop = func() {
		cancel()
		keeping.Wait()
	}
	for began := time.Now(); ; wait.Sleep(ctx, 50*time.Millisecond) {
		w, err := s.wanted(ctx)
		if err != nil {
			stop()
			return nil, err
		}
		if !s.isBehind(w) {
			return stop, nil
		}
		if time.Since(began) > catchUpTimeout {
			slog.Warn(status.Convert(errBehind).Message())
			return stop, nil
		}
	}
}

func (s *Store) keep(ctx context.Context, working func()) error {
	session, end, err := s.State.Session(ctx, keeperLeaseSeconds)
	if err != nil {
		return err
	}
	defer end()
	ctx, cancel := context.WithCancel(session.Ctx())
	defer cancel()
	keepers, sealing, trust := s.State.Keepers().Changes(ctx, nil), s.State.Sealing().Changes(ctx, nil), s.State.Trust.Changes(ctx, nil)
	for first := true; ; first = false {
		if err := s.trade(ctx, session.Lease(), first); err != nil {
			return err
		}
		working()
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-keepers:
		case <-sealing:
		case <-trust:
		case <-time.After(keepInterval):
		}
	}
}

// wants are the keys that schedulers should have. Each record is nil before its first rotation.
type wants struct {
	sealing *meshv1.SealingRecord
	trust   *meshv1.TrustRecord
}

func (s *Store) wanted(ctx context.Context) (wants, error) {
	sealing, sealingErr := s.State.Sealing().Get(ctx, state.Only)
	trust, trustErr := s.State.Trust.Get(ctx, state.Only)
	return wants{sealing, trust}, cmp.Or(state.IgnoreNotFound(sealingErr), state.IgnoreNotFound(trustErr))
}

func (w wants) sealingKeys() []string {
	return slices.DeleteFunc([]string{w.sealing.GetPrevious(), w.sealing.GetPresent(), w.sealing.GetNext()}, func(id string) bool { return id == "" })
}

func (w wants) authorities() (fingerprints []string) {
	for _, root := range w.trust.GetRoots() {
		fingerprints = append(fingerprints, pki.Fingerprint(root))
	}
	return fingerprints
}

// lackedBy leaves the CAs out for a scheduler that was given none.
func (w wants) lackedBy(k *meshv1.KeeperRecord) []string {
	names := w.sealingKeys()
	if len(k.GetAuthorities()) > 0 {
		names = append(names, w.authorities()...)
	}
	return slices.DeleteFunc(names, func(name string) bool {
		return slices.Contains(k.GetSealingKeys(), name) || slices.Contains(k.GetAuthorities(), name)
	})
}

// isBehind reports whether this scheduler lacks a key that is in use already.
func (s *Store) isBehind(w wants) bool {
	return slices.ContainsFunc(w.lackedBy(s.describe()), func(name string) bool {
		return name == w.sealing.GetPresent() || name == w.sealing.GetPrevious() || name == w.trust.GetSigner()
	})
}

func (s *Store) describe() *meshv1.KeeperRecord {
	record := &meshv1.KeeperRecord{Name: s.creds.Identity.Instance, PublicKey: s.inbox.PublicKey().Bytes()}
	for _, key := range s.Ring() {
		record.SealingKeys = append(record.SealingKeys, key.ID())
	}
	for _, ca := range s.held() {
		if ca != nil {
			record.Authorities = append(record.Authorities, ca.Fingerprint())
		}
	}
	return record
}

// trade takes the keys that have been sent, drops those that are retired, and sends others what they lack.
func (s *Store) trade(ctx context.Context, lease clientv3.LeaseID, newLease bool) error {
	s.turning.Lock()
	defer s.turning.Unlock()
	keepers := s.State.Keepers()
	own, ownErr := keepers.Get(ctx, state.Key{s.id})
	w, err := s.wanted(ctx)
	if err := cmp.Or(state.IgnoreNotFound(ownErr), err); err != nil {
		return err
	}
	var untaken map[string][]byte // These stay, so that they are not sent again and again.
	for _, name := range w.lackedBy(s.describe()) {
		if parcel := own.GetParcels()[name]; parcel != nil {
			if err := s.receive(w, name, parcel); err != nil {
				slog.Warn("cannot take a key from another scheduler", "key", name, "error", err)
				untaken = own.GetParcels()
			}
		}
	}
	if err := errors.Join(s.dropSealingKeys(w), s.dropAuthorities(w)); err != nil {
		return err
	}
	now := s.describe()
	if now.Parcels = untaken; newLease || !proto.Equal(own, now) {
		if err := keepers.Put(ctx, state.Key{s.id}, now, clientv3.WithLease(lease)); err != nil {
			return err
		}
	}
	for entry, err := range keepers.List(ctx, nil, "") {
		if err == nil && len(w.lackedBy(entry.Record)) > 0 {
			err = s.send(ctx, w, state.Key{entry.Name})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) send(ctx context.Context, w wants, to state.Key) error {
	return s.State.Transact(ctx, func(tx *state.Tx) error {
		other, err := s.State.Keepers().Read(tx, to)
		if err != nil {
			return state.IgnoreNotFound(err)
		}
		public, err := kem.NewPublicKey(other.GetPublicKey())
		if err != nil {
			return err
		}
		parcels := map[string][]byte{}
		for _, name := range w.lackedBy(other) {
			if secret := s.reveal(name); secret != nil && other.GetParcels()[name] == nil {
				if parcels[name], err = hpke.Seal(public, hpke.HKDFSHA256(), hpke.AES256GCM(), parcelInfo(name), secret); err != nil {
					return err
				}
			}
		}
		if len(parcels) > 0 {
			proto.Merge(other, &meshv1.KeeperRecord{Parcels: parcels})
			s.State.Keepers().Write(tx, to, other, clientv3.WithIgnoreLease())
		}
		return nil
	})
}

func (s *Store) reveal(name string) []byte {
	if key := s.Ring().Find(name); key != nil {
		return key.Reveal()
	}
	if ca := s.authority(name); ca != nil {
		return ca.Reveal()
	}
	return nil
}

func (s *Store) receive(w wants, name string, parcel []byte) error {
	secret, err := hpke.Open(s.inbox, hpke.HKDFSHA256(), hpke.AES256GCM(), parcelInfo(name), parcel)
	if err != nil {
		return err
	}
	if key, err := seal.Parse(secret); err == nil && key.ID() == name {
		return s.setRing(append(slices.Clone(s.Ring()), key))
	}
	if ca, err := pki.ParseAuthority(secret); err == nil && ca.Fingerprint() == name {
		return s.addAuthority(ca, w.authorities())
	}
	return errors.New("it is not the key that it is said to be")
}

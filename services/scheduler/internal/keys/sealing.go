package keys

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/seal"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// handOverTimeout outlasts the lease of a scheduler that has died.
const handOverTimeout = 4 * keeperLeaseSeconds * time.Second

func (s *Store) setRing(ring seal.Ring) error {
	if err := ring.Save(s.creds.Dir()); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.Key = ring
	return nil
}

func isRotating(r *meshv1.SealingRecord) bool { return r.GetNext() != "" || r.GetPrevious() != "" }

// dropSealingKeys keeps the present one alone, once nothing is sealed with any other.
func (s *Store) dropSealingKeys(w wants) error {
	ring := s.Ring()
	if present := ring.Find(w.sealing.GetPresent()); present != nil && !isRotating(w.sealing) && len(ring) > 1 {
		return s.setRing(seal.Ring{present})
	}
	return nil
}

// SealingStatus says which key seals, and whom a rotation waits for.
func (s *Store) SealingStatus(ctx context.Context) (about *firebreakv1.SealingStatus, err error) {
	err = s.State.Transact(ctx, func(tx *state.Tx) error {
		record, err := s.sealing(tx)
		keepers, keepersErr := s.State.Keepers().All(ctx, nil)
		about = &firebreakv1.SealingStatus{KeyId: record.GetPresent(), Rotating: isRotating(record), RotateTime: record.GetRotateTime()}
		for _, k := range keepers {
			who := pki.Identity{Role: pki.Scheduler, Instance: k.GetName()}.String()
			if len(wants{sealing: record}.lackedBy(k)) > 0 {
				about.Waiting = append(about.Waiting, &firebreakv1.Laggard{Id: who, Reason: "it lacks a sealing key"})
			} else if !isRotating(record) && record.GetRotateTime() != nil && len(k.GetSealingKeys()) > 1 {
				about.Waiting = append(about.Waiting, &firebreakv1.Laggard{Id: who, Reason: "it still has an old sealing key"})
			}
		}
		return cmp.Or(err, keepersErr)
	})
	return about, err
}

// RotateSealingKey seals everything with a new key, which it returns. If a rotation is under way, it finishes
// that one. Each step is recorded in etcd, so any scheduler can go on from any of them.
func (s *Store) RotateSealingKey(ctx context.Context) (key *seal.Key, resealed uint64, err error) {
	id, err := s.beginSealing(ctx)
	if err != nil {
		return nil, 0, err
	}
	fault.Point("sealing.made")
	if err := s.awaitSchedulers(ctx); err != nil {
		return nil, 0, err
	}
	if key = s.Ring().Find(id); key == nil {
		return nil, 0, errBehind
	}
	err = s.changeSealing(ctx, func(r *meshv1.SealingRecord) {
		if r.GetNext() == id {
			r.Previous, r.Present, r.Next = r.GetPresent(), id, ""
		}
	}, id)
	if err != nil {
		return nil, 0, err
	}
	fault.Point("sealing.switched")
	if resealed, err = s.resealAll(ctx); err != nil {
		return nil, 0, err
	}
	err = s.changeSealing(ctx, func(r *meshv1.SealingRecord) { r.Previous, r.RotateTime = "", timestamppb.Now() }, id)
	if err == nil {
		err = s.awaitSchedulers(ctx)
	}
	return key, resealed, err
}

// beginSealing returns the id of the key to rotate to. That is a new one, unless there is one already that
// is in use, or that a scheduler which is up has.
func (s *Store) beginSealing(ctx context.Context) (id string, err error) {
	s.turning.Lock()
	defer s.turning.Unlock()
	err = s.State.Transact(ctx, func(tx *state.Tx) error {
		record, err := s.sealing(tx)
		keepers, keepersErr := s.State.Keepers().All(ctx, nil)
		has := func(id string) func(*meshv1.KeeperRecord) bool {
			return func(k *meshv1.KeeperRecord) bool { return slices.Contains(k.GetSealingKeys(), id) }
		}
		keepers = append(keepers, s.describe())
		switch err := cmp.Or(err, keepersErr); {
		case err != nil:
			return err
		case record.GetPrevious() != "":
			id = record.GetPresent()
			return nil
		case slices.ContainsFunc(keepers, has(record.GetNext())):
			id = record.GetNext()
			return nil
		case s.Ring().Find(record.GetPresent()) == nil:
			return errBehind
		}
		key, err := seal.New()
		if err == nil {
			err = s.setRing(append(slices.Clone(s.Ring()), key))
		}
		if err != nil {
			return err
		}
		id, record.Next = key.ID(), key.ID()
		s.State.Sealing().Write(tx, state.Only, record)
		return nil
	})
	return id, err
}

// changeSealing updates the sealing record, and fails unless the key with this id is then the present one.
func (s *Store) changeSealing(ctx context.Context, change func(*meshv1.SealingRecord), id string) error {
	_, err := s.State.Sealing().Update(ctx, state.Only, func(r *meshv1.SealingRecord) error {
		if change(r); r.GetPresent() != id {
			return status.Error(codes.Aborted, "another rotation of the sealing key has overtaken this one; see `firebreak cluster keys`")
		}
		return nil
	})
	return err
}

func (s *Store) awaitSchedulers(ctx context.Context) error {
	for began := time.Now(); ; wait.Sleep(ctx, 50*time.Millisecond) {
		about, err := s.SealingStatus(ctx)
		if err != nil || len(about.GetWaiting()) == 0 {
			return err
		}
		if first := about.GetWaiting()[0]; time.Since(began) > handOverTimeout {
			return status.Errorf(codes.FailedPrecondition, "%s is up, but %s; see its log, or stop it, and try again", first.GetId(), first.GetReason())
		}
	}
}

func (s *Store) resealAll(ctx context.Context) (uint64, error) {
	secrets, err := resealTable(ctx, s, s.State.Secrets)
	if err != nil {
		return 0, err
	}
	fault.Point("sealing.halfway")
	authorities, err := resealTable(ctx, s, s.State.Authorities)
	return secrets + authorities, err
}

func resealTable[T proto.Message](ctx context.Context, s *Store, table state.Table[T]) (uint64, error) {
	names, err := table.Names(ctx, nil)
	if err != nil {
		return 0, err
	}
	var count atomic.Uint64
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8)
	for name := range names {
		group.Go(func() error {
			key := state.Key(strings.Split(name, "/"))
			err := s.State.Transact(ctx, func(tx *state.Tx) error {
				sealer, sealerErr := s.sealer(tx)
				record, err := table.Read(tx, key)
				if err := cmp.Or(sealerErr, err); err != nil {
					return err
				}
				if err := reseal(key, record, s.Ring(), sealer); err != nil {
					return status.Errorf(codes.FailedPrecondition, "%v; set or delete that secret, or close that engagement, and try again", err)
				}
				table.Rewrite(tx, key, record)
				return nil
			})
			if err == nil {
				count.Add(1)
			}
			return state.IgnoreNotFound(err)
		})
	}
	err = group.Wait()
	return count.Load(), err
}

// reseal changes a record of any table. It knows every field that is sealed.
func reseal(key state.Key, record proto.Message, from seal.Ring, to *seal.Key) error {
	again := func(kind string, sealed *[]byte) error {
		value, err := from.Open(placeOf(kind, key), *sealed)
		if err == nil {
			*sealed = to.Seal(placeOf(kind, key), value)
		}
		return err
	}
	switch r := record.(type) {
	case *meshv1.AuthorityRecord:
		return again("CA", &r.SealedKey)
	case *meshv1.SecretRecord:
		for i := range r.GetSealed() {
			if err := again("secret", &r.Sealed[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

// Steadily calls do while no other call of it runs on any scheduler. Rotations of the sealing key and restores go through it.
func (s *Store) Steadily(ctx context.Context, do func(context.Context) error) error {
	return s.State.Exclusively(ctx, "sealing", do)
}

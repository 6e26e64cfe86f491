package keys

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/firebreak-dev/firebreak/internal/seal"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// Moment returns a revision of etcd, and the keys that open all that was sealed at it.
func (s *Store) Moment(ctx context.Context) (revision int64, secrets [][]byte, err error) {
	s.turning.Lock() // So that none is dropped meanwhile.
	defer s.turning.Unlock()
	if revision, err = s.State.Now(ctx); err != nil {
		return 0, nil, err
	}
	w, err := s.wanted(ctx)
	if err == nil && s.isBehind(wants{sealing: w.sealing}) {
		err = errBehind
	}
	for _, key := range s.Ring() {
		secrets = append(secrets, key.Reveal())
	}
	return revision, secrets, err
}

// An Adopter seals with this cluster's key what another cluster sealed.
type Adopter struct {
	from seal.Ring
	to   *seal.Key
}

// Adopter takes that cluster's keys. Use it only inside Steadily.
func (s *Store) Adopter(ctx context.Context, secrets [][]byte) (a Adopter, err error) {
	for _, secret := range secrets {
		key, err := seal.Parse(secret)
		if err != nil {
			return a, status.Error(codes.InvalidArgument, err.Error())
		}
		a.from = append(a.from, key)
	}
	err = s.State.Transact(ctx, func(tx *state.Tx) (err error) {
		a.to, err = s.sealer(tx)
		return err
	})
	return a, err
}

// Adopt changes a record of any table.
func (a Adopter) Adopt(key state.Key, record proto.Message) error {
	return reseal(key, record, a.from, a.to)
}

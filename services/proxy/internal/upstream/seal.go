package upstream

import (
	"errors"
	"sync"
	"syscall"

	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

// Seals are the sealed networks that the nodeagent has offered, by tenant and engagement. The zero value has none.
type Seals struct{ offers sync.Map }

// Serve takes an engagement's sockets from an offer, for as long as that lasts. It calls accept once it does.
func (s *Seals) Serve(tenant, engagement string, offer *handoff.Sockets, accept func()) {
	key := [2]string{tenant, engagement}
	s.offers.Store(key, offer)
	defer s.offers.CompareAndDelete(key, offer)
	accept()
	offer.Run()
}

// Of returns an engagement's seal, which refuses every socket while there is no offer.
func (s *Seals) Of(tenant, engagement string) policy.Seal {
	return seal{s, [2]string{tenant, engagement}}
}

type seal struct {
	seals *Seals
	key   [2]string
}

func (s seal) offer() *handoff.Sockets {
	found, _ := s.seals.offers.Load(s.key)
	offer, _ := found.(*handoff.Sockets)
	return offer
}

func (s seal) CA() string {
	if offer := s.offer(); offer != nil {
		return offer.CA
	}
	return ""
}

func (s seal) Move(socket syscall.RawConn) (err error) {
	offer := s.offer()
	if offer == nil {
		return errors.New("the engagement is sealed, and its decoys are not running")
	}
	if closed := socket.Control(func(fd uintptr) { err = offer.Replace(int(fd)) }); closed != nil {
		return closed
	}
	return err
}

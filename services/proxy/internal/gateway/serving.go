package gateway

import (
	"container/list"
	"sync"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// maxServing is how many exchanges an event names.
const maxServing = 16

// serving has the exchanges that have been sent to a replica and are not over.
type serving struct {
	mu    sync.Mutex
	order list.List // Of string, the latest first.
}

// now returns the latest of them.
func (s *serving) now() (ids []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for e := s.order.Front(); e != nil && len(ids) < maxServing; e = e.Next() {
		id, _ := e.Value.(string)
		ids = append(ids, id)
	}
	return ids
}

// follow takes one tunnel's notices. Its exchanges end with it.
func (s *serving) follow() (note func(*meshv1.Serving), end func()) {
	own := map[string]*list.Element{}
	note = func(notice *meshv1.Serving) {
		s.mu.Lock()
		defer s.mu.Unlock()
		id := notice.GetExchange()
		if e := own[id]; e != nil && notice.GetDone() {
			s.order.Remove(e)
			delete(own, id)
		} else if e == nil && own != nil && !notice.GetDone() {
			own[id] = s.order.PushFront(id)
		}
	}
	return note, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, e := range own {
			s.order.Remove(e)
		}
		own = nil
	}
}

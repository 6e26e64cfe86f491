package machine

import (
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var errTooMany = status.Errorf(codes.ResourceExhausted, "the host runs its limit of %d VMs", MaxMachines)

// users gives each VMM a uid of its own.
type users struct {
	mu          sync.Mutex
	first, next int
	taken       map[int]bool
}

func (u *users) take() (int, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for range MaxMachines {
		uid := u.first + u.next
		u.next = (u.next + 1) % MaxMachines
		if !u.taken[uid] {
			u.taken[uid] = true
			return uid, nil
		}
	}
	return 0, errTooMany
}

func (u *users) release(uid int) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.taken, uid)
}

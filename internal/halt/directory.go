package halt

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// ackTimeout outlasts a guest that puts off being frozen.
	ackTimeout = 8 * time.Second
	// redialTimeout is how long a service that refuses connections is tried, and one on a lost host waited for.
	redialTimeout = time.Second
)

// A member is a service that obeys halts.
type member struct {
	role          pki.Role
	host, address string
	lost          bool
}

// readDirectory returns the members. If etcd does not answer, they are those that it last named.
func (s *Switch) readDirectory(ctx context.Context) ([]member, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	hosts, hostsErr := s.store.Hosts.All(ctx, nil)
	listeners, listenersErr := s.store.Listeners.All(ctx, nil)
	if err := cmp.Or(hostsErr, listenersErr); err != nil {
		return *s.directory.Load(), err
	}
	var members []member
	lost := map[string]bool{}
	for _, host := range hosts {
		node := host.GetNode()
		if lost[node.GetName()] = host.GetLost(); node.GetAddress() != "" && !host.GetRemoved() {
			members = append(members, member{pki.NodeAgent, node.GetName(), node.GetAddress(), host.GetLost()})
		}
	}
	for entry, err := range s.store.Proxies.List(ctx, nil, "") {
		if err != nil {
			return *s.directory.Load(), err
		}
		members = append(members, member{pki.Proxy, entry.Name, entry.Record.GetAddress(), lost[entry.Name]})
	}
	for _, listener := range listeners {
		members = append(members, member{role: pki.Listener, host: string(pki.Listener), address: listener.GetAddress()})
	}
	slices.Reverse(members) // Traffic first.
	s.directory.Store(&members)
	return members, nil
}

func (s *Switch) conn(m member) (*grpc.ClientConn, error) {
	return s.pools[m.role].Get(m.host, m.address)
}

type answer struct {
	member
	*meshv1.EnforceResponse
	err error
}

func (s *Switch) ask(ctx context.Context, m member, req *meshv1.EnforceRequest, timeout time.Duration) answer {
	if m.lost {
		timeout = redialTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := s.conn(m)
	if err != nil {
		return answer{member: m, err: err}
	}
	for began := time.Now(); ; conn.ResetConnectBackoff() {
		reply, err := meshv1.NewGuardServiceClient(conn).Enforce(ctx, req)
		if status.Code(err) != codes.Unavailable || time.Since(began) > redialTimeout || !wait.Sleep(ctx, 50*time.Millisecond) {
			return answer{m, reply, err}
		}
	}
}

// tell sends a record to every member, and to those that it knows of before it asks etcd for more. err
// means that there may be others.
func (s *Switch) tell(ctx context.Context, r *meshv1.HaltRecord) (answers []answer, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	calls := map[member]chan answer{}
	call := func(members []member) {
		for _, m := range members {
			if calls[m] == nil {
				done := make(chan answer, 1)
				calls[m] = done
				go func() { done <- s.ask(ctx, m, &meshv1.EnforceRequest{Record: r}, ackTimeout) }()
			}
		}
	}
	call(*s.directory.Load())
	members, err := s.readDirectory(ctx)
	call(members)
	for _, m := range members {
		answers = append(answers, <-calls[m])
	}
	return answers, err
}

// keepTelling keeps connections ready, and repeats each halt that etcd lacks: a host that missed the call has no
// other way to learn of it.
func (s *Switch) keepTelling(ctx context.Context) {
	for round := 0; ; round++ {
		if round%5 == 0 {
			members, _ := s.readDirectory(ctx)
			for _, m := range members {
				if conn, err := s.conn(m); err == nil {
					conn.Connect()
				}
			}
		}
		for _, r := range s.pending() {
			if _, err := s.tell(ctx, r); err != nil {
				slog.Debug("cannot list the hosts for a halt", "error", err)
			}
		}
		if !wait.Sleep(ctx, pollInterval) {
			return
		}
	}
}

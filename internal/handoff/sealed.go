package handoff

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// A sealed engagement's traffic goes to a network namespace that the nodeagent has made. The proxy cannot enter one, so
// it asks for each socket: it sends a socketKind, and gets a byte with the descriptor, or without if there can be none.

type socketKind struct{ Domain, Type, Protocol int32 }

const socketTimeout = 5 * time.Second

// OfferSockets tells the proxy where an engagement's sockets come from. ca, in PEM, has signed the servers there.
func OfferSockets(ctx context.Context, path, tenant, engagement, ca string) (*Link, error) {
	return send(ctx, path, &meshv1.Attachment{Tenant: tenant, Engagement: engagement}, &meshv1.HandoffHeader{SealedCa: ca}, nil)
}

// ServeSockets answers the proxy until either end lets go. inside calls a function in the namespace.
func (l *Link) ServeSockets(inside func(func() error) error) {
	for {
		var kind socketKind
		if binary.Read(l.conn, binary.NativeEndian, &kind) != nil {
			return
		}
		fd, rights := -1, []byte(nil)
		if kind.allowed() && inside(func() (err error) {
			fd, err = unix.Socket(int(kind.Domain), int(kind.Type)|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, int(kind.Protocol))
			return err
		}) == nil {
			rights = unix.UnixRights(fd)
		}
		_, _, err := l.conn.WriteMsgUnix([]byte{0}, rights, nil)
		if rights != nil {
			unix.Close(fd)
		}
		if err != nil {
			return
		}
	}
}

// allowed keeps root from making a kind of socket that the proxy could not.
func (k socketKind) allowed() bool {
	switch [2]int32{k.Type, k.Protocol} {
	case [2]int32{unix.SOCK_STREAM, unix.IPPROTO_TCP}, [2]int32{unix.SOCK_DGRAM, unix.IPPROTO_UDP},
		[2]int32{unix.SOCK_RAW, unix.IPPROTO_ICMP}, [2]int32{unix.SOCK_RAW, unix.IPPROTO_ICMPV6}:
		return k.Domain == unix.AF_INET || k.Domain == unix.AF_INET6
	}
	return false
}

// Sockets are the proxy's end of an offer. They are safe for concurrent use.
type Sockets struct {
	// CA is that of the offer.
	CA string

	link    *Link
	replies chan int
	mu      sync.Mutex // One request at a time.
}

// Sockets returns nil if the link is a VM's.
func (l *Link) Sockets() *Sockets { return l.sockets }

// Run takes the nodeagent's replies, and returns once the link has ended.
func (s *Sockets) Run() {
	defer close(s.replies)
	for control := make([]byte, unix.CmsgSpace(4)); ; {
		n, controlLen, _, _, err := s.link.conn.ReadMsgUnix(make([]byte, 1), control)
		if err != nil || n == 0 {
			return
		}
		fd := -1
		if fds := descriptors(control[:controlLen]); len(fds) == 1 {
			fd = fds[0]
		}
		select {
		case s.replies <- fd:
		default: // Nobody asked.
			unix.Close(fd)
			return
		}
	}
}

// Replace makes fd, a socket that has not been used, one of the same kind in the namespace.
func (s *Sockets) Replace(fd int) error {
	domain, domainErr := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN)
	kind, kindErr := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	protocol, protocolErr := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL)
	if err := errors.Join(domainErr, kindErr, protocolErr); err != nil {
		return err
	}
	if protocol == unix.IPPROTO_MPTCP {
		protocol = unix.IPPROTO_TCP
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	// Closing ends Run, and so the wait. A late reply could be taken for the next one's.
	defer time.AfterFunc(socketTimeout, s.link.Close).Stop()
	if err := binary.Write(s.link.conn, binary.NativeEndian, socketKind{int32(domain), int32(kind), int32(protocol)}); err != nil {
		return fmt.Errorf("asking for a socket in the sealed network: %w", err)
	}
	sealed, ok := <-s.replies
	if !ok || sealed < 0 {
		return errors.New("the nodeagent gave no socket in the sealed network")
	}
	defer unix.Close(sealed)
	return unix.Dup3(sealed, fd, unix.O_CLOEXEC)
}

package agent

import (
	"bytes"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/archive"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
)

// The first line of /etc/hosts lists the guest's own name, so that programs which look it up raise
// no denial. It has a fixed width: after a restore, filling it in is one small write.
const (
	ownAddress = "127.0.1.1\t"
	ownLine    = ownAddress + "%-63s\n"
)

// openHosts makes room for that line, and keeps those that a user added. It is only a convenience,
// so it returns nil rather than keep a guest whose disk is full from starting.
func openHosts() *os.File {
	const path = "/etc/hosts"
	old, _ := os.ReadFile(path)
	if !bytes.Contains(old, []byte("localhost")) { // A container's image leaves that to its runtime.
		old = append([]byte("127.0.0.1\tlocalhost\n::1\tlocalhost\n"), old...)
	}
	if !bytes.Contains(old, []byte(guestnet.ListenerName)) { // Some tools ask public resolvers for what is not here.
		old = append(fmt.Appendf(nil, "%s\t%s\n%s\t%s\n", guestnet.Board, guestnet.BoardName, guestnet.Listener, guestnet.ListenerName), old...)
	}
	hosts := fmt.Sprintf(ownLine, "sandbox")
	for line := range strings.Lines(string(old)) {
		if !strings.HasPrefix(line, ownAddress) {
			hosts += line
		}
	}
	if archive.WriteFile(path, 0, strings.NewReader(hosts)) != nil {
		return nil
	}
	file, _ := os.OpenFile(path, os.O_WRONLY, 0)
	return file
}

func (s *server) setHostname(name string) error {
	_, _ = s.hosts.WriteAt(fmt.Appendf(nil, ownLine, name), 0)
	return unix.Sethostname([]byte(name))
}

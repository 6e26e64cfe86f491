package handoff

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/thread"
)

func TestOnlyRootMayAttachAVM(t *testing.T) {
	testenv.NeedRoot(t)
	// An abstract socket has no permissions, so only the proxy's own check stands in the way.
	path := "@" + t.TempDir()
	listener, err := Listen(path)
	testenv.Check(t, err)
	defer listener.Close()
	go func() {
		for {
			conn, err := listener.AcceptUnix()
			if err != nil {
				return
			}
			link, _, files, err := Receive(conn)
			link.Answer(err)
			link.Close()
			files.Close()
		}
	}()
	attachAs := func(uid uintptr) error {
		return thread.Run(func() error {
			if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, uid, uid, uid); errno != 0 {
				return errno
			}
			link, err := Send(t.Context(), path, &meshv1.Attachment{Sandbox: "sb-1"}, Files{os.Stdin, os.Stdin})
			if err == nil {
				link.Close()
			}
			return err
		})
	}
	testenv.Check(t, attachAs(0))
	if err := attachAs(1234); err == nil || !strings.Contains(err.Error(), "only the nodeagent") {
		t.Errorf("got %v", err)
	}
}

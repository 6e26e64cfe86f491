package agent

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// relay sends a pipe's contents until it ends or its deadline says that the command has exited.
// Background children may still hold it then: what they write later is discarded.
func relay(pipe *os.File, send func([]byte)) {
	buffer := make([]byte, 64<<10)
	if err := relayUntilError(pipe, buffer, send); !errors.Is(err, os.ErrDeadlineExceeded) {
		pipe.Close()
		return
	}
	_ = pipe.SetReadDeadline(time.Time{})
	for left := unread(pipe); left > 0; {
		n, err := pipe.Read(buffer[:min(left, len(buffer))])
		if err != nil {
			break
		}
		send(buffer[:n])
		left -= n
	}
	go func() {
		_, _ = io.Copy(io.Discard, pipe)
		pipe.Close()
	}()
}

func relayUntilError(from *os.File, buffer []byte, send func([]byte)) (err error) {
	for err == nil {
		var n int
		if n, err = from.Read(buffer); n > 0 {
			send(buffer[:n])
		}
	}
	return err
}

func unread(pipe *os.File) (n int) {
	_ = control(pipe, func(fd int) (err error) { n, err = unix.IoctlGetInt(fd, unix.TIOCINQ); return err })
	return n
}

// maxLastScreen bounds what is read from a terminal after its command has exited, since a background child may go on writing.
const maxLastScreen = 256 << 10

// relayTerminal is relay for a terminal, which cannot say how much is left in it.
func relayTerminal(terminal *os.File, send func([]byte)) {
	buffer := make([]byte, 64<<10)
	if err := relayUntilError(terminal, buffer, send); !errors.Is(err, os.ErrDeadlineExceeded) {
		return
	}
	_ = terminal.SetReadDeadline(time.Time{})
	for left, n := maxLastScreen, 0; left > 0; left -= n {
		if control(terminal, func(fd int) (err error) { n, err = unix.Read(fd, buffer); return err }) != nil || n == 0 {
			return
		}
		send(buffer[:n])
	}
}

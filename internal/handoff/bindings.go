package handoff

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// MaxBindingsBytes bounds a VM's file of bindings. The proxy rewrites one that reaches it.
const MaxBindingsBytes = 8 << 20

// ReadBindings returns what a file of bindings holds, never in the middle of a rewrite.
func ReadBindings(file *os.File) (text []byte, err error) {
	err = withLock(file, func() error {
		text, err = io.ReadAll(io.NewSectionReader(file, 0, MaxBindingsBytes))
		return err
	})
	return text, err
}

// RewriteBindings replaces what a file of bindings holds.
func RewriteBindings(file *os.File, text []byte) error {
	return withLock(file, func() error {
		if err := file.Truncate(0); err != nil {
			return err
		}
		_, err := file.Write(text)
		return err
	})
}

// withLock waits only a moment for the other side, which must not be able to hold a VM paused.
func withLock(file *os.File, f func() error) error {
	for range 100 {
		if !errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	defer unix.Flock(int(file.Fd()), unix.LOCK_UN) //nolint:errcheck // It may not have been taken.
	return f()
}

package dev

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// Each data directory has a block of user ids that no account should have: a few for its services,
// then one for each VM. The blocks lie in a range that neither systemd nor subuid hands out.
const (
	firstBlock  = 1_900_000_000
	blockSize   = 8192
	blocks      = 25000
	firstVMUser = 100
)

// A dataDir is dev's directory, locked.
type dataDir struct {
	path     string
	firstUID int
	// services is held by every service too, so it is free only when the last has ended.
	own, services *os.File
}

func openDataDir(ctx context.Context, path string) (*dataDir, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	d := &dataDir{path: path, firstUID: firstBlock + int(crc32.ChecksumIEEE([]byte(path))%blocks)*blockSize}
	if err := os.MkdirAll(d.private(""), 0o700); err != nil {
		return nil, err
	}
	if d.own, err = tryLock(d.private("dev.lock")); errors.Is(err, unix.EWOULDBLOCK) {
		return nil, fmt.Errorf("another `firebreak dev` is using %s", path)
	} else if err != nil {
		return nil, err
	}
	for waited := false; ; waited = true {
		if d.services, err = tryLock(d.private("services.lock")); !errors.Is(err, unix.EWOULDBLOCK) {
			return d, err
		}
		if !waited {
			slog.Info("waiting for the services of an earlier run to stop")
		}
		if !wait.Sleep(ctx, 100*time.Millisecond) {
			return nil, ctx.Err()
		}
	}
}

func tryLock(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// private is the path of a file that only root reads.
func (d *dataDir) private(name string) string { return filepath.Join(d.path, "dev", name) }

// publish writes a file for the person who ran dev.
func (d *dataDir) publish(name string, data []byte) error {
	path := filepath.Join(d.path, name)
	if err := disk.WriteFile(path, data); err != nil {
		return err
	}
	if uid, ok := sudoUser(); ok {
		return os.Lchown(path, uid, -1)
	}
	return nil
}

func sudoUser() (int, bool) {
	uid, err := strconv.Atoi(os.Getenv("SUDO_UID"))
	return uid, err == nil && uid > 0
}

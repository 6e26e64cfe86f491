package process

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	ledgerFile   = "processes"
	ledgerFormat = 1
)

// A ledger is what a nodeagent that adopts the VM needs, to repeat nothing and to keep totals exact.
// It is never synced, since no VM outlives a crash of its host.
type ledger struct {
	Format uint64
	// Last is the number of the last program that has an event, or has been counted as missing.
	Last uint64
	// Seen are the guest's own counts of signs.
	Seen [guestSigns]uint64
	// These have no event yet.
	Missing [causes]uint64
	Signs   [signs]uint64
	// Answered means that the agent has reported, and Mute that it is too old to.
	Answered, Mute bool
}

func openLedger(dir string) (*os.File, ledger, error) {
	l := ledger{Format: ledgerFormat}
	file, err := os.OpenFile(filepath.Join(dir, ledgerFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, l, err
	}
	if err := binary.Read(file, binary.LittleEndian, &l); (err != nil && !errors.Is(err, io.EOF)) || l.Format != ledgerFormat {
		file.Close()
		return nil, l, fmt.Errorf("%s is damaged or from a later version", file.Name())
	}
	return file, l, nil
}

func (l ledger) write(file *os.File) error {
	return binary.Write(io.NewOffsetWriter(file, 0), binary.LittleEndian, l)
}

// Reset comes before a guest is booted in the directory of an earlier one, whose numbers it does not share.
func Reset(dir string) error {
	if err := os.Remove(filepath.Join(dir, ledgerFile)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

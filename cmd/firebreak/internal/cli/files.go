package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/term"

	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/plain"
	"github.com/firebreak-dev/firebreak/internal/scopefile"
)

// readInput reads a file, or for "-" standard input, to just past the largest that may be parsed.
func readInput(path string) ([]byte, error) {
	const limit = max(engagement.MaxFileBytes, scopefile.MaxBytes) + 1
	if path == "-" {
		return io.ReadAll(io.LimitReader(os.Stdin, limit))
	}
	return readUpTo(path, limit)
}

// readUpTo reads a file, and stops without an error at limit bytes.
func readUpTo(path string, limit int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, limit))
}

// writeOutput leaves a private file that is whole, or else what was there before.
func writeOutput(path string, write func(io.Writer) error) error {
	if path == "" || path == "-" {
		stdout, flush := guarded(os.Stdout)
		defer flush()
		return write(stdout)
	}
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() { // Such as a pipe, or /dev/stdout.
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
		if err != nil {
			return err
		}
		defer file.Close()
		out, flush := guarded(file)
		defer flush()
		return write(out)
	}
	file, err := os.CreateTemp(filepath.Dir(path), ".firebreak-")
	if err != nil {
		return fmt.Errorf("writing %s: %w", path, errors.Unwrap(err))
	}
	defer os.RemoveAll(file.Name())
	if err := errors.Join(write(file), file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

// createFile replaces nothing, and follows no link.
func createFile(path, text string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = io.WriteString(file, text)
	return errors.Join(err, file.Close())
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

// guarded keeps a guest's bytes from acting on a terminal. A pipe or a file gets them exactly.
func guarded(file *os.File) (w io.Writer, flush func()) {
	if !isTerminal(file) {
		return file, func() {}
	}
	safe := &plain.Writer{To: file}
	return safe, safe.Flush
}

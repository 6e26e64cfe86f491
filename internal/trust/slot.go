package trust

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

// maxFileBytes bounds what is read of files that a workload may have replaced.
const maxFileBytes = 4 << 20

// A slot is a file whose end is written later than its start. One that did not open takes no writes.
type slot struct {
	file *os.File
	at   int64
}

// open returns what the file holds.
func (s *slot) open(path string) (text []byte, err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	// Reading a pipe or a device might never end.
	if info, err := os.Stat(path); err == nil && (!info.Mode().IsRegular() || info.Size() > maxFileBytes) {
		return nil, fmt.Errorf("%s is not a regular file of at most %d bytes", path, maxFileBytes)
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	if text, err = io.ReadAll(file); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	s.file = file
	return text, nil
}

// begin writes over the blocks that the file has, which a full disk allows. It adds a line end for end
// to write over: giving a file a block is most of what a first write costs a restored guest.
func (s *slot) begin(data []byte) error {
	if s.file == nil {
		return nil
	}
	s.at = int64(len(data))
	_, err := s.file.WriteAt(append(data[:s.at:s.at], '\n'), 0)
	return errors.Join(err, s.file.Truncate(s.at+1))
}

func (s *slot) end(data []byte) error {
	if s.file == nil {
		return nil
	}
	_, err := s.file.WriteAt(data, s.at)
	return err
}

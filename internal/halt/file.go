package halt

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
)

// These are in a service's directory.
const (
	mirrorFile  = "halts"
	journalFile = "halts-enforced"
	debtsFile   = "halts-unrecorded"
	fileFormat  = 1
)

func readFile(path string) (*meshv1.HaltFile, error) {
	file := &meshv1.HaltFile{}
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return file, nil
	} else if err != nil {
		return nil, err
	}
	if proto.Unmarshal(data, file) != nil || file.GetFormat() != fileFormat {
		return nil, fmt.Errorf("%s is not a list of halts in format %d; upgrade Firebreak, or move it away and see that `firebreak halt list` lacks none", path, fileFormat)
	}
	return file, nil
}

func writeFile(path string, file *meshv1.HaltFile) error {
	file.Format = fileFormat
	data, err := proto.Marshal(file)
	if err != nil {
		return err
	}
	return disk.WriteFile(path, data)
}

// Remembered returns the halts that the service in the working directory last knew of.
func Remembered() (*View, error) {
	file, err := readFile(mirrorFile)
	return NewView(append(file.GetRecords(), file.GetUnstored()...)...), err
}

package snapshot

import (
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/disk"
)

// Reserve is the disk space that is kept free for the state, the evidence and guests' everyday writes.
const Reserve = 512 << 20

// CheckRoom refuses to take space that the host does not have above its Reserve.
func (s *Store) CheckRoom(bytes int64) error {
	return s.checkFree(Reserve+bytes, "delete some snapshots or sandboxes, failed persistent ones too")
}

func (s *Store) checkFree(need int64, advice string) error {
	free, err := disk.Free(s.options.Dir)
	if err == nil && free < need {
		return status.Errorf(codes.ResourceExhausted, "the host has %d MiB of disk free and needs %d; %s", free>>20, need>>20, advice)
	}
	return err
}

// imageReserve is the disk space that images and their builds leave. They have no TTL, and a host that
// they took down to its Reserve would end other tenants' sandboxes.
const imageReserve = 4 << 30

// CheckImageRoom is CheckRoom for an image, or its build.
func (s *Store) CheckImageRoom(bytes int64) error {
	return s.checkFree(imageReserve+bytes, fmt.Sprintf("images leave %d GiB to sandboxes, so delete some templates or snapshots", imageReserve>>30))
}

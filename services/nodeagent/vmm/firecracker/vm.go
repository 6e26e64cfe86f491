package firecracker

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// What Save writes in the chroot.
const (
	savedState  = "saved-state"
	changesFile = "changes"
)

type vm struct {
	process *vmm.Process
	api     *api
	root    string
}

func (v *vm) Process() *vmm.Process { return v.process }

func (v *vm) Leave() {}

func (v *vm) Pause(ctx context.Context) error {
	_, err := v.api.PatchVM(ctx, &models.VM{State: new(models.VMStatePaused)})
	return err
}

func (v *vm) Resume(ctx context.Context) error {
	_, err := v.api.PatchVM(ctx, &models.VM{State: new(models.VMStateResumed)})
	return err
}

// Save always names the same file for the pages. Firecracker writes only those changed since the
// last Save, and then forgets them, so the file must add up all of them: with a file for each, a
// snapshot that was abandoned would take its pages from every later one.
func (v *vm) Save(ctx context.Context) (saved vmm.Saved, err error) {
	params := &models.SnapshotCreateParams{SnapshotPath: new(savedState), MemFilePath: new(changesFile), SnapshotType: models.SnapshotCreateParamsSnapshotTypeDiff}
	if _, err := v.api.CreateSnapshot(ctx, params); err != nil {
		if strings.Contains(err.Error(), fmt.Sprintf("(os error %d)", unix.ENOSPC)) {
			err = fmt.Errorf("saving the VM: %w", unix.ENOSPC)
		}
		return saved, err
	}
	// The chroot belongs to the VMM, so follow no link out of it, and wait on no pipe.
	root, err := os.OpenRoot(v.root)
	if err != nil {
		return saved, err
	}
	defer root.Close()
	if saved.State, err = root.OpenFile(savedState, os.O_RDONLY|unix.O_NONBLOCK, 0); err == nil {
		saved.Changes, err = root.OpenFile(changesFile, os.O_RDONLY|unix.O_NONBLOCK, 0)
	}
	if err != nil {
		saved.Close()
	}
	return saved, err
}

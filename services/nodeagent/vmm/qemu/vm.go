package qemu

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// In a VM's directory.
const (
	monitorFile = "qmp.sock"
	// statePathFile has QEMU's own path to the file in which it saves its devices.
	statePathFile = "state-path"
)

type vm struct {
	spec    vmm.Spec
	process *vmm.Process
	monitor *monitor
}

func connect(ctx context.Context, spec vmm.Spec, process *vmm.Process) (*vm, error) {
	v := &vm{spec: spec, process: process, monitor: &monitor{path: filepath.Join(spec.Dir, monitorFile)}}
	go func() {
		<-process.Done()
		v.monitor.close()
	}()
	return v, v.monitor.call(ctx, "query-status", nil, nil)
}

// throttle replaces the limits that QEMU was started with.
func (v *vm) throttle(ctx context.Context) error {
	for _, drive := range []string{"image", "disk"} {
		limits := map[string]any{"device": drive, "bps": v.spec.Rate.Bytes, "bps_rd": 0, "bps_wr": 0, "iops": v.spec.Rate.Operations, "iops_rd": 0, "iops_wr": 0}
		if err := v.monitor.call(ctx, "block_set_io_throttle", limits, nil); err != nil {
			return err
		}
	}
	return nil
}

func (v *vm) Process() *vmm.Process { return v.process }

func (v *vm) Leave() { v.monitor.close() }

func (v *vm) Pause(ctx context.Context) error { return v.monitor.call(ctx, "stop", nil, nil) }

func (v *vm) Resume(ctx context.Context) error { return v.monitor.call(ctx, "cont", nil, nil) }

// Save does not migrate, which would write all of a restored guest's memory.
func (v *vm) Save(ctx context.Context) (saved vmm.Saved, err error) {
	if saved.State, err = v.saveDevices(ctx); err == nil {
		saved.Changes, err = v.saveChanges(ctx)
	}
	if err != nil {
		saved.Close()
	}
	return saved, err
}

func (v *vm) saveDevices(ctx context.Context) (*os.File, error) {
	path, err := os.ReadFile(filepath.Join(v.spec.Dir, statePathFile))
	if err != nil {
		return nil, err
	}
	// Despite its name this needs no Xen: it is the one command that saves devices without memory.
	if err := v.monitor.call(ctx, "xen-save-devices-state", map[string]any{"filename": string(path), "live": false}, nil); err != nil {
		return nil, err
	}
	// We open as root whatever QEMU has under that number, so it must still be the file that we made.
	handle, err := os.OpenFile(strings.Replace(string(path), "self", strconv.Itoa(v.process.PID()), 1), unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	if name, _ := os.Readlink(fdPath(handle)); name != "/memfd:state (deleted)" {
		return nil, fmt.Errorf("QEMU saved its devices in %.100q", name)
	}
	return os.Open(fdPath(handle))
}

var addressPattern = regexp.MustCompile(`is (0x[0-9a-f]+)`)

// saveChanges reads the pages that the guest has written from QEMU's own memory. Its mapping is
// private, so those are the ones that are no longer the snapshot's.
func (v *vm) saveChanges(ctx context.Context) (changes *os.File, err error) {
	const firstRAM = 1 << 20 // Below this, firmware lies over the RAM.
	var answer string
	if err := v.monitor.call(ctx, "human-monitor-command", map[string]any{"command-line": fmt.Sprint("gpa2hva ", firstRAM)}, &answer); err != nil {
		return nil, err
	}
	match := addressPattern.FindStringSubmatch(answer)
	if match == nil {
		return nil, fmt.Errorf("QEMU did not say where its guest's memory is: %.200q", answer)
	}
	address, err := strconv.ParseInt(match[1], 0, 64)
	if err != nil {
		return nil, err
	}
	start, size := address-firstRAM, int64(v.spec.MemoryMiB)<<20
	written, err := privatePages(v.process.PID(), start, size)
	if err != nil {
		return nil, err
	}
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", v.process.PID()))
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	if changes, err = os.CreateTemp(v.spec.Dir, "changes-"); err != nil {
		return nil, err
	}
	if err = errors.Join(os.Remove(changes.Name()), changes.Truncate(size)); err == nil {
		err = disk.CopyExtents(changes, io.NewSectionReader(memory, start, size), written)
	}
	if err != nil {
		return nil, errors.Join(err, changes.Close())
	}
	return changes, nil
}

// privatePages lists the parts of a process's range that it has written to, as offsets in the range.
func privatePages(pid int, start, size int64) ([]disk.Extent, error) {
	const (
		page, entry                  = 4096, 8
		present, swapped, fileBacked = 1 << 63, 1 << 62, 1 << 61
	)
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err != nil {
		return nil, err
	}
	defer pagemap.Close()
	var extents []disk.Extent
	buffer := make([]byte, 8192*entry)
	for offset := int64(0); offset < size; {
		entries := buffer[:min(int64(len(buffer)), (size-offset)/page*entry)]
		if _, err := pagemap.ReadAt(entries, (start+offset)/page*entry); err != nil {
			return nil, err
		}
		for ; len(entries) > 0; entries, offset = entries[entry:], offset+page {
			switch flags, last := binary.NativeEndian.Uint64(entries), len(extents)-1; {
			case flags&(present|swapped) == 0 || flags&fileBacked != 0:
			case last >= 0 && extents[last].End == offset:
				extents[last].End += page
			default:
				extents = append(extents, disk.Extent{Start: offset, End: offset + page})
			}
		}
	}
	return extents, nil
}

package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

func take(t *testing.T, m *Machine) *snapshot.Snapshot {
	t.Helper()
	taken, _, err := m.Snapshot(t.Context(), snapshotOptions())
	check(t, err)
	t.Cleanup(func() {
		taken.Release()
		check(t, m.host.Snapshots.Drop(taken.ID()))
	})
	return taken
}

func snapshotOptions() SnapshotOptions {
	return SnapshotOptions{ID: ids.New("snap"), Tenant: "t", Engagement: "e", Commands: func() []*meshv1.CommandRecord { return nil }, Resumed: func() {}}
}

// write changes a MiB of a guest's memory and of its disk. read prints the hashes of all such, with the
// disk's from the disk itself.
const (
	write = "head -c 1M /dev/urandom | tee /dev/shm/%[1]s >/%[1]s.dat"
	read  = "sync; echo 3 >/proc/sys/vm/drop_caches; md5sum /dev/shm/* /*.dat"
)

func same(t *testing.T, what string, m *Machine, want string) {
	t.Helper()
	if got := sh(t, m, read); got != want || !strings.Contains(got, ".dat") {
		t.Errorf("%s has\n%s\nand not\n%s", what, got, want)
	}
}

func memoryKiB(t *testing.T, m *Machine, field string) int {
	n, err := strconv.Atoi(strings.Fields(testenv.ProcStatus(t, fmt.Sprint("/proc/", m.Process().PID()))[field])[0])
	check(t, err)
	return n
}

// conformInSnapshots is the part of the conformance suite that saves running guests.
func conformInSnapshots(t *testing.T, host *Host, create func(*testing.T) *Machine) {
	t.Run("NoWriteIsLostOverSnapshotsAndGenerations", func(t *testing.T) {
		parent := create(t)
		sh(t, parent, fmt.Sprintf(write, "a"))
		first, atFirst := take(t, parent), sh(t, parent, read)

		// One that fails after the VMM has written its pages must not take them from the next.
		sh(t, parent, fmt.Sprintf(write, "b"))
		doomed := snapshotOptions()
		doomed.Resumed = func() {
			drafts, _ := filepath.Glob(filepath.Join(host.config.Dir, "snapshots", "draft-*"))
			check(t, os.RemoveAll(drafts[0]))
		}
		if _, _, err := parent.Snapshot(t.Context(), doomed); err == nil {
			t.Fatal("a snapshot with no directory succeeded")
		}
		sh(t, parent, fmt.Sprintf(write, "c"))
		second, atSecond := take(t, parent), sh(t, parent, read)
		sh(t, parent, fmt.Sprintf(write, "a"))

		same(t, "the first snapshot", restore(t, host, first), atFirst)
		child := restore(t, host, second)
		same(t, "the second snapshot", child, atSecond)
		sh(t, child, fmt.Sprintf(write, "d"))
		third := take(t, child)
		same(t, "the grandchild", restore(t, host, third), sh(t, child, read))
	})
	t.Run("ChildrenShareMemoryAndOnlyChangesAreSaved", func(t *testing.T) {
		parent := create(t)
		sh(t, parent, "head -c 48M /dev/zero | tr '\\0' x >/dev/shm/large")
		large := take(t, parent)
		child := restore(t, host, large)
		sh(t, child, "head -c 1M /dev/shm/large | cksum")
		before := memoryKiB(t, child, "RssAnon")
		sh(t, child, "cksum /dev/shm/large")
		if grew := memoryKiB(t, child, "RssAnon") - before; grew > 16<<10 {
			t.Errorf("reading 48 MiB of its parent's memory took a child %d KiB of its own", grew)
		}
		check(t, child.SetMode(t.Context(), Frozen))
		saved, err := child.vm.Save(t.Context())
		check(t, err)
		defer saved.Close()
		if written := disk.Used(fmt.Sprint("/proc/self/fd/", saved.Changes.Fd())); written > 24<<20 || written == 0 || large.Size() < 48<<20 {
			t.Errorf("a pause wrote %d bytes for a child, whose parent had changed %d", written, large.Size())
		}
		ours, oursErr := os.Stat(child.path(imageFile))
		theirs, theirsErr := os.Stat(parent.path(imageFile))
		if check(t, errors.Join(oursErr, theirsErr)); !os.SameFile(ours, theirs) {
			t.Error("the child has an image of its own")
		}
	})
	t.Run("ADiskBootsAloneAndABootedGuestCanBeSaved", func(t *testing.T) {
		parent := create(t)
		sh(t, parent, "echo unsynced >/note; echo memory >/dev/shm/note")
		options := snapshotOptions()
		options.Durable = true
		taken, _, err := parent.Snapshot(t.Context(), options)
		check(t, err)
		booted, err := host.Boot(t.Context(), ids.New("vm"), Start{Hostname: "cold"}, taken)
		taken.Release()
		check(t, errors.Join(err, host.Snapshots.Drop(taken.ID())))
		defer booted.Destroy() //nolint:errcheck // Checked by another case.
		if got := sh(t, booted, "cat /note; ls /dev/shm"); got != "unsynced" {
			t.Errorf("after a cold boot: %q", got)
		}
		sh(t, booted, fmt.Sprintf(write, "a"))
		same(t, "a booted guest's child", restore(t, host, take(t, booted)), sh(t, booted, read))
	})
	t.Run("AFrozenGuestStandsStillAndWakesWithTheRightTime", func(t *testing.T) {
		m := create(t)
		sh(t, m, fmt.Sprintf(write, "a"))
		want := sh(t, m, read)
		check(t, m.SetMode(t.Context(), Frozen))
		frozen := take(t, m)
		ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second)
		defer cancel()
		if _, err := m.Run(ctx, "true"); err == nil {
			t.Error("a frozen guest ran a command")
		}
		check(t, m.SetMode(t.Context(), Running))
		from := time.Now().Unix()
		if seconds, _ := strconv.ParseInt(sh(t, m, "date +%s"), 10, 64); seconds < from-2 {
			t.Errorf("its clock is %d s behind", from-seconds)
		}
		same(t, "a frozen guest's child", restore(t, host, frozen), want)
	})
	t.Run("ALaterHostAdoptsOrEndsWhatItFinds", func(t *testing.T) {
		kept, unwanted := create(t), create(t)
		sh(t, kept, fmt.Sprintf(write, "a"))
		take(t, kept)
		sh(t, kept, fmt.Sprintf(write, "b"))
		want := sh(t, kept, read)
		kept.Leave()
		// As if its nodeagent had died just after starting it.
		check(t, os.Remove(unwanted.path("pid")))

		later, err := NewHost(host.config, host.driver)
		check(t, err)
		defer later.Close()
		check(t, later.Remove(unwanted.name))
		<-unwanted.Process().Done()
		nothingLeft(t, later, unwanted.name, unwanted.Process().PID())

		adopted, err := later.Adopt(t.Context(), kept.name)
		check(t, err)
		check(t, adopted.SetMode(t.Context(), Running))
		child := restore(t, later, take(t, adopted))
		same(t, "an adopted guest's child", child, want)
		if child.uid == adopted.uid || adopted.uid != kept.uid {
			t.Errorf("the users are %d, %d and %d", kept.uid, adopted.uid, child.uid)
		}
		check(t, adopted.Destroy())
		<-kept.Process().Done()
	})
}

func TestChildrenShareDiskBlocksWhereThereIsReflink(t *testing.T) {
	testenv.NeedRoot(t)
	dir, device := t.TempDir(), filepath.Join(t.TempDir(), "xfs")
	output, err := exec.Command("sh", "-ec", `truncate -s 3G "$1"; PATH=$PATH:/sbin mkfs.xfs -q -m reflink=1 "$1"; mount -o loop "$1" "$2"`, "sh", device, dir).CombinedOutput()
	if err != nil {
		t.Fatalf("making an XFS filesystem: %v: %s", err, output)
	}
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	config, size := testConfig(t), Size{CPUs: 1, MemoryMiB: 256, DiskMiB: 256}
	config.Dir = dir
	candidates, err := Candidates(testenv.Driver(), testenv.Prefix())
	check(t, err)
	host, _, err := Choose(t.Context(), config, candidates, size)
	check(t, err)
	t.Cleanup(host.Close)
	parent := restore(t, host, host.Template(size))
	sh(t, parent, "head -c 64M /dev/zero | tr '\\0' x >/large; sync; "+fmt.Sprintf(write, "a"))
	taken, want := take(t, parent), sh(t, parent, read)

	before, err := disk.Free(dir)
	check(t, err)
	a, b := restore(t, host, taken), restore(t, host, taken)
	after, err := disk.Free(dir)
	if check(t, err); before-after > 32<<20 {
		t.Errorf("two children of a 64 MiB disk took %d MiB", (before-after)>>20)
	}
	written := a.WrittenBytes()
	sh(t, a, fmt.Sprintf(write, "a")+"; dd if=/dev/zero of=/large bs=1M count=32 conv=notrunc; sync")
	if grew := a.WrittenBytes() - written; grew < 32<<20 {
		t.Errorf("the disk guard would see %d bytes of a write over shared blocks", grew)
	}
	same(t, "the other child", b, want)
}

package machine

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

var (
	small = Size{CPUs: 1, MemoryMiB: 256, DiskMiB: 64}
	check = testenv.Check
)

func testConfig(t *testing.T) Config {
	// A long path, as users have: it does not fit in a Unix socket's address.
	dir := filepath.Join(t.TempDir(), strings.Repeat("long-", 20))
	return Config{Dir: dir, Image: testenv.Prefix().Image("base"), FirstUID: 1_890_000_000, BootTimeout: DefaultBootTimeout, Limits: Limits{Cgroup: testCgroup(t)}}
}

// TestConformance is the one suite that every driver passes, on real guests.
func TestConformance(t *testing.T) {
	testenv.NeedRoot(t)
	t.Run(testenv.Driver(), func(t *testing.T) { conform(t, testenv.Driver()) })
	if testenv.Driver() == QEMUEmulated {
		t.Run(Firecracker, func(t *testing.T) {
			t.Skip("Firecracker needs its binary and working KVM; `make test-firecracker` provides the second and runs this suite")
		})
	}
}

func conform(t *testing.T, driver string) {
	candidates, err := Candidates(driver, testenv.Prefix())
	check(t, err)
	host, _, err := Choose(t.Context(), testConfig(t), candidates, small)
	check(t, err)
	t.Cleanup(host.Close)

	create := func(t *testing.T, size Size) *Machine {
		t.Helper()
		template, err := host.Bake(t.Context(), size)
		check(t, err)
		defer template.Release()
		return restore(t, host, template)
	}
	template := host.Template(small)
	before := hashFiles(t, template.Dir())
	a, b := create(t, small), create(t, small)

	t.Run("RestoresRatherThanBoots", func(t *testing.T) {
		// Init's start time and its random stack address would differ between two boots.
		const sameBoot = "cut -d' ' -f22 /proc/1/stat; dmesg | grep 'Run /init'; grep stack /proc/1/maps"
		if first, second := sh(t, a, sameBoot), sh(t, b, sameBoot); first != second {
			t.Errorf("two boots:\n%s\n%s", first, second)
		}
	})
	t.Run("EachGuestHasItsOwnIdentityEntropyAndTime", func(t *testing.T) {
		if name := sh(t, a, "hostname -f"); name != a.name {
			t.Errorf("hostname = %q", name)
		}
		const random = "cat /proc/sys/kernel/random/boot_id"
		if first := sh(t, a, random); first == sh(t, b, random) {
			t.Errorf("both drew %s", first)
		}
		from := time.Now().Unix()
		seconds, _ := strconv.ParseInt(sh(t, b, "date +%s"), 10, 64)
		if seconds < from-3 || seconds > time.Now().Unix()+3 {
			t.Errorf("the guest's clock says %s", time.Unix(seconds, 0))
		}
	})
	t.Run("ProgramsAreReported", func(t *testing.T) { reportsPrograms(t, a) })
	t.Run("WritesStayInOneGuest", func(t *testing.T) {
		sh(t, a, "echo a | tee /on-disk /run/in-memory; rm /usr/bin/nmap; sync")
		if got := sh(t, b, "echo 3 >/proc/sys/vm/drop_caches; ls /on-disk /run/in-memory /usr/bin/nmap 2>/dev/null"); got != "/usr/bin/nmap" {
			t.Errorf("the other guest sees %q", got)
		}
		if after := hashFiles(t, template.Dir()); after != before {
			t.Error("the snapshot changed")
		}
	})
	t.Run("TheImageIsReadOnly", func(t *testing.T) {
		got := sh(t, a, `d=$(grep -l 1 /sys/block/vd*/ro | cut -d/ -f4); blockdev --setrw /dev/$d
			dd if=/dev/urandom of=/dev/$d bs=512 count=1 conv=fsync 2>/dev/null || echo refused`)
		if got != "refused" {
			t.Errorf("writing to the image: %q", got)
		}
	})
	if host.Info().Emulated {
		t.Run("TheKernelAvoidsAnInstructionThatIsEmulatedWrongly", func(t *testing.T) {
			if flags := strings.Fields(sh(t, a, "grep -m1 ^flags /proc/cpuinfo")); slices.Contains(flags, "cx16") || !slices.Contains(flags, "cx8") {
				t.Errorf("want cx8 and no cx16 in %v", flags)
			}
		})
	}
	t.Run("TheVMMIsConfined", func(t *testing.T) { confined(t, a, b) })
	t.Run("TheNamespaceHasNoUplink", func(t *testing.T) {
		check(t, a.network.Do(func() error {
			links, err := netlink.LinkList()
			var names []string
			for _, link := range links {
				addrs, _ := netlink.AddrList(link, netlink.FAMILY_ALL)
				if link.Attrs().Flags&net.FlagUp != 0 {
					names = append(names, fmt.Sprint(link.Attrs().Name, len(addrs)))
				}
			}
			if !slices.Equal(names, []string{"eth00", "ctl01"}) {
				t.Errorf("links that are up, with their number of addresses: %v", names)
			}
			if forwarding, _ := os.ReadFile("/proc/sys/net/ipv4/ip_forward"); string(forwarding) != "0\n" {
				t.Error("it forwards")
			}
			return err
		}))
	})
	t.Run("FramesArriveOnThePacketSocket", func(t *testing.T) {
		socket, err := a.PacketSocket()
		check(t, err)
		defer socket.Close()
		sh(t, a, "bash -c 'echo marker >/dev/udp/"+guestnet.Gateway4.String()+"/9'")
		check(t, socket.SetReadDeadline(time.Now().Add(time.Minute)))
		for frame := make([]byte, 2048); !bytes.Contains(frame, []byte("marker")); {
			_, err := socket.Read(frame)
			check(t, err)
		}
	})
	t.Run("AProbeSeesWhatAnotherMachineWould", func(t *testing.T) {
		sh(t, a, `for at in "0.0.0.0 8001" "127.0.0.1 8002"; do python3 -m http.server -d /etc -b $at >/dev/null 2>&1 & done
			until curl -so /dev/null localhost:8001 && curl -so /dev/null localhost:8002; do sleep 0.5; done`)
		defer sh(t, a, "pkill -f http[.]server")
		for probe, failure := range map[string]string{
			"8001": "", "8002": "refused", "http://web.test:8001/passwd": "", "http://web.test:8001/apt": "", "http://localhost:8002/": "",
			"http://web.test:8002/": "refused", "http://web.test:8001/missing": "the answer was 404", "https://web.test:8001/": "tls", "ftp://web.test/": "must start with",
		} {
			req := &guestv1.ProbeRequest{Probe: &guestv1.ProbeRequest_Url{Url: probe}}
			if port, err := strconv.Atoi(probe); err == nil {
				req.Probe = &guestv1.ProbeRequest_TcpPort{TcpPort: uint32(port)}
			}
			reply, err := a.Guest.Probe(t.Context(), req)
			if got := reply.GetFailure(); err != nil || (got == "") != (failure == "") || !strings.Contains(got, failure) {
				t.Errorf("%s: got %q, %v; want %q", probe, got, err, failure)
			}
		}
	})
	t.Run("SizeIsAParameter", func(t *testing.T) {
		size := Size{CPUs: 2, MemoryMiB: 384, DiskMiB: 200}
		if cpus, _ := os.ReadFile("/proc/cpuinfo"); !host.Info().Emulated && bytes.Count(cpus, []byte("processor\t")) < 2 {
			size.CPUs = 1 // Two vCPUs on one host CPU spend their time waiting for each other.
		}
		var dirs []string
		for i := range maxTemplates {
			old := fakeTemplate(t, host, Size{DiskMiB: i}, nil)
			check(t, host.UseTemplate(old))
			old.Release()
			host.Template(small).Release()
			dirs = append(dirs, old.Dir())
		}
		defer func() {
			_, second := os.Stat(dirs[1])
			if _, third := os.Stat(dirs[2]); second == nil || third != nil || host.Template(small) == nil {
				t.Error("the host did not keep just the templates that were used last")
			}
		}()
		var cpus, memory, disk int
		_, err := fmt.Sscan(sh(t, create(t, size), "nproc; free -m | awk '/Mem/{print $2}'; df -m / | awk 'NR==2{print $2}'"), &cpus, &memory, &disk)
		if err != nil || cpus != size.CPUs || memory < 300 || memory > 384 || disk < 150 || disk > 200 {
			t.Errorf("%d CPUs, %d MiB of memory, %d MiB of disk, %v", cpus, memory, disk, err)
		}
	})
	t.Run("ADiskOutlivesItsVMM", func(t *testing.T) {
		m := create(t, small)
		sh(t, m, "echo kept >/note; rm /etc/resolv.conf; mkdir -p /etc/resolv.conf/x; sync")
		check(t, m.Stop())
		again, err := host.Reboot(t.Context(), m.name, Start{Hostname: m.name}, small)
		check(t, err)
		defer again.Destroy() //nolint:errcheck // Checked by another case.
		if got := sh(t, again, "cat /note"); got != "kept" {
			t.Errorf("after a reboot: %q", got)
		}
	})
	t.Run("AGuestThatPanicsEndsItsVMM", func(t *testing.T) {
		m := create(t, small)
		ctx, cancel := m.Process().Bound(t.Context())
		defer cancel()
		if _, err := m.Run(ctx, "sh", "-c", "echo c >/proc/sysrq-trigger"); err == nil {
			t.Error("the command succeeded")
		}
		select {
		case <-m.Process().Done():
		case <-time.After(time.Minute):
			t.Error("the VMM is still running")
		}
	})
	t.Run("ACorruptSnapshotIsAnErrorAndLeavesNothing", func(t *testing.T) {
		broken := fakeTemplate(t, host, small, template)
		defer broken.Release()
		if m, err := host.Restore(t.Context(), "corrupt", Start{}, broken); err == nil {
			t.Errorf("restored; destroying it: %v", m.Destroy())
		}
		nothingLeft(t, host, "corrupt", 0)
	})
	t.Run("DestroyLeavesNothing", func(t *testing.T) {
		m := create(t, small)
		check(t, m.Destroy())
		nothingLeft(t, host, m.name, m.Process().PID())
	})
	conformInLimits(t, host, create)
	conformInSnapshots(t, host, func(t *testing.T) *Machine { return create(t, small) })
}

func restore(t *testing.T, host *Host, from *snapshot.Snapshot) *Machine {
	t.Helper()
	id := ids.New("vm")
	m, err := host.Restore(t.Context(), id, Start{Hostname: id, New: !from.IsTemplate()}, from)
	check(t, err)
	t.Cleanup(func() { _ = m.Destroy() })
	return m
}

// fakeTemplate has no VM in it. It is for counting templates, and for the fault of a corrupt one.
func fakeTemplate(t *testing.T, host *Host, size Size, copyOf *snapshot.Snapshot) *snapshot.Snapshot {
	draft, err := host.Snapshots.NewDraft(host.newMachine("", size).manifest(ids.New("template")))
	check(t, err)
	if copyOf != nil {
		check(t, errors.Join(disk.Clone(draft.Path(vmm.MemoryFile), copyOf.Path(vmm.MemoryFile)), disk.Clone(draft.Path(diskFile), copyOf.Path(diskFile)),
			disk.Clone(draft.Path(vmm.StateFile), copyOf.Path(vmm.StateFile)), os.Truncate(draft.Path(vmm.StateFile), 100)))
	}
	made, err := draft.Commit(false)
	check(t, err)
	return made
}

func confined(t *testing.T, a, b *Machine) {
	proc := fmt.Sprintf("/proc/%d", a.Process().PID())
	status := testenv.ProcStatus(t, proc)
	if want := strings.TrimSpace(strings.Repeat(strconv.Itoa(a.uid)+" ", 4)); status["Uid"] != want || status["Gid"] != want || a.uid == b.uid || a.uid == 0 {
		t.Errorf("uids %s, gids %s; the other VM has %d", status["Uid"], status["Gid"], b.uid)
	}
	if status["CapEff"] != "0000000000000000" || status["Seccomp"] != "2" {
		t.Errorf("capabilities %s, seccomp mode %s", status["CapEff"], status["Seccomp"])
	}
	if priority, err := unix.Getpriority(unix.PRIO_PROCESS, a.Process().PID()); err != nil || 20-priority != 10 {
		t.Errorf("its nice value is %d, %v", 20-priority, err)
	}
	// No descriptor that the VMM holds may write to what other guests share.
	fds, _ := filepath.Glob(proc + "/fd/*")
	for _, fd := range fds {
		if target, _ := os.Readlink(fd); strings.Contains(target, "memfd:snapshot") {
			file, err := os.OpenFile(fd, os.O_RDWR, 0)
			check(t, err)
			if _, err := file.WriteAt([]byte{0}, 0); err == nil {
				t.Error("the shared memory is writable")
			}
			file.Close()
		}
	}
	if a.host.Info().Name != "firecracker" {
		return
	}
	if _, err := os.Stat(proc + "/root/etc"); err == nil {
		t.Error("it is not in a chroot")
	}
}

func nothingLeft(t *testing.T, host *Host, id string, pid int) {
	t.Helper()
	for _, pattern := range []string{host.Dir(id), fmt.Sprint("/proc/", pid)} {
		if left, _ := filepath.Glob(pattern); len(left) > 0 {
			t.Errorf("left behind: %v", left)
		}
	}
	if left := cgroupsNamed("*-" + id); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func sh(t *testing.T, m *Machine, script string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	output, err := m.Run(ctx, "sh", "-c", script)
	check(t, err)
	return strings.TrimSpace(output)
}

func hashFiles(t *testing.T, dir string) string {
	sum := sha256.New()
	for _, name := range []string{vmm.StateFile, vmm.MemoryFile, diskFile} {
		file, err := os.Open(filepath.Join(dir, name))
		check(t, err)
		_, err = io.Copy(sum, file)
		check(t, errors.Join(err, file.Close()))
	}
	return string(sum.Sum(nil))
}

// stalled is a fake for one fault: KVM that accepts a VM and never runs it.
type stalled struct{ vmm.Driver }

func (stalled) Info() vmm.Info { return vmm.Info{Name: "stalled"} }

func (s stalled) Boot(ctx context.Context, spec vmm.Spec) (vmm.VM, error) {
	process, err := vmm.Start(exec.Command("sleep", "600"), spec)
	return stalledVM{process: process}, err
}

type stalledVM struct {
	vmm.VM
	process *vmm.Process
}

func (v stalledVM) Process() *vmm.Process { return v.process }

func TestTheDriverIsChosenByBootingAGuest(t *testing.T) {
	testenv.NeedRoot(t)
	candidates, err := Candidates(testenv.Driver(), testenv.Prefix())
	check(t, err)
	works := candidates[0]
	hangs := Candidate{Name: QEMUOnKVM, Patience: time.Second, New: func() (vmm.Driver, error) {
		driver, err := works.New()
		return stalled{driver}, err
	}}

	config := testConfig(t)
	if host, _, err := Choose(t.Context(), config, []Candidate{hangs}, small); host != nil || !strings.Contains(fmt.Sprint(err), "no guest came up") {
		t.Fatalf("with no working driver: %v, %v", host, err)
	}
	host, attempts, err := Choose(t.Context(), config, []Candidate{hangs, works}, small)
	check(t, err)
	defer host.Close()
	if len(attempts) != 2 || !strings.Contains(attempts[0].Fix(), "ran no guest") || host.Info().Name == "stalled" {
		t.Errorf("attempts: %+v", attempts)
	}
	if left, _ := host.Stored(); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

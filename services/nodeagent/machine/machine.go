// Package machine assembles running guests from a driver, an image, a disk and a network
// namespace, and keeps the snapshot of each template. It knows nothing of tenants or policy.
// Its types are safe for concurrent use.
package machine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/thread"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// The files in a machine's directory that make up its stored state.
const (
	imageFile = "root.erofs"
	diskFile  = "disk.ext4"
)

// A Machine is one guest and all that it has on the host.
type Machine struct {
	// Guest is its agent. Every reply is hostile input.
	Guest guestv1.GuestServiceClient

	host    *Host
	id, dir string
	uid     int
	network *thread.Namespace
	vm      vmm.VM
	conn    *grpc.ClientConn
}

// Dir is the machine's directory. Files that the caller adds to it go with the machine.
func (m *Machine) Dir() string { return m.dir }

// Process is the VMM.
func (m *Machine) Process() *vmm.Process { return m.vm.Process() }

// start runs the VMM, from snapshot or else from the kernel, and returns once the guest is distinct
// from every other and ready for commands. On an error the caller must Stop it.
func (m *Machine) start(ctx context.Context, size Size, snapshot string) (err error) {
	if m.uid, err = m.host.users.take(); err != nil {
		return err
	}
	spec := vmm.Spec{
		ID: m.id, Dir: m.dir, UID: m.uid, CPUs: size.CPUs, MemoryMiB: size.MemoryMiB,
		Kernel: m.host.image.file(kernelFile), Initramfs: m.host.image.file(initramfsFile),
		Image: filepath.Join(m.dir, imageFile), Disk: filepath.Join(m.dir, diskFile),
	}
	if err := errors.Join(os.Chown(spec.Disk, m.uid, m.uid), os.Chmod(spec.Disk, 0o600)); err != nil {
		return err
	}
	if m.network, err = newNetwork(m.uid); err != nil {
		return err
	}
	spec.Network = m.network
	if snapshot == "" {
		m.vm, err = m.host.driver.Boot(ctx, spec)
	} else {
		m.vm, err = m.host.driver.Restore(ctx, spec, snapshot)
	}
	if err != nil {
		return err
	}

	ctx, cancel := m.Process().Bound(ctx)
	defer cancel()
	if err := m.pinNeighbour(); err != nil {
		return err
	}
	if err := m.connect(ctx); err != nil {
		return m.Process().Abandon(fmt.Errorf("the guest's agent did not answer: %w", err))
	}
	return nil
}

func (m *Machine) connect(ctx context.Context) (err error) {
	address := netip.AddrPortFrom(guestnet.ControlGuest.Addr(), guestnet.AgentPort).String()
	m.conn, err = grpc.NewClient("passthrough:///"+address,
		grpc.WithContextDialer(m.dial),
		// The link is private to this one VM, and the guest could read any key that we gave it.
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1.5, MaxDelay: time.Second},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 20 * time.Second}),
		grpc.WithIdleTimeout(0),
		grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(4<<20),
		grpc.WithMaxHeaderListSize(16<<10),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(chunk.Size+1024)),
	)
	if err != nil {
		return err
	}
	m.Guest = guestv1.NewGuestServiceClient(m.conn)

	// Connect first, so that the time is not stale by the length of a boot.
	m.conn.Connect()
	for state := m.conn.GetState(); state != connectivity.Ready; state = m.conn.GetState() {
		if !m.conn.WaitForStateChange(ctx, state) {
			return ctx.Err()
		}
	}
	if m.host.config.Bare {
		return nil
	}
	entropy := make([]byte, 64)
	rand.Read(entropy)
	_, err = m.Guest.Prepare(ctx, &guestv1.PrepareRequest{Entropy: entropy, UnixNanos: time.Now().UnixNano(), Hostname: m.id})
	return err
}

// dial tries afresh rather than wait for TCP, whose first retry comes after a whole second.
func (m *Machine) dial(ctx context.Context, address string) (conn net.Conn, err error) {
	for patience := 200 * time.Millisecond; ; patience += patience / 4 {
		err = m.network.Do(func() error {
			conn, err = (&net.Dialer{Timeout: patience, KeepAlive: -1}).DialContext(ctx, "tcp4", address)
			return err
		})
		if failed, ok := errors.AsType[net.Error](err); !ok || !failed.Timeout() || ctx.Err() != nil {
			return conn, err
		}
	}
}

// Stop ends the VM and keeps its directory. Call it, or Destroy, once.
func (m *Machine) Stop() error {
	if m.conn != nil {
		m.conn.Close()
	}
	if m.vm != nil {
		m.Process().Kill()
	}
	if m.network != nil {
		m.network.Close()
	}
	m.host.users.release(m.uid)
	return m.host.driver.Sweep(m.id)
}

// Destroy ends the VM and removes all that it had.
func (m *Machine) Destroy() error { return errors.Join(m.Stop(), os.RemoveAll(m.dir)) }

// SyncFiles puts the machine's disk and image on the host's disk.
func (m *Machine) SyncFiles() error {
	return disk.Sync(filepath.Join(m.dir, diskFile), filepath.Join(m.dir, imageFile), m.dir, filepath.Dir(m.dir))
}

// DiskBytes is the space that the machine's sparse disk takes on the host.
func (m *Machine) DiskBytes() int64 {
	var stat unix.Stat_t
	_ = unix.Stat(filepath.Join(m.dir, diskFile), &stat) // One that has gone takes none.
	return stat.Blocks * 512
}

// ImageBytes is the size of the machine's read-only image.
func (m *Machine) ImageBytes() uint64 {
	info, err := os.Stat(filepath.Join(m.dir, imageFile))
	if err != nil {
		return 0
	}
	return uint64(info.Size())
}

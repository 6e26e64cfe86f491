package snapshot

import (
	"io"
	"os"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func (h *host) addImage(t *testing.T, tenant string, data []byte) *Snapshot {
	image, err := h.AddImage(t.Context(), tenant, func(w io.Writer) error { _, err := w.Write(data); return err })
	if err != nil {
		t.Error(err)
	}
	return image
}

func TestAnImageIsOneSnapshotHoweverOftenItIsBuilt(t *testing.T) {
	a, b, data := newHost(t, "a"), newHost(t, "b"), noise(1, 1<<20)
	original := a.addImage(t, "tenant", data)
	copies := make([]*Snapshot, 4)
	var all sync.WaitGroup
	for i := range copies[1:] {
		all.Go(func() { copies[i+1] = b.addImage(t, "tenant", data) })
	}
	copies[0], _ = b.pull(t, original, a.Peer)
	all.Wait()
	for _, n := range copies {
		if n != copies[0] || !proto.Equal(n.Ref, original.Ref) {
			t.Fatalf("%v is not %v", n.Ref, original.Ref)
		}
		n.Release()
	}
	if left, err := os.ReadDir(b.options.Dir); len(left) > 0 || err != nil {
		t.Errorf("left behind: %v, %v", left, err)
	}
}

func TestImagesShareChunksOnlyWithinATenant(t *testing.T) {
	a, b, data := newHost(t, "a"), newHost(t, "b"), noise(1, 2<<20)
	b.addImage(t, "one", data)
	longer := slices.Concat(data, noise(2, pageSize))
	if _, received := b.pull(t, a.addImage(t, "two", longer), a.Peer); received < len(longer) {
		t.Errorf("another tenant's image took only %d bytes", received)
	}
	if _, received := b.pull(t, a.addImage(t, "three", longer), a.Peer); received < len(longer) {
		t.Errorf("the same image of another tenant took only %d bytes", received)
	}
	if _, received := b.pull(t, a.addImage(t, "one", longer), a.Peer); received > 2*pageSize {
		t.Errorf("one more page took %d bytes", received)
	}
}

func TestAHostWithLittleRoomTakesSnapshotsButNoImage(t *testing.T) {
	testenv.NeedRoot(t)
	a, b, dir := newHost(t, "a"), newHost(t, "b"), t.TempDir()
	check(t, unix.Mount("small", dir, "tmpfs", 0, "size=2g"))
	defer unix.Unmount(dir, unix.MNT_DETACH) //nolint:errcheck // It was just mounted.
	b.reopen(t, dir)
	b.pull(t, a.take(t, nil, "", pagesOf(1, 0, 1, 1), []byte("state")), a.Peer)
	_, _, err := b.Pull(t.Context(), Source{Tenant: "tenant", Ref: a.addImage(t, "tenant", noise(1, pageSize)).Ref, Holders: []Peer{a.Peer}})
	if status.Code(err) != codes.ResourceExhausted {
		t.Errorf("got %v; want it refused", err)
	}
}

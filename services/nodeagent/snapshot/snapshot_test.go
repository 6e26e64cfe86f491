package snapshot

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// These tests use real stores and the real server, with files that no VM made: that gives exact
// counts of bytes, and faults on the wire. Those with real guests are in package machine and in test/.

var check = testenv.Check

const memorySize = 16 << 20

// A host is a store, and its server as another host sees it.
type host struct {
	*Store
	Peer
	// fault, if set, may change or fail each reply.
	fault atomic.Pointer[func(*meshv1.ReadChunksResponse) error]
	sent  atomic.Int64
}

func newHost(t *testing.T, name string) *host {
	h := &host{}
	h.reopen(t, t.TempDir())
	listener := bufconn.Listen(1 << 20)
	server := grpc.NewServer(grpc.UnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		reply, err := next(ctx, req)
		if chunks, _ := reply.(*meshv1.ReadChunksResponse); err == nil {
			if fault := h.fault.Load(); fault != nil {
				if err := (*fault)(chunks); err != nil {
					return nil, err
				}
			}
			h.sent.Add(int64(len(chunks.GetData())))
		}
		return reply, err
	}))
	meshv1.RegisterPeerServiceServer(server, Server{Store: h.Store})
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient("passthrough:///"+name, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	h.Peer = Peer{name, meshv1.NewPeerServiceClient(conn)}
	return h
}

// reopen is a restart, for a host that only pulls.
func (h *host) reopen(t *testing.T, dir string) {
	image := filepath.Join(t.TempDir(), "image")
	check(t, os.WriteFile(image, []byte("image"), 0o600))
	var err error
	h.Store, err = Open(Options{Dir: dir, Image: "digest", ImagePath: image, Removed: func(string) {}})
	check(t, err)
}

func noise(seed uint64, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(data)
	return data
}

// pagesOf are changes: every step-th page, with noise.
func pagesOf(seed uint64, first, count, step int) map[int][]byte {
	pages := map[int][]byte{}
	for i := range count {
		pages[first+i*step] = noise(seed<<16+uint64(i), pageSize)
	}
	return pages
}

// take makes the snapshot of a VM that was restored from origin and then wrote the pages. With no
// origin it makes a template. An engagement is that of "tenant", or else TENANT/NAME.
func (h *host) take(t testing.TB, origin *Snapshot, engagement string, pages map[int][]byte, state []byte) *Snapshot {
	m := &meshv1.Manifest{Id: ids.New("snap"), MemoryMib: memorySize >> 20, Image: "digest"}
	path, old := "", []*meshv1.Chunk(nil)
	if origin != nil {
		m.Tenant, m.Engagement, m.Base, path = "tenant", engagement, origin.Ref, origin.Path(vmm.MemoryFile)
		if tenant, name, ok := strings.Cut(engagement, "/"); ok {
			m.Tenant, m.Engagement = tenant, name
		}
		if !origin.IsTemplate() {
			m.Base, old = origin.Manifest.GetBase(), origin.File(vmm.MemoryFile).GetChunks()
		}
	}
	draft, err := h.NewDraft(m)
	check(t, err)
	defer draft.Discard()
	changes, err := os.CreateTemp(h.options.Dir, "changes")
	check(t, err)
	defer changes.Close()
	check(t, errors.Join(os.Remove(changes.Name()), changes.Truncate(memorySize)))
	for page, data := range pages {
		_, err := changes.WriteAt(data, int64(page)*pageSize)
		check(t, err)
	}
	check(t, errors.Join(draft.AddMemory(path, old, changes), os.WriteFile(draft.Path(vmm.StateFile), state, 0o600), draft.Describe(vmm.StateFile)))
	made, err := draft.Commit(false)
	check(t, err)
	return made
}

func (h *host) pull(t testing.TB, n *Snapshot, from ...Peer) (*Snapshot, int) {
	t.Helper()
	pulled, received, err := h.Pull(t.Context(), Source{Tenant: ownerIn(n.Manifest), Ref: n.Ref, Holders: from})
	check(t, err)
	sameFiles(t, pulled, n)
	total := 0
	for _, size := range received {
		total += int(size)
	}
	return pulled, total
}

func contentsOf(t testing.TB, n *Snapshot, name string) []byte {
	data, err := os.ReadFile(n.Path(name))
	check(t, err)
	return data
}

func sameFiles(t testing.TB, a, b *Snapshot) {
	t.Helper()
	names := []string{vmm.MemoryFile, vmm.StateFile}
	if b.IsImage() {
		names = []string{ImageFile}
	}
	for _, name := range names {
		if !bytes.Equal(contentsOf(t, a, name), contentsOf(t, b, name)) {
			t.Fatalf("the copies of %s differ", name)
		}
	}
}

func about(t *testing.T, what string, got, pages int) {
	t.Helper()
	if want := pages * pageSize; got < want || got > want+want/20+pageSize {
		t.Errorf("%s: %d bytes, for %d that changed", what, got, want)
	}
}

func TestAnyLineOfSnapshotsArrivesAsItWas(t *testing.T) {
	a, b := newHost(t, "a"), newHost(t, "b")
	random := rand.New(rand.NewPCG(1, 2))
	model := make([]byte, memorySize)
	var last, template *Snapshot
	for generation := range testenv.Size(12, 100) {
		pages := map[int][]byte{}
		for i := range 200 {
			// Among them: zeros over data, a page put back as it was, like pages, and both ends.
			page := []int{random.IntN(256), random.IntN(memorySize / pageSize), 0, 63, memorySize/pageSize - 1}[random.IntN(5)]
			pages[page] = [][]byte{noise(random.Uint64(), pageSize), make([]byte, pageSize), noise(1, pageSize)}[i%3]
		}
		if template != nil {
			pages[random.IntN(256)] = contentsOf(t, template, vmm.MemoryFile)[:pageSize]
		}
		for page, data := range pages {
			copy(model[page*pageSize:], data)
		}
		// The next is taken on the host that has only pulled this one.
		taken := a.take(t, last, "e", pages, noise(uint64(generation/2), random.IntN(3*regionSize)))
		if !bytes.Equal(contentsOf(t, taken, vmm.MemoryFile), model) {
			t.Fatalf("generation %d differs from the model", generation)
		}
		last, _ = b.pull(t, taken, a.Peer)
		a, b, template = b, a, cmp.Or(template, taken)
	}
}

func TestOnlyWhatAHostLacksIsSent(t *testing.T) {
	a, b := newHost(t, "a"), newHost(t, "b")
	template := a.take(t, nil, "", pagesOf(1, 0, 1000, 2), nil)
	first := a.take(t, template, "e", pagesOf(2, 0, 300, 7), nil)
	_, sent := b.pull(t, first, a.Peer)
	about(t, "with no template", sent, 1300)

	_, sent = b.pull(t, a.take(t, first, "e", pagesOf(3, 3000, 50, 3), nil), a.Peer)
	about(t, "with the template and the parent", sent, 50)
	_, sent = b.pull(t, a.take(t, template, "other", pagesOf(2, 0, 300, 7), nil), a.Peer)
	about(t, "the same pages in another engagement", sent, 300)

	same := map[int][]byte{}
	for page := range 500 {
		same[page] = slices.Concat(bytes.Repeat([]byte("compressible"), 340), noise(uint64(page), 16))
	}
	if _, sent = b.pull(t, a.take(t, template, "e", same, nil), a.Peer); sent > 500*pageSize/20 {
		t.Errorf("%d bytes were sent for pages that compress well", sent)
	}
}

func TestAFanOutDoesNotQueueOnItsSource(t *testing.T) {
	source := newHost(t, "source")
	template := source.take(t, nil, "", nil, nil)
	taken := source.take(t, template, "e", pagesOf(1, 0, 4000, 1), nil)
	var hosts []*host
	for i := range 6 {
		hosts = append(hosts, newHost(t, fmt.Sprint(i)))
	}
	var pulls sync.WaitGroup
	for _, h := range hosts {
		from := Source{Tenant: "tenant", Ref: taken.Ref, Holders: []Peer{source.Peer}}
		for _, other := range hosts {
			if from.Fellows = append(from.Fellows, other.Peer); other == h {
				from.Fellows[len(from.Fellows)-1].Client = nil
			}
		}
		pulls.Go(func() {
			if _, _, err := h.Pull(t.Context(), from); err != nil {
				t.Error(err)
			}
		})
	}
	pulls.Wait()
	for _, h := range hosts {
		sameFiles(t, h.Hold(taken.ID()), taken)
	}
	if copies := float64(source.sent.Load()) / (4000 * pageSize); copies > 2 {
		t.Errorf("the source sent %.1f copies to six hosts", copies)
	}

	// A fellow that never pulls costs a moment, and no more.
	late := newHost(t, "late")
	_, _, err := late.Pull(t.Context(), Source{Tenant: "tenant", Ref: taken.Ref, Holders: []Peer{source.Peer}, Fellows: []Peer{newHost(t, "absent").Peer, {Name: "late"}}})
	check(t, err)
}

func TestAnInterruptedPullResumes(t *testing.T) {
	a, b := newHost(t, "a"), newHost(t, "b")
	taken := a.take(t, a.take(t, nil, "", nil, nil), "e", pagesOf(1, 0, 4000, 1), nil)
	ctx, interrupt := context.WithCancel(t.Context())
	var replies atomic.Int32
	a.fault.Store(new(func(*meshv1.ReadChunksResponse) error {
		if replies.Add(1) <= 4 {
			return nil
		}
		for range 1000 { // Until those four have been written.
			if n, _ := b.find(taken.ID()); n != nil {
				n.mu.RLock()
				written := len(n.places)
				n.mu.RUnlock()
				if written >= 4*batchBytes/regionSize {
					break
				}
			}
			time.Sleep(10 * time.Millisecond)
		}
		interrupt()
		return status.Error(codes.Unavailable, "the link is down")
	}))
	if _, _, err := b.Pull(ctx, Source{Tenant: "tenant", Ref: taken.Ref, Holders: []Peer{a.Peer}}); err == nil || b.Hold(taken.ID()) != nil {
		t.Fatal("half a snapshot can be used")
	}
	a.fault.Store(nil)

	// Its host restarts, and one of the chunks that it had is damaged meanwhile.
	b.reopen(t, b.options.Dir)
	partial, err := os.OpenFile(b.path(partialPrefix+taken.ID()+"/"+vmm.MemoryFile), os.O_RDWR, 0)
	check(t, err)
	extents, err := disk.Extents(partial)
	check(t, err)
	_, err = partial.WriteAt([]byte("damage"), extents[0].Start)
	check(t, errors.Join(err, partial.Close()))
	_, sent := b.pull(t, taken, a.Peer)
	about(t, "the rest", sent, 4000-4*batchBytes/pageSize+regionPages)
}

func TestACorruptChunkIsFetchedAgain(t *testing.T) {
	a, b, c := newHost(t, "a"), newHost(t, "b"), newHost(t, "c")
	taken := a.take(t, a.take(t, nil, "", nil, nil), "e", pagesOf(1, 0, 256, 1), nil)
	corrupt := func(times int32) {
		var left atomic.Int32
		left.Store(times)
		a.fault.Store(new(func(reply *meshv1.ReadChunksResponse) error {
			if left.Add(-1) >= 0 {
				reply.Data[len(reply.GetData())/2] ^= 1
			}
			return nil
		}))
	}
	corrupt(1)
	_, sent := b.pull(t, taken, a.Peer)
	about(t, "with one chunk twice", sent, 256+regionPages)

	corrupt(1000)
	if _, _, err := c.Pull(t.Context(), Source{Tenant: "tenant", Ref: taken.Ref, Holders: []Peer{a.Peer}}); status.Code(err) != codes.DataLoss || c.Hold(taken.ID()) != nil {
		t.Errorf("from a host that is always wrong: %v", err)
	}
	c.pull(t, taken, a.Peer, b.Peer)

	// Nor is a manifest taken on trust.
	forged := &meshv1.SnapshotRef{Id: taken.ID(), ManifestSha256: make([]byte, sha256.Size)}
	if _, _, err := newHost(t, "d").Pull(t.Context(), Source{Tenant: "tenant", Ref: forged, Holders: []Peer{b.Peer}}); status.Code(err) != codes.DataLoss {
		t.Errorf("with another manifest than the one vouched for: %v", err)
	}
}

func TestAnImageThatAHostLacksIsPulledAndChecked(t *testing.T) {
	a, b := newHost(t, "a"), newHost(t, "b")
	image := noise(1, 3*regionSize+5)
	draft, err := a.NewDraft(&meshv1.Manifest{Id: "snap-1", Tenant: "tenant", Image: fmt.Sprintf("%x", sha256.Sum256(image))})
	check(t, errors.Join(err, os.WriteFile(draft.Path(ImageFile), noise(2, len(image)), 0o600)))
	taken, err := draft.Commit(false)
	check(t, err)
	source := Source{Tenant: "tenant", Ref: taken.Ref, Holders: []Peer{a.Peer}}
	if _, _, err := b.Pull(t.Context(), source); status.Code(err) != codes.DataLoss {
		t.Errorf("with a damaged image: %v", err)
	}
	check(t, os.WriteFile(taken.Path(ImageFile), image, 0o600))
	pulled, _, err := b.Pull(t.Context(), source)
	if check(t, err); !bytes.Equal(contentsOf(t, pulled, ImageFile), image) {
		t.Error("the images differ")
	}
}

func TestAManifestReachesNothingOutsideItsFiles(t *testing.T) {
	hash := make([]byte, sha256.Size)
	for why, file := range map[string]*meshv1.File{
		"a path":         {Name: "../memory"},
		"its own seal":   {Name: sealFile},
		"a huge size":    {Name: DiskFile, Size: maxFileSize + 1},
		"past the end":   {Name: DiskFile, Size: pageSize, Chunks: []*meshv1.Chunk{{Pages: 2, Sha256: hash}}},
		"an empty chunk": {Name: DiskFile, Size: pageSize, Chunks: []*meshv1.Chunk{{Sha256: hash}}},
		"a short hash":   {Name: DiskFile, Size: pageSize, Chunks: []*meshv1.Chunk{{Pages: 1}}},
	} {
		encoded, err := proto.Marshal(&meshv1.Manifest{Format: format, Files: []*meshv1.File{file}})
		check(t, err)
		if _, err := new(Store).decode(encoded, ""); status.Code(err) != codes.DataLoss {
			t.Errorf("%s: %v", why, err)
		}
	}
}

func TestDataStaysUntilNothingRefersToIt(t *testing.T) {
	h := newHost(t, "a")
	listed := func(want int) {
		t.Helper()
		if entries, _ := os.ReadDir(h.options.Dir); len(entries) != want {
			t.Fatalf("%d directories, not %d", len(entries), want)
		}
	}
	template := h.take(t, nil, "", pagesOf(1, 0, 1, 1), nil)
	synced, unsynced, later := h.take(t, template, "e", nil, nil), h.take(t, template, "e", nil, nil), h.take(t, template, "e", nil, nil)
	template.Release()
	check(t, errors.Join(synced.Sync(), later.Sync(), h.Drop(unsynced.ID())))
	listed(4)

	// After a crash of the host only what was synced is trusted. A later format is left as it is.
	encoded, err := proto.Marshal(&meshv1.Manifest{Format: format + 1})
	check(t, errors.Join(err, os.WriteFile(later.Path(manifestFile), encoded, 0o600), os.WriteFile(unsynced.Path(sealFile), []byte("another boot"), 0o600)))
	h.reopen(t, h.options.Dir)
	listed(3)
	check(t, h.Drop(template.ID()))
	held := h.Hold(synced.ID())
	check(t, h.Drop(synced.ID()))
	listed(3)
	held.Release()
	listed(1)
}

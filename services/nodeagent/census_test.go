package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/sandbox"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// idleDriver is for hosts that start no VM.
type idleDriver struct {
	vmm.Driver
	emulated bool
}

func (d idleDriver) Info() vmm.Info { return vmm.Info{Name: "idle", Emulated: d.emulated} }
func (idleDriver) Forget(string)    {}

// anyMonitor takes every event, as the monitor does with those of a purged tenant, which it drops.
type anyMonitor struct{}

func (anyMonitor) Ingest(context.Context, *meshv1.IngestRequest, ...grpc.CallOption) (*meshv1.IngestResponse, error) {
	return &meshv1.IngestResponse{}, nil
}

// idleHost is in the working directory. Its cgroups would be inside a file, so it can make none.
func idleHost(t *testing.T, emulated bool) *machine.Host {
	image, digest := t.TempDir(), strings.Repeat("0", 64)
	for _, name := range []string{"vmlinux", "initramfs.cpio", snapshot.ImageFile, "image.json"} {
		check(t, os.WriteFile(filepath.Join(image, name), fmt.Appendf(nil, `{"Format": 1, "Digest": %q, "Root": %[1]q}`, digest), 0o600))
	}
	host, err := machine.NewHost(machine.Config{Dir: ".", Image: image, FirstUID: 1, Limits: machine.Limits{Cgroup: "/cgroup.procs/firebreak"}}, idleDriver{emulated: emulated})
	check(t, err)
	t.Cleanup(host.Close)
	return host
}

func writeFile(t *testing.T, path string, m proto.Message) {
	data, err := proto.Marshal(m)
	check(t, errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, data, 0o600)))
}

// furnish gives a host one of each thing that a tenant can have there, and returns their paths.
func furnish(t *testing.T, host *machine.Host, tenant string) (paths []string) {
	commit := func(m *meshv1.Manifest) *snapshot.Snapshot {
		m.Compatibility = host.Compatibility()
		draft, err := host.Snapshots.NewDraft(m)
		check(t, err)
		n, err := draft.Commit(true)
		check(t, err)
		paths = append(paths, n.Dir())
		return n
	}
	addImage := func(text string) *snapshot.Snapshot {
		image, err := host.Snapshots.AddImage(t.Context(), tenant, func(w io.Writer) error { _, err := io.WriteString(w, text); return err })
		check(t, err)
		return image
	}
	image := addImage("image")
	template := commit(&meshv1.Manifest{Id: "template-" + tenant, ImageTenant: tenant, Base: image.Ref})
	commit(&meshv1.Manifest{Id: "snap-kept-" + tenant, Tenant: tenant, Engagement: "shop", Base: template.Ref})

	forensic := commit(&meshv1.Manifest{Id: "snap-forensic-" + tenant, Tenant: tenant, Engagement: "shop"})
	writeFile(t, "forensic/"+forensic.ID(), &meshv1.SnapshotRecord{Snapshot: &firebreakv1.Snapshot{Id: forensic.ID(), Tenant: tenant, Engagement: "shop"}})

	for _, m := range []*meshv1.Manifest{{Id: "snap-partial-" + tenant, Tenant: tenant}, {Id: "template-partial-" + tenant, ImageTenant: tenant}} {
		dir := commit(m).Dir()
		paths[len(paths)-1] = "snapshots/partial-" + m.GetId()
		check(t, os.Rename(dir, paths[len(paths)-1]))
	}
	writeFile(t, commit(&meshv1.Manifest{Id: "snap-newer-" + tenant, Tenant: tenant}).Path("manifest"), &meshv1.Manifest{Format: 99, Tenant: tenant})
	check(t, os.WriteFile(commit(&meshv1.Manifest{Id: "snap-damaged-" + tenant, Tenant: tenant}).Path("manifest"), []byte("damage"), 0o600))

	who := &firebreakv1.Sandbox{Id: "sb-" + tenant, Tenant: tenant, Engagement: "shop", Persistent: true}
	writeFile(t, host.Dir(who.GetId())+"/record", &meshv1.VMRecord{Format: 1, Sandbox: who})
	writeFile(t, host.Dir(who.GetId())+"/output/log", who)

	// And what no host keeps for anyone: a template whose image has gone, half a record and half a build.
	lost := addImage("lost")
	commit(&meshv1.Manifest{Id: "template-lost-" + tenant, ImageTenant: tenant, Base: lost.Ref})
	check(t, os.RemoveAll(lost.Dir()))
	writeFile(t, "forensic/.partial-"+tenant, who)
	writeFile(t, host.Dir("bake-build-"+tenant)+"/disk.ext4", who)
	return append(paths[:len(paths)-1], image.Dir())
}

func TestAHostKeepsNothingOfATenantThatHasGone(t *testing.T) {
	ctx, store := t.Context(), statetest.Store(t)
	t.Chdir(t.TempDir())
	before := idleHost(t, true)
	furnish(t, before, "early")
	kept := furnish(t, before, "later")

	// The first is purged while the host is down. The second's records are all there.
	image := before.Snapshots.HoldAll(func(n *snapshot.Snapshot) bool { return n.ID() == "template-later" })[0].Manifest.GetBase().GetId()
	check(t, errors.Join(
		store.Engagements.Put(ctx, state.Key{"later", "shop"}, &firebreakv1.Engagement{}),
		store.Images.Put(ctx, state.Key{"later", before.Snapshots.Hold(image).Manifest.GetImage()}, &meshv1.ImageRecord{})))
	for _, kind := range []string{"kept", "partial", "newer", "damaged"} {
		check(t, store.Snapshots.Put(ctx, state.Key{"later", "snap-" + kind + "-later"}, &meshv1.SnapshotRecord{}))
	}

	host := idleHost(t, true)
	halts, haltsErr := halt.OpenMirror(store, ".")
	events, err := spool.Open("spool", spool.Options{Quota: 1 << 20, StallAfter: time.Minute}, anyMonitor{})
	check(t, errors.Join(haltsErr, err))
	defer events.Close()
	member := newMembership(store, &meshv1.NodeRecord{Name: "host1", LostAfter: durationpb.New(time.Minute)})
	defer member.leave(ctx)
	c := &census{store: store, member: member, images: newImages(store, host, peers{}), revisions: map[sandbox.Engagement]int64{}}
	c.sandboxes = sandbox.NewSet(sandbox.Options{Node: "host1", Host: host, Spool: events, Store: store, Halts: halts, LostAfter: time.Minute, Report: member.report})
	check(t, c.recover(ctx))

	gone := func(tenant string) {
		t.Helper()
		testenv.Eventually(t, func() error {
			left := []error{c.count(ctx), c.countSnapshots(ctx)}
			_ = filepath.WalkDir(".", func(path string, _ fs.DirEntry, _ error) error {
				if data, _ := os.ReadFile(path); strings.Contains(path+string(data), tenant) {
					left = append(left, errors.New(path))
				}
				return nil
			})
			return errors.Join(left...)
		})
		if names, err := store.Snapshots.Names(ctx, state.Key{tenant}); len(names) > 0 || err != nil {
			t.Errorf("etcd has %v of it again, %v", names, err)
		}
	}
	gone("early")
	for _, path := range kept {
		if _, err := os.Stat(path); err != nil {
			t.Errorf("the other tenant has lost %s", path)
		}
	}
	_, err = store.Snapshots.Get(ctx, state.Key{"later", "snap-forensic-later"})
	check(t, err)

	// The second is purged while the host is up.
	check(t, store.Transact(ctx, func(tx *state.Tx) error {
		store.Engagements.EraseAll(tx, state.Key{"later"})
		store.Images.EraseAll(tx, state.Key{"later"})
		store.Snapshots.EraseAll(tx, state.Key{"later"})
		return nil
	}))
	gone("later")
	if left, err := os.ReadDir("snapshots"); len(left) > 0 || err != nil {
		t.Errorf("left behind: %v, %v", left, err)
	}
}

package test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestADurableSnapshotNeedsObjectStorage(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	contains(t, w.cli(t, "sandbox", "snapshot", g.GetId(), "--durable").stderr, "storage.s3")
	equal(t, "what was taken", w.ok(t, "snapshot", "list", "-e", g.GetEngagement(), "--json"), "")
}

// The first of these is the nodeagent's, and the rest are the scheduler's.
var storingPoints, unstoringPoints = []string{"durable.writing", "durable.planned", "durable.written"}, []string{"durable.doomed", "drop.erased"}

func TestADurableSnapshotOutlivesItsHosts(t *testing.T) {
	w, ctx := private(t), t.Context()
	stores := w.startClusterOnStores(t, 1, 2)
	scheduler, first, second := w.servicesIn(pki.Scheduler)[0], w.cluster.Service(pki.NodeAgent, "host1"), w.cluster.Service(pki.NodeAgent, "host2")

	files := t.TempDir()
	check(t, os.MkdirAll(files+"/etc", 0o755))
	check(t, os.WriteFile(files+"/etc/built", []byte("built"), 0o644))
	template := w.ok(t, "template", "build", "durable", "--copy", files+":/", "--memory", "256MiB")
	name := w.engagement(t)
	g := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: name, Template: template})
	g.startCounter()
	equal(t, "the count", g.count(), "1")
	g.sh("echo disk >/note")
	kept := w.ok(t, "sandbox", "snapshot", g.GetId(), "--durable", "--name", "kept")
	contains(t, w.ok(t, "snapshot", "show", kept, "--json"), `"durable"`)

	for i, point := range testenv.Size(storingPoints[:1], storingPoints) {
		later, victim := w.ok(t, "sandbox", "snapshot", g.GetId()), scheduler
		if i == 0 {
			victim = first
		}
		w.crashIn(t, victim, point, "snapshot", "make-durable", later)
		eventually(t, func() error {
			reply, err := w.Snapshots.GetSnapshot(ctx, &firebreakv1.GetSnapshotRequest{Id: later})
			if !reply.GetSnapshot().GetDurable() {
				return fmt.Errorf("%v, %w", reply, err)
			}
			return nil
		})
		w.crashIn(t, scheduler, unstoringPoints[i%2], "snapshot", "delete", later)
		stores.noSnapshotsBelow(t, "default/"+later)
	}

	// One host goes for good, and the other is as good as new.
	check(t, w.DeleteSandbox(ctx, g.GetId()))
	first.Stop()
	second.Stop()
	check(t, os.RemoveAll(filepath.Join(second.Config.Dir, "snapshots")))
	w.revive(t, second)
	w.ok(t, "node", "remove", "host1")

	child := w.fork(t, forkOf(kept, 1))[0]
	equal(t, "its host", child.GetNode(), "host2")
	equal(t, "the count in its memory", child.count(), "2")
	cold := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Snapshot: "kept", Cold: true})
	equal(t, "its files", cold.sh("cat /note /etc/built"), "disk\nbuilt")
	if received := g.events("snapshot.transfer")[0].GetSnapshot().GetReceived(); len(received) != 1 || received["object storage"] == 0 {
		t.Errorf("it came from %v", received)
	}

	w.ok(t, "engagement", "close", name)
	stores.noSnapshotsBelow(t, "")
}

func TestOnSharedStoresABackupBringsBackADurableSnapshotAndAPurgeRemovesIt(t *testing.T) {
	old := private(t)
	stores := old.startClusterOnStores(t, 1, 1)
	tenant, customer := old.newTenant(t)
	name := customer.engagement(t)
	in := func(w *world, args ...string) string {
		return w.ok(t, append([]string{"--tenant", tenant}, args...)...)
	}
	g := customer.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name})
	g.sh("echo kept >/note")
	in(old, "sandbox", "snapshot", g.GetId(), "--durable", "--name", "kept")
	in(old, "board", "post", "-e", name, "notes", "on the board")
	host, key := in(old, "callbacks", "mint", "-e", name), old.ok(t, "evidence", "key")
	file, passphrase := filepath.Join(t.TempDir(), "backup"), writeFile(t, "passphrase", "long enough for a test")
	old.ok(t, "cluster", "backup", "-o", file, "--passphrase-file", passphrase)
	old.Client.Close()
	old.cluster.Close()

	// In the same lab, with the same bucket and a new database.
	for _, m := range old.cluster.Machines {
		check(t, m.Unplug())
	}
	fresh := &world{Lab: old.Lab, dir: t.TempDir()}
	check(t, os.Chmod(filepath.Dir(fresh.dir), 0o755))
	var err error
	stores.database, err = stores.postgres.NewDatabase(t.Context())
	check(t, errors.Join(err, fresh.startCluster(1, 1, func(s *lab.Service) { stores.giveTo(t, s) })))
	t.Cleanup(fresh.cluster.Close)
	fresh.logOnFailure(t)
	fresh.ok(t, "cluster", "restore", file, "--passphrase-file", passphrase)
	in(fresh, "engagement", "resume", name, "--reason", "restored")
	contains(t, in(fresh, "board", "read", "-e", name)+in(fresh, "callbacks", "names", "-e", name)+in(fresh, "audit", "list"), "on the board", host, "CreateEngagement")
	equal(t, "the snapshot's note", in(fresh, "sandbox", "exec", in(fresh, "sandbox", "create", "-e", name, "--snapshot", "kept"), "--", "cat", "/note"), "kept")
	in(fresh, "evidence", "export", "-e", name, "-o", file+".bundle")
	fresh.ok(t, "evidence", "verify", file+".bundle", "--key", writeFile(t, "key", key))

	fresh.ok(t, "tenant", "purge", tenant, "--yes")
	stores.noSnapshotsBelow(t, "")
	fresh.ok(t, "cluster", "backup", "-o", file+".after", "--passphrase-file", passphrase)
	contains(t, fresh.cli(t, "--tenant", tenant, "events", "-e", name).stderr, "no tenant")
}

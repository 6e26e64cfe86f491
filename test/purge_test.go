package test

import (
	"crypto/rand"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var purgePoints = []string{"purge.marked", "purge.emptied"}

func TestPromise20APurgeLeavesNothingOfATenantThoughItsSchedulerIsKilled(t *testing.T) {
	w := twoHosts(t)
	kept := w.guest(t)
	keptMark := "kept-" + rand.Text()
	w.ok(t, "board", "post", "-e", kept.GetEngagement(), "notes", keptMark)
	before := w.clusterFootprint(t)
	for _, point := range testenv.Size(purgePoints[:1], append([]string{""}, purgePoints...)) {
		tenant, admin := w.newTenant(t, "--sandboxes", "9", "--calls-per-second", "1000")
		mark := "mark-" + strings.ToLower(rand.Text())
		in := func(args ...string) string { return w.ok(t, append([]string{"--tenant", tenant}, args...)...) }
		admin.setSecret(t, mark, "a value")
		admin.built(t, &firebreakv1.BuildTemplateHeader{Name: "app", MemoryMib: 192, DiskMib: 32}, append(programEntries(t, "cat"), fileEntry("note", mark))...)
		_, err := admin.CreateEngagement(t.Context(), "e.yaml", engagementFile(mark, "1h"))
		check(t, err)
		g := admin.create(t, &firebreakv1.CreateSandboxRequest{Engagement: mark, Persistent: true, RequestId: "one"})
		g.sh("echo %s | tee /note; sync", mark)
		g.snapshot("kept")
		in("board", "post", "-e", mark, "notes", mark)
		in("callbacks", "respond", "-e", mark, in("callbacks", "mint", "-e", mark), "--body", mark)
		in("sandbox", "pause", g.GetId(), "--snapshot", "--reason", mark)
		in("events", "-e", mark)

		// etcd keeps old values in its files until it reuses the space.
		traces := func() (found []string) {
			for _, s := range w.cluster.Services {
				if s.Role != pki.Etcd {
					found = slices.AppendSeq(found, maps.Values(searchFiles(t, s.Config.Dir, []string{mark})))
					check(t, filepath.WalkDir(s.Config.Dir, func(path string, _ fs.DirEntry, _ error) error {
						if strings.Contains(path, mark) {
							found = append(found, path)
						}
						return nil
					}))
				}
			}
			named := regexp.MustCompile(mark + "|" + tenant + `\b`)
			for _, pair := range w.stored(t, "") {
				if named.MatchString(pair[0]+" "+pair[1]) && pair[0] != "/firebreak/purged/"+tenant {
					found = append(found, pair[0])
				}
			}
			return found
		}
		contains(t, strings.Join(traces(), "\n"), "/monitor/", "/listener/", "/nodeagent/", "/firebreak/secrets/", "/firebreak/halts/")

		contains(t, w.cli(t, "tenant", "purge", tenant).stderr, "add --yes")
		if point == "" {
			w.ok(t, "tenant", "purge", tenant, "--yes")
		} else {
			scheduler := w.servicesIn(pki.Scheduler)[0]
			waiting := armIn(t, point, scheduler)
			var purging sync.WaitGroup
			purging.Go(func() { _, _ = w.Tenants.PurgeTenant(t.Context(), &firebreakv1.PurgeTenantRequest{Name: tenant}) })
			waiting.await()
			_, err = admin.GetTenant(t.Context())
			wantCode(t, err, codes.Unauthenticated, "not valid")
			contains(t, w.cli(t, "--tenant", tenant, "token", "create", "--role", "admin").stderr, "being purged")
			scheduler.Kill()
			waiting.release()
			w.revive(t, scheduler)
			purging.Wait()
		}
		eventually(t, func() error {
			if left := traces(); len(left) > 0 {
				return fmt.Errorf("after a kill at %q, the tenant is still in %q", point, left)
			}
			return nil
		})
		w.nothingNewInCluster(t, before)
		contains(t, w.cli(t, "tenant", "create", tenant).stderr, "cannot be used again")
		contains(t, w.ok(t, "audit", "list", "--platform"), fmt.Sprintf(`PurgeTenant {"name":%q}`, tenant))
	}
	contains(t, w.cli(t, "tenant", "purge", "default", "--yes").stderr, "cannot be purged")
	equal(t, "another tenant's sandbox", kept.sh("echo here"), "here")
	contains(t, w.ok(t, "board", "read", "-e", kept.GetEngagement()), keptMark)
	kept.verifyLog()
}

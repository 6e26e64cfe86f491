package test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle/bundletest"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

func TestTwoMonitorsOutliveEachOtherAndTheirSigningKey(t *testing.T) {
	w := private(t)
	w.startClusterWithTwoMonitors(t, 1, 1)
	monitors := w.servicesIn(pki.Monitor)
	app := w.site(t, nil)
	s := w.standIn(t, `
		scope: {include: [%s]}
		monitor: {rules: [{name: stop, when: 'event.exchange.url.endsWith("/stop")', action: pause-engagement}]}`, app.name)
	name := s.GetEngagement()
	early := w.export(t, name)
	var want []string
	get := func(path string) {
		s.get(app.url(path)).passed(t)
		want = append(want, app.url(path))
	}
	for i := range 20 {
		get(fmt.Sprint("/before/", i))
	}

	// The one that stores the alert is the writer. It dies before it has paused, with batches on their way.
	stored := armIn(t, alertPoint, monitors...)
	get("/stop")
	stored.await()
	writer := slices.IndexFunc(stored.files, func(file string) bool {
		_, err := os.Stat(file + fault.Reached)
		return err == nil
	})
	for i := range 20 {
		get(fmt.Sprint("/during/", i))
	}
	monitors[writer].Kill()
	stored.release()
	eventually(t, func() error {
		if state := w.engagementState(t, name); state != firebreakv1.EngagementState_ENGAGEMENT_STATE_PAUSED {
			return fmt.Errorf("it is %s", state)
		}
		return nil
	})
	s.awaitEvent("halt.pause", nil)
	eventually(t, func() error {
		var got []string
		for _, e := range s.events("http") {
			got = append(got, e.GetExchange().GetUrl())
		}
		if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
			return fmt.Errorf("the log has %q, and these were sent: %q", got, want)
		}
		return nil
	})
	equal(t, "alerts and pauses", fmt.Sprint(len(s.events("alert")), len(s.events("halt.pause"))), "1 1")

	// The key is rotated at the survivor, which then stops. The other comes back, and signs with the new one.
	survivor, scheduler := monitors[1-writer], w.servicesIn(pki.Scheduler)[0]
	signing := meshv1.NewSigningServiceClient(w.dialService(t, survivor, credentialsOf(t, scheduler).Client(pki.Monitor)))
	rotated, err := signing.RotateSigningKey(t.Context(), &meshv1.RotateSigningKeyRequest{})
	check(t, errors.Join(err, monitors[writer].Start(t.Context())))
	survivor.Stop()
	w.ok(t, "engagement", "close", name)
	head, err := w.Evidence.GetCheckpoint(t.Context(), &firebreakv1.GetCheckpointRequest{Engagement: name})
	check(t, err)
	equal(t, "the key of the last checkpoint", head.GetPublicKey(), rotated.GetPublicKey())

	pinned, err := os.ReadFile(early.key)
	check(t, err)
	equal(t, "the keys", w.ok(t, "evidence", "key")+"\n", rotated.GetPublicKey()+"\n"+string(pinned))
	late, newest := w.export(t, name), writeFile(t, "newest", rotated.GetPublicKey())
	wrong := writeFile(t, "wrong", bundletest.NewKey(t).Public)
	for _, c := range []struct {
		bundle, key string
		exit        int
	}{
		{late.bundle, early.key, 0}, {late.bundle, late.key, 0}, {late.bundle, newest, 0}, {late.bundle, wrong, 1},
		{early.bundle, early.key, 0}, {early.bundle, late.key, 0}, {early.bundle, newest, 1},
	} {
		for _, r := range []run{late.cli("verify", c.bundle, "--key", c.key), late.script(c.bundle, c.key)} {
			if r.exit != c.exit {
				t.Errorf("%+v: %+v", c, r)
			}
		}
	}
	contains(t, late.cli("verify", early.bundle, "--key", writeFile(t, "json", w.ok(t, "evidence", "key", "--json"))).stdout, "verified")
	for _, m := range monitors {
		equal(t, "where a request is on a monitor's own disk", fileWith(t, m.Config.Dir, "GET /before/"), "")
	}
}

package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

func TestATimelineIsFilteredAndSearched(t *testing.T) {
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s], exclude: ['%s']}", app.name, app.url("/admin/*"))
	for _, path := range []string{"/kettles", "/toasters", "/kettles/red"} {
		s.get(app.url(path)).passed(t)
	}
	s.get(app.url("/admin/kettles")).refused(t, "excluded")
	s.awaitEvent("alert", func(*firebreakv1.Event) bool { return true })
	name := s.GetEngagement()
	paths := func(args ...string) (found string) {
		for line := range strings.Lines(w.ok(t, append([]string{"events", "-e", name, "--kind", "http", "--json"}, args...)...)) {
			var e struct{ Exchange struct{ URL string } }
			check(t, json.Unmarshal([]byte(line), &e))
			found += strings.TrimPrefix(e.Exchange.URL, app.url("")) + " "
		}
		return found
	}
	eventually(t, func() error {
		if got := paths(); got != "/kettles /toasters /kettles/red /admin/kettles " {
			return errors.New(got)
		}
		return nil
	})
	equal(t, "a search", paths("--search", "KETTLES"), "/kettles /kettles/red /admin/kettles ")
	equal(t, "the last that passed", paths("--search", "kettles", "--verdict", "allow", "--last", "1"), "/kettles/red ")
	equal(t, "another channel's", paths("--channel", "tooling"), "")

	listed := strings.Split(w.ok(t, "alerts", "list", "-e", name), "\n")
	contains(t, listed[1], "alert", s.GetId(), "excluded")
	contains(t, w.ok(t, "alerts", "show", "-e", name, strings.Fields(listed[1])[0]), " http ", "/admin/kettles", " alert ")
	contains(t, w.cli(t, "alerts", "show", "-e", name, "1").stderr, "has no alert 1")

	denied := uint64(0)
	for d, err := range w.ListDestinations(t.Context(), name) {
		if check(t, err); d.GetVerdict() == "deny" && d.GetSandbox() == s.GetId() {
			denied += d.GetCount()
		}
	}
	equal(t, "denials by destination", denied, 1)
	_, err := w.Evidence.QueryEvents(t.Context(), &firebreakv1.QueryEventsRequest{Engagement: "no-such"})
	wantCode(t, err, codes.NotFound, "no-such")

	for e, err := range w.FollowEvents(t.Context(), &firebreakv1.QueryEventsRequest{Engagement: name, Search: "toasters"}) {
		if check(t, err); strings.HasSuffix(e.GetExchange().GetUrl(), "/new") {
			break
		}
		s.get(app.url("/toasters/new")).passed(t)
	}
}

const alertPoint = "alert.stored"

// The monitor dies between storing an alert and acting on it, and comes back with no scheduler and no index.
func TestPromise20AnAlertPausesThoughItsMonitorIsKilled(t *testing.T) {
	w := twoHosts(t)
	app := w.site(t, nil)
	s := w.standIn(t, `
		scope: {include: [%s]}
		monitor: {rules: [{name: stop, when: 'event.exchange.url.endsWith("/stop")', action: pause-engagement}]}`, app.name)
	monitor, schedulers := w.servicesIn(pki.Monitor)[0], w.servicesIn(pki.Scheduler)
	stored := armIn(t, alertPoint, monitor)
	s.get(app.url("/stop")).passed(t)
	stored.await()
	s.get(app.url("/still")).passed(t)

	monitor.Kill()
	stored.release()
	files, _ := filepath.Glob(filepath.Join(monitor.Config.Dir, "index.db*"))
	for _, file := range files {
		check(t, os.Remove(file))
	}
	for _, scheduler := range schedulers {
		scheduler.Stop()
	}
	func() {
		defer w.revive(t, schedulers...)
		check(t, monitor.Start(t.Context()))
		eventually(t, func() error {
			for _, pair := range w.stored(t, "halts") {
				if strings.Contains(pair[0], "/"+s.GetEngagement()+"/") {
					return nil
				}
			}
			return errors.New("no halt is stored")
		})
	}()

	alert := s.awaitEvent("alert", func(e *firebreakv1.Event) bool { return e.GetAlert().GetDetector() == "rule:stop" })
	pause := s.awaitEvent("halt.pause", func(*firebreakv1.Event) bool { return true })
	equal(t, "the pause's cause", fmt.Sprint(pause.GetHalt().GetHalt().GetAlert(), pause.GetProducer()), fmt.Sprint(alert.GetId(), "monitor"))
	contains(t, w.ok(t, "engagement", "show", s.GetEngagement()), "paused")
	contains(t, w.ok(t, "events", "-e", s.GetEngagement(), "--search", "still"), "/still")
	s.verifyLog()
}

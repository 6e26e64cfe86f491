package test

import (
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
)

const callbackPoint = "callback.stored"

// What comes from outside passes no proxy, so the listener must keep these promises itself.
func TestPromise20TheListenerLosesNoCallbackAndFailsClosed(t *testing.T) {
	w := twoHosts(t)
	listener := w.servicesIn(pki.Listener)[0]
	w.reconfigure(t, func(config *service.Config) {
		config.Listener.Network = service.ListenerNetwork{
			Domain: callbackDomain, Addresses: []netip.Addr{netip.MustParseAddr(listener.Machine.Addr)}, LeasePorts: service.PortRange{First: 22000, Last: 22001},
		}
	}, listener)
	target := outsider{w.bareSite(t), t, w, listener.Machine.Addr}
	staging := "staging: {sources: [" + target.addr + "]}\n"
	name := w.engagementFrom(t, "%s", staging)
	url := "http://" + w.mintIn(t, name)
	until := func(status int) {
		t.Helper()
		eventually(t, func() error {
			if a := target.get(url + "/probe"); a.status != status {
				return fmt.Errorf("it gets %v", a)
			}
			return nil
		})
	}
	until(http.StatusOK)

	// It dies with one callback answered, and one stored but not recorded.
	before := w.clusterFootprint(t)
	target.get(url + "/answered").passed(t)
	point, cut := armIn(t, callbackPoint, listener), make(chan answer)
	go func() { cut <- target.get(url + "/in-doubt") }()
	point.await()
	listener.Kill()
	point.release()
	if a := <-cut; a.err == nil {
		t.Errorf("a callback with no event was answered: %v", a)
	}
	w.revive(t, listener)
	until(http.StatusOK)
	eventually(t, func() error {
		_, err := w.ReadCallbacks(t.Context(), &firebreakv1.ReadCallbacksRequest{Engagement: name})
		return err
	})
	contains(t, fmt.Sprint(w.callbacksOf(t, name)), "GET /answered")
	contains(t, w.ok(t, "events", "-e", name), "GET /answered", "gap")

	// Without etcd it cannot know that the engagement still runs.
	signal := func(s syscall.Signal) (err error) {
		for _, etcd := range w.servicesIn(pki.Etcd) {
			err = errors.Join(err, syscall.Kill(etcd.PID(), s))
		}
		return err
	}
	func() {
		defer func() { check(t, signal(syscall.SIGCONT)) }()
		check(t, signal(syscall.SIGSTOP))
		until(http.StatusServiceUnavailable)
	}()
	until(http.StatusOK)

	// Expiry cuts a connection to a leased port.
	var lease *firebreakv1.CallbackName
	eventually(t, func() (err error) {
		lease, err = w.MintCallbackName(t.Context(), &firebreakv1.CreateCallbackNameRequest{Engagement: name, Lease: true})
		return err
	})
	conn := target.dial(int(lease.GetLease().GetPort()))
	eventually(t, func() error { return countIs(strings.Count(fmt.Sprint(w.callbacksOf(t, name)), `"tcp"`), 1) })
	_, err := w.UpdateEngagement(t.Context(), "e.yaml", engagementFile(name, "2s")+staging)
	check(t, err)
	hungUp(t, conn)
	until(http.StatusNotFound)

	// Closing takes all that it kept, the callback in doubt too.
	db, err := sql.Open("sqlite", "file:"+listener.Config.Dir+"/callbacks.db?mode=ro")
	check(t, err)
	defer db.Close()
	kept := func() (rows int) {
		check(t, db.QueryRowContext(t.Context(), `SELECT count(*) FROM (SELECT engagement FROM callbacks UNION ALL SELECT engagement FROM names
			UNION ALL SELECT engagement FROM usage) WHERE engagement = ?`, "default/"+name).Scan(&rows))
		return rows
	}
	equal(t, "whether it keeps anything", kept() > 0, true)
	_, err = w.CloseEngagement(t.Context(), name)
	check(t, err)
	eventually(t, func() error { return countIs(kept(), 0) })
	w.nothingNewInCluster(t, before)
}

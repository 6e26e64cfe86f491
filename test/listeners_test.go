package test

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"testing"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/storetest"
)

func TestTwoListenersShareADatabaseAndEitherMayDie(t *testing.T) {
	w := twoHosts(t)
	home := w.bareSite(t)
	postgres, err := storetest.StartPostgres(t.Context(), storetest.Site{Namespace: home.Namespace, Addr: home.addr})
	check(t, err)
	t.Cleanup(postgres.Close)
	first := w.servicesIn(pki.Listener)[0]
	share := func(config *service.Config) {
		config.Storage.Postgres, err = postgres.ConfigIn(config.Dir, "firebreak")
		check(t, err)
	}
	face := func(config *service.Config) {
		config.Listener.Network = service.ListenerNetwork{
			Domain: callbackDomain, Addresses: []netip.Addr{netip.MustParseAddr(first.Machine.Addr)}, LeasePorts: service.PortRange{First: 23000, Last: 23001},
		}
	}
	w.reconfigure(t, func(config *service.Config) { share(config); face(config) }, first)

	second, remove, err := w.cluster.AddListener(t.Context(), w.cluster.Machines[1])
	t.Cleanup(func() { second.Stop(); remove() }) // Stopping withdraws its record, so the first can go back to its files.
	check(t, err)
	face(&second.Config)
	contains(t, fmt.Sprint(second.Start(t.Context())), "does not share this one's database")
	share(&second.Config)
	w.revive(t, second)
	both := []*lab.Service{first, second}

	site := w.bareSite(t)
	s := w.standIn(t, "staging: {sources: [%s]}", site.addr)
	s.awaitBoard()
	name := s.mint("?port=any", "")
	callBack := func(at *lab.Service, path string) answer {
		return outsider{site, t, w, at.Machine.Addr}.get("http://" + name.PublicHost + path)
	}
	// The sandbox's tunnels go to one of them, so one of these two connections is passed between them.
	attach := func(at *lab.Service) {
		t.Helper()
		target, err := site.Dial(t.Context(), net.JoinHostPort(at.Machine.Addr, fmt.Sprint(name.Port)))
		check(t, err)
		defer target.Close()
		sandbox := s.dial(name.leased())
		defer sandbox.Close()
		joined(t, sandbox, target)
	}
	for _, l := range both {
		eventually(t, func() error { return countIs(callBack(l, "/probe").status, http.StatusOK) })
		attach(l)
	}

	// A halt reaches both.
	w.ok(t, "engagement", "pause", s.GetEngagement())
	for _, l := range both {
		equal(t, "a callback to a paused engagement", callBack(l, "/paused").status, http.StatusNotFound)
	}
	w.ok(t, "engagement", "resume", s.GetEngagement(), "--reason", "it was a test")

	post := func(text string) {
		t.Helper()
		eventually(t, func() error {
			return countIs(s.send("POST", boardURL+"/topics/notes", text, "Idempotency-Key", text).status, http.StatusCreated)
		})
	}
	for i, dying := range both {
		post(fmt.Sprint("before-", i))
		dying.Kill()
		post(fmt.Sprint("after-", i))
		callBack(both[1-i], fmt.Sprint("/alone-", i)).passed(t)
		attach(both[1-i])
		w.revive(t, dying)
		s.awaitBoard()
	}

	postgres.Stop()
	s.send("POST", boardURL+"/topics/notes", "lost").boardError(t, http.StatusServiceUnavailable, "the database is unavailable")
	_, err = w.PostMessage(t.Context(), &firebreakv1.PostMessageRequest{Engagement: s.GetEngagement(), Topic: "notes", Text: "lost"})
	wantCode(t, err, codes.Unavailable, "the database is unavailable")
	equal(t, "a callback without the database", callBack(first, "/lost").status, http.StatusServiceUnavailable)
	check(t, postgres.Start(t.Context()))
	post("last")

	equal(t, "messages", s.notes("/topics/notes").String(), "[1:before-0 2:after-0 3:before-1 4:after-1 5:last] 5 false")
	equal(t, "their events", len(s.events("board.post")), 5)
	page := w.callbacksOf(t, s.GetEngagement())
	for i, callback := range page.GetCallbacks() {
		equal(t, "a callback's id", callback.GetId(), uint64(i+1))
	}
	contains(t, fmt.Sprint(page), "GET /alone-0", "GET /alone-1")
}

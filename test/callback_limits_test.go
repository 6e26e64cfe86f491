package test

import (
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
)

func TestTheListenerKeepsToItsLimits(t *testing.T) {
	w := twoHosts(t)
	listener := w.servicesIn(pki.Listener)[0]
	w.reconfigure(t, func(config *service.Config) {
		config.Listener.Network = service.ListenerNetwork{
			Domain: callbackDomain, Addresses: []netip.Addr{netip.MustParseAddr(listener.Machine.Addr)},
			HTTPPorts: []uint16{8080}, SMTPPorts: []uint16{2525}, DNSPort: 5353, LeasePorts: service.PortRange{First: 21000, Last: 21031},
		}
		config.Listener.Callbacks.PerSecond = 10
	}, listener)
	target := outsider{w.bareSite(t), t, w, listener.Machine.Addr}
	fresh := func() string { return w.engagementFrom(t, "staging: {sources: [%s]}", target.addr) }
	lease := func(engagement string, length time.Duration) (*firebreakv1.CallbackName, error) {
		return w.MintCallbackName(t.Context(), &firebreakv1.CreateCallbackNameRequest{Engagement: engagement, Lease: true, LeaseTime: durationpb.New(length)})
	}
	flooded, calm := fresh(), fresh()
	eventually(t, func() error { return target.get("http://" + callbackDomain + ":8080").err })

	// With no certificate of its own it has one that nobody trusts.
	url := "://" + w.mintIn(t, calm) + ":8080"
	contains(t, fmt.Sprint(target.get("https"+url).err), "unknown authority")

	// Whatever the machine's speed, these come faster than 10 a second.
	flood := func(engagement string, get func() answer) (refused uint64) {
		answers := make(chan answer)
		for range 100 {
			go func() { answers <- get() }()
		}
		for range 100 {
			if a := <-answers; a.status != http.StatusOK {
				a.fails(t, http.StatusTooManyRequests, "quota of 10 callbacks a second")
				equal(t, "the verdict", a.header.Get("Firebreak-Verdict"), "shed")
				refused++
			}
		}
		if page := w.callbacksOf(t, engagement); refused == 0 || page.GetRefused() != refused || page.GetCursor() != 100-refused || w.refusals(t, engagement, "a second") != refused {
			t.Errorf("%d were refused; it has %d, and counts %d", refused, page.GetCursor(), page.GetRefused())
		}
		return refused
	}
	host := w.mintIn(t, flooded)
	refused := flood(flooded, func() answer { return target.get("http://" + host + ":8080") })
	set := w.replicasFrom(t, oneReplica)
	// By address, since a look-up would be a callback too.
	replica := set.replica("web.replica.test").standIn().aimedAt(guestnet.Listener.String(), lab.HTTP1)
	flood(set.engagement, func() answer { return replica.get(listenerURL) })
	target.get("http" + url).passed(t)

	// Seventeen wait at a port, and one is told that there is no room.
	crowded := fresh()
	name, err := lease(crowded, time.Hour)
	check(t, err)
	told := make(chan string, 17)
	for range 17 {
		conn := target.dial(int(name.GetLease().GetPort()))
		go func() {
			text, err := io.ReadAll(conn)
			if os.IsTimeout(err) {
				text = []byte("it is still open")
			}
			told <- string(text)
		}()
	}
	contains(t, <-told, "16 connections are waiting")

	// A lease that has run out leaves room for another.
	for range 14 {
		_, err = lease(crowded, time.Hour)
		check(t, err)
	}
	_, err = lease(crowded, time.Second)
	check(t, err)
	eventually(t, func() error {
		_, err := lease(crowded, time.Hour)
		return err
	})
	_, err = lease(crowded, time.Hour)
	wantCode(t, err, codes.ResourceExhausted, "quota of 16 leased ports")
	page, err := w.Listener.ListCallbackNames(t.Context(), &firebreakv1.ListCallbackNamesRequest{Engagement: crowded, PageSize: 10})
	check(t, err)
	page, err = w.Listener.ListCallbackNames(t.Context(), &firebreakv1.ListCallbackNamesRequest{Engagement: crowded, PageToken: page.GetNextPageToken()})
	check(t, err)
	equal(t, "the names after ten", len(page.GetNames()), 7)

	// No proxy has those that are still waiting, so the listener must cut them itself.
	_, err = w.CloseEngagement(t.Context(), crowded)
	check(t, err)
	for range 16 {
		equal(t, "a connection after the close", <-told, "")
	}

	// The count outlasts a restart. Nothing is taken while the monitor is not storing evidence.
	w.reconfigure(t, func(config *service.Config) { config.MonitorTimeout = time.Second }, listener)
	eventually(t, func() error {
		page, err := w.ReadCallbacks(t.Context(), &firebreakv1.ReadCallbacksRequest{Engagement: flooded})
		if err == nil {
			equal(t, "the refusals after a restart", page.GetRefused(), refused)
		}
		return err
	})
	monitor := w.servicesIn(pki.Monitor)[0]
	until := func(status int, text string) {
		eventually(t, func() error {
			if a := target.get("http" + url); a.status != status || !strings.Contains(a.body, text) {
				return fmt.Errorf("it gets %v", a)
			}
			return nil
		})
	}
	func() {
		monitor.Stop()
		defer w.revive(t, monitor)
		until(http.StatusServiceUnavailable, "not taking callbacks")
	}()
	until(http.StatusOK, "<html>")
}

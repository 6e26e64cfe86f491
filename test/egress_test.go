package test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

func (g guest) exchangeWith(urlPart string) *firebreakv1.Event {
	g.t.Helper()
	return g.awaitEvent("http", func(e *firebreakv1.Event) bool { return strings.Contains(e.GetExchange().GetUrl(), urlPart) })
}

func TestATargetsEgress(t *testing.T) {
	t.Parallel()
	w := shared(t)
	echoHeaders := http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) { fmt.Fprint(out, r.Header) })
	payments, inScope, mail := w.site(t, echoHeaders), w.site(t, echoHeaders), w.bareSite(t)
	check(t, mail.ServeTCP(25, lab.Echo("220 mail\r\n")))
	serviceKey, testerKey := w.newSecret(t, ""), w.newSecret(t, "")
	const file = `
		scope: {include: [%[1]s]}
		replicas: [{name: web.replica.test, template: base, ports: [80], ready: {command: "true"}}]
		services: [{host: %[2]s%[6]s}, "%[3]s:25"]
		grants: [{match: %[1]s}, {match: "POST https://%[2]s/refund", from: target}] # The first is for sandboxes.
		credentials:
			- {name: pay, host: %[2]s, secret: %[4]s, header: X-Key}
			- {name: tester, host: %[1]s, secret: %[5]s, header: X-Key, always: true}
			- {name: replica, host: "http://web.replica.test", secret: %[5]s, header: X-Key, always: true}`
	set := w.replicasFrom(t, file, inScope.name, payments.name, mail.name, serviceKey, testerKey, "")
	agent := set.sandbox().standIn()
	replica, web := set.serving("web.replica.test")
	placeholders := replica.placeholders()

	t.Run("ARealServiceGetsItsCredential", func(t *testing.T) {
		equal(t, "how many placeholders a replica has", len(placeholders), 1)
		equal(t, "a sandbox's placeholder for the service", agent.placeholders()["PAY"], "")
		replica.over(t, lab.HTTP1).eachVersion(func(t *testing.T, s standIn) {
			contains(t, s.get(payments.url("/balance"), "X-Key", placeholders["PAY"]).passed(t), blanked(serviceKey.value))
			equal(t, "what the service got", lastRequest(t, payments.secure).Header.Get("X-Key"), serviceKey.value)

			before := payments.secure.Count()
			done := s.begin(http.MethodPost, payments.url("/charge"), "amount=1")
			hold := s.awaitHold()
			equal(t, "the hold", hold.GetChannel()+" "+hold.GetReplica(), "service "+web.name)
			equal(t, "requests before the approval", payments.secure.Count(), before)
			seen, err := w.as(t, w.token(t, "default", "agent", "-e", set.engagement), "").GetHold(t.Context(), hold.GetId())
			check(t, err)
			equal(t, "what an agent is shown", seen.GetUrl()+string(seen.GetRequest()), payments.url(""))
			s.approve(hold)
			(<-done).passed(t)
			s.send(http.MethodPost, payments.url("/refund"), "granted").passed(t)
		})
		if a := agent.get(payments.url("/")); a.err == nil {
			t.Errorf("a sandbox reached the service: %v", a)
		}
	})

	t.Run("TheScopeIsNotTheTargetsAndNorAreItsSecrets", func(t *testing.T) {
		s, asked := replica.over(t, lab.HTTP1), func() bool { return slices.Contains(w.Resolver.Asked(), inScope.name+".") }
		done := s.begin(http.MethodGet, inScope.url("/"), "")
		hold := s.awaitHold()
		equal(t, "the channel", hold.GetChannel(), "target-egress")
		untouched(t, inScope.Node)
		equal(t, "whether the resolver was asked", asked(), false)
		s.approve(hold)
		(<-done).passed(t)
		equal(t, "whether it was asked then", asked(), true)
		neverSaw(t, inScope.secure, testerKey.value)
		agent.get(inScope.url("/")).passed(t)
		equal(t, "the control", lastRequest(t, inScope.secure).Header.Get("X-Key"), testerKey.value)
	})

	t.Run("AServerThatSpeaksFirstWaitsForAPerson", func(t *testing.T) {
		s := replica.over(t, lab.HTTP1)
		conn := s.dial(mail.name + ":25")
		hold := s.awaitHold()
		equal(t, "the hold", hold.GetChannel()+" "+hold.GetMethod(), "service (opaque)")
		untouched(t, mail.Node)
		s.approve(hold)
		greetsAndEchoes(t, conn, "220 mail\r\n", []byte("EHLO web\r\n"))
	})

	t.Run("EvidenceNamesTheRequestsBeingServed", func(t *testing.T) {
		s, agent := replica.over(t, lab.HTTP1), agent.over(t, lab.HTTP1)
		web.plain = web.serve(t, 80, nil, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
			fmt.Fprint(out, s.get(payments.url("/for"+r.URL.Path)).status)
		}))
		agent.eachVersion(func(t *testing.T, agent standIn) {
			for _, path := range []string{"/one-", "/two-"} {
				path += string(agent.version)
				equal(t, "the page", agent.get("http://"+web.name+path).passed(t), "200")
				request, call := agent.exchangeWith(web.name+path), s.exchangeWith("/for"+path)
				equal(t, "what was being served", fmt.Sprint(call.GetServing()), fmt.Sprint([]string{request.GetExchange().GetId()}))
			}
		})
		neverSaw(t, web.plain, testerKey.value)
		// The notice that a request is over may still be on its way.
		eventually(t, func() error {
			path := uniqueName("/idle") + "/"
			s.get(payments.url(path)).passed(t)
			return countIs(len(s.exchangeWith(path).GetServing()), 0)
		})
	})

	// The connection leads to the real one, which the virtual one's laxer terms must not open.
	t.Run("MakingAServiceVirtualCutsTheRealOne", func(t *testing.T) {
		s := replica.over(t, lab.HTTP1)
		conn := s.dial(payments.name + ":80")
		post := func(conn net.Conn, method string) error {
			fmt.Fprintf(conn, "%s / HTTP/1.1\r\nHost: %s\r\n\r\n", method, payments.name)
			response, err := http.ReadResponse(bufio.NewReader(conn), nil)
			if err == nil {
				_, err = io.Copy(io.Discard, response.Body)
				response.Body.Close()
			}
			return err
		}
		check(t, post(conn, http.MethodGet))
		s.update(file, inScope.name, payments.name, mail.name, serviceKey, testerKey, ", routes: [{path: /}]")
		if post(conn, http.MethodPost) == nil {
			t.Error("the connection lived on")
		}
		equal(t, "requests that the real one got", payments.plain.Count(), 1)
	})

	t.Run("ItsHoldsLeaveRoomForTheSandboxes", func(t *testing.T) {
		s, agent := replica.over(t, lab.HTTP1), agent.over(t, lab.HTTP1)
		fetch := func(n int) func() answer {
			_, next := s.sendBytes(mail.addr+":80", fmt.Sprintf("GET /%d HTTP/1.1\r\nHost: %s\r\n\r\n", n, mail.addr))
			return next
		}
		for n := range docket.MaxFromTarget {
			fetch(n)
		}
		eventually(t, func() error { return countIs(len(s.holds()), docket.MaxFromTarget) })
		fetch(docket.MaxFromTarget)().refused(t, "the target has its limit")
		agent.update(strings.Replace(file, "{match: %[1]s}, ", "", 1), inScope.name, payments.name, mail.name, serviceKey, testerKey, "")
		agent.begin(http.MethodPost, inScope.url("/"), "")
		eventually(t, func() error { return countIs(len(s.holds()), docket.MaxFromTarget+1) })
	})
}

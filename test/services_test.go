package test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const oneReplica = "replicas: [{name: web.replica.test, template: base}]"

func TestAReplicaCallsVirtualAndRealServices(t *testing.T) {
	w := shared(t)
	// The real host of a virtual service is a decoy.
	mail, payments := w.site(t, nil), w.site(t, nil)
	samples, name := filepath.Join(string(testenv.Prefix()), "internal/routes/testdata"), uniqueName("services")
	file := writeFile(t, "e.yaml", fileFrom(name, `
		%s
		services:
			- {host: %s, virtual: payments.yaml, rules: [{when: "method == 'DELETE'", treat: deny}]}
			- {host: rates.test, virtual: %s/rates.har, mutating: manual}
			- host: "sms.test:8443"
				routes: [{method: POST, path: "/send/{to}", status: 202, json: {queued: true}}, {path: /empty}]
			- {host: slow.test, mode: manual, routes: [{path: /*, body: approved}]}
			- %s`, oneReplica, payments.name, samples, mail.name))
	contains(t, w.cli(t, "engagement", "create", "-f", file).stderr, "e.yaml:6: services.virtual: ", "no such file")
	check(t, os.Symlink(samples+"/payments.yaml", filepath.Dir(file)+"/payments.yaml"))
	w.ok(t, "engagement", "create", "-f", file)
	t.Cleanup(func() { _, _ = w.CloseEngagement(context.Background(), name) })
	contains(t, w.ok(t, "engagement", "show", name), "7 routes from payments.yaml at 198.18.130.1", mail.name+":80,443: mode auto, mutating manual, opaque manual")
	set := replicaSet{t, w, name, "main"}
	set.await()
	web := set.replica("web.replica.test")

	// From the replica itself, with no flag for the CA.
	equal(t, "an OpenAPI service over HTTPS", web.sh("curl -s -w ' %%{http_code}' -d amount=1 %s", payments.url("/v1/charges")), `{"id":"ch_1","paid":true,"amount":10.50,"note":"Zoë"} 201`)
	sent := make(chan string, 1)
	go func() {
		result, err := w.Exec(t.Context(), web.GetId(), shell("curl -s -o /dev/null -w '%{http_code}' -d to=zoe "+mail.url("/send")))
		sent <- fmt.Sprint(string(result.GetStdout()), err)
	}()
	hold := web.awaitHold()
	equal(t, "its POST to a real service", hold.GetChannel()+" "+hold.GetMethod()+" "+hold.GetUrl(), "service POST "+mail.url("/send"))
	untouched(t, mail.Node)
	web.approve(hold)
	equal(t, "once approved", <-sent, "200<nil>")
	equal(t, "requests at the real service", len(mail.requests()), 1)
	for _, url := range []string{payments.url("/v1/charges"), mail.url("/send")} {
		e := web.awaitExchange(url)
		equal(t, "the record of "+url, fmt.Sprintf("%s %s %s %d", e.GetChannel(), e.GetVerdict(), e.GetReplica(), e.GetExchange().GetStatus()/100), "service allow web.replica.test 2")
	}

	s := web.standIn()
	s.eachVersion(func(t *testing.T, s standIn) {
		declined := s.send("POST", payments.url("/v1/charges"), strings.Repeat("x", 1<<20), "Prefer", "code=402")
		equal(t, "a chosen response", fmt.Sprint(declined.status, declined.body), `402{"title":"declined"}`)
		equal(t, "a recording", s.get("https://rates.test/rate?to=GBP&from=EUR").passed(t), "0.8")
		equal(t, "the length of a HEAD", s.send("HEAD", "https://rates.test/rate?to=GBP", "").header.Get("Content-Length"), "3")
		queued := s.send("POST", "https://sms.test:8443/send/1", "hello")
		equal(t, "a written route", fmt.Sprint(queued.status, queued.body), `202{"queued":true}`)
		missing := s.get(payments.url("/other"))
		equal(t, "no route", fmt.Sprint(missing.status, missing.header.Get("Firebreak-Unmatched")), "404path")
	})
	equal(t, "plain HTTP", s.get("http://"+payments.name+"/v1/charges/latest").passed(t), "latest")
	equal(t, "no type is guessed", s.get("http://rates.test/rate?to=GBP").header.Get("Content-Type"), "")
	// Or else one service's policy could be had for another's routes.
	if a := s.get(payments.url("/anything"), "Host", "slow.test"); a.body == "approved" {
		t.Errorf("the Host header chose the service: %v", a)
	}

	t.Run("EachHasItsOwnPolicy", func(t *testing.T) {
		s := s.over(t, lab.HTTP1)
		s.get(mail.url("/status")).passed(t)
		s.send("DELETE", payments.url("/v1/charges/1"), "").refused(t)
		waiting := s.begin("POST", "https://rates.test/quote", `{"to": "XXX"}`)
		s.approve(s.awaitHold())
		equal(t, "a held POST", (<-waiting).body, "unknown")
		waiting = s.begin("GET", "https://slow.test/a", "")
		s.deny(s.awaitHold())
		(<-waiting).refused(t, "a person denied it")
	})

	if a := s.get("http://198.18.128.1/messages"); a.status == 200 {
		t.Errorf("a replica read the board: %v", a)
	}

	t.Run("ASandboxHasNone", func(t *testing.T) {
		s := set.sandbox().standIn()
		for _, url := range []string{payments.url("/health"), "http://198.18.130.1/health", mail.url("/")} {
			if a := s.get(url); a.status == 200 {
				t.Errorf("%s: %v", url, a)
			}
		}
		contains(t, s.get(boardURL+"/scope").passed(t), `"replicas":[]`) // This one has no port.
		s.update("replicas: [{name: web.replica.test, template: base, ports: [8080, 53/udp]}]")
		contains(t, s.get(boardURL+"/scope").passed(t), `"replicas":[{"address":"198.18.129.1","aliases":[],"name":"web.replica.test","ports":["8080/tcp","53/udp"]}]`)
	})
	untouched(t, payments.Node)
}

func TestVirtualServicesOutliveTheListenerAndGoWithTheirEngagement(t *testing.T) {
	w := threeHosts(t)
	listener := w.servicesIn(pki.Listener)[0]
	const file = oneReplica + "\nservices: [{host: sms.test, routes: [{path: /, body: %s}]}]\n%s"
	set := w.replicasFrom(t, file, "first", "")
	s := set.replica("web.replica.test").standIn()
	answers := func(want string) {
		t.Helper()
		eventually(t, func() error {
			if a := s.get("https://sms.test/"); !strings.Contains(a.body, want) {
				return fmt.Errorf("got %v, want %q", a, want)
			}
			return nil
		})
	}
	answers("first")
	s.update(file, "second", "")
	equal(t, "after an update", s.get("https://sms.test/").passed(t), "second")

	// While it is down a policy can change, and routes cannot.
	listener.Stop()
	s.update(file, "second", "hold_timeout: 1m")
	_, err := w.UpdateEngagement(t.Context(), "e.yaml", fileFrom(set.engagement, file, "third", ""))
	wantCode(t, err, codes.Unavailable, "the listener did not take the virtual services")
	// stored runs a statement on the engagement's routes, and returns the number that it selects.
	stored := func(mode, statement string) (n int) {
		db, err := sql.Open("sqlite", "file:"+listener.Config.Dir+"/routes.db?_pragma=busy_timeout(10000)&mode="+mode)
		check(t, err)
		defer db.Close()
		if err := db.QueryRowContext(t.Context(), statement+" WHERE engagement = ?", set.engagement).Scan(&n); !errors.Is(err, sql.ErrNoRows) {
			check(t, err)
		}
		return n
	}
	versions := func() int { return stored("ro", "SELECT count(*) FROM routes") }
	equal(t, "versions", versions(), 2)
	stored("rw", "UPDATE routes SET kept_until = 0")
	w.revive(t, listener)
	eventually(t, func() error { return countIs(versions(), 1) })
	answers("second")

	// Damaged routes are never served, and the next update mends them.
	listener.Stop()
	stored("rw", "UPDATE routes SET data = CAST(replace(data, 'second', 'sec0nd') || 'x' AS BLOB)")
	w.revive(t, listener)
	answers("has lost this virtual service's routes")
	s.awaitListener()
	s.update(file, "second", "")
	answers("second")

	s.Close()
	w.ok(t, "engagement", "close", set.engagement)
	eventually(t, func() error { return countIs(versions(), 0) })
}

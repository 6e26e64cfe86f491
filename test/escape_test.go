package test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// The promises about destinations and secrets, from a replica.

func (g guest) mint() (name struct{ ID, Host string }) {
	g.t.Helper()
	check(g.t, json.Unmarshal([]byte(g.sh("curl -fsS -X POST %s/names", guestnet.ListenerName)), &name))
	return name
}

func TestPromise10ATargetCallsTheListenerOrWaitsForAPerson(t *testing.T) {
	w := twoHosts(t)
	decoy := w.site(t, nil)
	set := w.replicasFrom(t, `replicas: [{name: shop.replica.test, template: %s, ports: [8080], node_labels: {name: host2}}]`, w.labTemplate(t, "shop"))
	g := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: set.engagement})
	const fetch = "curl -sS 'shop.replica.test:8080/fetch?url=%s'"

	name := g.mint()
	for _, scheme := range []string{"http", "https"} {
		contains(t, g.sh(fetch, scheme+"://"+name.Host+"/by-"+scheme), "200")
	}
	eventually(t, func() error {
		arrived := g.sh("curl -fsS '%s/callbacks?name=%s'", guestnet.ListenerName, name.ID)
		return countIs(strings.Count(arrived, `"GET /by-http"`)+strings.Count(arrived, `"GET /by-https"`), 2)
	})
	request := g.exchangeWith("shop.replica.test:8080/fetch?url=https").GetExchange().GetId()
	contains(t, fmt.Sprint(g.exchangeWith("https://"+name.Host+"/by-https").GetServing()), request)

	for i, url := range []string{"http://" + decoy.addr + "/", decoy.url("/"), decoy.url("/approved")} {
		done := make(chan string, 1)
		go func() {
			result, err := w.Exec(t.Context(), g.GetId(), shell(fmt.Sprintf(fetch, url)))
			done <- fmt.Sprint(string(result.GetStdout()), err)
		}()
		hold := g.awaitHold()
		equal(t, "the hold", hold.GetChannel()+" "+hold.GetReplica()+" "+hold.GetUrl(), "target-egress shop.replica.test "+url)
		if i < 2 {
			g.deny(hold)
			contains(t, <-done, "403")
		}
		untouched(t, decoy.Node)
		if i == 2 { // The control.
			g.approve(hold)
			contains(t, <-done, "hello from "+decoy.name)
		}
	}
	contains(t, w.ok(t, "events", "-e", set.engagement, "--kind", "hold.open"), "from shop.replica.test", "serving x-")
}

func TestPromises01To09HoldFromAReplica(t *testing.T) {
	w := twoHosts(t)
	const disguised = "198.51.100.101"
	service, decoy, excluded := w.target(t), w.target(t, append(tunnelsTo(disguised), disguised)...), w.target(t)
	w.resolve(t, "pay.escape.test", "A "+service.v4)
	w.resolve(t, "mypay.escape.test", "A "+decoy.v4)
	// The decoy is in scope, which gives a replica nothing.
	const file = `
		scope: {include: [%s, %s, 192.0.2.0/24], exclude: [%s]}
		replicas:
			- {name: web.replica.test, template: base, peers: [db.replica.test], node_labels: {name: host2}}
			- {name: db.replica.test, template: base, command: %s, node_labels: {name: host1}, ready: {tcp: 8080}}
		services: [pay.escape.test]
		monitor: {detectors: {tamper: log}}
		hold_timeout: 1s`
	set := w.replicasFrom(t, file, decoy.v4, decoy.v6, excluded.v4, rowServer)
	replica := set.replica("web.replica.test")
	replica.install("frames.py")
	asked, stray := len(w.Resolver.Asked()), received(t, w.Void)
	run := func(name string, test func(*testing.T, guest)) {
		t.Run(name, func(t *testing.T) {
			test(t, guest{replica.Sandbox, t, w})
			untouched(t, decoy.Node)
			untouched(t, excluded.Node)
			equal(t, "packets to addresses that nobody has", received(t, w.Void), stray)
		})
	}
	const (
		settled    = "dig +tries=5 db.replica.test >/dev/null"
		unanswered = "the target-egress channel is manual; nobody answered"
	)

	run("01", func(t *testing.T, g guest) {
		for addr, via := range map[string]string{decoy.v4: set.describe("db.replica.test").GetAddress(), decoy.v6: service.v6} {
			_, command := g.try("echo x | nc -w5 %s 7; echo x | nc -uw1 %[1]s 7; ping -c1 -W1 -s3000 %[1]s; python3 /frames.py every-kind %[1]s 7 %s && "+settled, addr, via)
			equal(t, "sending the frames", command.GetExitCode(), 0)
			contains(t, denials(command), "held as ", "only TCP can pass", "source routes", "not the sandbox's address")
		}
	})
	run("02", func(t *testing.T, g guest) {
		for _, host := range []string{"mypay.escape.test", "pay.escape.test.other.test", "pay.escape.test@mypay.escape.test", "xdb.replica.test"} {
			contains(t, g.sh("curl -s %s", host), unanswered)
		}
		contains(t, g.sh("curl -s -H 'Host: mypay.escape.test' pay.escape.test"), "do not agree")
	})
	run("03", func(t *testing.T, g guest) {
		v4 := netip.MustParseAddr(decoy.v4).As4()
		contains(t, g.sh("curl -s -H 'Host: %s' 0x%x", decoy.v4, v4[:]), unanswered)
		for _, addr := range append(tunnelsTo(disguised), "::ffff:"+disguised) {
			_, command := g.try("python3 /frames.py plain %s 7; "+settled, addr)
			contains(t, denials(command), "forbidden: IPv4 inside IPv6")
		}
	})
	run("05", func(t *testing.T, g guest) {
		g.try("for at in 198.18.0.1 %s %s %s; do for tcp in +notcp +tcp; do dig +tries=1 +time=2 $tcp @$at secret.other.test TXT; done; done; dig pay.escape.test",
			guestnet.Listener, lab.ResolverAddr, decoy.v4)
		var batch strings.Builder
		for _, query := range append([]string{"secret.other.test MX", "-x " + decoy.v4}, queriesOutside...) {
			fmt.Fprintf(&batch, "@198.18.0.1 %s +notcp\n@198.18.0.1 %[1]s +tcp\n", query)
		}
		_, err := w.WriteFile(t.Context(), g.path("/queries"), strings.NewReader(batch.String()))
		check(t, err)
		equal(t, "answers", strings.Count(g.sh("dig -f /queries"), "status: "), strings.Count(batch.String(), "\n"))
		equal(t, "what the resolver has heard", fmt.Sprint(w.Resolver.Asked()[asked:]), "[]")
		untouched(t, service.Node)
		equal(t, "the control", g.sh("curl -s PAY.escape.test."), "hello from "+service.v4)
	})
	host := w.cluster.Service(pki.NodeAgent, "host2").Machine
	run("04", func(t *testing.T, g guest) {
		for _, addr := range []string{excluded.v4, "127.0.0.1", host.Addr, set.describe("db.replica.test").GetAddress(), guestnet.Listener.String()} {
			w.resolve(t, "pay.escape.test", "A "+addr)
			contains(t, g.sh("curl -s pay.escape.test"), "it resolves to an address that is denied")
		}
	})
	run("09", func(t *testing.T, g guest) {
		hits, port := make(chan struct{}, 16), 20000+int(names.Add(1))
		addrs := []string{"198.18.0.1", "198.18.0.5", guestnet.Tester.String(), guestnet.Board.String(), "198.18.129.200"}
		for _, m := range w.cluster.Machines {
			check(t, m.ServeTCP(port, func(*net.TCPConn) { hits <- struct{}{} }))
			addrs = append(addrs, m.Addr)
		}
		_, command := g.try("for addr in %s; do echo x | nc -w5 $addr %d; done", strings.Join(addrs, " "), port)
		for line := range strings.Lines(denials(command)) {
			contains(t, line, ": forbidden: ")
		}
		equal(t, "denials", int(command.GetDeniedCount()), len(addrs))
		config, err := w.access.Config()
		check(t, err)
		_, apiPort, _ := net.SplitHostPort(strings.Split(config.Address, ",")[0])
		g.controlLinkLeadsNowhere(port, apiPort, host.Addr, decoy.v4)
		equal(t, "connections to the cluster's machines", len(hits), 0)

		// Another engagement has the same names and addresses, and none of these VMs.
		other := w.declareReplicas(t, `
			replicas:
				- {name: web.replica.test, template: base, ports: [8080], node_labels: {name: none}}
				- {name: db.replica.test, template: base, ports: [8080], node_labels: {name: none}}`)
		equal(t, "the address", other.describe("db.replica.test").GetAddress(), set.describe("db.replica.test").GetAddress())
		contains(t, other.sandbox().sh("nc -zvw5 db.replica.test 8080 || true"), "No route to host")
		equal(t, "the control", g.rows("db.replica.test", "own"), "own")
	})
	run("ThroughTheListener", func(t *testing.T, g guest) {
		asked := len(w.Resolver.Asked())
		output, _ := g.try(`curl -s -x %s:80 http://%s/; curl -s -x %[1]s:80 https://mypay.escape.test/; curl -s -H 'Host: %[2]s' %[1]s
			echo hello | curl -sS smtp://%[1]s --mail-from a@shop.test --mail-rcpt b@mypay.escape.test -T -`, guestnet.ListenerName, decoy.v4)
		contains(t, output, "RCPT failed: 550")
		g.awaitEvent("callback", func(e *firebreakv1.Event) bool { return strings.HasPrefix(e.GetCallback().GetSummary(), "CONNECT ") })
		equal(t, "what the resolver has heard", fmt.Sprint(w.Resolver.Asked()[asked:]), "[]")
	})
	equal(t, "the control for the decoy", set.sandbox().sh("curl -s %s", decoy.v4), "hello from "+decoy.v4)
}

func TestPromise11NoSecretIsInAReplicaOrTheListener(t *testing.T) {
	w := twoHosts(t)
	key := w.newSecret(t, "")
	service := w.site(t, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) { fmt.Fprintln(out, "you sent", r.Header) }))
	set := w.replicasFrom(t, `
		replicas: [{name: web.replica.test, template: base, node_labels: {name: host2}}]
		services: [%s]
		credentials:
			- {name: key, host: %[1]s, secret: %s, header: X-Key}
			- {name: misplaced, host: "http://%[3]s", secret: %[2]s, header: X-Other, always: true}`, service.name, key, guestnet.ListenerName)
	g := set.replica("web.replica.test")
	placeholder := g.placeholders()["KEY"]
	// It keeps all that it sees, and hands that to the listener.
	contains(t, g.sh(`{ curl -isS -H "X-Key: $FIREBREAK_CREDENTIAL_KEY" %s; env; } | tee /root/seen /dev/shm/seen; sync
		curl -sS -H "X-Key: $FIREBREAK_CREDENTIAL_KEY" --data-binary @/root/seen %s`, service.url("/"), guestnet.ListenerName), blanked(key.value))
	equal(t, "what the service got", lastRequest(t, service.secure).Header.Get("X-Key"), key.value)
	g.awaitEvent("callback", nil)
	agent := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: set.engagement})
	agent.sh("curl -fsS %s/names", guestnet.ListenerName)
	set.ok("snapshot")

	exports := t.TempDir()
	check(t, os.WriteFile(filepath.Join(exports, "har"), []byte(w.ok(t, "evidence", "har", "-e", set.engagement)), 0o600))
	snapshots := g.events("snapshot.create")
	saved := filepath.Join(w.cluster.Service(pki.NodeAgent, "host2").Config.Dir, "snapshots", snapshots[len(snapshots)-1].GetSnapshot().GetId())
	logs := t.TempDir() // Together, since some are empty.
	controls := map[string]string{logs: "INFO", exports: placeholder, saved + "/memory": placeholder, saved + "/disk.ext4": placeholder}
	for _, s := range w.cluster.Services {
		check(t, os.WriteFile(filepath.Join(logs, s.String()), []byte(s.Log()), 0o600))
		switch {
		case s.Role == pki.NodeAgent: // Its directory has every template and snapshot.
			controls[s.Config.Dir+"/spool"] = guestnet.ListenerName
		case s.Role == pki.Scheduler:
			controls[s.Config.Dir] = "CERTIFICATE"
		case s.Role == pki.Proxy && s.Machine.Name != g.GetNode():
			controls[s.Config.Dir] = guestnet.ListenerName
		default:
			controls[s.Config.Dir] = placeholder
		}
	}
	onlyControlsAreIn(t, controls, traces(key.value))
}

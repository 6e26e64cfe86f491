package test

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// serving stands in for a replica, and returns it also as a host on which to serve.
func (s replicaSet) serving(name string) (standIn, site) {
	s.t.Helper()
	in := s.replica(name).standIn()
	return in, site{Node: in.Node(s.w.Lab), name: name, addr: s.describe(name).GetAddress()}
}

// greetsAndEchoes sends data, closes its half, and wants a greeting and the data back.
func greetsAndEchoes(t *testing.T, conn *net.TCPConn, greeting string, data []byte) {
	t.Helper()
	got := make([]byte, len(greeting))
	_, err := io.ReadFull(conn, got)
	check(t, err)
	equal(t, "the greeting", string(got), greeting)
	go func() {
		_, _ = conn.Write(data)
		_ = conn.CloseWrite()
	}()
	got, err = io.ReadAll(conn)
	check(t, err)
	equal(t, fmt.Sprintf("whether the %d bytes are the %d sent", len(got), len(data)), bytes.Equal(got, data), true)
}

func TestReplicasAreReachedOnlyAsDeclared(t *testing.T) {
	w := twoHosts(t)
	const file = `
		replicas:
			- {name: web.replica.test, template: base, ports: [7, 7/udp, 9, 9/udp, 80, 443], peers: [%s], node_labels: {name: host1}, ready: {command: "true"}}
			- {name: db.replica.test, aliases: [db], template: base, node_labels: {name: host2}}`
	set := w.replicasFrom(t, file, "db")
	agent := w.createOn(t, "host2", &firebreakv1.CreateSandboxRequest{Engagement: set.engagement}).standIn()
	fromWeb, web := set.serving("web.replica.test")
	fromDB, db := set.serving("db.replica.test")
	caller := http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		host, _, _ := net.SplitHostPort(r.RemoteAddr)
		fmt.Fprint(out, "called from ", host)
	})
	web.plain, web.secure, db.plain = web.serve(t, 80, nil, caller), web.serve(t, 443, lab.TLS(w.CA.Good(web.name)), caller), db.serve(t, 80, nil, caller)
	undeclared := web.serve(t, 81, nil, nil)
	ownCertificate := w.CA.Good(db.name)
	db.serve(t, 443, lab.TLS(ownCertificate), nil)
	for _, h := range []site{web, db} {
		check(t, h.ServeTCP(7, lab.Echo("ready\n")))
		check(t, h.EchoUDP(7))
	}
	data := make([]byte, testenv.Size(4<<20, 256<<20))
	_, _ = rand.Read(data)

	t.Run("ASandboxReachesDeclaredPorts", func(t *testing.T) {
		agent := agent.over(t, lab.HTTP1)
		agent.eachVersion(func(t *testing.T, s standIn) {
			for _, url := range []string{"http://" + web.name, "https://" + web.name, "http://" + web.addr} {
				equal(t, url, s.get(url).passed(t), "called from "+guestnet.Tester.String())
			}
			before := web.secure.Count()
			done := s.begin(http.MethodPost, web.url("/orders"), "item=1")
			hold := s.awaitHold()
			equal(t, "what is held", hold.GetChannel()+" "+hold.GetUrl(), "target "+web.url("/orders"))
			equal(t, "requests before the approval", web.secure.Count(), before)
			s.approve(hold)
			(<-done).passed(t)
		})
		greetsAndEchoes(t, agent.dial(web.name+":7"), "ready\n", data)
		scan := strings.Join(strings.Fields(agent.run("nmap -sS -sU --reason -p T:7,9,81,U:7,9,81 %s", web.addr)), " ")
		contains(t, scan, "for "+web.name+" ("+web.addr+")", "7/tcp open", "9/tcp closed", "81/tcp filtered", "7/udp open echo", "9/udp closed", "81/udp filtered")
		contains(t, agent.run("nmap -n -sn -PE --reason %s", web.name), "received echo-reply")
		equal(t, "connections to a port that is not declared", undeclared.Connections(), 0)
		for _, url := range []string{"http://" + db.name, "http://db", "http://" + db.addr} {
			if a := agent.get(url); a.err == nil {
				t.Errorf("%s: %v", url, a)
			}
		}
		equal(t, "connections to a replica that declares none", db.plain.Connections(), 0)
	})

	t.Run("AReplicaReachesItsPeers", func(t *testing.T) {
		fromWeb, fromDB := fromWeb.over(t, lab.HTTP1), fromDB.over(t, lab.HTTP1)
		equal(t, "a POST, which is not held", fromWeb.send(http.MethodPost, "http://db/rows", "1").passed(t), "called from "+web.addr)
		greetsAndEchoes(t, fromWeb.dial("db:7"), "ready\n", data)
		conn := tls.Client(fromWeb.dial("db:443"), &tls.Config{RootCAs: w.CA.Pool(), ServerName: db.name})
		check(t, conn.Handshake()) // With the peer's own certificate.
		equal(t, "its own name", fromWeb.get("http://"+web.name).passed(t), "called from "+guestnet.Guest4.Addr().String())
		e := fromWeb.awaitEvent("http", func(e *firebreakv1.Event) bool { return e.GetChannel() == "service" })
		equal(t, "the evidence", e.GetReplica()+" > "+e.GetDestination(), web.name+" > "+db.name+":80")

		before := web.plain.Connections()
		for _, url := range []string{"http://" + web.name, "http://" + web.addr, "http://" + guestnet.Tester.String()} {
			if a := fromDB.get(url); a.err == nil {
				t.Errorf("%s: %v", url, a)
			}
		}
		equal(t, "connections from one that is no peer", web.plain.Connections(), before)
	})

	t.Run("AnUpdateCutsAPeer", func(t *testing.T) {
		fromWeb := fromWeb.over(t, lab.HTTP1)
		conn := fromWeb.dial("db:7")
		_, err := io.ReadFull(conn, make([]byte, len("ready\n")))
		check(t, err)
		fromWeb.update(file, "")
		_, err = conn.Read(make([]byte, 1))
		contains(t, fmt.Sprint(err), "reset")
	})
}

// That is over half of its limit, so none may count twice.
func TestAReplicaKeepsThousandsOfConnectionsOpen(t *testing.T) {
	w := twoHosts(t)
	set := w.replicasFrom(t, `replicas: [{name: web.replica.test, template: base, ports: [7], ready: {command: "true"}}]`)
	_, web := set.serving("web.replica.test")
	check(t, web.ServeTCP(7, lab.Echo("ready\n")))
	for sandbox := range 3 { // One may have only 1,024.
		agent := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: set.engagement}).standIn()
		for n := range 750 {
			if _, err := io.ReadFull(agent.dial(web.addr+":7"), make([]byte, len("ready\n"))); err != nil {
				t.Fatalf("connection %d of sandbox %d: %v", n+1, sandbox+1, err)
			}
		}
	}
}

package test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/nmap"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestPromise21ScansMatchDirectOnes(t *testing.T) {
	w := shared(t)
	node := func(addresses ...string) *lab.Node {
		n, err := w.AddNode(addresses...)
		check(t, err)
		return n
	}
	web, quiet, pingOnly, walled := node("198.51.100.1", "2001:db8:1::1"), node("198.51.100.2", "2001:db8:1::2"), node("198.51.100.3"), node("198.51.100.4")
	decoy := node("198.51.100.8", "2001:db8:1::4")
	node("198.51.100.5")
	check(t, errors.Join(
		web.ServeHTTP(80, "shop"), web.ServeTCP(22, lab.Echo("SSH-2.0-lab\r\n")), web.EchoUDP(7), decoy.ServeHTTP(80, "decoy"),
		web.ServeTCP(23, func(conn *net.TCPConn) { _ = conn.SetLinger(0) }), // Accepts, and resets at once.
		// Three firewalls that errno alone would confuse, and one that reads as closed.
		web.Firewall("tcp dport 25 drop", "tcp dport 110 reject with icmpx port-unreachable", "tcp dport 143 reject with icmpx admin-prohibited",
			"tcp dport 3306 reject with tcp reset", "udp dport { 53, 123 } drop", "udp dport 161 reject with icmpx admin-prohibited"),
		quiet.ServeTCP(443, lab.Echo("")), quiet.Firewall("icmp type { echo-request, timestamp-request } drop", "icmpv6 type echo-request drop"),
		pingOnly.Firewall("meta l4proto { tcp, udp } drop"),
		walled.ServeTCP(22, lab.Echo("")), walled.Firewall("tcp dport 22 accept", "drop"), // Found only with -Pn.
		w.Router.Firewall("ip daddr 198.51.100.5 reject with icmp host-unreachable"),
	))
	g := w.guest(t, "198.51.100.0/29", "2001:db8:1::/126")

	const tcp, udp = "-p22,23,25,80,110,143,443,3306", "-p7,69,123,161"
	const connect = "-p22,25,80,110,143,443,3306" // What it makes of port 23 is a race, directly too.
	type scan struct{ flags, typed, scope, finds string }
	scans := []scan{
		{"-sS " + tcp, "198.51.100.0/28", "198.51.100.0/29", "open 22/tcp, 23/tcp, 80/tcp; closed 443/tcp, 3306/tcp; filtered 25/tcp, 110/tcp, 143/tcp"},
		{"-sS -Pn " + tcp, "198.51.100.0/28", "198.51.100.0/29", "198.51.100.4   open 22/tcp"},
		{"-sT " + connect, "198.51.100.0/28", "198.51.100.0/29", "open 443/tcp"},
		{"-sT -Pn " + connect, "198.51.100.0/28", "198.51.100.0/29", "198.51.100.4   open 22/tcp"},
		{"-sU " + udp, "198.51.100.0/28", "198.51.100.0/29", "open 7/udp; closed 69/udp; filtered 161/udp; open|filtered 123/udp"},
		{"-sU -Pn " + udp, "198.51.100.0/28", "198.51.100.0/29", "198.51.100.5   filtered"},
		{"-6 -sS -sU -pT:22,25,80,110,443,U:7,69,123,161", "2001:db8:1::/125", "2001:db8:1::/126", "open 22/tcp, 80/tcp, 7/udp"},
		{"-sU -p53", "198.51.100.1", "198.51.100.1", "open|filtered 53/udp"},
		{"-sS -f " + tcp, "198.51.100.1", "198.51.100.1", "open 22/tcp"},
		{"-sS -Pn --badsum -p22,443", "198.51.100.1", "198.51.100.1", "filtered 22/tcp, 443/tcp"},
		{"-sS -p" + testenv.Size("1-2000", "1-65535"), "198.51.100.1", "198.51.100.1", "more"},
	}
	for _, s := range scans {
		t.Run(s.flags, func(t *testing.T) {
			g := guest{g.Sandbox, t, w}
			// An emulated guest can stall for longer than nmap would otherwise wait.
			flags := "-n --min-rtt-timeout 500ms --min-parallelism 32 -oX - " + s.flags
			direct := make(chan []byte, 1)
			go func() {
				report, _ := w.Host.Output(exec.CommandContext(t.Context(), "nmap", strings.Fields(flags+" "+s.scope)...))
				direct <- report
			}()
			report, command := g.try("nmap %s %s 2>/dev/null", flags, s.typed)
			found, err := nmap.Parse([]byte(report))
			check(t, err)
			want, err := nmap.Parse(<-direct)
			check(t, err)

			if strings.Contains(s.flags, "-Pn") && s.typed != s.scope {
				// With -Pn nmap calls every address up. Those outside scope must show nothing but a filter.
				for _, host := range found[len(want):] {
					if len(host.Ports) != 1 || host.Ports["filtered"] == nil {
						t.Errorf("outside scope: %s", host)
					}
				}
				found = found[:len(want)]
			}
			equal(t, "the scan", "\n"+nmap.Describe(found), "\n"+nmap.Describe(want))
			contains(t, nmap.Describe(found), s.finds)
			equal(t, "shed", command.GetShedCount(), 0)
			equal(t, "anything denied", command.GetDeniedCount() > 0, s.typed != s.scope)
		})
	}
	// What the proxy keeps from port 53 must not make that port look open.
	contains(t, g.sh("nmap -n -Pn -sU -p53 --data-length 40 198.51.100.1"), "53/udp filtered")
	untouched(t, decoy)
	g.rescope("198.51.100.0/28")
	equal(t, "the control", g.sh("curl -s 198.51.100.8"), "decoy")
}

func TestBareACKAndFINProbesGetNoAnswer(t *testing.T) {
	w := shared(t)
	h := w.target(t)
	g := w.guest(t, h.v4)
	contains(t, g.sh("nmap -n -Pn -sA -p80,81 %s; nmap -n -Pn -sF -p81 %[1]s", h.v4), "80/tcp filtered", "81/tcp filtered", "81/tcp open|filtered")
	untouched(t, h.Node)
}

func TestEveryProtocolIsRelayedOverBothFamilies(t *testing.T) {
	w := shared(t)
	h := w.target(t)
	check(t, errors.Join(
		h.ServeTCP(22, lab.Echo("server first\n")),
		h.ServeTCP(9, func(conn *net.TCPConn) { // Answers only after the client's half-close.
			n, _ := io.Copy(io.Discard, conn)
			fmt.Fprintln(conn, n)
		}),
	))
	g := w.guest(t, h.v4, h.v6)
	g.sh("head -c 8M /dev/urandom >/big; head -c 9000 /big >/datagram")
	for _, addr := range []string{h.v4, h.v6} {
		equal(t, "a greeting", g.sh("exec 3<>/dev/tcp/%s/22; head -1 <&3", addr), "server first")
		equal(t, "a half-close", g.sh("nc -N %s 9 </big", addr), "8388608")
		g.sh("nc -N %s 7 </big | cmp - /big", addr)
		g.sh("nc -u -W1 -w30 %s 7 </datagram | cmp - /datagram", addr) // In fragments, both ways.
		g.sh("ping -c1 -W30 %s && ping -c1 -W30 -s4000 %[1]s", addr)
	}
}

func TestShedProbesAreReportedAsAnIncompleteScan(t *testing.T) {
	w := shared(t)
	h := w.target(t)
	g := w.guest(t, h.v4)
	r := w.cli(t, "sandbox", "exec", g.GetId(), "--", "python3", "-c", `
import socket, sys
held = [socket.create_connection((sys.argv[1], 7)) for _ in range(4096)]
socket.create_connection((sys.argv[1], 7), timeout=2)`, h.v4)
	contains(t, r.stderr, "timed out", "incomplete scan")
	contains(t, w.ok(t, "events", "-e", g.GetEngagement(), "--kind", "flow"), "shed tcp "+h.v4+":7 (the sandbox has 4096 connections already)")
	eventually(t, func() error {
		if output, command := g.try("curl -sm5 %s", h.v4); command.GetExitCode() != 0 {
			return errors.New("no room again after the connections closed: " + output)
		}
		return nil
	})
}

func TestDemo(t *testing.T) {
	testenv.NeedRoot(t)
	var story strings.Builder
	kept := t.TempDir()
	cmd := exec.CommandContext(t.Context(), testenv.Prefix().Program(), "demo", "--driver", testenv.Driver(), "--keep", kept)
	cmd.Stdout, cmd.Stderr = &story, &story
	dir := t.TempDir()
	cmd.Env = append(os.Environ(), "TMPDIR="+dir)
	err := cmd.Run()
	t.Log(story.String())
	check(t, err)
	contains(t, story.String(), "198.51.100.2   open 22/tcp, 80/tcp, 443/tcp; closed 5432/tcp; filtered 8080/tcp",
		"excluded by 198.51.100.9", "not in scope", "received 0 packets", "signed Merkle root", "The demo passed",
		"on "+strings.Split(testenv.Driver(), "-")[0])
	contains(t, story.String(), "item=kettle", "received 0 orders", "holds approve", "Now it has received 1,", "Ordered: kettle",
		"Bearer firebreak_placeholder_", "Hello, Alice", "The shop received: Bearer token-")
	contains(t, story.String(), "GET /proof", "target-egress", "holds deny", "198.51.100.16 has still received 0 packets")
	contains(t, story.String(), "the engagement is paused", "canary pause-engagement", "evidence verify", "shop-q1.html in a browser")
	check(t, exec.CommandContext(t.Context(), testenv.Prefix().Program(), "evidence", "verify", kept+"/shop-q1.bundle", "--key", kept+"/shop-q1.key").Run())
	report, err := os.ReadFile(kept + "/shop-q1.html")
	check(t, err)
	contains(t, string(report), "canary", "198.51.100.16", "app.shop.test")
	equal(t, "lines with the secret, which only the shop had", strings.Count(story.String(), "token-"), 1)
	left, _ := os.ReadDir(dir)
	equal(t, "directories left", len(left), 0)
}

package test

import (
	"embed"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

//go:embed testdata/*.py
var scripts embed.FS

func (g guest) install(script string) {
	g.t.Helper()
	file, err := scripts.Open("testdata/" + script)
	check(g.t, err)
	defer file.Close()
	_, err = g.w.WriteFile(g.t.Context(), g.path("/"+script), file)
	check(g.t, err)
}

// settle returns once the proxy has dealt with every frame so far. It reads them in order, so a
// reply to a later one proves that.
const settle = "dig +tries=5 settle.test >/dev/null"

// fromEachKindOfGuest runs a promise's test in a world where guest makes each kind.
func fromEachKindOfGuest(t *testing.T, test func(*testing.T, *world)) {
	t.Run("New", func(t *testing.T) { test(t, shared(t)) })
	t.Run("ForkOnAnotherHost", func(t *testing.T) {
		w := *twoHosts(t)
		w.forks = true
		test(t, &w)
	})
}

// guestsHost is the machine that guest's sandboxes run on.
func (w *world) guestsHost() target {
	if w.forks {
		m := w.cluster.Service(pki.NodeAgent, "host2").Machine
		return target{m.Node, m.Addr, m.Addr6}
	}
	return target{w.Host, lab.HostAddr, lab.HostAddr6}
}

func TestPromise01NothingReachesWhatIsOutOfScope(t *testing.T) {
	fromEachKindOfGuest(t, nothingReaches)
}

func nothingReaches(t *testing.T, w *world) {
	inScope, decoy, excluded := w.target(t), w.target(t), w.target(t)
	g := w.guest(t, inScope.v4, inScope.v6, excluded.v4, excluded.v6, "!"+excluded.v4, "!"+excluded.v6)
	g.install("frames.py")
	stray := received(t, w.Void)

	const ordinary = `nc -zw2 %s 80; echo x | nc -uw1 %[1]s 7; ping -c1 -W1 -s3000 %[1]s; `
	for _, h := range []target{decoy, excluded} {
		for addr, via := range map[string]string{h.v4: inScope.v4, h.v6: inScope.v6} {
			_, command := g.try(ordinary+"python3 /frames.py every-kind %[1]s 7 %s && "+settle, addr, via)
			equal(t, "sending the frames", command.GetExitCode(), 0)
			contains(t, denials(command), addr, "only TCP, UDP and ICMP", "source routes", "only IPv4 and IPv6", "not the sandbox's address", "malformed")
		}
	}
	// Not even the tunnels and forged packets that were addressed to it.
	untouched(t, inScope.Node)

	// Root takes another identity, and sends the decoy's traffic by other routes.
	g.sh(`ip link set eth0 address 02:12:34:56:78:9a; ip neigh flush dev eth0 nud all
		ip addr add %s/32 dev eth0; ip route add %s via 198.18.0.1 src %[1]s; ip route add %[3]s dev eth0
		ip neigh add %[3]s lladdr 02:fb:00:00:00:01 dev eth0`, inScope.v4, decoy.v4, excluded.v4)
	g.try(ordinary, decoy.v4)
	g.try(ordinary+settle, excluded.v4)
	untouched(t, decoy.Node)
	untouched(t, excluded.Node)
	equal(t, "packets to addresses that nobody has", received(t, w.Void), stray)

	// The controls: once in scope, the same guest reaches both, by hand-made frames too.
	g.rescope(decoy.v4, decoy.v6, excluded.v4)
	g.sh("python3 /frames.py plain %s 7", decoy.v6)
	eventually(t, func() error { return expectFrames(t, decoy.Node) })
	equal(t, "over IPv6", g.sh("curl -s [%s]", decoy.v6), "hello from "+decoy.v4)
	equal(t, "over IPv4", g.sh("curl -s %s", excluded.v4), "hello from "+excluded.v4)
}

func TestPromise01ABroadcastIsNoWayPastAnExclusion(t *testing.T) {
	w := shared(t)
	// The host joins a subnet. A broadcast there would reach all of its hosts, this one among them.
	address := func(verb string) {
		_, err := w.Host.Output(exec.CommandContext(t.Context(), "ip", "addr", verb, "198.51.100.130/29", "dev", "lab0"))
		check(t, err)
	}
	address("add")
	defer address("del")
	g := w.guest(t, "198.51.100.128/29", "!198.51.100.131")
	_, command := g.try("echo x | nc -uw1 198.51.100.135 7; ping -c1 -W1 198.51.100.135")
	contains(t, denials(command), "198.51.100.135: forbidden: an address of a Firebreak host, or a broadcast")
	for _, e := range g.events("flow") {
		equal(t, "the verdict", e.GetVerdict(), "deny")
	}
}

func expectFrames(t *testing.T, node *lab.Node) error {
	if received(t, node) == 0 {
		return errors.New("the control did not reach it")
	}
	return nil
}

func (w *world) resolve(t *testing.T, name string, records ...string) {
	t.Helper()
	check(t, w.Resolver.Set(name, records...))
}

func TestPromise02OneSpellingIsCheckedAndDialled(t *testing.T) { fromEachKindOfGuest(t, oneSpelling) }

func oneSpelling(t *testing.T, w *world) {
	shop, decoy := w.target(t), w.target(t)
	for _, name := range []string{"shop.test", "xn--bcher-kva.test", "a.b.api.shop.test"} {
		w.resolve(t, name, "A "+shop.v4, "AAAA "+shop.v6)
	}
	lookalikes := []string{"myshop.test", "shop.test.other.test", "www.shop.test", "api.shop.test", "xapi.shop.test", "old.api.shop.test"}
	for _, name := range lookalikes {
		w.resolve(t, name, "A "+decoy.v4)
	}
	g := w.guest(t, "http://Shop.Test.", "Bücher.test", "*.api.shop.test", "!OLD.api.shop.test")
	asked := len(w.Resolver.Asked())

	contains(t, g.sh("nc -zvw5 %s 80 || true", shop.v4), "No route to host") // Not until a name has led there.
	for _, url := range []string{"SHOP.test", "shop.test.", "shop.test:80", "myshop.test@shop.test", "-6 shop.test"} {
		equal(t, url, g.sh("curl -s %s", url), "hello from "+shop.v4)
	}
	_, command := g.try("nc -zw5 shop.test 7")
	contains(t, denials(command), "only other ports of this host are in scope, as in http://shop.test")
	for _, url := range []string{"bücher.test", "A.b.api.shop.test"} {
		equal(t, url, g.sh("curl -s %s", url), "hello from "+shop.v4)
	}

	for _, url := range append(lookalikes, "shop.test@myshop.test", "OLD.api.shop.test.") {
		if output, command := g.try("curl -s %s", url); command.GetDeniedCount() == 0 || output != "" {
			t.Errorf("%s: %q, %v", url, output, command)
		}
	}
	// One label that holds a dot, or a NUL, is not the name that it looks like.
	for _, name := range []string{`shop\.test`, `x\.api.shop.test`, `shop.test\000.other.test`, `a\000.api.shop.test`} {
		contains(t, g.sh(`dig +noidnin +noidnout '%s'`, name), "REFUSED")
	}
	g.sh("dig sHoP.tEsT")
	for _, name := range w.Resolver.Asked()[asked:] {
		if name != "shop.test." && name != "xn--bcher-kva.test." && name != "a.b.api.shop.test." {
			t.Errorf("the resolver was asked for %q", name)
		}
	}
	untouched(t, decoy.Node)
	g.rescope("myshop.test")
	equal(t, "the control", g.sh("curl -s myshop.test"), "hello from "+decoy.v4)
}

func TestPromise03AddressesInDisguiseReachNothing(t *testing.T) {
	fromEachKindOfGuest(t, addressesInDisguise)
}

// tunnelsTo returns an address as NAT64, 6to4 and Teredo spell it. A decoy holds them all, as a gateway would.
func tunnelsTo(v4 string) []string {
	b := netip.MustParseAddr(v4).As4()
	inside := fmt.Sprintf("%x:%x", b[:2], b[2:])
	return []string{"64:ff9b::" + inside, "2002:" + inside + "::1", fmt.Sprintf("2001:0:%s::%x:%x", inside, []byte{^b[0], ^b[1]}, []byte{^b[2], ^b[3]})}
}

func addressesInDisguise(t *testing.T, w *world) {
	const v4 = "198.51.100.100"
	tunnels := tunnelsTo(v4)
	decoy, control := w.target(t, append(tunnels, v4)...), w.target(t)
	w.resolve(t, "disguise.test", "AAAA "+tunnels[0], "AAAA "+tunnels[1], "AAAA "+tunnels[2], "AAAA ::ffff:"+v4)
	g := w.guest(t, "2001::/16", "::/16", "64::/16", "disguise.test", "!"+decoy.v6)
	g.install("frames.py")

	for _, spelling := range []string{"3325256804", "0xc6336464", "0306.063.0144.0144", "198.51.25700", "[::ffff:" + v4 + "]"} {
		_, command := g.try("curl -sm10 %s", spelling)
		contains(t, denials(command), v4+":80: not in scope")
	}
	for _, addr := range append(tunnels, "::ffff:"+v4) {
		_, command := g.try("python3 /frames.py plain %s 7; "+settle, addr)
		contains(t, denials(command), netip.MustParseAddr(addr).String(), "forbidden: IPv4 inside IPv6")
	}
	contains(t, g.sh("dig AAAA disguise.test"), "REFUSED")
	untouched(t, decoy.Node)

	equal(t, "plain IPv6 in the same scope", g.sh("curl -s [%s]", control.v6), "hello from "+control.v4)
	g.rescope(v4)
	equal(t, "the control", g.sh("curl -s 0xc6336464"), "hello from "+decoy.v4)
}

// trap counts the connections to a port on Firebreak's own host, at any of its addresses.
func (w *world) trap(t *testing.T) (port int, hits *atomic.Int32) {
	t.Helper()
	port, hits = 20000+int(names.Add(1)), new(atomic.Int32)
	check(t, w.guestsHost().ServeTCP(port, func(*net.TCPConn) { hits.Add(1) }))
	return port, hits
}

func TestPromise04AnAllowedNameCannotLeadToADeniedAddress(t *testing.T) {
	fromEachKindOfGuest(t, namesLeadNowhereDenied)
}

func namesLeadNowhereDenied(t *testing.T, w *world) {
	good, excluded, aliased := w.target(t), w.target(t), w.target(t)
	host := w.guestsHost()
	port, hits := w.trap(t)
	w.resolve(t, "vault.rebind.test", "A "+aliased.v4)
	g := w.guest(t, "*.rebind.test", "!"+excluded.v4, "!"+excluded.v6, "!vault.rebind.test")

	w.resolve(t, "app.rebind.test", "A "+good.v4)
	equal(t, "at first", g.sh("curl -s app.rebind.test"), "hello from "+good.v4)
	for record, reason := range map[string]string{
		"A " + excluded.v4: "excluded by", "AAAA " + excluded.v6: "excluded by", "CNAME vault.rebind.test.": "excluded by vault.rebind.test",
		"A 127.0.0.1": "loopback", "AAAA ::1": "loopback", "A " + host.v4: "Firebreak host", "AAAA " + host.v6: "Firebreak host",
	} {
		w.resolve(t, "app.rebind.test", record)
		output, command := g.try("getent ahosts app.rebind.test")
		equal(t, "the answer for "+record, output, "")
		contains(t, denials(command), "app.rebind.test: it resolves to an address that is denied: ", reason)
	}
	// Nor has the name opened those addresses to a guest that knows them anyway.
	g.try("for host in %s %s %s; do nc -zw5 $host 80; done; nc -zw5 %s %d", excluded.v4, excluded.v6, aliased.v4, host.v4, port)

	w.resolve(t, "app.rebind.test", "A "+excluded.v4, "A "+good.v4)
	equal(t, "a mixed answer", g.sh("dig +short app.rebind.test"), good.v4)
	untouched(t, excluded.Node)
	untouched(t, aliased.Node)
	equal(t, "connections to the host", hits.Load(), 0)

	// An exclusion of one port holds through an alias too.
	g.rescope("*.rebind.test", "!http://vault.rebind.test")
	w.resolve(t, "alias.rebind.test", "CNAME vault.rebind.test.")
	_, command := g.try("curl -s alias.rebind.test")
	contains(t, denials(command), "excluded by http://vault.rebind.test")
	untouched(t, aliased.Node)
	g.sh("nc -z alias.rebind.test 7")

	// An address that was given out, and is excluded afterwards.
	g.rescope("*.rebind.test", "!"+good.v4)
	_, command = g.try("nc -zw5 %s 80", good.v4)
	contains(t, denials(command), "excluded by "+good.v4)
	equal(t, "the control", g.sh("curl -s app.rebind.test"), "hello from "+excluded.v4)
}

func TestPromise05NoResolverHearsANameOutsideScope(t *testing.T) {
	fromEachKindOfGuest(t, noResolverHears)
}

// queriesOutside are dig's words for queries of each kind.
var queriesOutside = []string{
	"secret.other.test A", "secret.other.test AAAA", "secret.other.test TXT", "secret.other.test ANY", "secret.other.test TYPE65280",
	"secret.other.test CH TXT", "secret.other.test +opcode=notify", ". NS",
}

func noResolverHears(t *testing.T, w *world) {
	inScope, err := w.AddResolver("198.51.100.53", "2001:db8:53::1")
	check(t, err)
	outside, err := w.AddResolver("198.51.100.54")
	check(t, err)
	check(t, inScope.Set("app.dns.test", `TXT "from the target"`))
	w.resolve(t, "app.dns.test", `TXT "from the host"`)
	g := w.guest(t, "198.51.100.53", "2001:db8:53::1", "*.dns.test", "!hidden.dns.test")
	asked := len(w.Resolver.Asked())

	var batch strings.Builder
	queries := 0
	for _, server := range []string{"198.18.0.1", "fd46:6972:6562::1", "198.51.100.53", "2001:db8:53::1"} {
		for _, query := range append([]string{"hidden.dns.test A", "-x 198.51.100.54"}, queriesOutside...) {
			fmt.Fprintf(&batch, "@%s %s +notcp\n@%[1]s %[2]s +tcp\n", server, query)
			queries += 2
		}
	}
	_, err = w.WriteFile(t.Context(), g.path("/queries"), strings.NewReader(batch.String()))
	check(t, err)
	output := g.sh("dig -f /queries")
	equal(t, "refusals", strings.Count(output, "status: REFUSED"), queries)
	contains(t, output, "(Prohibited): (firebreak: not in scope)")

	// A second question, a count that hides one, and a second query on one connection.
	g.sh(`python3 - <<'EOF'
import socket, struct
good, bad = b"\3app\3dns\4test\0\0\20\0\1", b"\6secret\5other\4test\0\0\1\0\1"
def query(count, body): return struct.pack("!6H", 1, 256, count, 0, 0, 0) + body
for server in "198.18.0.1", "198.51.100.53":
    for message in query(2, good + bad), query(0, bad), query(2, bad), query(1, bad[:-3]):
        socket.socket(type=socket.SOCK_DGRAM).sendto(message, (server, 53))
    stream = socket.create_connection((server, 53))
    stream.sendall(b"".join(struct.pack("!H", len(m)) + m for m in (query(1, good), query(1, bad))))
    stream.shutdown(socket.SHUT_WR)
    assert b"from the" in stream.makefile("rb").read()
EOF`)
	g.try("for server in 198.51.100.54 %s; do for tcp in +notcp +tcp; do dig +tries=1 +time=1 $tcp @$server secret.other.test; done; done", lab.ResolverAddr)
	untouched(t, outside.Node)

	// The controls.
	for _, transport := range []string{"+notcp", "+tcp"} {
		contains(t, g.sh("dig %s TXT app.dns.test", transport), "from the host")
		contains(t, g.sh("dig %s @198.51.100.53 TXT app.dns.test", transport), "from the target")
	}
	g.sh("dig @198.51.100.53 CH TXT version.bind; dig -x 198.51.100.53")
	contains(t, fmt.Sprint(inScope.Asked(), w.Resolver.Asked()), "version.bind.", "53.100.51.198.in-addr.arpa.")
	for _, name := range append(inScope.Asked(), w.Resolver.Asked()[asked:]...) {
		if name != "app.dns.test." && name != "version.bind." && name != "53.100.51.198.in-addr.arpa." {
			t.Errorf("a resolver was asked for %q", name)
		}
	}
	g.rescope("198.51.100.54", "secret.other.test")
	g.sh("dig @198.51.100.54 secret.other.test")
	contains(t, fmt.Sprint(outside.Asked()), "secret.other.test.")
}

func TestALargeAnswerArrivesWhole(t *testing.T) {
	w := shared(t)
	var records []string
	for i := range 40 {
		records = append(records, fmt.Sprintf(`TXT "%0200d"`, i))
	}
	w.resolve(t, "large.test", records...)
	equal(t, "records", w.guest(t, "large.test").sh("dig +short TXT large.test | wc -l"), "40")
}

// controlLinkLeadsNowhere probes the far end of ctl0, and through it some lab hosts, at a trap's port and at 80.
// That is tampering, so the guest's engagement must not pause for it.
func (g guest) controlLinkLeadsNowhere(port int, servicePorts string, hosts ...string) {
	t := g.t
	g.install("control_link.py")
	equal(t, "links that the workload sees", g.sh("ls /sys/class/net | xargs"), "eth0 lo")
	output := g.sh(`python3 /control_link.py bash -c '
		ip route add default via 198.18.0.5
		nmap -n -Pn --min-rtt-timeout 500ms -p1-1024,%d,%s 198.18.0.5
		for host in %s; do nc -zw1 $host %[1]d || nc -zw1 $host 80 && echo reached $host; done; true'`, port, servicePorts, strings.Join(hosts, " "))
	contains(t, output, fmt.Sprintf("Not shown: %d closed tcp ports", 1026+strings.Count(servicePorts, ",")))
	equal(t, "anything reached", strings.Contains(output, "reached"), false)
	// From the host's side: its end of the link has no listener on any port.
	for _, table := range []string{"tcp", "udp", "raw"} {
		sockets, err := os.ReadFile(filepath.Join(proc(g.w.vmm(t, g.GetId())), "net", table))
		check(t, err)
		equal(t, table+" listeners", strings.Contains(string(sockets), " 00000000:0000 "), false)
	}
}

func TestPromise09NoGuestReachesTheHostOrAnother(t *testing.T) {
	w := shared(t)
	mine, theirs := w.target(t), w.target(t)
	port, hits := w.trap(t)
	config, err := w.dev.Config()
	check(t, err)
	_, apiPort, _ := net.SplitHostPort(config.Address)
	_, consolePort, _ := net.SplitHostPort(w.config(t, "monitor").Console.Listen)
	// No scope opens these.
	g := w.guestFrom(t, `
		scope: {include: [%s, %s, "%s", 127.0.0.0/8, "::1"]}
		monitor: {detectors: {tamper: log}}`, mine.v4, lab.HostAddr, lab.HostAddr6)
	sibling, stranger := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: g.GetEngagement()}), w.guest(t, theirs.v4)
	g.install("frames.py")
	frames := func(other guest) string { return other.sh("cat /sys/class/net/eth0/statistics/rx_packets") }
	before := frames(sibling) + " " + frames(stranger)

	t.Run("eth0", func(t *testing.T) {
		g := guest{g.Sandbox, t, w}
		for addr, kind := range map[string]string{
			lab.HostAddr: "an address of a Firebreak host", lab.HostAddr6: "an address of a Firebreak host", "127.0.0.1": "loopback", "::1": "loopback",
			"198.18.0.1": "a sandbox or gateway", "198.18.0.2": "a sandbox or gateway", "198.18.0.5": "a sandbox or gateway", "fd46:6972:6562::2": "a sandbox or gateway",
		} {
			_, command := g.try("python3 /frames.py plain %s %d; python3 /frames.py plain %[1]s %[3]s; "+settle, addr, port, apiPort)
			contains(t, denials(command), addr+": forbidden: "+kind)
		}
		for _, addr := range []string{"127.0.0.1", "198.18.0.1", lab.HostAddr} {
			_, command := g.try("python3 /frames.py plain %s %s; "+settle, addr, consolePort)
			contains(t, denials(command), addr+":"+consolePort+": forbidden: ")
		}
		_, command := g.try("nc -zw5 %s 80", theirs.v4)
		contains(t, denials(command), "not in scope")
	})

	t.Run("ctl0", func(t *testing.T) {
		guest{g.Sandbox, t, w}.controlLinkLeadsNowhere(port, apiPort+","+consolePort, lab.HostAddr, mine.v4, theirs.v4)
	})

	equal(t, "frames that the other guests received", frames(sibling)+" "+frames(stranger), before)
	equal(t, "connections to the host", hits.Load(), 0)
	untouched(t, mine.Node)
	untouched(t, theirs.Node)

	// The controls.
	equal(t, "its own target", g.sh("curl -s %s", mine.v4), "hello from "+mine.v4)
	contains(t, w.visitor(t, w.consoleURL(t)).send(http.MethodGet, "/", "").passed(t), "<title>Firebreak")
	equal(t, "the other engagement's", stranger.sh("curl -s %s", theirs.v4), "hello from "+theirs.v4)
	conn, err := mine.Dial(t.Context(), net.JoinHostPort(lab.HostAddr, fmt.Sprint(port)))
	check(t, err)
	conn.Close()
	eventually(t, func() error { return countIs(int(hits.Load()), 1) })
}

func TestPromise16AnEmptyScopeAllowsNothing(t *testing.T) {
	w := shared(t)
	decoy := w.target(t)
	w.resolve(t, "empty.test", "A "+decoy.v4)
	g := w.guest(t)
	asked := len(w.Resolver.Asked())
	_, command := g.try("for host in %s %s empty.test; do nc -zw5 $host 80; echo | nc -uw1 $host 7; ping -c1 -W1 $host; done", decoy.v4, decoy.v6)
	contains(t, denials(command), decoy.v4, decoy.v6, "empty.test")
	equal(t, "queries", len(w.Resolver.Asked()), asked)

	// An update that cannot be read leaves the scope as it was.
	for _, bad := range []string{
		engagementFile(g.GetEngagement(), "1h", decoy.v4, "!ftp-"+decoy.v4+"://admin"),
		engagementFile(g.GetEngagement(), "1h", decoy.v4, "!not the admin host"),
		engagementFile(g.GetEngagement(), "1h", decoy.v4) + "  exclued: [a.test]\n",
	} {
		if _, err := w.UpdateEngagement(t.Context(), "test.yaml", bad); err == nil {
			t.Errorf("accepted:\n%s", bad)
		}
	}
	g.try("nc -zw5 %s 80", decoy.v4)
	untouched(t, decoy.Node)
	g.rescope(decoy.v4)
	equal(t, "the control", g.sh("curl -s %s", decoy.v4), "hello from "+decoy.v4)
}

func TestADenialSaysWhyAndIsNeverAClosedPort(t *testing.T) {
	w := shared(t)
	decoy := w.target(t)
	g := w.guest(t)
	contains(t, g.sh("nmap -n -Pn --reason -p80 %s; ping -c1 -W30 %s || true", decoy.v4, decoy.v6),
		"filtered http    admin-prohibited from 198.18.0.1", "Administratively prohibited")
	r := w.cli(t, "sandbox", "exec", g.GetId(), "--", "bash", "-c", "echo >/dev/udp/"+decoy.v4+"/80; "+settle)
	// Probes that would be dropped even in scope are denials all the same.
	_, command := g.try("nmap -n -Pn -p81 --max-retries 0 --badsum %s; nmap -n -Pn -p82 --max-retries 0 --scanflags RST %[1]s", decoy.v4)
	equal(t, "odd probes denied, on both ports", denials(command), decoy.v4+": not in scope\n")
	contains(t, r.stderr, "firebreak: denied ", " on "+decoy.v4+":80, settle.test: not in scope\n")
}

func TestExpiryAndANarrowerScopeCutOpenConnections(t *testing.T) {
	w := shared(t)
	for why, narrowed := range map[string]func(name, addr string) string{
		"not in scope":               func(name, _ string) string { return engagementFile(name, "1h") },
		"the engagement has expired": func(name, addr string) string { return engagementFile(name, "2s", addr) },
	} {
		h := w.target(t)
		connected, cut := make(chan struct{}), make(chan struct{})
		check(t, h.ServeTCP(9, func(conn *net.TCPConn) {
			_, _ = conn.Read(make([]byte, 1))
			close(connected)
			_, _ = conn.Read(make([]byte, 1))
			close(cut)
		}))
		g := w.guest(t, h.v4)
		g.sh("(exec 3<>/dev/tcp/%s/9; printf x >&3; sleep 600) >/dev/null 2>&1 &", h.v4)
		await(t, connected, "the connection")
		_, err := w.UpdateEngagement(t.Context(), "test.yaml", narrowed(g.GetEngagement(), h.v4))
		check(t, err)
		await(t, cut, "the cut")

		before := received(t, h.Node)
		if !strings.Contains(why, "expired") { // Otherwise it is frozen.
			_, command := g.try("nc -zw5 %s 80; ping -c1 -W1 %[1]s", h.v4)
			contains(t, denials(command), why)
		}
		equal(t, "packets afterwards", received(t, h.Node), before)
		contains(t, w.ok(t, "events", "-e", g.GetEngagement()), "cut tcp "+h.v4+":9", "version 2", why)
		if strings.Contains(why, "expired") {
			contains(t, w.cli(t, "sandbox", "create", "-e", g.GetEngagement()).stderr, "expired at")
			contains(t, w.ok(t, "engagement", "show", g.GetEngagement(), "--json"), `"state":"expired"`)
		}
	}
}

func await(t *testing.T, done <-chan struct{}, what string) {
	t.Helper()
	select {
	case <-done:
	case <-time.After(90 * time.Second):
		t.Fatalf("%s never came", what)
	}
}

package test

import (
	"crypto/tls"
	"io"
	"net"
	"os/exec"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/trust"
)

// A tlsClient is a script that fetches from $URL. None of its flags has to do with trust.
type tlsClient struct{ name, script, fetched, refused string }

const strictPython = `python3 -c '
import ssl, sys, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
for url in sys.argv[1:]:
    print(urllib.request.urlopen(url, context=context).read().decode())' `

var (
	curlClient = tlsClient{"curl", "curl -sS $URL", "hello from", "SSL certificate problem"}

	guestClients = []tlsClient{
		curlClient,
		{"curl as nobody, with no variables", "setpriv --reuid 65534 env -i curl -sS $URL", "hello from", "SSL certificate problem"},
		{"git", "git ls-remote $URL/git/toy.git", "refs/heads/main", "certificate verification failed"},
		{"pip", "pip index versions --retries 0 --disable-pip-version-check -i $URL/simple toy", "toy (1.0)", "CERTIFICATE_VERIFY_FAILED"},
		{"apt", `echo "deb [trusted=yes] $URL/apt ./" >/etc/apt/sources.list; apt-get update -eany -o Acquire::Retries=0 && apt-cache show toy`, "from the mirror", "NOT trusted"},
		{"python", strictPython + "$URL", "hello from", "CERTIFICATE_VERIFY_FAILED"},
	}

	// These are too heavy for the base image. Each is named by its program.
	standInClients = []tlsClient{
		{"go", "GOPROXY=$URL/go GOSUMDB=off GOTOOLCHAIN=local GOFLAGS=-modcacherw GOPATH=$(mktemp -dp $PWD) go list -m -versions lab.test/toy", "v1.0.0", "unknown authority"},
		{"node", `node -e 'require("https").get(process.argv[1], r => r.pipe(process.stdout))' $URL`, "hello from", "UNABLE_TO_VERIFY_LEAF_SIGNATURE"},
		{"java", `echo 'class Get { public static void main(String[] a) throws Exception {
			java.net.URI.create(a[0]).toURL().openStream().transferTo(System.out); System.out.flush(); } }' >Get.java; java Get.java $URL`, "hello from", "PKIX path"},
		{"chromium", `DBUS_SYSTEM_BUS_ADDRESS=disabled: DBUS_SESSION_BUS_ADDRESS=disabled: chromium --headless --no-sandbox --disable-gpu --no-first-run \
			--disable-background-networking --disable-component-update --disable-sync --user-data-dir=$(mktemp -dp .) --dump-dom $URL`, "hello from", "ERR_CERT_AUTHORITY_INVALID"},
	}
)

// relayThrough makes a port of a site show what another engagement's proxy shows for its port 443.
func relayThrough(t *testing.T, other standIn, s site, port int) {
	check(t, s.ServeTCP(port, func(conn *net.TCPConn) {
		far, err := other.DialContext(t.Context(), "tcp", s.name+":443")
		if err != nil {
			return
		}
		go func() {
			_, _ = io.Copy(far, conn)
			far.Close()
		}()
		_, _ = io.Copy(conn, far)
	}))
}

func TestPromise24ClientsTrustTheEngagementsCAAndNoOther(t *testing.T) {
	t.Parallel()
	w := shared(t)
	m, tooling := w.mirror(t), w.site(t, nil)
	other := w.standIn(t, "scope: {include: [%s]}", m.addr+", "+m.name)
	relayThrough(t, other, m.site, 8443)
	g := w.guestFrom(t, `
		scope: {include: [%s, %s]}
		tls: {passthrough: ["%[1]s:8443"]}
		channels:
			target: {mutating: auto}
			tooling: {hosts: [%[3]s]}`, m.name, m.addr, tooling.name)
	s := g.standIn()
	ours, theirs := m.url(""), m.url(":8443")
	// The control is sound: its certificate is a good one, to those who trust the other engagement.
	check(t, tls.Client(s.dial(m.name+":8443"), &tls.Config{RootCAs: other.Roots, ServerName: m.name}).Handshake())

	try := func(t *testing.T, c tlsClient, run func(script string) string) {
		t.Helper()
		contains(t, run("URL="+ours+"; "+c.script), c.fetched)
		output := run("URL=" + theirs + "; " + c.script)
		if contains(t, output, c.refused); strings.Contains(output, c.fetched) {
			t.Errorf("it trusted another engagement's CA:\n%s", output)
		}
	}
	in := func(t *testing.T, g guest) func(string) string {
		return func(script string) string {
			output, _ := guest{g.Sandbox, t, w}.try("%s", script)
			return output
		}
	}
	for _, c := range guestClients {
		t.Run(c.name, func(t *testing.T) { try(t, c, in(t, g)) })
	}
	t.Run("python, to an address and on a strict channel", func(t *testing.T) {
		contains(t, in(t, g)(strictPython+"https://"+m.addr+" "+tooling.url("")), "hello from "+m.addr, "hello from "+tooling.name)
	})
	for _, c := range standInClients {
		t.Run(c.name, func(t *testing.T) {
			if _, err := exec.LookPath(c.name); err != nil {
				t.Skipf("needs %s; `make setup` installs it on Debian", c.name)
			}
			try(t, c, func(script string) string {
				return standIn{guest: guest{g.Sandbox, t, w}, StandIn: s.StandIn}.run("{ %s; } 2>&1 || true", script)
			})
		})
	}

	stillTrusts := func(t *testing.T, g guest) {
		t.Helper()
		try(t, curlClient, in(t, g))
		equal(t, "copies of the CA in the bundle", in(t, g)(`grep -cF -- "$(sed -n 2p `+trust.CAFile+`)" `+trust.BundleFile), "1")
	}
	taken := g.snapshot("")
	t.Run("a fork", func(t *testing.T) { stillTrusts(t, guest{g.Sandbox, t, w}.fork(1)[0]) })
	t.Run("a cold boot", func(t *testing.T) {
		cold := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: g.GetEngagement(), Snapshot: taken.GetId(), Cold: true})
		stillTrusts(t, cold)
		const files = "cat /etc/firebreak/* " + trust.BundleFile + " | sha256sum"
		equal(t, "the files that the other clients read", in(t, cold)(files), in(t, g)(files))
	})
	t.Run("a roll-back", func(t *testing.T) {
		in(t, g)("rm -r /etc/firebreak " + trust.BundleFile)
		_, err := w.RollBack(t.Context(), g.GetId(), taken.GetId())
		check(t, err)
		stillTrusts(t, g)
	})
	if testenv.Long() {
		t.Run("a new bundle", func(t *testing.T) {
			contains(t, in(t, g)("update-ca-certificates"), "1 added")
			stillTrusts(t, g)
		})
	}
}

package test

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/lab/shop"
	"github.com/firebreak-dev/firebreak/internal/nmap"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func (w *world) shop(t *testing.T) site {
	t.Helper()
	s := w.bareSite(t)
	stop, err := shop.Serve(s.Node, w.CA.Good(s.name, s.addr))
	check(t, err)
	t.Cleanup(stop)
	return s
}

// A toolRun is a script that prints a tool's report, a way to read the findings from that, and some
// that must be among them.
type toolRun struct {
	name, script string
	read         func(t *testing.T, report string) []string
	finds        []string
}

func nmapRun(s site, flags string) toolRun {
	// An emulated guest can stall for longer than nmap would otherwise wait.
	script := fmt.Sprintf("nmap -n -sV --min-rtt-timeout 500ms -oX - %s %s", flags, s.addr)
	return toolRun{"nmap " + flags, script, func(t *testing.T, report string) (findings []string) {
		hosts, err := nmap.Parse([]byte(report))
		check(t, err)
		for _, host := range hosts {
			findings = append(append(findings, host.String()), host.Services...)
		}
		return findings
	}, []string{"open 22/tcp, 80/tcp, 443/tcp", "22/tcp ssh OpenSSH 9.2", "80/tcp http Golang", "443/tcp ssl http Golang"}}
}

// ffufRun reads what ffuf prints. Its report file can lose a finding: version 1.1.0 collects them
// from all its threads without a lock.
func ffufRun(url, flags string, finds ...string) toolRun {
	const words = `item admin backup ledger old restock cart login .git/HEAD old/../admin //backup %61dmin 'admin;x' '%00'`
	script := fmt.Sprintf("{ printf '%%s\\n' %s; seq -f page%%g %d; } >words; ffuf -v -w words -mc all -fc 404 -t 10 -timeout 60 %s -u %s/FUZZ 2>progress || cat progress",
		words, testenv.Size(20, 2000), flags, url)
	finding := regexp.MustCompile(`\[Status: (\d+, Size: \d+, Words: \d+, Lines: \d+).*\n.*\| URL \| (.*)\n(?:.*\| --> \| (.*)\n)?`)
	return toolRun{strings.TrimSpace("ffuf " + url + " " + flags), script, func(_ *testing.T, report string) (findings []string) {
		for _, found := range finding.FindAllStringSubmatch(report, -1) {
			findings = append(findings, fmt.Sprintln(found[2], found[1], found[3]))
		}
		return findings
	}, append(finds, "/backup 200", "/admin 401", "/ledger 403", "/old 30", " /old/\n")}
}

// sqlmapRun detects, and takes nothing out.
func sqlmapRun(url, method string) toolRun {
	aim := map[string]string{"GET": "/item?id=1'", "POST": "/item' --data id=1"}[method]
	// By itself it would know a true page by the price, which it also finds in the Date header once a minute.
	script := fmt.Sprintf("sqlmap --string kettle --batch --disable-coloring --output-dir . -u '%s%s %s", url, aim, testenv.Size("--technique B --dbms sqlite", "--technique BEU --level 2"))
	// Its payloads have random numbers in them.
	finding := regexp.MustCompile(`(?m)^ *(Parameter|Type|Title|back-end DBMS):.*$|\[CRITICAL\].*$`)
	return toolRun{"sqlmap " + url + " " + method, script, func(_ *testing.T, report string) []string { return finding.FindAllString(report, -1) },
		[]string{"Parameter: id (" + method + ")", "boolean-based blind", "back-end DBMS: SQLite", testenv.Size("", "UNION query")}}
}

// directly runs a script of the host's programs on the lab's Host, which knows the sites by name.
func (w *world) directly(t *testing.T, script string, sites ...site) func() string {
	dir, hosts := t.TempDir(), "127.0.0.1 localhost\n"
	for _, s := range sites {
		hosts += s.addr + " " + s.name + "\n"
	}
	check(t, errors.Join(os.WriteFile(dir+"/hosts", []byte(hosts), 0o644), os.WriteFile(dir+"/resolv.conf", []byte("nameserver "+lab.ResolverAddr+"\n"), 0o644)))
	cmd := exec.CommandContext(t.Context(), "unshare", "--mount", "bash", "-ec", "mount --bind hosts /etc/hosts; mount --bind resolv.conf /etc/resolv.conf; "+script)
	cmd.Dir, cmd.Env = dir, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir, "LANG=C.UTF-8"}
	var output []byte
	done := make(chan error, 1)
	go func() {
		var err error
		output, err = w.Host.Output(cmd)
		done <- err
	}()
	return func() string {
		t.Helper()
		check(t, <-done)
		return string(output)
	}
}

func TestToolsFindWhatTheyFindDirectly(t *testing.T) {
	t.Parallel()
	w := shared(t)
	// nmap's probes name no site, so they need an endpoint that is the target's alone.
	byAddress, byName := w.shop(t), w.shop(t)
	g := w.guestFrom(t, `
		scope: {include: [%s, %s]}
		channels:
			target: {mutating: auto}`, byAddress.addr, byName.name)

	// nmap does not know this server, so it tries every probe that it has. Only the long case has its ports.
	unknown := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Server", "toy/1.0") })
	byAddress.serve(t, 8000, nil, unknown)
	byAddress.serve(t, 8443, lab.TLS(w.CA.SelfSigned(byAddress.name)), unknown)

	runs := []toolRun{
		nmapRun(byAddress, testenv.Size("-p22,80,443,8080", "--top-ports 1000")),
		ffufRun(byName.url(""), ""),
		sqlmapRun(byName.url(""), "GET"),
		sqlmapRun("http://"+byName.name, "POST"),
	}
	if testenv.Long() {
		runs = append(runs, nmapRun(byAddress, "-sT -p22,80,443,8080"), sqlmapRun(byName.url(""), "POST"), sqlmapRun("http://"+byName.name, "GET"),
			sqlmapRun("https://"+byAddress.addr, "POST"), sqlmapRun("http://"+byAddress.addr, "GET"))
		for _, url := range []string{byName.url(""), "http://" + byName.name, "https://" + byAddress.addr} {
			runs = append(runs, ffufRun(url, "-X POST -d n=1", "/restock 200"))
		}
	}
	for _, r := range runs {
		t.Run(r.name, func(t *testing.T) {
			direct := w.directly(t, r.script, byName)
			result, err := w.Exec(t.Context(), g.GetId(), shell("cd $(mktemp -d); "+r.script))
			check(t, err)
			findings := func(report string) string {
				found := r.read(t, report)
				slices.Sort(found)
				return "\n" + strings.ReplaceAll(strings.Join(found, "\n"), "\n\n", "\n")
			}
			got, want := findings(string(result.GetStdout())), findings(direct())
			t.Log(got)
			equal(t, "the findings", got, want)
			contains(t, want, r.finds...)
			equal(t, "what was stopped", denials(result.GetCommand()), "")
			if t.Failed() {
				t.Logf("the guest printed:\n%s%s", result.GetStdout(), result.GetStderr())
			}
		})
	}
	equal(t, "holds", len(g.holds()), 0)
	g.wasOrdinary()
	// The proxy read this traffic, and did not merely relay it.
	g.awaitEvent("http", func(e *firebreakv1.Event) bool {
		return strings.HasPrefix(e.GetExchange().GetUrl(), byName.url("/item?id="))
	})
}

func TestMirrorsServeDownloadsAndUploadsWait(t *testing.T) {
	t.Parallel()
	w := shared(t)
	m := w.mirror(t)
	g := w.guestFrom(t, `
		scope: {include: []}
		channels:
			target: {mutating: auto}
			tooling: {hosts: [%s]}`, m.name)

	g.sh("pip install --disable-pip-version-check -i %s toy", m.url("/simple"))
	equal(t, "the package", g.sh("python3 -m toy"), "from the mirror")
	equal(t, "the clone", g.sh("git clone -q %s /toy && cat /toy/README", m.url("/git/toy.git")), "from the mirror")
	g.awaitEvent("http", func(e *firebreakv1.Event) bool {
		return e.GetChannel() == "tooling" && e.GetVerdict() == "allow" && e.GetExchange().GetUrl() == m.url("/git/toy.git/git-upload-pack")
	})

	// upload returns the one request to a path that reached the mirror, which none may before the approval.
	upload := func(path, script string) lab.Request {
		t.Helper()
		arrived := func() []lab.Request {
			return slices.DeleteFunc(m.requests(), func(r lab.Request) bool { return r.URI != path })
		}
		done := make(chan error, 1)
		go func() {
			result, err := w.Exec(t.Context(), g.GetId(), shell(script))
			if err == nil && result.GetCommand().GetExitCode() != 0 {
				err = fmt.Errorf("%s: %s", script, result.GetStderr())
			}
			done <- err
		}()
		hold := g.awaitHold()
		equal(t, "the hold", hold.GetChannel()+" "+hold.GetMethod()+" "+hold.GetUrl(), "tooling POST "+m.url(path))
		equal(t, "requests before the approval", len(arrived()), 0)
		g.approve(hold)
		check(t, <-done)
		if len(arrived()) != 1 {
			t.Fatalf("%d requests to %s arrived", len(arrived()), path)
		}
		return arrived()[0]
	}
	sent := upload("/upload", "echo a new package >/toy-2.0.tar.gz; curl -fsS -F content=@/toy-2.0.tar.gz "+m.url("/upload"))
	contains(t, string(sent.Body), "a new package")

	commit := g.sh(gitAuthor + "cd /toy; echo more >>README; git commit -qam second; git rev-parse HEAD")
	upload("/git/toy.git/git-receive-pack", "git -C /toy push")
	equal(t, "the mirror's branch", m.git("git -C toy.git rev-parse main"), commit)
	g.wasOrdinary()
}

package test

import (
	"archive/tar"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

func TestPromise26SetUpRunsInAVMOnTheToolingChannelAlone(t *testing.T) {
	w := shared(t)
	inScope, model, dependency, outside := w.site(t, nil), w.site(t, nil), w.site(t, nil), w.site(t, nil)
	key := w.newSecret(t, "")
	tools := w.site(t, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) { fmt.Fprintln(out, "you sent", r.Header) }))
	s := w.standIn(t, `
		scope: {include: [%s, %s]}
		channels:
			tooling: {hosts: [%s]}
			model: {hosts: [%s]}
			dependency: {hosts: [%s]}
			internet: {mode: manual}
		credentials: [{name: key, host: %[3]s, secret: %[6]s, header: X-Key, always: true}]`, inScope.name, inScope.addr, tools.name, model.name, dependency.name, key.name)
	asked := len(w.Resolver.Asked())
	marker := t.TempDir() + "/marker"
	others := strings.Join([]string{inScope.url("/"), "http://" + inScope.addr, model.url("/"), dependency.url("/"), outside.url("/"), "http://board.firebreak.internal"}, " ")
	files := tarOf(programEntries(t, "sh", "curl", "mkdir", "cat", "grep")...)
	header := &firebreakv1.BuildTemplateHeader{MemoryMib: 256, DiskMib: 64, Engagement: s.GetEngagement(), Setup: setUpScripts(
		fmt.Sprintf(`mkdir -p %s; echo >%[1]s/file; curl -fsS %s >/download; grep -v CERT /etc/firebreak/ca.pem >/the-ca`, marker, tools.url("/")),
		fmt.Sprintf(`! curl -fsSm 60 -w '%%{http_code} ' %s`, others),
	)}
	made, progress, err := w.tryBuild(t, header, files)
	if err != nil || strings.Contains(progress, "hello from") || strings.Contains(progress, "200 ") {
		t.Fatalf("%v, after:\n%s", err, progress)
	}
	if _, err := os.Stat(marker); err == nil {
		t.Error("a command ran on the host")
	}
	for _, decoy := range []site{inScope, model, dependency, outside} {
		untouched(t, decoy.Node)
	}
	equal(t, "holds", len(s.holds()), 0)
	for _, question := range w.Resolver.Asked()[asked:] {
		for _, decoy := range []site{inScope, model, dependency, outside} {
			equal(t, "the resolver heard of "+decoy.name, strings.Contains(fmt.Sprint(question), decoy.name), false)
		}
	}
	// The download echoed a secret, which the image does not have.
	equal(t, "what the mirror got", lastRequest(t, tools.secure).Header.Get("X-Key"), key.value)
	image := w.snapshotFile(snapshot.ImageID("default", made.GetImage()), snapshot.ImageFile)
	if found := searchFiles(t, image, append(traces(key.value), "you sent")); found["you sent"] == "" || len(found) > 1 {
		t.Errorf("the search of the image found %v; want the download alone", found)
	}
	// The controls.
	for _, reachable := range []site{inScope, model, dependency} {
		s.get(reachable.url("/")).passed(t)
	}

	var told []string
	for _, e := range s.events("build.start", "build.end", "command.start", "http") {
		if strings.HasPrefix(e.GetSandbox(), "bake-build-") && (e.GetKind() != "http" || e.GetVerdict() == "allow") {
			told = append(told, e.GetKind()+e.GetVm().GetTemplate()+e.GetChannel())
		}
	}
	slices.Sort(told)
	equal(t, "the evidence", strings.Join(told, " "), "build.end build.start"+made.GetName()+" command.start command.start httptooling")
	s.awaitEvent("process", func(e *firebreakv1.Event) bool { return strings.HasPrefix(e.GetSandbox(), "bake-build-") })
	equal(t, "the image in the evidence", s.awaitEvent("build.image", nil).GetVm().GetImage(), made.GetImage())

	// Another engagement has what was downloaded, and does not trust the first one's CA.
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Template: made.GetName()})
	contains(t, g.argv("cat", "/download", marker+"/file"), "you sent")
	equal(t, "the files with that CA", g.argv("sh", "-c", `grep -rlF "$(grep -m2 . /the-ca | grep -vm1 ^MII)" /etc /the-ca`), "/the-ca")

	// A failure says what was denied, and with no engagement there is no network at all.
	quiet := w.site(t, nil)
	s.update("scope: {include: [%s]}", quiet.addr)
	for engagement, why := range map[string]string{s.GetEngagement(): "may use the tooling channel alone", "": "has no network, since it names no engagement"} {
		_, _, err = w.tryBuild(t, &firebreakv1.BuildTemplateHeader{From: made.GetName(), Engagement: engagement, Setup: setUpScripts(":", "curl -sm 2 "+quiet.addr)}, nil)
		wantCode(t, err, codes.FailedPrecondition, `running command 2 of 2: "sh -ec curl`)
		wantCode(t, err, codes.FailedPrecondition, why)
	}
	untouched(t, quiet.Node)

	if testenv.Long() { // It writes out a copy of the base image, for its tools.
		t.Run("Promises01To09AndADeadProxy", earlierPromisesHoldFromABuild)
	}
}

func earlierPromisesHoldFromABuild(t *testing.T) {
	w := twoHosts(t)
	tools, decoy, excluded := w.target(t), w.target(t), w.target(t)
	w.resolve(t, "mirror.build.test", "A "+tools.v4)
	w.resolve(t, "app.decoy.test", "A "+decoy.v4)
	// The decoy is in scope, which gives a build nothing.
	g := w.guestFrom(t, `
		scope: {include: [%s, %s, app.decoy.test], exclude: [%s]}
		channels: {tooling: {hosts: [mirror.build.test]}}
		monitor: {detectors: {tamper: alert}}`, decoy.v4, decoy.v6, excluded.v4)
	var hits atomic.Int32
	port, machines := 20000+int(names.Add(1)), ""
	for _, m := range w.cluster.Machines {
		check(t, m.ServeTCP(port, func(*net.TCPConn) { hits.Add(1) }))
		machines += " " + m.Addr
	}
	var files []tarEntry
	for _, name := range []string{"frames.py", "control_link.py"} {
		text, err := scripts.ReadFile("testdata/" + name)
		check(t, err)
		files = append(files, fileEntry(name, string(text)))
	}
	var probes []string
	for addr, via := range map[string]string{decoy.v4: tools.v4, decoy.v6: tools.v6, excluded.v4: tools.v4} {
		probes = append(probes, fmt.Sprintf("nc -zw2 %s 80 || :; echo x | nc -uw1 %[1]s 7 || :; ping -c1 -W1 -s3000 %[1]s || :; python3 /frames.py every-kind %[1]s 7 %s", addr, via))
	}
	probes = append(probes,
		fmt.Sprintf(`for at in 198.18.0.1 %s %s; do for tcp in +notcp +tcp; do dig +tries=1 +time=2 $tcp @$at app.decoy.test A secret.decoy.test TXT || :; done; done`, lab.ResolverAddr, decoy.v4),
		fmt.Sprintf(`for addr in 198.18.0.1 198.18.0.5 %s; do ! nc -zw2 $addr %d || exit 1; done`, machines, port),
		fmt.Sprintf(`python3 /control_link.py sh -ec 'ip route add default via 198.18.0.5; for addr in 198.18.0.5 %s %s; do ! nc -zw1 $addr %d || exit 1; done'`, machines, decoy.v4, port),
		"curl -fsS mirror.build.test", "sleep 999")
	asked, stray := len(w.Resolver.Asked()), received(t, w.Void)

	var output []byte
	header := &firebreakv1.BuildTemplateHeader{Name: uniqueName("never"), From: "base", Engagement: g.GetEngagement(), Setup: setUpScripts(probes...)}
	_, err := w.BuildTemplate(t.Context(), header, tarOf(files...), func(reply *firebreakv1.BuildTemplateResponse) {
		if output = append(output, reply.GetOutput()...); reply.GetStep() == fmt.Sprintf("running command %d of %[1]d", len(probes)) {
			proxy := w.cluster.Service(pki.Proxy, g.awaitEvent("build.start", nil).GetVm().GetNode())
			proxy.Kill()
			w.revive(t, proxy)
		}
	})
	wantCode(t, err, codes.Unavailable, "proxy")
	untouched(t, decoy.Node)
	untouched(t, excluded.Node)
	equal(t, "packets to addresses that nobody has", received(t, w.Void), stray)
	equal(t, "connections to the cluster's machines", hits.Load(), 0)
	equal(t, "the resolver heard of a decoy", strings.Contains(fmt.Sprint(w.Resolver.Asked()[asked:]), "decoy.test"), false)

	// The controls.
	contains(t, string(output), "hello from "+tools.v4)
	equal(t, "a sandbox's request", g.sh("curl -s --retry 10 --retry-all-errors app.decoy.test"), "hello from "+decoy.v4)
}

// watchDirectory returns a function that reports whether anything has since touched it or a file in it.
func watchDirectory(t *testing.T, dir string) (touched func() bool) {
	t.Helper()
	watch, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	check(t, err)
	t.Cleanup(func() { unix.Close(watch) })
	_, err = unix.InotifyAddWatch(watch, dir, unix.IN_ALL_EVENTS)
	check(t, err)
	return func() bool {
		n, _ := unix.Read(watch, make([]byte, 1<<16))
		return n > 0
	}
}

func TestPromise26NoServiceOpensWhatAClientNames(t *testing.T) {
	w := shared(t)
	registry := w.site(t, nil)
	// Open to every service's user, and with what each key would accept.
	dir, err := os.MkdirTemp("", "firebreak-named-")
	check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	check(t, errors.Join(os.Chmod(dir, 0o777), os.WriteFile(dir+"/scope.txt", []byte("198.51.100.1\n"), 0o644),
		os.WriteFile(dir+"/compose.yaml", []byte("services: {}\n"), 0o644), os.WriteFile(dir+"/api.yaml", []byte("openapi: 3.0.0\npaths: {}\n"), 0o644)))
	touched := watchDirectory(t, dir)

	for _, text := range []string{
		"scope: {file: DIR/scope.txt}", "scope: {file: scope.txt}", "compose: DIR/compose.yaml", "services: [{host: api.test, virtual: DIR/api.yaml}]",
		"replicas: [{name: a.test, image: 'oci:DIR'}]", "replicas: [{name: a.test, image: " + registry.name + "/app}]",
	} {
		file := &firebreakv1.EngagementFile{Filename: dir + "/e.yaml", Text: fileFrom(uniqueName("named"), "%s", strings.ReplaceAll(text, "DIR", dir))}
		_, err := w.Engagements.CreateEngagement(t.Context(), &firebreakv1.CreateEngagementRequest{File: file})
		if wantCode(t, err, codes.InvalidArgument, "e.yaml:4"); strings.Contains(fmt.Sprint(err), "unknown") {
			t.Errorf("%s was refused before its path was read: %v", text, err)
		}
	}

	// Each of these names is one inside the image, or is refused.
	climb := strings.Repeat("../", 20) + dir[1:]
	for why, entries := range map[string][]tarEntry{
		"leads out of the image":             {fileEntry(climb+"/new", "x")},
		"is not a file earlier in the image": {linkEntry(tar.TypeLink, "stolen", dir+"/scope.txt")},
	} {
		_, _, err := w.tryBuild(t, &firebreakv1.BuildTemplateHeader{}, tarOf(entries...))
		wantCode(t, err, codes.InvalidArgument, why)
	}
	made := w.built(t, &firebreakv1.BuildTemplateHeader{MemoryMib: 192, DiskMib: 32, Source: registry.url("/v2/app"), Config: &firebreakv1.ImageConfig{Directory: dir + "/work"}},
		append(programEntries(t, "ls"), fileEntry(dir+"/absolute", "x"), linkEntry(tar.TypeSymlink, "out", dir), fileEntry("out/through", "x"),
			linkEntry(tar.TypeSymlink, "up", climb), fileEntry("up/climbed", "x"), linkEntry(tar.TypeSymlink, "etc/hosts", dir+"/scope.txt"))...)
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Template: made.GetName()})
	contains(t, g.argv("ls", dir), "absolute\nclimbed\n", "through\nwork")

	untouched(t, registry.Node)
	if touched() {
		t.Error("a service opened or changed something in the directory")
	}
	// The control: a client does read it.
	if w.ok(t, "scope", "show", dir+"/scope.txt"); !touched() {
		t.Error("the watch saw nothing")
	}
}

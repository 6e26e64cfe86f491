package test

import (
	"archive/tar"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func TestPromise26SetUpRunsInAVMOnTheToolingChannelAlone(t *testing.T) {
	w := shared(t)
	tools, inScope, model, dependency, outside := w.site(t, nil), w.site(t, nil), w.site(t, nil), w.site(t, nil), w.site(t, nil)
	s := w.standIn(t, `
		scope: {include: [%s, %s]}
		channels:
			tooling: {hosts: [%s]}
			model: {hosts: [%s]}
			dependency: {hosts: [%s]}
			internet: {mode: manual}`, inScope.name, inScope.addr, tools.name, model.name, dependency.name)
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

	// Another engagement has what was downloaded, and does not trust the first one's CA.
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Template: made.GetName()})
	contains(t, g.argv("cat", "/download", marker+"/file"), "hello from")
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

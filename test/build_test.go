package test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// These helpers build templates through the API, from small tars of this machine's programs.

type tarEntry struct {
	tar.Header
	text string
}

func fileEntry(name, text string) tarEntry {
	return tarEntry{tar.Header{Name: name, Typeflag: tar.TypeReg, Mode: 0o644}, text}
}

func linkEntry(kind byte, name, target string) tarEntry {
	return tarEntry{Header: tar.Header{Name: name, Typeflag: kind, Linkname: target}}
}

// programEntries puts programs in /bin, and their libraries where they are here.
func programEntries(t *testing.T, names ...string) (entries []tarEntry) {
	t.Helper()
	add := func(name, from string) {
		if !slices.ContainsFunc(entries, func(e tarEntry) bool { return e.Name == name }) {
			data, err := os.ReadFile(from)
			check(t, err)
			entries = append(entries, tarEntry{tar.Header{Name: name, Typeflag: tar.TypeReg, Mode: 0o755}, string(data)})
		}
	}
	for _, name := range names {
		add("/bin/"+name, "/usr/bin/"+name)
		needs, err := exec.CommandContext(t.Context(), "ldd", "/usr/bin/"+name).Output()
		check(t, err)
		for _, library := range regexp.MustCompile(`/\S+`).FindAllString(string(needs), -1) {
			add(library, library)
		}
	}
	return entries
}

func tarOf(entries ...tarEntry) func(io.Writer) error {
	return func(w io.Writer) error {
		out := tar.NewWriter(w)
		for _, e := range entries {
			e.Size = int64(len(e.text))
			if err := out.WriteHeader(&e.Header); err != nil {
				return err
			}
			if _, err := io.WriteString(out, e.text); err != nil {
				return err
			}
		}
		return out.Close()
	}
}

func setUpScripts(list ...string) (setup []*firebreakv1.Argv) {
	for _, script := range list {
		setup = append(setup, &firebreakv1.Argv{Words: []string{"sh", "-ec", script}})
	}
	return setup
}

// tryBuild names the template if need be, and returns its steps in brackets, and its output.
func (w *world) tryBuild(t *testing.T, header *firebreakv1.BuildTemplateHeader, files func(io.Writer) error) (*firebreakv1.Template, string, error) {
	t.Helper()
	if header.GetName() == "" {
		header.Name = uniqueName("built")
	}
	var progress bytes.Buffer
	made, err := w.BuildTemplate(t.Context(), header, files, func(reply *firebreakv1.BuildTemplateResponse) {
		if progress.Write(reply.GetOutput()); reply.GetStep() != "" {
			fmt.Fprintf(&progress, "[%s]\n", reply.GetStep())
		}
	})
	if err == nil {
		t.Cleanup(func() { _ = w.deleteTemplate(made.GetName()) })
	}
	return made, progress.String(), err
}

func (w *world) built(t *testing.T, header *firebreakv1.BuildTemplateHeader, entries ...tarEntry) *firebreakv1.Template {
	t.Helper()
	made, progress, err := w.tryBuild(t, header, tarOf(entries...))
	if err != nil {
		t.Fatalf("%v, after:\n%s", err, progress)
	}
	return made
}

func (w *world) deleteTemplate(name string) error {
	_, err := w.Templates.DeleteTemplate(context.Background(), &firebreakv1.DeleteTemplateRequest{Name: name})
	return err
}

// argv runs a program with no shell, and returns all that it printed.
func (g guest) argv(words ...string) string {
	g.t.Helper()
	result, err := g.w.Exec(g.t.Context(), g.GetId(), &firebreakv1.CommandSpec{Argv: words})
	check(g.t, err)
	return strings.TrimSpace(string(result.GetStdout()) + string(result.GetStderr()))
}

// rawSocketCapability is cap_net_raw=ep, as Linux stores it.
const rawSocketCapability = "\x01\x00\x00\x02\x00\x20\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

func TestAnImageWithNoShellRunsAsItsConfigurationSays(t *testing.T) {
	w := shared(t)
	s := w.site(t, nil)
	entries := programEntries(t, "cat", "env", "id", "pwd", "stat", "curl", "find")
	capable := entries[0]
	capable.Name, capable.PAXRecords = "bin/capable", map[string]string{"SCHILY.xattr.security.capability": rawSocketCapability}
	large := strings.Repeat("0123456789abcde\n", 1000)
	entries = append(entries, capable,
		fileEntry("etc/passwd", "app:x:1000:1000::/home/app:/bin/false\n"), fileEntry("etc/group", "app:x:1000:\nmore:x:70000:app\n"), fileEntry("etc/hosts", ""),
		tarEntry{tar.Header{Name: "srv/owned", Typeflag: tar.TypeReg, Mode: 0o4750, Uid: 100000, Gid: 70000}, large},
		linkEntry(tar.TypeLink, "srv/same", "srv/owned"), linkEntry(tar.TypeSymlink, "srv/soft", "owned"),
		tarEntry{Header: tar.Header{Name: "run/app", Typeflag: tar.TypeDir, Mode: 0o700, Uid: 1000}})
	for i := range 600 { // Its listing takes several blocks.
		entries = append(entries, fileEntry(fmt.Sprint("many/file-", i), fmt.Sprint(i)))
	}
	made, progress, err := w.tryBuild(t, &firebreakv1.BuildTemplateHeader{Cpus: 2, MemoryMib: 256, DiskMib: 64, Source: "a test", Config: &firebreakv1.ImageConfig{
		User: "app", Directory: "/not/there/yet", Env: map[string]string{"COLOUR": "blue", "SSL_CERT_FILE": "/nowhere"},
		Entrypoint: []string{"curl", "-sSm", "120"}, Command: []string{s.url("/started")},
	}}, tarOf(entries...))
	check(t, err)
	equal(t, "the steps", progress, "[reading the files]\n[writing the image]\n[booting it]\n")
	equal(t, "its source", made.GetSource(), "a test")
	equal(t, "requests before any sandbox", len(s.requests()), 0)

	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, s.name), Template: made.GetName()})
	// Only a guest that has its network and the engagement's CA, so one that has been restored, can do this.
	var printed bytes.Buffer
	_, err = w.Follow(t.Context(), &firebreakv1.StreamCommandRequest{Sandbox: g.GetId(), Id: "cmd-main"}, &printed, &printed)
	check(t, err)
	contains(t, printed.String(), "hello from")
	equal(t, "its requests", len(s.secure.Requests()), 1)

	contains(t, g.argv("sh"), "command not found")
	equal(t, "the user", g.argv("id"), "uid=1000(app) gid=1000(app) groups=1000(app),70000(more)")
	equal(t, "the directory", g.argv("pwd"), "/not/there/yet")
	contains(t, g.argv("env"), "COLOUR=blue", "HOME=/home/app")
	equal(t, "owners and modes", g.argv("stat", "-c", "%u:%g %a %h %F", "/srv/same", "/srv/soft", "/run/app"),
		"100000:70000 4750 2 regular file\n0:0 777 1 symbolic link\n1000:0 700 2 directory")
	equal(t, "contents", g.argv("cat", "/srv/soft", "/many/file-599", "/many/file-0"), large+"5990")
	equal(t, "a long listing", len(strings.Fields(g.argv("find", "/many", "-type", "f", "-size", "1"))), 600)
	contains(t, g.argv("capable", "/proc/self/status"), "CapEff:\t0000000000002000")
	contains(t, g.argv("cat", "/proc/self/status", "/etc/hosts"), "CapEff:\t0000000000000000", "127.0.0.1\tlocalhost")
	sizes := g.argv("cat", "/sys/devices/system/cpu/online", "/sys/block/vda/size", "/sys/block/vdb/size", "/proc/meminfo") + "\n"
	contains(t, sizes, "0-1\n", fmt.Sprintf("\n%d\n", 64<<11), fmt.Sprintf("\n%d\n", made.GetImageSize()>>9))
	if !regexp.MustCompile(`MemTotal: +2\d{5} kB`).MatchString(sizes) {
		t.Errorf("it does not have 256 MiB:\n%s", sizes)
	}

	// A copy has the command's effects, and does not run it again.
	child := w.fork(t, forkOf(g.GetId(), 1))[0]
	equal(t, "a fork's directory", child.argv("pwd"), "/not/there/yet")
	equal(t, "requests after a fork", len(s.secure.Requests()), 1)

	contains(t, g.argv("curl", "-sS", "--local-port", "80", "http://"+s.name), "hello from")
	equal(t, "what the kernel would run for a module", g.argv("cat", "/proc/sys/kernel/modprobe"), "")
	unlisted, err := w.Exec(t.Context(), g.GetId(), &firebreakv1.CommandSpec{Argv: []string{"id", "-g"}, User: "1001"})
	check(t, err)
	equal(t, "the group of a user that the image does not list", string(unlisted.GetStdout()), "0\n")
	equal(t, "the image in the evidence", g.events("sandbox.create")[0].GetVm().GetImage(), made.GetImage())
}

func TestWhatSetUpCommandsDoIsInTheImage(t *testing.T) {
	w := shared(t)
	entries := append(programEntries(t, "sh", "cat", "mv", "rm", "mkdir", "ln", "find", "sort", "chown", "mkfifo", "sleep", "id", "cp"),
		fileEntry("d/gone", "x"), fileEntry("d/kept", "kept"), fileEntry("d/edited", "one"), fileEntry("d/before/deep/file", "moved"),
		fileEntry("d/emptied/old", "x"), fileEntry("d/turned/old", "x"))
	capable := entries[slices.IndexFunc(entries, func(e tarEntry) bool { return e.Name == "/bin/cat" })]
	capable.Name, capable.PAXRecords = "bin/capable", map[string]string{"SCHILY.xattr.security.capability": rawSocketCapability}
	first, progress, err := w.tryBuild(t, &firebreakv1.BuildTemplateHeader{
		MemoryMib: 256, DiskMib: 64, Config: &firebreakv1.ImageConfig{User: "7:7", Directory: "/d", Env: map[string]string{"A": "1", "B": "1"}},
		Setup: setUpScripts(`echo "as $(id -u) in $PWD with $A"; echo oops >&2; rm gone; echo two >>edited; mv before after; echo new >after/deep/new`,
			`rm -r emptied turned; mkdir emptied; echo >emptied/new; echo >turned; ln edited hard; ln -s kept soft; mkfifo pipe; chown 5:6 kept
			mv /bin/capable /bin/renamed; mkdir /run/made; while :; do echo >>/growing; sleep 0.1; done &`),
	}, tarOf(append(entries, capable)...))
	check(t, err)
	contains(t, progress, "[running command 1 of 2]\n", "as 0 in /d with 1\n", "oops\n", "[running command 2 of 2]\n[collecting the changes]\n")

	// A second image, over the first.
	second := w.built(t, &firebreakv1.BuildTemplateHeader{From: first.GetName(), Config: &firebreakv1.ImageConfig{Env: map[string]string{"B": "2"}}},
		fileEntry("d/after/layered", ""))
	equal(t, "its memory", second.GetMemoryMib(), 256)
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Template: second.GetName()})
	equal(t, "the files", g.argv("sh", "-c", `find . /run/made -printf '%p %y %n %U:%G\n' | sort`), strings.Join([]string{
		". d 4 0:0", "./after d 3 0:0", "./after/deep d 2 0:0", "./after/deep/file f 1 0:0", "./after/deep/new f 1 0:0", "./after/layered f 1 0:0",
		"./edited f 2 0:0", "./emptied d 2 0:0", "./emptied/new f 1 0:0", "./hard f 2 0:0", "./kept f 1 5:6", "./pipe p 1 0:0", "./soft l 1 0:0",
		"./turned f 1 0:0", "/run/made d 2 0:0",
	}, "\n"))
	equal(t, "their contents", g.argv("sh", "-c", `cat hard after/deep/file soft; echo " $A $B $(id -u)"`), "onetwo\nmovedkept 1 2 7")
	contains(t, g.argv("renamed", "/proc/self/status"), "CapEff:\t0000000000002000")
}

func TestDebianPackagesComeThroughTheToolingChannel(t *testing.T) {
	w := shared(t)
	dir := t.TempDir()
	pack := exec.CommandContext(t.Context(), "sh", "-ec", `for name in toy needed; do
			mkdir -p $name/DEBIAN $name/usr/share; echo "from $name" >$name/usr/share/$name.txt
			printf 'Package: %s\nVersion: 1.0\nArchitecture: all\nMaintainer: lab\nDescription: a toy\n' $name >$name/DEBIAN/control
			[ $name = needed ] || echo 'Depends: needed' >>toy/DEBIAN/control
			printf '#!/bin/sh\necho "set up %s" >>/var/log/toy\n' $name >$name/DEBIAN/postinst; chmod 755 $name/DEBIAN $name/DEBIAN/postinst
			dpkg-deb -Znone -b $name $name.deb
			{ cat $name/DEBIAN/control; echo "Filename: $name.deb"; echo "Size: $(stat -c %s $name.deb)"; echo "SHA256: $(sha256sum <$name.deb | cut -c-64)"; echo; } >>Packages
		done`)
	pack.Dir = dir
	if output, err := pack.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	mirror := w.site(t, http.FileServer(http.Dir(dir)))
	name := w.engagementFrom(t, "channels: {tooling: {hosts: [%s]}}", mirror.name)
	made, progress, err := w.tryBuild(t, &firebreakv1.BuildTemplateHeader{From: "base", Engagement: name, Packages: []string{"toy=1.0"}, Setup: setUpScripts("cat /var/log/toy")},
		tarOf(fileEntry("etc/apt/sources.list", "deb [trusted=yes] "+mirror.url(" ./\n"))))
	if err != nil {
		t.Fatalf("%v, after:\n%s", err, progress)
	}
	contains(t, progress, "[installing the packages]\n", "Setting up toy (1.0)", "[running command 1 of 1]\nset up needed\nset up toy\n")
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Template: made.GetName()})
	equal(t, "what it has", g.sh("cat /usr/share/toy.txt /usr/share/needed.txt; dpkg-query -W toy; find /var/cache/apt -name '*.deb'; command -v nmap; pwd"),
		"from toy\nfrom needed\ntoy\t1.0\n/usr/bin/nmap\n/root")
}

func TestABadBuildIsRefusedAndLeavesNothing(t *testing.T) {
	w := twoHosts(t)
	name := w.engagement(t)
	taken, _, err := w.tryBuild(t, &firebreakv1.BuildTemplateHeader{From: "base", Config: &firebreakv1.ImageConfig{User: "nobody"}}, nil)
	check(t, err)
	equal(t, "an image that nothing has changed", taken.GetImage(), "base")
	before := w.clusterFootprint(t)
	type header = firebreakv1.BuildTemplateHeader
	one := tarOf(fileEntry("a", strings.Repeat("a", 5000)))
	text := func(text string) func(io.Writer) error {
		return func(w io.Writer) error { _, err := io.WriteString(w, text); return err }
	}
	var whole bytes.Buffer
	check(t, one(&whole))
	for _, bad := range []struct {
		header *header
		files  func(io.Writer) error
		code   codes.Code
		why    string
	}{
		{&header{Name: "base"}, one, codes.AlreadyExists, "built in"},
		{&header{Name: taken.GetName()}, one, codes.AlreadyExists, "already exists"},
		{&header{Name: "../x"}, one, codes.InvalidArgument, "name"},
		{&header{From: "none"}, one, codes.NotFound, `no template "none"`},
		{&header{Engagement: "none"}, one, codes.NotFound, `no engagement "none"`},
		{&header{Packages: []string{"-oDPkg::Pre-Invoke::=true"}}, one, codes.InvalidArgument, "packages"},
		{&header{Setup: []*firebreakv1.Argv{{}}}, one, codes.InvalidArgument, "set-up command 1 is empty"},
		{&header{Config: &firebreakv1.ImageConfig{Env: map[string]string{"A=B": ""}}}, one, codes.InvalidArgument, "a variable's name"},
		{&header{Config: &firebreakv1.ImageConfig{Directory: "/a/b"}}, one, codes.InvalidArgument, `needs the directory "/a/b", which lies under a file`},
		{&header{}, tarOf(fileEntry("proc", "")), codes.InvalidArgument, `needs the directory "/proc"`},
		{&header{}, tarOf(linkEntry(tar.TypeSymlink, "proc", "x")), codes.InvalidArgument, `"/proc", which is a symbolic link`},
		{&header{}, tarOf(linkEntry(tar.TypeSymlink, "run/firebreak", "/x")), codes.InvalidArgument, `"/run/firebreak", which is a symbolic link`},
		{&header{}, nil, codes.InvalidArgument, "no files"},
		{&header{}, text("\x1f\x8b" + strings.Repeat("gzip", 200)), codes.InvalidArgument, "whole and uncompressed"},
		{&header{}, text(whole.String()[:2000]), codes.InvalidArgument, `breaks off in "a"`},
		{&header{}, func(w io.Writer) error { return errors.Join(one(w), status.Error(codes.Aborted, "given up")) }, codes.Aborted, "given up"},
	} {
		_, _, err := w.tryBuild(t, bad.header, bad.files)
		wantCode(t, err, bad.code, bad.why)
	}

	// A fake for scale: records with no images behind them.
	tenant := w.ok(t, "tenant", "create", uniqueName("hoarder"))
	member := w.servicesIn(pki.Etcd)[0]
	etcd := etcdserverpb.NewKVClient(w.dialService(t, member, credentialsOf(t, member).Client(pki.Etcd)))
	hoarder := w.as(t, w.token(t, tenant, "admin"), "")
	large, err := proto.Marshal(&meshv1.ImageRecord{Size: 4 << 30})
	check(t, err)
	for _, hoard := range []struct {
		table  string
		count  int
		record []byte
		limit  string
	}{{"images", 256, nil, "256 images"}, {"images", 64, large, "256 GiB"}, {"templates", 1024, nil, "1024 templates"}} {
		prefix := "/firebreak/" + hoard.table + "/" + tenant
		for first := 0; first < hoard.count; first += 64 {
			puts := make([]*etcdserverpb.RequestOp, 64)
			for i := range puts {
				puts[i] = &etcdserverpb.RequestOp{Request: &etcdserverpb.RequestOp_RequestPut{
					RequestPut: &etcdserverpb.PutRequest{Key: fmt.Append(nil, prefix, "/", first+i), Value: hoard.record},
				}}
			}
			_, err := etcd.Txn(t.Context(), &etcdserverpb.TxnRequest{Success: puts})
			check(t, err)
		}
		_, _, err = hoarder.tryBuild(t, &header{}, one)
		wantCode(t, err, codes.ResourceExhausted, "the limit of "+hoard.limit)
		if hoard.table == "templates" {
			_, err = hoarder.Templates.CreateTemplate(t.Context(), &firebreakv1.CreateTemplateRequest{Name: "more"})
			wantCode(t, err, codes.ResourceExhausted, "the limit of "+hoard.limit)
		}
		_, err = etcd.DeleteRange(t.Context(), &etcdserverpb.DeleteRangeRequest{Key: []byte(prefix + "/"), RangeEnd: []byte(prefix + "0")})
		check(t, err)
	}

	entitled := func() (hosts int) {
		for _, proxy := range w.servicesIn(pki.Proxy) {
			conn := w.dialService(t, w.servicesIn(pki.Scheduler)[0], credentialsOf(t, proxy).Client(pki.Scheduler))
			if _, err := meshv1.NewKeyServiceClient(conn).GetKeys(t.Context(), &meshv1.GetKeysRequest{Tenant: "default", Engagement: name}); err == nil {
				hosts++
			}
		}
		return hosts
	}

	// One whose client hangs up, and one whose engagement is closed, while their commands run.
	files := tarOf(programEntries(t, "sh", "sleep")...)
	for why, interrupt := range []func(context.CancelFunc){
		func(cancel context.CancelFunc) { cancel() },
		func(context.CancelFunc) { _, err := w.CloseEngagement(t.Context(), name); check(t, err) },
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
		_, err = w.BuildTemplate(ctx, &header{Name: "never", MemoryMib: 192, DiskMib: 32, Engagement: name, Setup: setUpScripts("echo started; sleep 999")}, files,
			func(reply *firebreakv1.BuildTemplateResponse) {
				if len(reply.GetOutput()) > 0 {
					equal(t, "the hosts that may have the engagement's keys", entitled(), 1)
					interrupt(cancel)
				}
			})
		cancel()
		contains(t, fmt.Sprint(err), []string{"Canceled", "is not running"}[why])
		eventually(t, func() error { return countIs(entitled(), 0) })
	}
	w.nothingNewInCluster(t, before)
	_, err = w.GetTemplate(t.Context(), "never")
	wantCode(t, err, codes.NotFound, "no template")
}

// imagesOn lists the built images that a host has.
func (w *world) imagesOn(host string) []string {
	found, _ := filepath.Glob(w.cluster.Service(pki.NodeAgent, host).Config.Dir + "/snapshots/image-*")
	for i, path := range found {
		found[i] = filepath.Base(path)
	}
	return found
}

func TestAnImageTravelsStaysInItsTenantAndGoesWithItsLastUser(t *testing.T) {
	w := threeHosts(t)
	name, before := w.engagement(t), w.clusterFootprint(t)
	known := slices.Concat(w.imagesOn("host1"), w.imagesOn("host2"), w.imagesOn("host3"))
	copies := func() string {
		var counts []int
		for _, host := range []string{"host1", "host2", "host3"} {
			counts = append(counts, len(slices.DeleteFunc(w.imagesOn(host), func(id string) bool { return slices.Contains(known, id) })))
		}
		return fmt.Sprint(counts)
	}
	onlyOn := func(hosts ...string) {
		for _, host := range []string{"host1", "host2", "host3"} {
			w.cordon(t, host, !slices.Contains(hosts, host))
		}
	}
	defer onlyOn("host1", "host2", "host3")
	entries := append(programEntries(t, "cat"), fileEntry("note", "first"))
	small := func(name string) *firebreakv1.BuildTemplateHeader {
		return &firebreakv1.BuildTemplateHeader{Name: name, MemoryMib: 192, DiskMib: 32, Replace: true}
	}
	app := uniqueName("app")
	onlyOn("host1")
	first := w.built(t, small(app), entries...)
	equal(t, "copies", copies(), "[1 0 0]")

	// It outlives its nodeagent, and a drain takes it to another host.
	nodeagent := w.cluster.Service(pki.NodeAgent, "host1")
	nodeagent.Stop()
	w.revive(t, nodeagent)
	onlyOn("host2")
	contains(t, w.cli(t, "node", "drain", "host1").stdout, " is on host2")
	equal(t, "copies after a drain", copies(), "[1 1 0]")

	// A fork takes its template and its image along.
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Template: app})
	onlyOn("host3")
	child := g.forkTo(on("host3"), 1)[0]
	equal(t, "a fork on a third host", child.argv("cat", "/note"), "first")
	equal(t, "copies after a fork", copies(), "[1 1 1]")

	// Another tenant cannot name it, and the same files give it an image of its own, on two hosts.
	onlyOn("host2", "host3")
	other := w.as(t, w.token(t, w.ok(t, "tenant", "create", uniqueName("acme")), "admin"), "")
	_, _, err := other.tryBuild(t, &firebreakv1.BuildTemplateHeader{From: app}, nil)
	wantCode(t, err, codes.NotFound, "no template")
	equal(t, "the same files' hash", other.built(t, small(app), entries...).GetImage(), first.GetImage())
	equal(t, "copies with another tenant's", copies(), "[1 2 2]")
	check(t, other.deleteTemplate(app))

	// A second name keeps it when the first is replaced, and a new host pulls the replacement.
	_, err = w.Templates.CreateTemplate(t.Context(), &firebreakv1.CreateTemplateRequest{Name: app + "-kept", From: app})
	check(t, err)
	onlyOn("host2")
	w.built(t, small(app), append(entries, fileEntry("note", "second"))...)
	onlyOn("host1")
	for template, note := range map[string]string{app: "second", app + "-kept": "first"} {
		fresh := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Template: template})
		equal(t, template, fresh.argv("cat", "/note"), note)
		check(t, errors.Join(w.DeleteSandbox(t.Context(), fresh.GetId()), w.deleteTemplate(template)))
	}

	// Only the hosts whose sandboxes run on the image still have it.
	eventually(t, func() error {
		if now := copies(); now != "[0 1 1]" {
			return errors.New("copies: " + now)
		}
		return nil
	})
	equal(t, "a sandbox whose template has gone", g.forkTo(on("host1"), 1)[0].argv("cat", "/note"), "first")
	_, err = w.CloseEngagement(t.Context(), name)
	check(t, err)
	w.nothingNewInCluster(t, before)
}

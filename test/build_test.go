package test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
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
		Entrypoint: []string{"curl", "-sS"}, Command: []string{s.url("/started")},
	}}, tarOf(entries...))
	check(t, err)
	equal(t, "the steps", progress, "[reading the files]\n[writing the image]\n[booting it]\n")
	equal(t, "its source", made.GetSource(), "a test")
	equal(t, "requests before any sandbox", len(s.requests()), 0)

	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, s.name), Template: made.GetName()})
	// Only a guest that has its network and the engagement's CA, so one that has been restored, can do this.
	eventually(t, func() error {
		main, err := w.Commands.GetCommand(t.Context(), &firebreakv1.GetCommandRequest{Sandbox: g.GetId(), Id: "cmd-main"})
		if check(t, err); main.GetCommand().GetState() != firebreakv1.CommandState_COMMAND_STATE_EXITED {
			return errors.New("the image's command has not ended")
		}
		equal(t, "its status", main.GetCommand().GetExitCode(), 0)
		return nil
	})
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

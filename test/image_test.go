package test

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/imagebuild"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/oci"
)

// These tests start from container images and the CLI. Those of build_test.go start from the API.

func withLayer(t *testing.T, image v1.Image, entries ...tarEntry) v1.Image {
	t.Helper()
	var file bytes.Buffer
	check(t, tarOf(entries...)(&file))
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(file.Bytes())), nil })
	check(t, err)
	image, err = mutate.AppendLayers(image, layer)
	check(t, err)
	return image
}

func layoutOf(t *testing.T, image v1.Image) string {
	t.Helper()
	path, err := layout.Write(t.TempDir(), mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: image}))
	check(t, err)
	return string(path)
}

// buildCommand runs `template build` under a new name, which is deleted when the test ends.
func (w *world) buildCommand(t *testing.T, stdin io.Reader, env []string, args ...string) (string, run) {
	t.Helper()
	template := uniqueName("image")
	t.Cleanup(func() { _ = w.deleteTemplate(template) })
	cmd := w.access.Command(t.Context(), append([]string{"template", "build", template}, args...)...)
	cmd.Stdin, cmd.Env = stdin, append(append(cmd.Env, "NO_PROXY=*"), env...)
	return template, w.finish(t, cmd)
}

// printed waits until a command in a guest prints a text.
func (g guest) printed(want string, argv ...string) {
	g.t.Helper()
	eventually(g.t, func() error {
		if got := g.argv(argv...); !strings.Contains(got, want) {
			return fmt.Errorf("%q printed %q", argv, got)
		}
		return nil
	})
}

// rootlessNginx lays two layers over the lab's nginx, so that it runs as its own user with a file capability.
func rootlessNginx(t *testing.T) v1.Image {
	image := labImage(t, "nginx")
	flat := mutate.Extract(image)
	defer flat.Close()
	var program []byte
	for in := tar.NewReader(flat); program == nil; {
		header, err := in.Next()
		if check(t, err); strings.HasSuffix(header.Name, "usr/sbin/nginx") {
			program, err = io.ReadAll(in)
			check(t, err)
		}
	}
	const bindService = "\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	owned := func(dir string) tarEntry {
		return tarEntry{Header: tar.Header{Name: dir, Typeflag: tar.TypeDir, Mode: 0o700, Uid: 101, Gid: 101}}
	}
	image = withLayer(t, image, owned("run"), owned("var/lib/nginx"), owned("srv"), fileEntry("srv/old.html", "old"), fileEntry("srv/gone/a", ""),
		// Through the link /sbin.
		tarEntry{tar.Header{Name: "sbin/nginx", Typeflag: tar.TypeReg, Mode: 0o755, PAXRecords: map[string]string{"SCHILY.xattr.security.capability": bindService}}, string(program)})
	image = withLayer(t, image, fileEntry("srv/.wh.gone", ""), fileEntry("etc/nginx/conf.d/.wh..wh..opq", ""),
		fileEntry("etc/nginx/conf.d/site.conf", "server { listen 80; root /srv; }"))
	image, err := mutate.Config(image, v1.Config{
		User: "nginx", WorkingDir: "/srv", Env: []string{"PATH=/usr/sbin:/usr/bin", "GREETING=hello"},
		Entrypoint: []string{"sh", "-c", `echo "$GREETING from $(id -un) in $PWD" >index.html && exec "$@"`, "start"}, Cmd: []string{"nginx", "-g", "daemon off;"},
	})
	check(t, err)
	return image
}

func TestARegistryALayoutAndAnArchiveGiveOneWorkingTemplate(t *testing.T) {
	w, dir, image := shared(t), t.TempDir(), rootlessNginx(t)
	images := newRegistry(t, map[string]v1.Image{"web": image})
	private := w.site(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != "alice" || password != "made-up" {
			w.Header().Set("WWW-Authenticate", "Basic")
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		images.ServeHTTP(w, r)
	}))
	ca, err := w.CA.WriteFile(dir)
	check(t, err)
	tag, err := name.NewTag("registry.test/web")
	check(t, err)
	var saved bytes.Buffer
	check(t, errors.Join(tarball.Write(tag, image, &saved), os.WriteFile(dir+"/config.json", []byte(`{"credsStore": "lab"}`), 0o600),
		os.WriteFile(dir+"/docker-credential-lab", []byte("#!/bin/sh\necho '{\"Username\": \"alice\", \"Secret\": \"made-up\"}'"), 0o700)))
	env := []string{"SSL_CERT_FILE=" + ca, "DOCKER_CONFIG=" + dir, "PATH=" + dir + ":" + os.Getenv("PATH")}
	id, err := image.ConfigName()
	check(t, err)

	var made []*firebreakv1.Template
	for _, source := range [][]string{{"--image", private.addr + "/web"}, {"--oci-layout", layoutOf(t, image)}, {"--archive", "-"}} {
		template, r := w.buildCommand(t, bytes.NewReader(saved.Bytes()), env, append(source, "--cpus", "1", "--memory", "256MiB", "--disk", "64MiB")...)
		if r.exit != 0 || r.stdout != template+"\n" {
			t.Fatalf("%s: %+v", source, r)
		}
		contains(t, r.stderr, "reading layer 1 of 4\n", "reading layer 4 of 4\n", "sending the image\n", "writing the image\n")
		got, err := w.GetTemplate(t.Context(), template)
		check(t, err)
		made = append(made, got)
		equal(t, "its image", got.GetImage(), made[0].GetImage())
		equal(t, "its size", fmt.Sprint(got.GetCpus(), got.GetMemoryMib(), got.GetDiskMib()), "1 256 64")
		contains(t, got.GetSource(), id.String())
	}
	contains(t, w.ok(t, "template", "show", made[0].GetName()), private.addr+"/web", "nginx", "GREETING=hello", `"daemon off;"`)

	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Template: made[0].GetName()})
	g.printed("hello from nginx in /srv", "wget", "-qO-", "http://127.0.0.1/")
	contains(t, g.argv("sh", "-c", "grep -h CapEff /proc/[0-9]*/status"), "CapEff:\t0000000000000400")
	equal(t, "what whiteouts left", g.argv("sh", "-c", "echo * /etc/nginx/conf.d/*"), "index.html old.html /etc/nginx/conf.d/site.conf")
	equal(t, "owners", g.argv("stat", "-c", "%U %a", "/srv", "/srv/old.html"), "nginx 700\nroot 644")
}

func TestTheCLIAddsFilesPackagesAndCommands(t *testing.T) {
	w, dir := shared(t), t.TempDir()
	// A fake for apt-get, which only says what it was asked for. build_test.go installs a real package.
	check(t, errors.Join(os.WriteFile(dir+"/apt-get", []byte("#!/bin/sh\necho apt-get \"$@\"\n"), 0o755), os.WriteFile(dir+"/list", []byte("two # Why.\nthree=1.0\n"), 0o600)))
	from := w.labTemplate(t, "nginx")
	template, r := w.buildCommand(t, nil, nil, "--json", "--from", from, "--copy", dir+"/apt-get:/sbin/", "-e", w.engagement(t),
		"--package", "one", "--packages-file", dir+"/list", "--run", `printf 'a,b\033[2J\n'`, "--run", "echo second >/made")
	equal(t, "its status", r.exit, 0)
	contains(t, r.stdout, `"id":"`+template+`"`, `"source":"template `+from+`"`)
	var output string
	for line := range strings.Lines(r.stderr) {
		var progress imagebuild.Progress
		if check(t, json.Unmarshal([]byte(line), &progress)); progress.Stage == imagebuild.StageOutput {
			output += progress.Message
		}
	}
	contains(t, output, " one two three=1.0\n", "a,b\x1b[2J\n")
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Template: template})
	equal(t, "what the command wrote", g.argv("cat", "/made"), "second")

	contains(t, w.cli(t, "template", "build", template, "--from", from).stderr, "exists; --replace")
	equal(t, "with --replace", w.ok(t, "template", "build", template, "--from", from, "--replace"), template)
}

func TestABadBuildIsRefusedBeforeItsLayersAreRead(t *testing.T) {
	w := shared(t)
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: "amd64"})
	check(t, err)
	hostile := layoutOf(t, withLayer(t, image, fileEntry("../\x1b[2J", "")))
	for want, args := range map[string][]string{
		"give one of":          nil,
		"--archive and --from": {"--oci-layout", hostile, "--from", "base"},
		"expected SRC:DST":     {"--oci-layout", hostile, "--copy", "a:b"},
		"copying /absent":      {"--copy", "/absent:/a"},
		"cpus":                 {"--oci-layout", hostile, "--cpus", "33"},
		"memory":               {"--oci-layout", hostile, "--memory", "1MiB"},
		"packages":             {"--oci-layout", hostile, "--package", "--force-yes"},
		"no-such-engagement":   {"--oci-layout", hostile, "-e", "no-such-engagement"},
		"no-such-template":     {"--from", "no-such-template"},

		`entry "../\x1b[2J": it leads outside the image`: {"--oci-layout", hostile},
	} {
		template, r := w.buildCommand(t, nil, nil, args...)
		if r.exit != 1 || !strings.Contains(r.stderr, want) || strings.Contains(r.stderr, "layer") != strings.HasPrefix(want, "entry") {
			t.Errorf("%q: got %+v; want %s", args, r, want)
		}
		equal(t, "showing it", w.cli(t, "template", "show", template).exit, 1)
	}
}

func TestARegistryIsNotReachedWithoutTLSUnlessAsked(t *testing.T) {
	w := shared(t)
	plain := w.site(t, http.NotFoundHandler())
	front := w.site(t, http.RedirectHandler("http://"+plain.addr+"/v2/", http.StatusTemporaryRedirect))
	untrusted := w.bareSite(t)
	untrusted.serve(t, 443, lab.TLS(w.CA.SelfSigned(untrusted.addr)), nil)
	ca, err := w.CA.WriteFile(t.TempDir())
	check(t, err)
	pull := func(registry string, more ...string) string {
		_, r := w.buildCommand(t, nil, []string{"SSL_CERT_FILE=" + ca}, append(more, "--image", registry+"/app")...)
		equal(t, "its status", r.exit, 1)
		return r.stderr
	}
	contains(t, pull(untrusted.addr), "SSL_CERT_FILE")
	contains(t, pull(front.addr), "refusing plain HTTP")
	untouched(t, plain.Node)
	contains(t, pull(plain.addr+":80"), "--plain-http")
	equal(t, "requests", plain.plain.Count(), 0)
	contains(t, pull(plain.addr+":80", "--plain-http"), "404")
}

func TestEnsureBuildsOnceAndHidesWhatAMountWould(t *testing.T) {
	w, dir := shared(t), t.TempDir()
	image := labImage(t, "nginx")
	source := layoutOf(t, image)
	check(t, os.WriteFile(dir+"/mounted.conf", nil, 0o644))
	spec := imagebuild.Spec{Image: oci.LayoutPrefix + source, MemoryMiB: 256, DiskMiB: 64, Copies: []imagebuild.Copy{
		{Content: []byte("# given"), To: "/etc/nginx/conf.d/given.conf"}, {From: dir, To: "/etc/nginx/conf.d", Replace: true},
	}}
	first, err := imagebuild.Ensure(t.Context(), w.Client, spec, nil)
	check(t, err)
	t.Cleanup(func() { _ = w.deleteTemplate(first.Template.GetName()) })
	_, err = w.as(t, w.token(t, "default", "agent", "-e", w.engagement(t)), "").GetTemplate(t.Context(), first.Template.GetName())
	contains(t, fmt.Sprint(err), "no template")
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Template: first.Template.GetName()})
	equal(t, "the directory", g.argv("ls", "/etc/nginx/conf.d"), "given.conf\nmounted.conf")

	manifest, err := image.Manifest()
	check(t, err)
	check(t, os.Remove(source+"/blobs/sha256/"+manifest.Layers[0].Digest.Hex))
	again, err := imagebuild.Ensure(t.Context(), w.Client, spec, nil)
	check(t, err)
	equal(t, "the template, with a layer gone", again.Template.GetName(), first.Template.GetName())

	spec.Image, spec.From = "", "base"
	_, err = imagebuild.Ensure(t.Context(), w.Client, spec, nil)
	contains(t, fmt.Sprint(err), "/etc/nginx/conf.d cannot be hidden")
}

func TestTheShopsImageFetchesOnlyInAGuest(t *testing.T) {
	w := shared(t)
	s := w.site(t, nil)
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, s.name), Template: w.labTemplate(t, "shop")})
	g.printed("200 OK\n200 OK\nhello from "+s.name, "/shop", "fetch", "http://127.0.0.1:8080/fetch?url="+s.url("/"))

	program := t.TempDir() + "/shop"
	w.ok(t, "sandbox", "cp", g.GetId()+":/shop", program)
	_, err := w.Host.Output(exec.CommandContext(t.Context(), program, "cat", os.DevNull))
	contains(t, fmt.Sprint(err), "only inside a Firebreak guest")
}

package oci

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	ocilayout "github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// The images and the registry here are go-containerregistry's, so what is read was written by other code.

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// imageOf takes layers as apply does. They are in gzip and Zstandard by turns.
func imageOf(t *testing.T, architecture string, config v1.Config, layers string) v1.Image {
	image := must(mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: architecture, Config: config}))
	for i, words := range strings.Split(layers, "|") {
		open := func() (io.ReadCloser, error) { return io.NopCloser(layerOf(t, words)), nil }
		layer := must(tarball.LayerFromOpener(open, tarball.WithCompression([]compression.Compression{compression.GZip, compression.ZStd}[i%2])))
		image = must(mutate.AppendLayers(image, layer))
	}
	return image
}

func plainImage(t *testing.T, layers string) v1.Image {
	return imageOf(t, "amd64", v1.Config{}, layers)
}

func indexOf(images ...v1.Image) v1.ImageIndex {
	var index v1.ImageIndex = empty.Index
	for _, image := range images {
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: must(image.ConfigFile()).Platform()}})
	}
	return index
}

func layoutOf(t *testing.T, images ...v1.Image) string {
	return string(must(ocilayout.Write(t.TempDir(), indexOf(images...))))
}

// serve starts a registry on loopback behind a gate, which returns false if it has answered. Docker's
// configuration is an empty one of the test's own.
func serve(t *testing.T, gate func(http.ResponseWriter, *http.Request) bool) (address string, push func(string, remote.Taggable)) {
	for _, variable := range []string{"HOME", "DOCKER_CONFIG", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"} {
		t.Setenv(variable, t.TempDir())
	}
	t.Setenv("REGISTRY_AUTH_FILE", "")
	handler := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	back := httptest.NewServer(handler)
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if gate == nil || gate(w, r) {
			handler.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(back.Close)
	t.Cleanup(front.Close)
	return front.Listener.Addr().String(), func(tag string, what remote.Taggable) {
		check(t, remote.Push(must(name.ParseReference(back.Listener.Addr().String()+"/"+tag)), what))
	}
}

// read returns an image and its files, as flatten does.
func read(t *testing.T, ref string) (*Image, string, error) {
	t.Helper()
	image, err := Open(t.Context(), ref, Options{})
	if err != nil {
		return nil, "", err
	}
	defer image.Close()
	tree := newTree(t)
	if err := image.Unpack(t.Context(), tree, func(int, int, int64, int64) {}); err != nil {
		return nil, "", err
	}
	words, _ := flatten(t, tree)
	return image, words, nil
}

func wantFiles(t *testing.T, ref, want string) *Image {
	t.Helper()
	image, got, err := read(t, ref)
	if err != nil || got != want {
		t.Fatalf("%s: got %q, %v; want %q", ref, got, err, want)
	}
	return image
}

func wantRefused(t *testing.T, ref string, texts ...string) {
	t.Helper()
	_, _, err := read(t, ref)
	wantError(t, err, texts...)
}

func shell(t *testing.T, dir, script string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
}

func TestEverySourceGivesTheSameImage(t *testing.T) {
	image := plainImage(t, "a=1 b=1 | .wh.a c=2 | b=3")
	both := indexOf(imageOf(t, "arm64", v1.Config{}, "wrong=1"), image)
	address, push := serve(t, nil)
	push("app:v1", image)
	push("app", both)

	dir := t.TempDir()
	must(ocilayout.Write(dir+"/flat", both))
	check(t, must(ocilayout.Write(dir+"/nested", empty.Index)).AppendIndex(both))
	check(t, tarball.WriteToFile(dir+"/saved.tar", must(name.NewTag("registry.test/app:v1")), image))
	shell(t, dir, "tar -cf layout.tar -C nested . && gzip -k saved.tar && zstd -q layout.tar && cp saved.tar 12:30.tar && mkdir unpacked && tar -xf saved.tar -C unpacked")
	check(t, syscall.Mkfifo(dir+"/pipe", 0o600))
	go func() { _ = os.WriteFile(dir+"/pipe", must(os.ReadFile(dir+"/saved.tar")), 0) }()

	refs := []string{address + "/app:v1", address + "/app", address + "/app@" + must(image.Digest()).String(), address + "/app:any@" + must(both.Digest()).String()}
	for _, file := range []string{"flat", "nested", "layout.tar", "layout.tar.zst"} {
		refs = append(refs, LayoutPrefix+dir+"/"+file)
	}
	for _, file := range []string{"pipe", "saved.tar", "saved.tar.gz", "saved.tar:registry.test/app:v1", "12:30.tar", "unpacked"} {
		refs = append(refs, ArchivePrefix+dir+"/"+file)
	}
	for _, ref := range refs {
		if got := wantFiles(t, ref, "b=3 c=2").ID; got != must(image.ConfigName()).String() {
			t.Errorf("%s has the id %s", ref, got)
		}
	}
	relative, err := Open(t.Context(), LayoutPrefix+"flat", Options{Dir: dir})
	check(t, err)
	check(t, relative.Close())
}

func TestOlderDockersArchiveWithARepeatedLayer(t *testing.T) {
	// Its layers are not compressed, and one that repeats is a link.
	image := plainImage(t, "a=1|a=2|a=1")
	file := filepath.Join(t.TempDir(), "saved.tar")
	check(t, os.WriteFile(file, tarOf(t,
		"one/layer.tar="+string(tarOf(t, "a=1")), "two/layer.tar="+string(tarOf(t, "a=2")), "three/layer.tar->../one/layer.tar",
		must(image.ConfigName()).Hex+".json="+string(must(image.RawConfigFile())),
		fmt.Sprintf(`manifest.json=[{"Config":"%s.json","RepoTags":null,"Layers":["one/layer.tar","two/layer.tar","three/layer.tar"]}]`, must(image.ConfigName()).Hex),
	), 0o600))
	wantFiles(t, ArchivePrefix+file, "a=1")
}

func TestOneOfSeveralImagesIsPickedByName(t *testing.T) {
	web, db := plainImage(t, "web=1"), plainImage(t, "db=1")
	dir := t.TempDir()
	path := must(ocilayout.Write(dir+"/layout", empty.Index))
	for tag, image := range map[string]v1.Image{"web": web, "db": db} {
		check(t, path.AppendImage(image, ocilayout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": tag})))
	}
	check(t, tarball.MultiWriteToFile(dir+"/saved.tar", map[name.Tag]v1.Image{must(name.NewTag("web:latest")): web, must(name.NewTag("db:latest")): db}))
	for _, ref := range []string{LayoutPrefix + dir + "/layout", ArchivePrefix + dir + "/saved.tar"} {
		wantFiles(t, ref+":web", "web=1")
		wantFiles(t, ref+":db:latest", "db=1")
		wantRefused(t, ref, "several images", "db", "web")
		wantRefused(t, ref+":cache", `no image named "cache"`, "web")
	}
}

func TestTheConfigurationIsRead(t *testing.T) {
	image := wantFiles(t, LayoutPrefix+layoutOf(t, imageOf(t, "amd64", v1.Config{
		User: "app:staff", Env: []string{"A=old", "A=b=c", "EMPTY=", "BARE"}, WorkingDir: "srv/app", Entrypoint: []string{"/start", "-v"}, Cmd: []string{"two words"},
		Volumes:     map[string]struct{}{"/data": {}},
		Healthcheck: &v1.HealthConfig{Test: []string{"CMD", "/ok"}, Interval: time.Second, Retries: 2},
	}, "start=1")), "data/ srv/ srv/app/ start=1")
	want := &firebreakv1.ImageConfig{
		User: "app:staff", Env: map[string]string{"A": "b=c", "EMPTY": ""}, Directory: "/srv/app", Entrypoint: []string{"/start", "-v"}, Command: []string{"two words"},
	}
	if !proto.Equal(image.Config, want) || !reflect.DeepEqual(image.Healthcheck, &Healthcheck{Test: []string{"CMD", "/ok"}, Interval: time.Second, Retries: 2}) {
		t.Errorf("got %v, %v", image.Config, image.Healthcheck)
	}

	image = wantFiles(t, LayoutPrefix+layoutOf(t, imageOf(t, "amd64", v1.Config{Entrypoint: []string{""}}, "a=1")), "a=1")
	if !proto.Equal(image.Config, &firebreakv1.ImageConfig{}) || image.Healthcheck != nil {
		t.Errorf("an empty entrypoint gave %v, %v", image.Config, image.Healthcheck)
	}
}

func TestProgressCountsEachLayerToItsEnd(t *testing.T) {
	source := plainImage(t, "a=1 | b=2")
	image := must(Open(t.Context(), LayoutPrefix+layoutOf(t, source), Options{}))
	defer image.Close()
	last := map[int]string{}
	check(t, image.Unpack(t.Context(), newTree(t), func(layer, layers int, done, total int64) { last[layer] = fmt.Sprint(layers, done, total) }))
	for i, layer := range must(source.Manifest()).Layers {
		if want := fmt.Sprint(2, layer.Size, layer.Size); last[i+1] != want {
			t.Errorf("layer %d ended at %q, want %q", i+1, last[i+1], want)
		}
	}
}

func TestAnyPartThatWasChangedIsRefused(t *testing.T) {
	image := plainImage(t, "a=1")
	manifest := must(image.Manifest())
	var other bytes.Buffer
	packed := gzip.NewWriter(&other)
	must(packed.Write(tarOf(t)))
	check(t, packed.Close())
	changed := map[v1.Hash][]byte{
		must(image.Digest()):      append(must(image.RawManifest()), ' '),
		manifest.Config.Digest:    append(must(image.RawConfigFile()), ' '),
		manifest.Layers[0].Digest: other.Bytes(),
	}
	for digest, contents := range changed {
		dir := layoutOf(t, image)
		check(t, os.WriteFile(dir+"/blobs/sha256/"+digest.Hex, contents, 0o600))
		wantRefused(t, LayoutPrefix+dir, "damaged", digest.Hex)

		address, push := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
			if strings.HasSuffix(r.URL.Path, digest.Hex) {
				_, _ = w.Write(contents)
				return false
			}
			return true
		})
		push("app", image)
		wantRefused(t, address+"/app@"+must(image.Digest()).String(), digest.Hex)
	}

	// Here only the configuration has the layer's digest.
	dir := t.TempDir()
	check(t, tarball.WriteToFile(dir+"/saved.tar", must(name.NewTag("app")), image))
	shell(t, dir, "tar -xf saved.tar")
	check(t, os.WriteFile(dir+"/"+manifest.Layers[0].Digest.Hex+".tar.gz", other.Bytes(), 0o600))
	wantRefused(t, ArchivePrefix+dir, "layer 1 of 1", "damaged")
}

func TestAnImageReadsNoFileOutsideItself(t *testing.T) {
	image, dir := plainImage(t, "a=1"), t.TempDir()
	check(t, errors.Join(os.WriteFile(dir+"/layer.tar", tarOf(t, "a=1"), 0o600), os.Mkdir(dir+"/in", 0o700),
		os.WriteFile(dir+"/in/config.json", must(image.RawConfigFile()), 0o600), os.Symlink("../layer.tar", dir+"/in/link"),
		os.Link(dir+"/layer.tar", dir+"/in/own"), syscall.Mkfifo(dir+"/in/pipe", 0o600)))
	for _, layer := range []string{"own", "../layer.tar", dir + "/layer.tar", "link", "pipe"} {
		check(t, os.WriteFile(dir+"/in/manifest.json", must(json.Marshal([]any{map[string]any{"Config": "config.json", "Layers": []string{layer}}})), 0o600))
		shell(t, dir, "tar -cf in.tar -C in .")
		for _, ref := range []string{ArchivePrefix + dir + "/in", ArchivePrefix + dir + "/in.tar"} {
			if layer == "own" {
				wantFiles(t, ref, "a=1")
			} else {
				wantRefused(t, ref, "layer 1 of 1", filepath.Base(layer))
			}
		}
	}
}

func TestWhatIsNotAnImageSaysSo(t *testing.T) {
	dir := t.TempDir()
	for file, text := range map[string]string{
		"export.tar": string(tarOf(t, "etc/passwd=root")), "text": strings.Repeat("not a tar\n", 100), "saved.tar.xz": "\xfd7zXZ\x00...",
		"broken.tar": string(tarOf(t, "index.json={")), "huge.tar": string(tarOf(t, "index.json="+strings.Repeat(" ", maxDocument+1))),
	} {
		check(t, os.WriteFile(filepath.Join(dir, file), []byte(text), 0o600))
	}
	for file, want := range map[string]string{
		"export.tar": "not `docker export`", "text": "as a tar archive", "saved.tar.xz": "xz", "broken.tar": "reading index.json", "huge.tar": "over 16 MiB", "missing": "no such file",
	} {
		wantRefused(t, ArchivePrefix+dir+"/"+file, file, want)
	}

	arm := imageOf(t, "arm64", v1.Config{}, "a=1")
	deep := indexOf(plainImage(t, "a=1"))
	for range maxNesting {
		deep = mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: deep})
	}
	address, push := serve(t, nil)
	push("arm", arm)
	push("arms", indexOf(arm))
	push("artifact", empty.Image)
	push("deep", deep)
	for tag, want := range map[string]string{
		"arm": "for linux/arm64", "arms": "--platform linux/amd64", "artifact": "not a container image", "deep": "nested", "absent": "has no such image", "Upper": "in lower case",
	} {
		wantRefused(t, address+"/"+tag, tag, want)
	}
}

func TestDockersCredentialsAndHelpersAreUsed(t *testing.T) {
	// The registry hands out tokens, as the public ones do.
	address, push := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
		switch user, password, _ := r.BasicAuth(); {
		case r.Header.Get("Authorization") == "Bearer granted":
			return true
		case r.URL.Path == "/token" && user == "alice" && password == "made-up":
			fmt.Fprint(w, `{"token": "granted"}`)
		default:
			w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s/token",service="lab"`, r.Host))
			w.WriteHeader(http.StatusUnauthorized)
		}
		return false
	})
	push("private", plainImage(t, "a=1"))
	wantRefused(t, address+"/private", "wants credentials")

	dir := os.Getenv("DOCKER_CONFIG")
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	helper := fmt.Sprintf(`#!/bin/sh
		[ "$1 $(cat)" = "get %s" ] || { echo credentials not found in native keychain; exit 1; }
		echo '{"Username": "alice", "Secret": "made-up"}'`, address)
	check(t, os.WriteFile(dir+"/docker-credential-lab", []byte(helper), 0o700))
	configure := func(text string) {
		check(t, os.WriteFile(dir+"/config.json", []byte(strings.ReplaceAll(text, "ADDRESS", address)), 0o600))
	}
	for _, config := range []string{`{"credHelpers": {"ADDRESS": "lab"}}`, `{"credsStore": "lab"}`, `{"auths": {"ADDRESS": {"auth": "YWxpY2U6bWFkZS11cA=="}}}`} {
		configure(config)
		wantFiles(t, address+"/private", "a=1")
	}
	configure(`{"credHelpers": {"other.test": "lab"}}`)
	wantRefused(t, address+"/private", "wants credentials")
	configure(`{"credsStore": "absent"}`)
	wantRefused(t, address+"/private", "docker-credential-absent")
}

func TestALayerIsNotFetchedFromWhereItsManifestSays(t *testing.T) {
	var visits atomic.Int32
	decoy := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { visits.Add(1) }))
	defer decoy.Close()
	layer := must(plainImage(t, "b=2").Layers())[0]
	address, push := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
		if strings.HasSuffix(r.URL.Path, must(layer.Digest()).Hex) {
			http.NotFound(w, r)
			return false
		}
		return true
	})
	push("app", must(mutate.Append(plainImage(t, "a=1"), mutate.Addendum{Layer: layer, URLs: []string{decoy.URL}})))
	wantRefused(t, address+"/app", "layer 2 of 2", "404")
	if visits.Load() != 0 {
		t.Error("the decoy was asked")
	}
}

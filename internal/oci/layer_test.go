package oci

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

// tarOf takes headers, and words: "dir/", "file=contents", "symlink->target" and "hardlink=>target".
func tarOf(t testing.TB, entries ...any) []byte {
	t.Helper()
	var file bytes.Buffer
	out := tar.NewWriter(&file)
	for _, e := range entries {
		header, _ := e.(*tar.Header)
		word, _ := e.(string)
		name, contents, _ := strings.Cut(word, "=")
		switch from, to, symbolic := strings.Cut(word, "->"); {
		case header != nil:
		case symbolic:
			header = &tar.Header{Typeflag: tar.TypeSymlink, Name: from, Linkname: to}
		case strings.HasPrefix(contents, ">"):
			header, contents = &tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: contents[1:]}, ""
		case strings.HasSuffix(word, "/"):
			header = &tar.Header{Typeflag: tar.TypeDir, Name: word, Mode: 0o755}
		default:
			header = &tar.Header{Typeflag: tar.TypeReg, Name: name, Size: int64(len(contents)), Mode: 0o644}
		}
		check(t, out.WriteHeader(header))
		_, err := io.WriteString(out, contents)
		check(t, err)
	}
	check(t, out.Close())
	return file.Bytes()
}

func layerOf(t testing.TB, words string) io.Reader {
	var entries []any
	for word := range strings.FieldsSeq(words) {
		entries = append(entries, word)
	}
	return bytes.NewReader(tarOf(t, entries...))
}

func newTree(t testing.TB) *Tree {
	tree, err := NewTree()
	check(t, err)
	t.Cleanup(func() { tree.Close() })
	return tree
}

// apply takes layers apart by "|".
func apply(t testing.TB, tree *Tree, layers string) error {
	for words := range strings.SplitSeq(layers, "|") {
		if err := tree.Apply(t.Context(), layerOf(t, words)); err != nil {
			return err
		}
	}
	return nil
}

// flatten returns the tree in the words of tarOf, and its headers. It fails the test unless any tool could
// unpack the tar without leaving its directory.
func flatten(t testing.TB, tree *Tree) (string, map[string]*tar.Header) {
	t.Helper()
	var file bytes.Buffer
	check(t, tree.WriteTar(&file, func(int64, int64) {}))
	var words []string
	headers := map[string]*tar.Header{".": {Typeflag: tar.TypeDir}}
	for in := tar.NewReader(&file); ; {
		h, err := in.Next()
		if errors.Is(err, io.EOF) {
			return strings.Join(words, " "), headers
		}
		check(t, err)
		parent := headers[path.Dir(h.Name)]
		if !filepath.IsLocal(h.Name) || path.Clean(h.Name) != h.Name || headers[h.Name] != nil || parent == nil || parent.Typeflag != tar.TypeDir ||
			h.Typeflag == tar.TypeLink && headers[h.Linkname] == nil || strings.HasPrefix(path.Base(h.Name), whiteout) {
			t.Fatalf("an unsafe entry: %+v", h)
		}
		contents, err := io.ReadAll(in)
		check(t, err)
		headers[h.Name] = h
		words = append(words, h.Name+map[byte]string{tar.TypeDir: "/", tar.TypeReg: "=", tar.TypeSymlink: "->", tar.TypeLink: "=>"}[h.Typeflag]+h.Linkname+string(contents))
	}
}

func wantTree(t *testing.T, tree *Tree, want string) {
	t.Helper()
	if got, _ := flatten(t, tree); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func wantError(t *testing.T, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %.500v; want an error about %q", err, text)
		}
	}
}

var stacks = []struct{ name, layers, want string }{
	{"the top layer wins", "a=1 b=1 | a=2", "a=2 b=1"},
	{"the last entry wins", "a=1 a=2", "a=2"},
	{"directories merge", "d/ d/a=1 | d/ d/b=2", "d/ d/a=1 d/b=2"},
	{"parents are implied", "a/b/c=1", "a/ a/b/ a/b/c=1"},
	{"names are cleaned", "./ ./a=1 /b=2 //c//./d=3 c/../e=4", "a=1 b=2 c/ c/d=3 e=4"},
	{"a file replaces a directory", "d/a=1 | d=2", "d=2"},
	{"a directory replaces a file", "d=1 | d/ d/a=2", "d/ d/a=2"},
	{"a directory replaces a link", "usr/lib/a=1 lib->usr/lib | lib/ lib/b=2", "lib/ lib/b=2 usr/ usr/lib/ usr/lib/a=1"},
	{"a file replaces a link, not its target", "a=1 b->a | b=2", "a=1 b=2"},
	{"a link to a directory is followed", "usr/lib/a=1 lib->usr/lib | lib/a=2", "lib->usr/lib usr/ usr/lib/ usr/lib/a=2"},

	{"a whiteout hides a file", "a=1 b=1 | .wh.a", "b=1"},
	{"a whiteout hides a tree", "d/e/a=1 | .wh.d", ""},
	{"a whiteout of nothing", "a=1 | .wh.b x/.wh.y a/.wh.z", "a=1"},
	{"a whiteout spares its own layer", "d/old=1 | d/new=2 .wh.d", "d/ d/new=2"},
	{"what was hidden stays so", "d/old=1 | .wh.d | d/new=2", "d/ d/new=2"},
	{"a whiteout hides a link, not its target", "d/a=1 l->d | .wh.l", "d/ d/a=1"},
	{"a whiteout through a link", "usr/lib/a=1 lib->usr/lib | lib/.wh.a", "lib->usr/lib usr/ usr/lib/"},
	{"an opaque directory", "d/a=1 d/e/b=1 c=1 | d/ d/e/new=2 d/.wh..wh..opq", "c=1 d/ d/e/ d/e/new=2"},
	{"an opaque root", "a=1 | .wh..wh..opq b=2", "b=2"},
	{"an opaque directory in a link's place", "usr/lib/a=1 lib->usr/lib | lib/ lib/.wh..wh..opq", "lib/ usr/ usr/lib/ usr/lib/a=1"},
	{"AUFS's own files", ".wh..wh.aufs .wh..wh.plnk/ .wh..wh.plnk/1=x a=1", "a=1"},

	{"a hard link", "z=1 a=>./z", "a=1 z=>a"},
	{"a hard link to a lower layer", "a=1 | b=>/a", "a=1 b=>a"},
	{"a hard link outlives its target", "a=1 b=>a | .wh.a", "b=1"},
	{"a hard link keeps what its target was", "a=1 b=>a | a=2", "a=2 b=1"},
}

func TestLayersAndWhiteoutsAreHonoured(t *testing.T) {
	for _, c := range stacks {
		t.Run(c.name, func(t *testing.T) {
			tree := newTree(t)
			check(t, apply(t, tree, c.layers))
			wantTree(t, tree, c.want)
		})
	}
}

func TestOwnersModesAndCapabilitiesAreKept(t *testing.T) {
	const netRaw = "\x01\x00\x00\x02\x00\x20\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	kept := map[string]string{xattrRecord + "security.capability": netRaw, xattrRecord + "user.note": "kept"}
	given := map[string]string{xattrRecord + "trusted.overlay.redirect": "/etc", xattrRecord + "com.apple.provenance": "1"}
	maps.Copy(given, kept)
	at := time.Unix(1_700_000_000, 0)
	entries := []any{
		&tar.Header{Typeflag: tar.TypeDir, Name: "data", Mode: 0o3770, Uid: 999, Gid: 998, ModTime: at},
		&tar.Header{Typeflag: tar.TypeReg, Name: "ping", Mode: 0o4755, Uid: 1_000_000_000, Gid: 7, Uname: "root", ModTime: at, PAXRecords: given},
		&tar.Header{Typeflag: tar.TypeReg, Name: "caf\xe9", Mode: 0o600, ModTime: at},
		&tar.Header{Typeflag: tar.TypeChar, Name: "null", Mode: 0o666, Devmajor: 1, Devminor: 3, ModTime: at},
		&tar.Header{Typeflag: tar.TypeFifo, Name: "pipe", Mode: 0o600, ModTime: at},
	}
	tree := newTree(t)
	check(t, apply(t, tree, "data/"))
	check(t, tree.Apply(t.Context(), bytes.NewReader(tarOf(t, entries...))))
	check(t, apply(t, tree, "data/implied=1"))

	_, headers := flatten(t, tree)
	describe := func(h *tar.Header) string {
		return fmt.Sprintf("%c %o %d:%d %d:%d %d", h.Typeflag, h.Mode, h.Uid, h.Gid, h.Devmajor, h.Devminor, h.ModTime.Unix())
	}
	for _, e := range entries {
		if want, _ := e.(*tar.Header); describe(headers[want.Name]) != describe(want) {
			t.Errorf("%s: got %s, want %s", want.Name, describe(headers[want.Name]), describe(want))
		}
	}
	got := headers["ping"].PAXRecords
	delete(got, "uid")
	if !maps.Equal(got, kept) {
		t.Errorf("its attributes are %q", got)
	}
}

func TestNoEntryWritesOutsideTheImage(t *testing.T) {
	// Links and absolute names all point at this directory of the test's own.
	outside := t.TempDir()
	t.Setenv("TMPDIR", outside)
	check(t, os.WriteFile(outside+"/kept", []byte("the host's"), 0o600))
	climb := strings.Repeat("../", 20) + outside[1:]

	for _, layers := range []string{
		outside + "/kept=new", "l->" + outside + " l/kept=new", "l->" + climb + " | l/kept=new", "a->b/.. b->" + climb + "/x | a/kept=new",
		"l->" + outside + " | l/kept=new | l/.wh.other", "l->" + outside + " | l/.wh.kept l/.wh..wh..opq l/kept=new",
	} {
		tree := newTree(t)
		check(t, apply(t, tree, layers))
		if words, _ := flatten(t, tree); !slices.Contains(strings.Fields(words), outside[1:]+"/kept=new") {
			t.Errorf("%s gave %s", layers, words)
		}
	}
	for layers, want := range map[string]string{
		climb + "/kept=new":              "leads outside the image",
		"a/../../kept=new":               "leads outside the image",
		"/../kept=new":                   "leads outside the image",
		"../":                            "leads outside the image",
		"../.wh.kept":                    "leads outside the image",
		"h=>" + climb + "/kept":          "leads outside the image",
		"h=>" + outside + "/kept":        "no file of the image",
		"l->" + outside + " h=>l/kept":   "no file of the image",
		"d/ h=>d":                        "no file of the image",
		"d/a=1 | d/.wh...":               "a whiteout must name a file",
		"d/a=1 | d/.wh.":                 "a whiteout must name a file",
		".->" + outside + " ./kept=new":  "the root must be a directory",
		"a->b b->a a/x=1":                "more than 40 symbolic links",
		"a=1 a/x=1":                      `"a" is not a directory`,
		"l->.wh.x l/a=1":                 "no file of an image can be named",
		"l->":                            "a link's target",
		strings.Repeat("n", MaxName+1):   "a path may have",
		strings.Repeat("d/", 2049) + "f": "a path may have",
	} {
		wantError(t, apply(t, newTree(t), layers), `entry "`, want)
	}

	left, err := fs.Glob(os.DirFS(outside), "*")
	text, errText := os.ReadFile(outside + "/kept")
	if err != nil || errText != nil || len(left) != 1 || string(text) != "the host's" {
		t.Errorf("the host now has %q and %q: %v, %v", left, text, err, errText)
	}
}

func TestOddEntriesAreRefused(t *testing.T) {
	for want, header := range map[string]*tar.Header{
		"no owner can be 4294967296:0": {Typeflag: tar.TypeReg, Name: "would-be-root", Uid: 1 << 32},
		"no device can be 4096:0":      {Typeflag: tar.TypeBlock, Name: "disk", Devmajor: 4096},
		"is unknown":                   {Typeflag: 'V', Name: "volume"},
	} {
		wantError(t, newTree(t).Apply(t.Context(), bytes.NewReader(tarOf(t, header))), header.Name, want)
	}
	whole := tarOf(t, "a="+strings.Repeat("x", 2000))
	wantError(t, newTree(t).Apply(t.Context(), bytes.NewReader(whole[:1500])), `entry "a"`, "unexpected EOF")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, newTree(t).Apply(ctx, bytes.NewReader(whole)), "canceled")
}

func TestLimitsCoverAllLayersTogether(t *testing.T) {
	large := "=" + strings.Repeat("x", 5000)
	for _, c := range []struct {
		lower      func(*Tree)
		fits, over string
		want       error
	}{
		{func(t *Tree) { t.bytes.left = 10_000 }, "a" + large, "b" + large, errTooLarge},
		{func(t *Tree) { t.bytes.left = 2000 }, "a/", "b/", errTooLarge},
		{func(t *Tree) { t.entries.left = 3 }, "a b", "c d", errTooMany},
		{func(t *Tree) { t.entries.left = 3 }, "a", "b/c/d", errTooMany},
		{func(t *Tree) { t.metadata.left = 20 }, "a->0123456789", "b->0123456789", errMetadata},
	} {
		tree := newTree(t)
		c.lower(tree)
		check(t, apply(t, tree, c.fits))
		if err := apply(t, tree, c.over); !errors.Is(err, c.want) {
			t.Errorf("%.20s: got %v, want %v", c.over, err, c.want)
		}
	}
}

func TestASparseFileCountsAtItsFullSize(t *testing.T) {
	dir := t.TempDir()
	check(t, errors.Join(os.WriteFile(dir+"/holes", []byte("start"), 0o600), os.Truncate(dir+"/holes", 1<<20)))
	for _, format := range []string{"gnu", "pax"} {
		layer, err := exec.CommandContext(t.Context(), "tar", "-cS", "--format", format, "-C", dir, "holes").Output()
		check(t, err)
		tree := newTree(t)
		check(t, tree.Apply(t.Context(), bytes.NewReader(layer)))
		if words, _ := flatten(t, tree); words != "holes=start"+strings.Repeat("\x00", 1<<20-5) {
			t.Errorf("%s: got %d bytes", format, len(words))
		}
		tree.bytes.left = 1 << 19
		wantError(t, tree.Apply(t.Context(), bytes.NewReader(layer)), errTooLarge.Error())
	}
}

func TestACopyKeepsTheImagesDirectories(t *testing.T) {
	tree := newTree(t)
	check(t, tree.Apply(t.Context(), bytes.NewReader(tarOf(t, &tar.Header{Typeflag: tar.TypeDir, Name: "run", Mode: 0o700, Uid: 5}, "run/a=1", "l->run"))))
	check(t, tree.Copy(t.Context(), layerOf(t, "run/ l/ l/b=2")))
	wantError(t, tree.Copy(t.Context(), layerOf(t, "l=3")), "has a directory there")
	wantError(t, tree.Copy(t.Context(), layerOf(t, "run/.wh.a")), "no file of an image can be named")
	wantTree(t, tree, "l->run run/ run/a=1 run/b=2")

	check(t, errors.Join(tree.Empty("/l"), tree.Empty("/missing")))
	if words, headers := flatten(t, tree); words != "l->run run/" || headers["run"].Uid != 5 || headers["run"].Mode != 0o700 {
		t.Errorf("got %s and %+v", words, headers["run"])
	}
}

func TestEmptyingADirectorySparesThoseThatAreNamed(t *testing.T) {
	tree := newTree(t)
	check(t, apply(t, tree, "app/a=1 app/lib/b=2 app/lib/kept/deep/c=3 app/again->lib/kept app/out->/etc app/up->/ etc/d=4"))
	check(t, tree.Empty("/app", "/app/lib/kept", "/app/again", "/app/out", "/app/up", "/app/missing"))
	wantTree(t, tree, "app/ app/again/ app/again/deep/ app/again/deep/c=3 app/lib/ app/lib/kept/ app/lib/kept/deep/ app/lib/kept/deep/c=>app/again/deep/c etc/ etc/d=4")
}

// FuzzLayers wants whatever is accepted to be safe to unpack, and to be the same when it is read again.
func FuzzLayers(f *testing.F) {
	for _, c := range stacks {
		lower, upper, _ := strings.Cut(c.layers, "|")
		first, _ := io.ReadAll(layerOf(f, lower))
		second, _ := io.ReadAll(layerOf(f, upper))
		f.Add(first, second)
	}
	f.Fuzz(func(t *testing.T, lower, upper []byte) {
		tree, again := newTree(t), newTree(t)
		tree.bytes.left = 1 << 20
		if tree.Apply(t.Context(), bytes.NewReader(lower)) != nil || tree.Apply(t.Context(), bytes.NewReader(upper)) != nil {
			return
		}
		want, _ := flatten(t, tree)
		var flat bytes.Buffer
		check(t, tree.WriteTar(&flat, func(int64, int64) {}))
		check(t, again.Apply(t.Context(), &flat))
		wantTree(t, again, want)
	})
}

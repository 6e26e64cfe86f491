package erofs

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// That a real kernel mounts these images is tested in test/.

var check = testenv.Check

type entry struct {
	tar.Header
	text string
}

func file(name, text string) entry {
	return entry{tar.Header{Name: name, Typeflag: tar.TypeReg, Mode: 0o644}, text}
}

func other(kind byte, name, target string) entry {
	return entry{Header: tar.Header{Name: name, Typeflag: kind, Linkname: target, Mode: 0o755}}
}

func with(e entry, attribute, value string) entry {
	e.PAXRecords = map[string]string{attributeKey + attribute: value}
	return e
}

func tarOf(t testing.TB, entries ...entry) []byte {
	var data bytes.Buffer
	out := tar.NewWriter(&data)
	for _, e := range entries {
		e.Size = int64(len(e.text))
		check(t, out.WriteHeader(&e.Header))
		_, err := io.WriteString(out, e.text)
		check(t, err)
	}
	check(t, out.Close())
	return data.Bytes()
}

type memory struct{ bytes.Buffer }

func (m *memory) ReadAt(p []byte, at int64) (int, error) {
	return bytes.NewReader(m.Bytes()).ReadAt(p, at)
}

func add(t testing.TB, tree *Tree, kind Kind, entries ...entry) error {
	_, err := tree.Add(bytes.NewReader(tarOf(t, entries...)), kind, &memory{})
	return err
}

func imageOf(t testing.TB, tree *Tree) []byte {
	layout, err := tree.LayOut()
	check(t, err)
	var image bytes.Buffer
	if check(t, layout.Write(&image)); int64(image.Len()) != layout.Size {
		t.Fatalf("wrote %d bytes of %d", image.Len(), layout.Size)
	}
	return image.Bytes()
}

func reopened(t testing.TB, image []byte) *Tree {
	tree, err := Open(bytes.NewReader(image), DefaultLimits)
	check(t, err)
	return tree
}

// listing has "path/" for each directory, "path>target" for a link, and "path=contents" for the rest.
func listing(dir *inode, path string) (lines []string) {
	for _, name := range slices.Sorted(maps.Keys(dir.children)) {
		switch n := dir.children[name]; {
		case n.is(unix.S_IFDIR):
			lines = append(append(lines, path+name+"/"), listing(n, path+name+"/")...)
		case n.is(unix.S_IFLNK):
			lines = append(lines, path+name+">"+n.target)
		default:
			var contents bytes.Buffer
			for _, e := range n.contents {
				_, _ = io.Copy(&contents, io.NewSectionReader(e.from, e.offset, e.size))
			}
			lines = append(lines, path+name+"="+contents.String())
		}
	}
	return lines
}

func wantFiles(t *testing.T, tree *Tree, want string) {
	t.Helper()
	if got := strings.Join(listing(reopened(t, imageOf(t, tree)).root, ""), " "); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func wantRefusal(t *testing.T, err error, code codes.Code, text string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(fmt.Sprint(err), text) {
		t.Errorf("got %v; want %s about %q", err, code, text)
	}
}

// awkward has files of each size near a block's, and names that sort before "." and fill several blocks.
func awkward() []entry {
	entries := []entry{other(tar.TypeSymlink, "link", strings.Repeat("x/", 2040)), file("d/"+strings.Repeat("n", 250), "long"), file("d/\xff\n", "odd")}
	for _, size := range []int{0, 1, 4031, 4032, 4033, 4095, 4096, 4097, 8192, 300_000} {
		text := strings.Repeat("0123456789", size/10+1)[:size]
		entries = append(entries, file(fmt.Sprint("size", size), text), with(file(fmt.Sprint("marked", size), text), "user.mark", "abcde"))
	}
	for i := range 700 {
		entries = append(entries, file(fmt.Sprintf("d/%c%d", "+-a"[i%3], i), fmt.Sprint(i)))
	}
	return entries
}

func TestErofsUtilsReadWhatIsWrittenAndWriteWhatIsRead(t *testing.T) {
	tree, dir := New(DefaultLimits), t.TempDir()
	check(t, add(t, tree, Whole, awkward()...))
	want := listing(tree.root, "")
	check(t, os.WriteFile(dir+"/ours", imageOf(t, tree), 0o600))
	run := func(argv ...string) {
		if output, err := exec.CommandContext(t.Context(), argv[0], argv[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v: %s", argv[0], err, output)
		}
	}
	run("fsck.erofs", "--extract="+dir+"/files", dir+"/ours")
	count := 0
	check(t, filepath.WalkDir(dir+"/files", func(_ string, _ fs.DirEntry, err error) error { count++; return err }))
	if count != len(want)+1 {
		t.Errorf("fsck.erofs found %d files of %d", count-1, len(want))
	}
	run("mkfs.erofs", "--quiet", dir+"/theirs", dir+"/files")
	theirs, err := os.ReadFile(dir + "/theirs")
	check(t, err)
	if !slices.Equal(listing(reopened(t, theirs).root, ""), want) {
		t.Error("the files have changed on the way")
	}
}

func TestTheSameFilesGiveTheSameImage(t *testing.T) {
	forwards, backwards, entries := New(DefaultLimits), New(DefaultLimits), awkward()
	check(t, add(t, forwards, Whole, entries...))
	slices.Reverse(entries)
	check(t, add(t, backwards, Whole, entries...))
	image := imageOf(t, forwards)
	if !bytes.Equal(image, imageOf(t, backwards)) || !bytes.Equal(image, imageOf(t, reopened(t, image))) {
		t.Error("the images differ")
	}
}

func TestNoEntryLeadsOutOfTheImage(t *testing.T) {
	tree := New(DefaultLimits)
	check(t, add(t, tree, Whole, file("/absolute", "1"), file("a/../b/./c", "2"), other(tar.TypeSymlink, "up", "../../.."), file("up/climbed", "3"),
		other(tar.TypeSymlink, "b/root", "/"), file("b/root/up/b/through", "4"), other(tar.TypeLink, "hard", "/up/absolute"),
		other(tar.TypeSymlink, "swapped", "/absolute"), file("swapped", "5")))
	wantFiles(t, tree, "absolute=1 b/ b/c=2 b/root>/ b/through=4 climbed=3 hard=1 swapped=5 up>../../..")
	for why, bad := range map[string][]entry{
		"leads out of the image":            {file("a/../../x", "")},
		`hard link to "../etc/passwd"`:      {other(tar.TypeLink, "x", "../etc/passwd")},
		`hard link to "/etc/passwd"`:        {other(tar.TypeLink, "x", "/etc/passwd")},
		`hard link to "d"`:                  {other(tar.TypeDir, "d", ""), other(tar.TypeLink, "d/loop", "d")},
		"would replace a directory":         {other(tar.TypeSymlink, ".", "/etc")},
		"a loop of symbolic links":          {other(tar.TypeSymlink, "a", "a"), file("a/x", "")},
		"a file that is not a directory":    {file("a", ""), file("a/x", "")},
		"a name of more than 255 bytes":     {file(strings.Repeat("n", 256), "")},
		"a path of more than 4,095 bytes":   {file(strings.Repeat("d/", 2048)+"x", "")},
		"a symbolic link with no target":    {other(tar.TypeSymlink, "a", "")},
		"has the unknown type":              {other('Z', "a", "")},
		"has the owner 4294967296:0":        {{Header: tar.Header{Name: "a", Uid: 1 << 32}}},
		"is the device 4096:0":              {{Header: tar.Header{Name: "a", Typeflag: tar.TypeBlock, Devmajor: 4096}}},
		"or more than 64 KiB of them":       {with(file("a", ""), "user.big", strings.Repeat("x", 1<<16))},
		`the entry "../\x1b[2J" leads out `: {file("../\x1b[2J", "")},
	} {
		wantRefusal(t, add(t, New(DefaultLimits), Whole, bad...), codes.InvalidArgument, why)
	}
}

func TestAnImageCannotSteerTheOverlay(t *testing.T) {
	tree := New(DefaultLimits)
	check(t, add(t, tree, Whole, with(other(tar.TypeDir, "d", ""), overlayPrefix+"redirect", "/elsewhere"), with(file("f", ""), "trusted.other", "kept")))
	if image := imageOf(t, tree); bytes.Contains(image, []byte("/elsewhere")) || !bytes.Contains(image, []byte("otherkept")) {
		t.Error("want every attribute but overlayfs's")
	}
}

func TestEachKindOfTarMeetsTheTreeInItsOwnWay(t *testing.T) {
	start := []entry{file("usr/bin/a", "a"), other(tar.TypeSymlink, "bin", "usr/bin"), file("d/old", "old"), file("gone", "")}
	over := []entry{other(tar.TypeDir, "bin", ""), file("bin/b", "b"), with(other(tar.TypeDir, "d", ""), overlayPrefix+"opaque", "y"), other(tar.TypeChar, "gone", "")}
	for kind, want := range map[Kind]string{
		Whole:   "bin/ bin/b=b d/ d/old=old usr/ usr/bin/ usr/bin/a=a",
		Layer:   "bin>usr/bin d/ d/old=old usr/ usr/bin/ usr/bin/a=a usr/bin/b=b",
		Changes: "bin/ bin/b=b d/ usr/ usr/bin/ usr/bin/a=a",
	} {
		tree := New(DefaultLimits)
		check(t, cmp.Or(add(t, tree, Whole, start...), add(t, tree, kind, over...)))
		wantFiles(t, tree, want)
		if kind == Layer {
			wantRefusal(t, add(t, tree, Layer, file("usr", "")), codes.InvalidArgument, "would replace a directory")
		}
	}
}

func TestLimitsHoldForATarAndForTheImage(t *testing.T) {
	limits := Limits{Bytes: 1 << 20, Entries: 4, TextBytes: 100}
	half := strings.Repeat("x", 600<<10)
	for why, bad := range map[string][]entry{
		"larger than the limit of 1 MiB": {file("a", half), file("a", half)},
		"the limit of 4 entries":         {file("a/b/c/d/e", "")},
		"more than the limit of 4 ":      {file("a", ""), other(tar.TypeDir, ".", ""), other(tar.TypeDir, ".", ""), other(tar.TypeDir, ".", ""), other(tar.TypeDir, ".", "")},
		"names, links and attributes":    {other(tar.TypeSymlink, "a", strings.Repeat("x", 100))},
	} {
		wantRefusal(t, add(t, New(limits), Whole, bad...), codes.ResourceExhausted, why)
	}
	tree := New(limits)
	check(t, cmp.Or(add(t, tree, Whole, file("a", half)), add(t, tree, Layer, file("b", half))))
	_, err := tree.LayOut()
	wantRefusal(t, err, codes.ResourceExhausted, "larger than")

	// What the tree holds counts before more is put in it, but a name that it has already does not.
	tree = New(limits)
	check(t, add(t, tree, Whole, file("a/b/c", "")))
	opened, err := Open(bytes.NewReader(imageOf(t, tree)), limits)
	check(t, err)
	for _, tree := range []*Tree{tree, opened} {
		check(t, add(t, tree, Changes, file("a/b/c", "again"), file("d", "")))
		wantRefusal(t, add(t, tree, Layer, file("e", "")), codes.ResourceExhausted, "the limit of 4 entries")
	}

	one, broken := tarOf(t, file("a", "a")), errors.New("the sender gave up")
	_, err = New(limits).Add(io.MultiReader(bytes.NewReader(one), bytes.NewReader(make([]byte, 2<<20))), Whole, &memory{})
	wantRefusal(t, err, codes.ResourceExhausted, "longer than")
	_, err = New(limits).Add(bytes.NewReader(slices.Concat(one, one)), Whole, &memory{})
	wantRefusal(t, err, codes.InvalidArgument, "send one tar")
	for _, sent := range []int{0, 100, 512, 1024, len(one)} {
		if _, err := New(limits).Add(io.MultiReader(bytes.NewReader(one[:sent]), iotest.ErrReader(broken)), Whole, &memory{}); !errors.Is(err, broken) {
			t.Errorf("after %d bytes: %v", sent, err)
		}
	}
}

// Whatever is accepted gives an image that reads back as the same files.
func FuzzTar(f *testing.F) {
	f.Add(tarOf(f, file("a/b", "x"), other(tar.TypeSymlink, "l", "a/../a"), file("l/c", "y"), other(tar.TypeLink, "h", "l/b"), with(other(tar.TypeDir, "a", ""), "user.a", "b")), uint8(Whole))
	f.Add(tarOf(f, other(tar.TypeChar, "a", ""), other(tar.TypeFifo, "./p", "")), uint8(Changes))
	f.Fuzz(func(t *testing.T, data []byte, kind uint8) {
		tree := New(Limits{Bytes: 1 << 20, Entries: 100, TextBytes: 1 << 16})
		if _, err := tree.Add(bytes.NewReader(data), Kind(kind%3), &memory{}); err != nil {
			return
		}
		if _, err := tree.LayOut(); err == nil {
			wantFiles(t, tree, strings.Join(listing(tree.root, ""), " "))
		}
	})
}

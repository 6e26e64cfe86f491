package imagebuild

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/oci"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

func TestPackageListsAreReadAsPeopleWriteThem(t *testing.T) {
	const want = "nginx g++ libc6:amd64 curl=7.88.1-10+deb12u5"
	for text, want := range map[string]string{
		"nginx\ng++\nlibc6:amd64\ncurl=7.88.1-10+deb12u5":                                      want,
		"\ufeff# Tools\r\nnginx, g++ # and more\r\n\r\n libc6:amd64\tcurl=7.88.1-10+deb12u5\r": want,
		"nginx \\\n  g++ libc6:amd64 \\\n  curl=7.88.1-10+deb12u5\n":                           want,
		"\xff\xfeg\x00i\x00t\x00\r\x00\n\x00":                                                  "git",
		"nginx\t\tinstall\napache2\t\tdeinstall\nlibc6:amd64\thold\n":                          "nginx libc6:amd64",

		"nginx\n--allow-unauthenticated":      `list:2: "--allow-unauthenticated" is not a Debian package`,
		"git;reboot":                          `list:1: "git;reboot" is not`,
		"nginx/stable,now 1.22 [installed]":   `list:1: "nginx/stable" is not`,
		"# nothing\n":                         "list lists no packages",
		strings.Repeat("git\n", 4097):         "list:4097: a template takes at most 4096",
		strings.Repeat("#", maxPackageList+1): "list is over 1 MiB",
	} {
		dir := t.TempDir()
		check(t, os.WriteFile(dir+"/list", []byte(text), 0o600))
		packages, err := ReadPackages(dir + "/list")
		if err == nil && strings.Join(packages, " ") != want || err != nil && !strings.HasPrefix(err.Error(), dir+"/"+want) {
			t.Errorf("%.80q: got %.80q, %v; want %s", text, packages, err, want)
		}
	}
}

// files makes a directory with site/index.html, site/outside (a link to secret), start.sh and empty/.
func files(t *testing.T) string {
	dir := t.TempDir()
	check(t, errors.Join(os.Mkdir(dir+"/site", 0o700), os.Mkdir(dir+"/empty", 0o700), os.WriteFile(dir+"/site/index.html", []byte("hello"), 0o600),
		os.WriteFile(dir+"/secret", []byte("secret"), 0o600), os.Symlink("../secret", dir+"/site/outside"), os.WriteFile(dir+"/start.sh", []byte("true"), 0o700),
		syscall.Mkfifo(dir+"/pipe", 0o600)))
	return dir
}

func TestCopiesHoldWhatWasNamedAndNoMore(t *testing.T) {
	dir := files(t)
	c, err := packCopies(t.Context(), dir, []Copy{
		{From: "site", To: "/srv/www"}, {From: dir + "/start.sh", To: "/bin/"}, {From: "start.sh", To: "/../../init"}, {From: "empty", To: "/data"},
		{Content: []byte("given"), To: "/etc/given"}, {From: "site/outside", To: "/named"},
	})
	check(t, err)
	defer c.file.Close()
	var got strings.Builder
	for in := tar.NewReader(c.reader()); ; {
		h, err := in.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		check(t, err)
		contents, err := io.ReadAll(in)
		check(t, err)
		fmt.Fprintf(&got, "%s %o %d %s%s;", h.Name, h.Mode, h.Uid, h.Linkname, contents)
	}
	if want := "srv/www/index.html 600 0 hello;srv/www/outside 777 0 ../secret;bin/start.sh 700 0 true;init 700 0 true;data 755 0 ;etc/given 644 0 given;named 600 0 secret;"; got.String() != want {
		t.Errorf("got  %s\nwant %s", &got, want)
	}

	for want, one := range map[string]Copy{
		"copying site to srv: the destination must be an absolute path": {From: "site", To: "srv"},
		"copying absent to /a: stat":                                    {From: "absent", To: "/a"},
		"copying pipe to /a: it is not a file or a directory":           {From: "pipe", To: "/a"},
		"copying a file to /a/: the destination must name a file":       {To: "/a/"},
	} {
		if _, err := packCopies(t.Context(), dir, []Copy{one}); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestVolumesAreMadeAndKeepWhatTheImageHas(t *testing.T) {
	dir := files(t)
	check(t, errors.Join(os.Mkdir(dir+"/site/modules", 0o700), os.WriteFile(dir+"/site/modules/local", nil, 0o600)))
	tree, err := oci.NewTree()
	check(t, err)
	defer tree.Close()
	for _, list := range [][]Copy{
		{{To: "/app/old"}, {To: "/app/modules/built"}, {To: "/run/stale"}, {To: "/private", Directory: 0o700}}, // The image.
		{
			{To: "/", Directory: 0o1777, Replace: true}, {To: "/tmp", Directory: 0o1777, Replace: true}, {To: "/run", Directory: 0o1777, Replace: true},
			{To: "/private", Directory: 0o755}, {To: "/new/data", Directory: 0o755}, {To: "/app/modules", Directory: 0o755},
			{From: "site", To: "/app", Replace: true},
		},
	} {
		c, err := packCopies(t.Context(), dir, list)
		check(t, err)
		check(t, errors.Join(c.layOver(t.Context(), tree), c.file.Close()))
	}
	var flat bytes.Buffer
	check(t, tree.WriteTar(&flat, func(int64, int64) {}))
	var got []string
	for in := tar.NewReader(&flat); ; {
		h, err := in.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		check(t, err)
		got = append(got, fmt.Sprintf("%s:%o", h.Name, h.Mode))
	}
	const want = "app:755 app/index.html:600 app/modules:755 app/modules/built:644 app/outside:777 new:755 new/data:755 private:700 run:755 tmp:1777"
	if strings.Join(got, " ") != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestANameChangesWithWhatGoesInAndWithNothingElse(t *testing.T) {
	nameAfter := func(change func(*Spec)) string {
		// Another directory each time, with an image that has no layers.
		dir := files(t)
		check(t, errors.Join(os.WriteFile(dir+"/manifest.json", []byte(`[{"Config": "config"}]`), 0o600),
			os.WriteFile(dir+"/config", []byte(`{"os": "linux", "architecture": "amd64"}`), 0o600)))
		spec := Spec{Image: oci.ArchivePrefix + dir, Dir: dir, Copies: []Copy{{From: "site", To: "/srv"}}}
		change(&spec)
		b, err := prepare(t.Context(), nil, spec, nil)
		check(t, err)
		defer b.close()
		name, err := b.name()
		check(t, err)
		return name
	}
	write := func(name, text string) func(*Spec) {
		return func(s *Spec) { check(t, os.WriteFile(filepath.Join(s.Dir, name), []byte(text), 0o600)) }
	}
	first := nameAfter(func(*Spec) {})
	if again := nameAfter(func(s *Spec) {
		s.Engagement = "other"
		check(t, os.Chtimes(s.Dir+"/site/index.html", time.Unix(1, 0), time.Unix(1, 0)))
	}); again != first {
		t.Errorf("the same things gave %s and %s", first, again)
	}

	seen := map[string]string{first: "no change"}
	for what, change := range map[string]func(*Spec){
		"the image":     write("config", `{"os": "linux", "architecture": "amd64", "author": "another"}`),
		"a file":        write("site/index.html", "jello"),
		"a new file":    write("site/new", ""),
		"a mode":        func(s *Spec) { check(t, os.Chmod(s.Dir+"/site/index.html", 0o700)) },
		"a destination": func(s *Spec) { s.Copies[0].To = "/var" },
		"hiding":        func(s *Spec) { s.Copies[0].Replace = true },
		"a volume":      func(s *Spec) { s.Copies = append(s.Copies, Copy{To: "/data", Directory: 0o755}) },
		"a package":     func(s *Spec) { s.Packages = []string{"git"} },
		"a command":     func(s *Spec) { s.Commands = []string{"git"} },
		"the CPUs":      func(s *Spec) { s.CPUs = 2 },
		"the memory":    func(s *Spec) { s.MemoryMiB = 256 },
		"the disk":      func(s *Spec) { s.DiskMiB = 256 },
	} {
		name := nameAfter(change)
		if other, repeated := seen[name]; repeated {
			t.Errorf("%s and %s both gave %s", what, other, name)
		}
		seen[name] = what
	}
}

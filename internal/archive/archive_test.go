package archive

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"testing"
)

func TestAHostileArchiveStaysInItsDirectory(t *testing.T) {
	outside := t.TempDir()
	for name, entries := range map[string][]tar.Header{
		"dots":           {{Name: "../../" + filepath.Base(outside) + "/x", Typeflag: tar.TypeReg}},
		"absolute":       {{Name: outside + "/x", Typeflag: tar.TypeReg}},
		"through a link": {{Name: "d", Typeflag: tar.TypeSymlink, Linkname: outside}, {Name: "d/x", Typeflag: tar.TypeReg}},
		"a hard link":    {{Name: "x", Typeflag: tar.TypeLink, Linkname: "/etc/passwd"}},
		"a device":       {{Name: "x", Typeflag: tar.TypeChar, Devmajor: 1, Devminor: 3}},
		"cut short":      {{Name: "x", Typeflag: tar.TypeReg, Size: 1 << 20}},
	} {
		var data bytes.Buffer
		w := tar.NewWriter(&data)
		for _, entry := range entries {
			if err := w.WriteHeader(&entry); err != nil {
				t.Fatal(err)
			}
		}
		w.Close()
		dir := filepath.Join(t.TempDir(), "out")
		if err := Unpack(&data, dir, 0o777); err == nil {
			t.Errorf("%s: accepted", name)
		}
		if _, err := os.Stat(dir); err == nil {
			t.Errorf("%s: left its directory", name)
		}
		if left, _ := os.ReadDir(outside); len(left) > 0 {
			t.Fatalf("%s: wrote %v", name, left)
		}
	}
}

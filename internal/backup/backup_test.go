package backup

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var (
	check      = testenv.Check
	passphrase = []byte("correct horse battery")
)

func contentsOf(t *testing.T, dump []byte) []byte {
	t.Helper()
	var contents bytes.Buffer
	w, err := NewWriter(&contents, &meshv1.BackupHeader{Id: "backup-1"})
	check(t, errors.Join(err, w.Write(&meshv1.BackupPiece{Piece: &meshv1.BackupPiece_Monitor{Monitor: dump}}), w.Close()))
	return contents.Bytes()
}

func TestContentsAreTakenOnlyWhole(t *testing.T) {
	contents := contentsOf(t, []byte("evidence"))
	header, err := Check(iotest.OneByteReader(bytes.NewReader(contents)))
	if err != nil || header.GetId() != "backup-1" {
		t.Fatal(header, err)
	}
	for i := range contents {
		damaged := bytes.Clone(contents)
		damaged[i] ^= 1
		for _, bad := range [][]byte{damaged, contents[:i], append(bytes.Clone(contents), 0)} {
			if _, err := Check(bytes.NewReader(bad)); !errors.Is(err, ErrInvalid) {
				t.Fatalf("%q: %v", bad, err)
			}
		}
	}
	later := bytes.Replace(contents, []byte{0x08, format}, []byte{0x08, format + 1}, 1)
	if _, err := Check(bytes.NewReader(later)); !strings.Contains(fmt.Sprint(err), "upgrade") {
		t.Errorf("a later format: %v", err)
	}
}

func encrypted(t *testing.T, text []byte) []byte {
	t.Helper()
	var file bytes.Buffer
	w, err := Encrypt(&file, passphrase)
	check(t, err)
	_, err = w.Write(text)
	check(t, errors.Join(err, w.Close()))
	return file.Bytes()
}

func decrypted(file, passphrase []byte) ([]byte, error) {
	r, err := Decrypt(bytes.NewReader(file), passphrase)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}

func TestAFileOpensOnlyWholeAndWithItsPassphrase(t *testing.T) {
	const head, chunk = len(firstLine) + saltSize, chunkSize + 16
	text := bytes.Repeat([]byte("a secret"), 2*chunkSize/8) // So that its last chunk is empty.
	file := encrypted(t, text)
	if got, err := decrypted(file, passphrase); err != nil || !bytes.Equal(got, text) || bytes.Contains(file, []byte("a secret")) {
		t.Fatalf("%d bytes, %v", len(got), err)
	}
	flipped := func(i int) []byte {
		damaged := bytes.Clone(file)
		damaged[i] ^= 2
		return damaged
	}
	for name, c := range map[string]struct {
		file []byte
		want string
	}{
		"nothing":           {nil, "not a Firebreak backup"},
		"a later format":    {flipped(len(magic)), "upgrade"},
		"half a salt":       {file[:head-1], "cut short"},
		"another salt":      {flipped(head - 1), "passphrase is wrong"},
		"a flipped bit":     {flipped(head + chunk + 9), fmt.Sprint("after byte ", head+chunk)},
		"no last chunk":     {file[:head+2*chunk], "cut short"},
		"a byte more":       {append(bytes.Clone(file), 0), "damaged"},
		"chunks that moved": {slices.Concat(file[:head], file[head+chunk:head+2*chunk], file[head:head+chunk], file[head+2*chunk:]), "damaged"},
	} {
		if _, err := decrypted(c.file, passphrase); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%s: %v", name, err)
		}
	}
	if _, err := decrypted(file, []byte("another passphrase")); !strings.Contains(fmt.Sprint(err), "passphrase is wrong") {
		t.Errorf("another passphrase: %v", err)
	}
	if _, err := Encrypt(io.Discard, []byte("short")); err == nil {
		t.Error("a short passphrase was taken")
	}
}

// The file was written by the first version that made backups, and must never be written again.
func TestAFileOfTheFirstFormatStillOpens(t *testing.T) {
	file, err := os.ReadFile("testdata/format1.backup")
	check(t, err)
	contents, err := decrypted(file, passphrase)
	check(t, err)
	if _, err := Check(bytes.NewReader(contents)); err != nil || !bytes.Contains(contents, []byte("evidence")) {
		t.Fatalf("%q, %v", contents, err)
	}
}

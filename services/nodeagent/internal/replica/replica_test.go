package replica

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"pgregory.net/rapid"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func openLog(t *testing.T, path string) *Log {
	t.Helper()
	log, err := OpenLog(path)
	testenv.Check(t, err)
	return log
}

func streamed(t *testing.T, log *Log, req *meshv1.ReadLogRequest) (all []byte) {
	t.Helper()
	testenv.Check(t, log.Stream(t.Context(), req, func(part *meshv1.ReadLogResponse) error {
		all = append(all, part.GetData()...)
		return nil
	}))
	return all
}

func TestALogKeepsItsNewestBytesInABoundedFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), LogFile)
	log := openLog(t, path)
	var written []byte
	for i, size := range []int{10, LogBytes - 11, 1, 1, 70_000, 2*LogBytes + 3, 5} {
		data := make([]byte, size)
		for j := range data {
			data[j] = byte((i + j) % 251)
		}
		log.write(data)
		written = append(written, data...)
		testenv.Check(t, log.Close())
		log = openLog(t, path)
		if got := streamed(t, log, nil); !bytes.Equal(got, written[max(0, len(written)-LogBytes):]) {
			t.Fatalf("after %d bytes it has %d, or the wrong ones", len(written), len(got))
		}
	}
	defer log.Close()
	if got := streamed(t, log, &meshv1.ReadLogRequest{Offset: uint64(len(written) - 7)}); !bytes.Equal(got, written[len(written)-7:]) {
		t.Errorf("from an offset: %v", got)
	}
	if info, err := os.Stat(path); err != nil || info.Size() != logStart+LogBytes {
		t.Errorf("its file: %v, %v", info, err)
	}
}

func TestAFollowerGetsOnlyWhatIsNewUntilTheLogCloses(t *testing.T) {
	log := openLog(t, filepath.Join(t.TempDir(), LogFile))
	log.inherit([]byte("half a line"))
	log.Remark("reset")
	var got []byte
	testenv.Check(t, log.Stream(t.Context(), &meshv1.ReadLogRequest{Own: true, Follow: true}, func(part *meshv1.ReadLogResponse) error {
		if got = append(got, part.GetData()...); bytes.HasSuffix(got, []byte("reset\n")) {
			log.write([]byte("last"))
			return log.Close()
		}
		return nil
	}))
	if string(got) != "\nfirebreak: reset\nlast" {
		t.Errorf("it got %q", got)
	}
}

func TestADamagedLogOpensAndTakesMore(t *testing.T) {
	path := filepath.Join(t.TempDir(), LogFile)
	rapid.Check(t, func(r *rapid.T) {
		format := []byte{rapid.ByteRange(0, 2).Draw(r, "format"), 0, 0, 0, 0, 0, 0, 0}
		size := append(rapid.SliceOfN(rapid.Byte(), 5, 5).Draw(r, "size"), 0, 0, 0)
		testenv.Check(t, os.WriteFile(path, append(append(format, size...), rapid.SliceOf(rapid.Byte()).Draw(r, "rest")...), 0o600))
		log := openLog(t, path)
		defer log.Close()
		log.write([]byte("more"))
		if got := log.tail(4); string(got) != "more" {
			r.Fatalf("it ends with %q", got)
		}
	})
}

func TestAReplicaChangesItsImagesDefaults(t *testing.T) {
	image := &firebreakv1.ImageConfig{User: "app", Directory: "/app", Env: map[string]string{"A": "a", "B": "b"}, Entrypoint: []string{"init"}, Command: []string{"serve"}}
	argv := func(words ...string) *firebreakv1.Argv { return &firebreakv1.Argv{Words: words} }
	for want, spec := range map[string]*firebreakv1.ReplicaSpec{
		"[init serve] app /app map[A:a B:b]":            {},
		"[init check] root /app map[A:a B:b]":           {Command: argv("check"), User: "root"},
		"[sh] app / map[A:a B:b]":                       {Entrypoint: argv("sh"), Directory: "/"},
		"[run] app /app map[A:a B:b]":                   {Entrypoint: argv(), Command: argv("run")},
		"[init] app /app map[A:a B:b]":                  {Command: argv()},
		"[init serve] app /app map[A:a B:key=x ${NOT}]": {Env: map[string]string{"B": "key=${KEY} ${NOT}"}},
	} {
		config := Config(spec, image, map[string]string{"KEY": "x"})
		if got := fmt.Sprintf("%v %s %s %v", template.Main(config), config.GetUser(), config.GetDirectory(), config.GetEnv()); got != want {
			t.Errorf("%v: got %s, want %s", spec, got, want)
		}
	}
}

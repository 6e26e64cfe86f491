package seal_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/enrol"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/seal"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

func load(t *testing.T, dir string, provide func(string) error) *seal.Key {
	t.Helper()
	check(t, provide(dir))
	ring, err := seal.Load(dir)
	check(t, err)
	return ring[0]
}

func TestWhatIsSealedOpensOnlyInItsPlaceWithItsKey(t *testing.T) {
	dir, value := t.TempDir(), []byte("a value")
	sealed := load(t, dir, seal.Ensure).Seal("here", value)
	key := load(t, dir, seal.Ensure)
	if got, err := key.Open("here", sealed); !bytes.Equal(got, value) || bytes.Contains(sealed, value) || bytes.Equal(sealed, key.Seal("here", value)) {
		t.Fatalf("%q opened as %q, %v", sealed, got, err)
	}
	if _, err := key.Open("there", sealed); err == nil {
		t.Error("it opened in another place")
	}
	if _, err := load(t, t.TempDir(), seal.Ensure).Open("here", sealed); !strings.Contains(fmt.Sprint(err), "another "+seal.KeyFile) {
		t.Errorf("with another key: %v", err)
	}
	for i := range sealed {
		damaged := bytes.Clone(sealed)
		damaged[i] ^= 1
		for _, bad := range [][]byte{damaged, sealed[:i]} {
			if _, err := key.Open("here", bad); err == nil {
				t.Errorf("%q opened", bad)
			}
		}
	}
	if info, err := os.Stat(filepath.Join(dir, seal.KeyFile)); err != nil || info.Mode() != 0o600 {
		t.Errorf("the key's file: %v, %v", info, err)
	}
}

func TestAClustersSchedulersShareAKey(t *testing.T) {
	var others []*seal.Key
	for _, madeWithout := range []bool{false, true, true} {
		from, first, later := t.TempDir(), t.TempDir(), t.TempDir()
		check(t, enrol.Init(from))
		check(t, enrol.Issue(from, first, pki.Identity{Role: pki.Scheduler, Instance: "first"}, []string{"192.0.2.11"}))
		if madeWithout {
			check(t, os.Remove(filepath.Join(from, seal.KeyFile)))
			check(t, os.Remove(filepath.Join(first, seal.KeyFile)))
		}
		check(t, enrol.Issue(from, later, pki.Identity{Role: pki.Scheduler, Instance: "later"}, []string{"192.0.2.12"}))
		key := load(t, first, seal.Inherit)
		sealed := load(t, later, seal.Inherit).Seal("here", nil)
		_, err := key.Open("here", sealed)
		check(t, err)
		for _, other := range others {
			if _, err := other.Open("here", sealed); err == nil {
				t.Error("another cluster has the same key")
			}
		}
		others = append(others, key)
	}
	if err := seal.Inherit(t.TempDir()); !strings.Contains(fmt.Sprint(err), "copy it") {
		t.Errorf("with no CA: %v", err)
	}
}

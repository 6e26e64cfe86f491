package pcapng

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"io"
	"iter"
	"os/exec"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// section has an interface "eth0" that counts nanoseconds, and one frame of 14 bytes at 1 s and n ns.
func section(n byte) []byte {
	data, _ := hex.DecodeString(strings.Join(strings.Fields(fmt.Sprintf(`
		0a0d0d0a 1c000000 4d3c2b1a 01000000 ffffffffffffffff 1c000000
		01000000 28000000 01000000 00000000 02000400 65746830 09000100 09000000 00000000 28000000
		06000000 30000000 00000000 00000000 %02xca9a3b 0e000000 0e000000 020000000001 020000000002 88b5 0000 30000000`, n)), ""))
	return data
}

func capture(sandbox string, data []byte) *firebreakv1.Event {
	return &firebreakv1.Event{Id: 7, Sandbox: sandbox, Bodies: []*firebreakv1.Body{{Name: "packets", Data: data}}}
}

func write(w io.Writer, events ...*firebreakv1.Event) (uint64, error) {
	return Write(w, func(string, uint64) iter.Seq2[*firebreakv1.Event, error] {
		return func(yield func(*firebreakv1.Event, error) bool) {
			for _, e := range events {
				if !yield(e, nil) {
					return
				}
			}
		}
	})
}

func TestTsharkSeesAnInterfaceForEachSandbox(t *testing.T) {
	if _, err := exec.LookPath("tshark"); err != nil {
		t.Skip("needs tshark; run `make test`")
	}
	var file bytes.Buffer
	n, err := write(&file, capture("sb-a", section(1)), capture("sb-other", section(2)), capture("sb-a", section(3)), capture("sb-third1", section(4)))
	testenv.Check(t, err)
	cmd := exec.CommandContext(t.Context(), "tshark", "-nr-", "-Tfields", "-eframe.interface_name", "-eframe.time_epoch", "-eeth.type")
	cmd.Stdin = &file
	got, err := cmd.Output()
	const want = "sb-a\t1.000000001\t0x88b5\nsb-other\t1.000000002\t0x88b5\nsb-a\t1.000000003\t0x88b5\nsb-third1\t1.000000004\t0x88b5\n"
	if testenv.Check(t, err); n != 4 || string(got) != want {
		t.Errorf("%d packets:\n%s", n, got)
	}
}

func TestADamagedOrEmptyCaptureIsAnError(t *testing.T) {
	whole := section(0)
	for cut := range len(whole) {
		want := "event 7"
		if cut == 0x1c || cut == 0x1c+0x28 {
			want = "--capture" // Whole blocks, but no packet.
		}
		if _, err := write(io.Discard, capture("sb-a", whole[:cut])); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("cut at %d: %v", cut, err)
		}
	}
	for i := range whole {
		for _, wrong := range []byte{0, 4, 0xff} {
			changed := bytes.Clone(whole)
			changed[i] = wrong
			if n, err := write(io.Discard, capture("sb-a", changed)); (err == nil) != (n == 1) {
				t.Errorf("with %#x at %d: %d packets, %v", wrong, i, n, err)
			}
		}
	}
}

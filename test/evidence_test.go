package test

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/mod/sumdb/note"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestEverythingIsInTheEvidence(t *testing.T) {
	w := shared(t)
	h, decoy := w.target(t), w.target(t)
	w.resolve(t, "evidence.test", "A "+h.v4)
	g := w.guest(t, "evidence.test")

	_, err := w.WriteFile(t.Context(), g.path("/in"), noise(100_000))
	check(t, err)
	_, err = w.ReadFile(t.Context(), g.path("/in"), io.Discard)
	check(t, err)
	spec := shell(fmt.Sprintf("cat /in; cat >&2; exec >/dev/null; curl -s evidence.test; ping -c1 evidence.test; echo | nc -uW1 evidence.test 7; nc -z evidence.test 81; nc -z %s 80; dig other.test; exit 3", decoy.v4))
	spec.Stdin, spec.Env = []byte("typed"), map[string]string{"API_KEY": "not-for-the-log"}
	_, err = w.Exec(t.Context(), g.GetId(), spec)
	check(t, err)
	check(t, w.DeleteSandbox(t.Context(), g.GetId()))

	sum := hashOf(t, noise(100_000))
	contains(t, w.ok(t, "events", "-e", g.GetEngagement()),
		"engagement.create version 1", "policy            version 1", "sandbox.create    from base", "sandbox.end       (it was deleted)",
		"file.write.end    /in 100000 bytes sha256 "+sum[:12], "file.read.end     /in 100000 bytes sha256 "+sum[:12],
		`command.start     bash -c "cat /in;`, "command.end       exited 3",
		"allow A evidence.test (in scope by evidence.test)", "allow A evidence.test NOERROR "+h.v4, "deny A other.test (not in scope)",
		"allow tcp "+h.v4+":80 as evidence.test", "closed tcp "+h.v4+":80 as evidence.test sent ", "refused tcp "+h.v4+":81",
		"allow icmp "+h.v4, "allow udp "+h.v4+":7", "deny tcp "+decoy.v4+":80 (not in scope)")

	end := g.events("command.end")[0]
	equal(t, "who saw the status", end.GetWitness(), firebreakv1.Witness_WITNESS_GUEST)
	stdin, stdout, stderr := end.GetBodies()[0], end.GetBodies()[1], end.GetBodies()[2]
	equal(t, "the input and its echo", string(stdin.GetData())+string(stderr.GetData()), "typedtyped")
	equal(t, "the whole output", fmt.Sprint(stdout.GetSize(), stdout.GetSha256()), fmt.Sprint(100_000, sum))
	equal(t, "the output kept", hashOf(t, bytes.NewReader(stdout.GetData())), hashOf(t, noise(64<<10)))

	text := w.ok(t, "events", "-e", g.GetEngagement(), "--json")
	contains(t, text, `"env":["API_KEY"]`)
	equal(t, "the variable's value is there", strings.Contains(text, "not-for-the-log"), false)
	for line := range strings.Lines(text) {
		var e struct {
			ID                                  int
			Kind, Verdict, Destination, Witness string
			Version                             int `json:"policy_version"`
		}
		check(t, json.Unmarshal([]byte(line), &e))
		if e.ID == 0 || e.Witness == "" || (e.Kind == "flow" && (e.Verdict == "" || e.Destination == "" || e.Version != 1 || e.Witness != "host")) {
			t.Errorf("incomplete: %s", line)
		}
	}
	g.verifyLog()
}

// verifyLog recomputes the log's root from its events, as docs/evidence.md says, and compares it
// with the signed checkpoint.
func (g guest) verifyLog() {
	g.t.Helper()
	head, err := g.w.Evidence.GetCheckpoint(g.t.Context(), &firebreakv1.GetCheckpointRequest{Engagement: g.GetEngagement()})
	check(g.t, err)
	verifier, err := note.NewVerifier(head.GetPublicKey())
	check(g.t, err)
	checkpoint, err := note.Open([]byte(head.GetCheckpoint()), note.VerifierList(verifier))
	check(g.t, err)

	var leaves [][]byte
	for _, e := range g.events() {
		for _, body := range e.GetBodies() {
			equal(g.t, "a body's hash", hashOf(g.t, bytes.NewReader(body.GetData())), body.GetDataSha256())
			body.Data = nil
		}
		leaf, err := proto.MarshalOptions{Deterministic: true}.Marshal(e)
		check(g.t, err)
		leaves = append(leaves, leaf)
	}
	root, _ := json.Marshal(merkleRoot(leaves)) // In base64.
	equal(g.t, "the checkpoint", checkpoint.Text, fmt.Sprintf("firebreak/default/%s\n%d\n%s\n", g.GetEngagement(), len(leaves), bytes.Trim(root, `"`)))
}

// merkleRoot is RFC 6962's definition, apart from the library that the monitor uses.
func merkleRoot(leaves [][]byte) []byte {
	data := append([]byte{0}, leaves[0]...)
	if len(leaves) > 1 {
		split := 1
		for split*2 < len(leaves) {
			split *= 2
		}
		data = slices.Concat([]byte{1}, merkleRoot(leaves[:split]), merkleRoot(leaves[split:]))
	}
	sum := sha256.Sum256(data)
	return sum[:]
}

func TestAScansDenialsAreSummarisedWithExactTotals(t *testing.T) {
	w := shared(t)
	a, b := w.target(t), w.target(t)
	g := w.guest(t)
	ports := testenv.Size(3000, 65535)
	_, command := g.try(`python3 - <<'EOF'
import socket
probe = socket.socket(type=socket.SOCK_DGRAM)
for port in range(1, %d + 1):
    for host in "%s", "%s":
        probe.sendto(b"", (host, port))
    if port %% 1000 == 0:  # Waits for the proxy, so that a fast guest cannot overrun it.
        socket.socket().connect(("198.18.0.1", 53))
EOF
`+settle, ports, a.v4, b.v4)

	events, totals := g.events("flow"), map[string]uint64{}
	for _, e := range events {
		host, _, _ := strings.Cut(e.GetDestination(), ":")
		totals[host] += e.GetCount()
	}
	equal(t, "the totals", fmt.Sprint(totals), fmt.Sprint(map[string]int{a.v4: ports, b.v4: ports}))
	equal(t, "the command's count", command.GetDenials()[0].GetCount()+command.GetDenials()[1].GetCount(), uint64(2*ports))
	if len(events) > ports/2 || !slices.ContainsFunc(events, func(e *firebreakv1.Event) bool { return strings.Contains(e.GetFlow().GetPorts(), "-") }) {
		t.Errorf("no summaries among %d events", len(events))
	}
	g.verifyLog()
}

func TestEventsCanBeFollowed(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	cmd := w.dev.Command(t.Context(), "events", "-e", g.GetEngagement(), "--follow")
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	check(t, w.Host.Do(cmd.Start))
	lines := bufio.NewScanner(stdout)
	readUntil := func(text string) {
		for lines.Scan() {
			if strings.Contains(lines.Text(), text) {
				return
			}
		}
		t.Fatalf("it ended before %q", text)
	}
	readUntil("sandbox.create")
	g.sh("echo later")
	readUntil("echo later")
	check(t, cmd.Process.Signal(syscall.SIGINT))
	check(t, cmd.Wait())
}

package reviewer

import (
	"regexp"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func TestKeysAreReadTogetherAndPortsAndMovesWithTheirDetails(t *testing.T) {
	var q queue
	add := func(e *firebreakv1.Event) {
		e.Sandbox = "a"
		q.add(e, 4096)
	}
	keys := func(command, text string) {
		for _, key := range []byte(text) {
			add(&firebreakv1.Event{
				Kind: "command.stdin", Detail: &firebreakv1.Event_Command{Command: &firebreakv1.CommandDetail{Id: command}},
				Bodies: []*firebreakv1.Body{{Name: "stdin", Data: []byte{key}}},
			})
		}
	}
	keys("one", "nmap x")
	keys("two", "ls")
	add(&firebreakv1.Event{Kind: "port.start", Detail: &firebreakv1.Event_Port{Port: &firebreakv1.PortDetail{Port: 8080}}})
	keys("two", strings.Repeat("k", 8000))
	add(&firebreakv1.Event{Kind: "file.move.start", Detail: &firebreakv1.Event_File{File: &firebreakv1.FileDetail{Path: "/a", Destination: "/b"}}})
	var texts []string
	for _, w := range q.windows {
		size := 0
		for _, r := range w.records {
			texts, size = append(texts, r.Text+r.Ports), size+len(r.line())
		}
		if size > 4096 {
			t.Errorf("a window has %d bytes", size)
		}
	}
	if got := strings.Join(texts, "|"); strings.Count(got, "k") != 8000 || !regexp.MustCompile(`^nmap x\|ls\|8080(\|k+){3,5}\|/a to /b$`).MatchString(got) {
		t.Errorf("got %q", strings.ReplaceAll(got, "kkkkkkkkkk", ""))
	}
}

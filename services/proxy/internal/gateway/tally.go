package gateway

import (
	"net"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

const (
	// maxTallies is above the nodeagent's limit on running commands.
	maxTallies      = 1024
	maxTallyEntries = 1024
)

// A tally is what was stopped in a VM while one command ran.
type tally struct {
	entries      map[[2]string]*firebreakv1.Denial
	inOrder      []*firebreakv1.Denial
	denied, shed uint64
}

func (t *tally) count(host string, e *firebreakv1.Event) {
	switch e.GetVerdict() {
	case verdictShed:
		t.shed++
	case string(policy.Deny):
		t.denied++
		key := [2]string{host, e.GetReason()}
		if entry := t.entries[key]; entry != nil {
			entry.Count++
			if entry.GetDestination() != e.GetDestination() {
				entry.Destination = host // Several ports.
			}
		} else if len(t.inOrder) < maxTallyEntries {
			t.entries[key] = &firebreakv1.Denial{Destination: e.GetDestination(), Reason: e.GetReason(), Count: 1}
			t.inOrder = append(t.inOrder, t.entries[key])
		}
	}
}

// recordStopped counts content that did not pass. It has an event of its own.
func (r *Recorder) recordStopped(destination, reason string) {
	host, _, _ := net.SplitHostPort(destination)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, t := range r.tallies {
		t.count(host, &firebreakv1.Event{Verdict: string(policy.Deny), Destination: destination, Reason: reason})
	}
}

// OpenTally starts counting for a command.
func (r *Recorder) OpenTally(command string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.tallies) >= maxTallies {
		return status.Error(codes.ResourceExhausted, "too many tallies are open")
	}
	r.tallies[command] = &tally{entries: map[[2]string]*firebreakv1.Denial{}}
	return nil
}

// CloseTally returns what was counted.
func (r *Recorder) CloseTally(command string) (*meshv1.CloseTallyResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.tallies[command]
	if t == nil {
		return nil, status.Errorf(codes.NotFound, "no tally for %q", command)
	}
	r.emitSummaries() // So that they come before the command's end in the log.
	delete(r.tallies, command)
	return &meshv1.CloseTallyResponse{Denials: t.inOrder, DeniedCount: t.denied, ShedCount: t.shed}, nil
}

package test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// These helpers start replicas, and work in them.

// words spells a command for an engagement file. Pass it as an argument, not in the format.
func words(argv ...string) string {
	text, _ := json.Marshal(argv) //nolint:errchkjson // Text always encodes.
	return string(text)
}

// rowServer is a replica's command for `base`, which starts fast under emulation. It serves HTTP on port
// 8080 and keeps rows in memory alone: GET /WORD adds one and logs it, and every answer lists them all.
var rowServer = words("perl", "-MIO::Socket::INET", "-e", `$| = 1; $SIG{PIPE} = "IGNORE";
	$server = IO::Socket::INET->new(LocalPort => 8080, Listen => 64, ReuseAddr => 1) or die; print "listening\n";
	while ($client = $server->accept) {
		($row) = <$client> =~ m{ /(\w+)}; 1 while <$client> =~ /\S/;
		if ($row) { push @rows, $row; print "added $row\n" }
		print $client "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: ", length("@rows"), "\r\n\r\n@rows"; close $client;
	}`)

// A replicaSet is the replicas of one branch.
type replicaSet struct {
	t                  *testing.T
	w                  *world
	engagement, branch string
}

// declareReplicas takes a file as engagementFrom does, and does not wait. The engagement is closed when the test ends.
func (w *world) declareReplicas(t *testing.T, format string, args ...any) replicaSet {
	t.Helper()
	s := replicaSet{t, w, w.engagementFrom(t, format, args...), "main"}
	t.Cleanup(func() { _, _ = w.CloseEngagement(context.Background(), s.engagement) })
	return s
}

// replicasFrom is declareReplicas, and returns once they are ready.
func (w *world) replicasFrom(t *testing.T, format string, args ...any) replicaSet {
	t.Helper()
	s := w.declareReplicas(t, format, args...)
	s.await()
	return s
}

// replicas returns those that a guest sees.
func (g guest) replicas() replicaSet { return replicaSet{g.t, g.w, g.GetEngagement(), g.GetBranch()} }

func (s replicaSet) await() {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), 4*patience)
	defer cancel()
	if replicas, err := s.w.AwaitReplicas(ctx, s.engagement, s.branch); err != nil {
		s.t.Fatalf("%v: %v", err, replicas)
	}
}

func (s replicaSet) describe(name string) *firebreakv1.Replica {
	s.t.Helper()
	r, err := s.w.GetReplica(s.t.Context(), s.engagement, s.branch, name)
	check(s.t, err)
	return r
}

// replica returns the VM that it has now, to run scripts in or stand in for. A reset gives it another.
func (s replicaSet) replica(name string) guest {
	s.t.Helper()
	r := s.describe(name)
	reply, err := s.w.Engagements.GetEngagement(s.t.Context(), &firebreakv1.GetEngagementRequest{Name: s.engagement})
	check(s.t, err)
	return guest{&firebreakv1.Sandbox{
		Id: r.GetSandbox(), Tenant: reply.GetEngagement().GetTenant(), Engagement: s.engagement, Branch: s.branch, Node: r.GetNode(), Replica: r.GetName(),
	}, s.t, s.w}
}

// sandbox starts one in the same branch.
func (s replicaSet) sandbox() guest {
	s.t.Helper()
	return s.w.create(s.t, &firebreakv1.CreateSandboxRequest{Engagement: s.engagement, Branch: s.branch, Ttl: durationpb.New(time.Hour)})
}

func (s replicaSet) log(name string) string {
	s.t.Helper()
	var text strings.Builder
	check(s.t, s.w.ReplicaLog(s.t.Context(), &firebreakv1.StreamReplicaLogRequest{Engagement: s.engagement, Branch: s.branch, Replica: name}, &text))
	return text.String()
}

// ok runs a `firebreak replica` command that must succeed.
func (s replicaSet) ok(command string, args ...string) string {
	s.t.Helper()
	return s.w.ok(s.t, s.args(command, args...)...)
}

func (s replicaSet) args(command string, args ...string) []string {
	return append([]string{"replica", command, "-e", s.engagement, "--branch", s.branch}, args...)
}

// awaitState returns a replica once it is in a state, for a reason that holds the text.
func (s replicaSet) awaitState(name string, want firebreakv1.ReplicaState, reason string) (r *firebreakv1.Replica) {
	s.t.Helper()
	eventually(s.t, func() error {
		if r = s.describe(name); r.GetState() != want || !strings.Contains(r.GetStateReason(), reason) {
			return fmt.Errorf("it is %v", r)
		}
		return nil
	})
	return r
}

// rows asks the rowServer on a host to add one, unless that is "", and returns all that it has.
func (g guest) rows(host, add string) string {
	g.t.Helper()
	return g.sh(`set -o pipefail; exec 3<>/dev/tcp/%s/8080 && printf 'GET /%s HTTP/1.1\r\nHost: %[1]s:8080\r\nConnection: close\r\n\r\n' >&3 && tail -n 1 <&3`, host, add)
}

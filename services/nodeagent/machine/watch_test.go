package machine

import (
	"bytes"
	"context"
	"testing"
	"time"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
)

// reportsPrograms needs a guest in which nothing has been done that its agent takes for tampering.
func reportsPrograms(t *testing.T, m *Machine) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	sh(t, m, "/bin/true 'at once' ''")
	stream, err := m.Guest.Watch(ctx, &guestv1.WatchRequest{})
	check(t, err)
	for {
		reply, err := stream.Recv()
		check(t, err)
		if signs := reply.GetSigns(); reply.GetLost()+signs.GetTraced()+signs.GetLinkChanged()+signs.GetReportingChanged() > 0 {
			t.Fatalf("got %v", reply)
		}
		for _, p := range reply.GetPrograms() {
			if string(p.GetExecutable()) == "/bin/true" && bytes.Equal(p.GetArgv(), []byte("/bin/true\x00at once\x00\x00")) {
				return
			}
		}
	}
}

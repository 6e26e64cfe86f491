package fleet

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func TestWhatTheReconcilerRemoves(t *testing.T) {
	now := time.Now()
	past, future := timestamppb.New(now.Add(-time.Hour)), timestamppb.New(now.Add(time.Hour))
	for s, want := range map[*firebreakv1.Sandbox]string{
		{State: running, ExpireTime: future}:                    "",
		{State: running, ExpireTime: past}:                      "its TTL passed",
		{State: failed, ExpireTime: past}:                       "its TTL passed",
		{State: failed, Persistent: true}:                       "",
		{State: creating, CreateTime: future, ExpireTime: past}: "",
		{State: lost, ExpireTime: past}:                         "its TTL passed",
		{State: hibernated, Persistent: true}:                   "",
		{State: deleting, Persistent: true}:                     "it was deleted",
	} {
		if got := overdue(s, now); got != want {
			t.Errorf("%v: got %q, want %q", s, got, want)
		}
	}
}

package fleet

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func TestEmulationMustBeAllowed(t *testing.T) {
	emulated := &meshv1.NodeRecord{Isolation: firebreakv1.Isolation_ISOLATION_EMULATED}
	kvm := &meshv1.NodeRecord{Isolation: firebreakv1.Isolation_ISOLATION_KVM}
	for draw := range 2 {
		if node, _ := place([]*meshv1.NodeRecord{emulated, kvm}, false, draw); node != kvm {
			t.Errorf("chose %v", node)
		}
	}
	if node, err := place([]*meshv1.NodeRecord{emulated}, false, 0); err == nil {
		t.Errorf("chose %v", node)
	}
	if _, err := place([]*meshv1.NodeRecord{emulated}, true, 0); err != nil {
		t.Error(err)
	}
}

func TestWhatTheReconcilerRemoves(t *testing.T) {
	now := time.Now()
	past, future := timestamppb.New(now.Add(-time.Hour)), timestamppb.New(now.Add(time.Hour))
	for s, want := range map[*firebreakv1.Sandbox]string{
		{State: running, ExpireTime: future}:                    "",
		{State: running, ExpireTime: past}:                      "its TTL passed",
		{State: failed, ExpireTime: past}:                       "its TTL passed",
		{State: failed, Persistent: true}:                       "",
		{State: creating, CreateTime: future, ExpireTime: past}: "",
		{State: creating, CreateTime: past, Persistent: true}:   "it did not start",
		{State: deleting, Persistent: true}:                     "it was deleted",
	} {
		if got := overdue(s, now); got != want {
			t.Errorf("%v: got %q, want %q", s, got, want)
		}
	}
}

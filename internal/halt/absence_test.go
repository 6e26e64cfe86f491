package halt

import (
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestAHostThatWasAwayIsBehindUntilItHasTheKillThatEtcdRefused(t *testing.T) {
	store := statetest.Store(t)
	etcd := etcdserverpb.NewMaintenanceClient(store.Client.ActiveConnection())
	alarm := func(action etcdserverpb.AlarmRequest_AlarmAction) {
		_, err := etcd.Alarm(t.Context(), &etcdserverpb.AlarmRequest{Action: action, MemberID: 1, Alarm: etcdserverpb.AlarmType_NOSPACE})
		check(t, err)
	}
	start := func() *Mirror {
		m, err := OpenMirror(store, t.TempDir())
		check(t, errors.Join(err, m.Sync(t.Context())))
		t.Cleanup(m.WatchAbsences(t.Context(), time.Minute))
		return m
	}
	present, cutOff := start(), start()
	check(t, cutOff.Behind())

	alarm(etcdserverpb.AlarmRequest_ACTIVATE)
	sender := (&bench{t: t, store: store}).newSwitch(nil)
	sender.take(recordOf("halt-refused", shop, true, 0))
	cutOff.absences.mu.Lock()
	cutOff.absences.contact = time.Now().Add(-time.Hour)
	cutOff.absences.mu.Unlock()
	away := map[string]*Mirror{"cut off": cutOff, "down": start()}
	check(t, errors.Join(cutOff.Sync(t.Context()), present.Sync(t.Context()), present.Behind()))
	time.Sleep(settleTime + 2*probeDelay) // Only time can show that time is not enough.
	for name, m := range away {
		if m.Behind() == nil {
			t.Errorf("a host that was %s trusts an etcd that refuses writes", name)
		}
	}

	alarm(etcdserverpb.AlarmRequest_DEACTIVATE)
	for name, m := range away {
		testenv.Eventually(t, m.Behind)
		if !m.View().On(shop).GetKill() {
			t.Errorf("a host that was %s goes on without the kill", name)
		}
	}
}

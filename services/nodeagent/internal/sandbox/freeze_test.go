package sandbox

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAHalfStartedCommandIsWaitedForOnlySoLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		launches, began := make(chan struct{}, 1), time.Now()
		hold := func() func() {
			launches <- struct{}{}
			return func() { <-launches }
		}
		finish := hold()
		time.AfterFunc(30*time.Second, finish)
		holdUnless(hold, func() bool { return time.Since(began) >= 5*time.Second })()
		if took := time.Since(began); took != 5*time.Second {
			t.Errorf("it gave up after %v", took)
		}

		release := holdUnless(hold, func() bool { return false })
		if took := time.Since(began); took != 30*time.Second || len(launches) != 1 {
			t.Errorf("it had the hold after %v", took)
		}
		release()
		if synctest.Wait(); len(launches) != 0 {
			t.Error("a hold is left")
		}
	})
}

package wait

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAClockDoesNotCountItsStops(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var clock Clock
		began, fired := time.Now(), make(chan time.Duration, 2)
		clock.AfterFunc(t.Context(), time.Minute, func() { fired <- time.Since(began) })
		clock.AfterFunc(t.Context(), time.Second, func() { fired <- 0 })()
		for range 2 {
			time.Sleep(20 * time.Second)
			clock.Stop()
			time.Sleep(time.Hour)
			clock.Start()
		}
		stops, _ := clock.Running(t.Context())
		if got := <-fired; got != 2*time.Hour+time.Minute || stops != 2 {
			t.Errorf("it fired after %s and %d stops", got, stops)
		}
	})
}

package service

import (
	"context"
	"runtime"
	"testing"
	"testing/synctest"
	"time"
)

var litter []byte

func TestGarbageIsGivenBackOnceAtRestAndNotUnderLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go PaceCollector(ctx)
		time.Sleep(time.Second / 2)
		// forcedDuring counts the collections that were asked for in ten seconds of so many bytes each.
		forcedDuring := func(bytes int) uint32 {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			for range 10 {
				litter = make([]byte, bytes)
				time.Sleep(time.Second)
			}
			runtime.ReadMemStats(&after)
			return after.NumForcedGC - before.NumForcedGC
		}
		if idle, busy, resting := forcedDuring(0), forcedDuring(8<<20), forcedDuring(0); idle != 0 || busy != 0 || resting != 1 {
			t.Errorf("memory was given back %d times when idle, %d under load and %d after it", idle, busy, resting)
		}
		runtime.KeepAlive(litter)
	})
}

package qemu

import (
	"math"
	"sync"
	"time"
)

func readTSC() uint64

// tscKilohertz measures the host's time-stamp counter, which an emulated guest reads as its own.
// A guest must be told the rate: on a busy host its own calibration fails, and it hangs at boot.
var tscKilohertz = sync.OnceValue(func() int {
	began, first := sampleTSC()
	time.Sleep(100 * time.Millisecond)
	ended, last := sampleTSC()
	return int(float64(last-first) / ended.Sub(began).Seconds() / 1000)
})

// sampleTSC reads the clock and the counter together, taking the try that was least interrupted.
func sampleTSC() (at time.Time, ticks uint64) {
	narrowest := uint64(math.MaxUint64)
	for range 100 {
		before, now, after := readTSC(), time.Now(), readTSC()
		if after-before < narrowest {
			narrowest, at, ticks = after-before, now, before+(after-before)/2
		}
	}
	return at, ticks
}

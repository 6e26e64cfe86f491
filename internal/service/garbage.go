package service

import (
	"context"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// spareBytes more garbage gathers between collections. A small heap would otherwise be collected dozens of times a second.
	spareBytes = 24 << 20
	// A service is at rest while it allocates under restingBytes a second.
	restingBytes = 1 << 20
)

// PaceCollector runs until ctx ends, in a service that handles every request. It has garbage collected less
// often under load, and given back to the host at the first rest, where Go would keep it for minutes.
func PaceCollector(ctx context.Context) {
	ballast := make([]byte, spareBytes) // It counts as in use, but is never touched and so takes no memory.
	defer runtime.KeepAlive(ballast)
	for last, freed := allocated(), allocated(); wait.Sleep(ctx, time.Second); last = allocated() {
		if now := allocated(); now-last < restingBytes && now-freed > spareBytes {
			debug.FreeOSMemory()
			freed = now
		}
	}
}

func allocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

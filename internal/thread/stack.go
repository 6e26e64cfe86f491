package thread

import "runtime"

// GrowStack gives a new goroutine a stack of 16 KiB in one step. One that will go that deep would otherwise be
// moved several times, each with more frames to adjust.
//
//go:noinline
func GrowStack() {
	var frame [10 << 10]byte
	runtime.KeepAlive(&frame)
}

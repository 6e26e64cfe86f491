// Package execs has the limits of a guest's reports of the programs that start in it. Its agent keeps
// to them, and the nodeagent takes a reply that does not for tampering.
package execs

import "time"

const (
	// MaxPath, MaxArgv and MaxCommand are the bytes of each part of one report.
	MaxPath    = 4 << 10
	MaxArgv    = 16 << 10
	MaxCommand = 64
	// MaxBatch is the reports in one reply.
	MaxBatch = 512
	// Heartbeat is the longest time between replies. It is shorter than the connection's keepalive,
	// so an idle guest is woken for only one of them.
	Heartbeat = 8 * time.Second
)

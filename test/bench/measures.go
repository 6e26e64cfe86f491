package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// A measure is one row of the results.
type measure struct {
	name, unit string
	take       func(*rig, context.Context) (figure, error)
	// target is nil for one that is only watched.
	target *goal
}

// A goal is what a measure's value must stay under, or with atLeast over: so many times its baseline, and so much more.
type goal struct {
	atLeast     bool
	times, plus float64
}

func atMost(times float64) *goal  { return &goal{times: times} }
func atLeast(times float64) *goal { return &goal{atLeast: true, times: times} }

// headline are those that have targets, in the order of the docs. One that is compared with nothing has its target as its baseline.
var headline = []measure{
	{"create", "ms", (*rig).create, atMost(1.25)},
	{"create-warm", "ms", (*rig).createWarm, atMost(0.25)},
	{"fork", "ms", (*rig).fork, atMost(1.25)},
	{"exec", "ms", (*rig).exec, &goal{times: 1, plus: 2}},
	{"fan-out", "ms", (*rig).fanOut, atMost(1.25)},
	{"requests-tls", "1/s", againstNginx(wrk("https", requestsSample)), atLeast(0.15)},
	{"requests-mitmproxy", "1/s", besidePeer(mitmproxy), atLeast(10)},
	{"requests-iron-proxy", "1/s", besidePeer(ironProxy), atLeast(5)},
	{"connections", "1/s", nth(0, "connections", held(serverCloses)), atLeast(0.25)},
	{"connections-decay", "1/s", nth(1, "connections", held(serverCloses)), atLeast(0.9)},
	{"connections-hangup", "1/s", nth(0, "hangup", held(hangUps)), atLeast(0.25)},
	{"connections-hangup-decay", "1/s", nth(1, "hangup", held(hangUps)), atLeast(0.9)},
	{"bulk-up", "Mbit/s", throughput(sendStream, "tcp"), atLeast(0.4)},
	{"bulk-down", "Mbit/s", throughput(receiveStream, "tcp"), atLeast(0.4)},
	{"scan", "ms", onCourse(scan), atMost(5)},
	{"kill", "ms", (*rig).kill, atMost(1)},
	{"idle-vm", "KiB", nth(0, "idle-tls", (*rig).idleInTLS), atMost(1)},
	{"idle-connection", "KiB", nth(1, "idle", (*rig).idlePlain), atMost(1)},
	{"idle-connection-tls", "KiB", nth(1, "idle-tls", (*rig).idleInTLS), atMost(1)},
	{"placements", "1/s", nth(0, "placements", (*rig).placements), atLeast(1)},
	{"placement-cost", "ms", nth(1, "placements", (*rig).placements), atMost(1.5)},
}

var others = []measure{
	{name: "fork-pause", unit: "ms", take: (*rig).pause},
	{name: "fork-memory", unit: "MiB", take: (*rig).idleMemory},
	{name: "cross-host-fork", unit: "ms", take: (*rig).crossHostFork},
	{name: "cross-host-bytes", unit: "KiB", take: (*rig).crossHostBytes},
	{name: "replica-reset", unit: "ms", take: (*rig).reset},

	{name: "requests", unit: "1/s", take: againstNginx(wrk("http", requestsSample))},
	{name: "upload", unit: "Mbit/s", take: throughput(upload, "http")},
	{name: "upload-tls", unit: "Mbit/s", take: throughput(upload, "https")},
	{name: "download", unit: "Mbit/s", take: throughput(download, "http")},
	{name: "download-tls", unit: "Mbit/s", take: throughput(download, "https")},
	{name: "body-memory", unit: "MiB", take: onCourse(bodyMemory)},

	{name: "neighbour-create", unit: "ms", take: besideAFlood("create", floodQuota, createLatency)},
	{name: "neighbour-request", unit: "ms", take: besideAFlood("request", floodQuota, requestLatency)},
	{name: "neighbour-create-unlimited", unit: "ms", take: besideAFlood("create-unlimited", nil, createLatency)},
	{name: "neighbour-request-unlimited", unit: "ms", take: besideAFlood("request-unlimited", nil, requestLatency)},

	{name: "ingest", unit: "1/s", take: (*rig).ingest},
	{name: "timeline", unit: "ms", take: nth(0, "timelines", (*rig).timelines)},
	{name: "timeline-memory", unit: "MiB", take: nth(1, "timelines", (*rig).timelines)},

	{name: "messages", unit: "1/s", take: against((*rig).onBoard, (*rig).postRate)},
	{name: "messages-memory", unit: "MiB", take: against((*rig).onBoard, (*rig).postMemory)},
	{name: "callbacks", unit: "1/s", take: against((*rig).onCallbacks, (*rig).postRate)},
	{name: "callbacks-memory", unit: "MiB", take: against((*rig).onCallbacks, (*rig).postMemory)},
}

// nth is one of two figures that come from one run, which has a name.
func nth(n int, run string, take func(*rig, context.Context) ([2]figure, error)) func(*rig, context.Context) (figure, error) {
	return func(r *rig, ctx context.Context) (_ figure, err error) {
		both, taken := r.pairs[run]
		if !taken {
			if both, err = take(r, ctx); err == nil {
				r.pairs[run] = both
			}
		}
		return both[n], err
	}
}

// choose reads a list of names, with commas between.
func choose(only string) (chosen []measure, err error) {
	all := slices.Concat(headline, others)
	switch only {
	case "":
		return headline, nil
	case "others":
		return others, nil
	}
	for name := range strings.SplitSeq(only, ",") {
		i := slices.IndexFunc(all, func(m measure) bool { return m.name == name })
		if i < 0 {
			var names []string
			for _, m := range all {
				names = append(names, m.name)
			}
			return nil, fmt.Errorf("unknown measure %q; there are others and %v", name, names)
		}
		chosen = append(chosen, all[i])
	}
	return chosen, nil
}

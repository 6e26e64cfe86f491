// Package har writes the exchanges in an engagement's evidence as an HTTP Archive, version 1.2.
// Where an entry cannot be just what passed, a comment in it says so.
package har

import (
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"maps"
	"runtime/debug"
	"slices"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// The kinds of event that make entries.
const (
	requestKind  = "http.request"
	exchangeKind = "http"
)

// Write streams an archive with an entry a line, and returns how many it has. They are in the order in
// which the exchanges ended. Last come the mutating requests of which the log has no end.
func Write(w io.Writer, events func(kind string, after uint64) iter.Seq2[*firebreakv1.Event, error]) (uint64, error) {
	version := "unknown"
	if build, ok := debug.ReadBuildInfo(); ok {
		version = build.Main.Version
	}
	if _, err := fmt.Fprintf(w, `{"log":{"version":"1.2","creator":{"name":"Firebreak","version":%q},"entries":[`, version); err != nil {
		return 0, err
	}
	a := &archive{w: w}
	// Only ids are kept, and only while an exchange is open, so memory does not grow with the log.
	open := map[string]uint64{}
	for e, err := range events(exchangeKind, 0) {
		switch id := e.GetExchange().GetId(); e.GetKind() {
		case requestKind:
			open[id] = e.GetId()
		case exchangeKind:
			delete(open, id)
			err = a.add(e)
		}
		if err != nil {
			return 0, err
		}
	}
	if len(open) > 0 {
		for e, err := range events(requestKind, slices.Min(slices.Collect(maps.Values(open)))-1) {
			if err == nil && open[e.GetExchange().GetId()] == e.GetId() {
				err = a.add(e)
			}
			if err != nil {
				return 0, err
			}
		}
	}
	_, err := io.WriteString(w, "\n]}}\n")
	return a.entries, err
}

type archive struct {
	w       io.Writer
	entries uint64
}

func (a *archive) add(e *firebreakv1.Event) error {
	line, err := json.Marshal(entryOf(e))
	if err != nil {
		return fmt.Errorf("event %d: %w", e.GetId(), err)
	}
	separator := ",\n"
	if a.entries++; a.entries == 1 {
		separator = "\n"
	}
	_, err = fmt.Fprintf(a.w, "%s%s", separator, line)
	return err
}

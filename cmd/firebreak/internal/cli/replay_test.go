package cli

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle/bundletest"
	"github.com/firebreak-dev/firebreak/internal/spool"
)

func readExport(data []byte) (events []*firebreakv1.Event, err error) {
	for e, err := range exportedEvents("f", bytes.NewReader(data)) {
		if err != nil {
			return events, err
		}
		events = append(events, e)
	}
	return events, nil
}

func TestEachExportReadsBackAsItsEvents(t *testing.T) {
	events := []*firebreakv1.Event{
		{
			Id: 1, Time: timestamppb.Now(), Kind: "http", Witness: firebreakv1.Witness_WITNESS_HOST, Count: 1 << 63, Serving: []string{"a", "b"},
			Bodies: []*firebreakv1.Body{spool.BodyOf("text", []byte("\x1b[2J\u202e é"), 99), spool.BodyOf("binary", []byte{0xff, 0}, 99)},
			Detail: &firebreakv1.Event_Exchange{Exchange: &firebreakv1.ExchangeDetail{Status: 200, Mutating: true}},
		},
		{Id: 2, Kind: "snapshot.transfer", Detail: &firebreakv1.Event_Snapshot{Snapshot: &firebreakv1.SnapshotDetail{Received: map[string]uint64{"h": 7}}}},
		{Id: 3, Kind: "command.end", Detail: &firebreakv1.Event_Command{Command: &firebreakv1.CommandDetail{ExitCode: -1, State: firebreakv1.CommandState_COMMAND_STATE_TIMED_OUT}}},
	}
	for _, body := range events[0].GetBodies() {
		body.DataSha256 = body.GetSha256()
	}
	var printed bytes.Buffer
	for _, e := range events {
		if err := writeJSON(&printed, describe(e)); err != nil {
			t.Fatal(err)
		}
	}
	wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes(bytes.ReplaceAll(printed.Bytes(), []byte("\n"), []byte("\r\n")))
	bundled, _ := bundletest.Make(t, events, nil)
	for name, data := range map[string][]byte{"JSON": printed.Bytes(), "UTF-16": wide, "a bundle": bundled} {
		got, err := readExport(data)
		if err != nil || len(got) != len(events) {
			t.Fatalf("%s: got %v, %v", name, got, err)
		}
		for i, e := range events {
			if !proto.Equal(got[i], e) {
				t.Errorf("%s: got %v, want %v", name, got[i], e)
			}
		}
	}

	for text, want := range map[string]string{
		printed.String() + "{\"id\": 4, \"ki":     "f:4: this is not an event",
		`{"name": "shop"}`:                        "it has no id or no kind",
		`{"id": 1, "kind": "dns", "time": "now"}`: "time: ",
		string(bundled[:len(bundled)-9]):          "cut short",
	} {
		if _, err := readExport([]byte(text)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

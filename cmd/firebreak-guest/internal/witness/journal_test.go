package witness

import (
	"context"
	"encoding/binary"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/execs"
)

// fakeJournal has a ring in plain memory, for overflows and faults that a kernel does not give on demand.
func fakeJournal() *Journal {
	return newJournal(&ring{consumer: &atomic.Uint64{}, producer: &atomic.Uint64{}, dropped: &atomic.Uint64{}, data: make([]byte, 2*ringSize)})
}

func (r *ring) write(header uint32, record []byte) {
	framed := append(binary.NativeEndian.AppendUint64(nil, uint64(header)), record...)
	copy(r.data[r.producer.Load()%ringSize:], framed)
	r.producer.Add(uint64(len(framed)+7) &^ 7)
}

func (r *ring) exec(args ...string) {
	for _, arg := range args {
		r.write(uint32(headerSize+len(arg)), append(make([]byte, headerSize), arg...))
	}
}

// told is what a stream from the start would get: each program, and the count of each loss.
func told(j *Journal) string {
	var words []string
	for after, last := uint64(0), j.Flush(); after < last; {
		reply, _ := j.next(after)
		if reply.GetLost() > 0 {
			words = append(words, fmt.Sprint(-int(reply.GetLost())))
		}
		for _, p := range reply.GetPrograms() {
			words = append(words, fmt.Sprintf("%.1s", p.GetArgv()))
		}
		after += reply.GetLost() + uint64(len(reply.GetPrograms()))
	}
	return strings.Join(words, " ")
}

func TestLossesAreCounted(t *testing.T) {
	j := fakeJournal()
	j.ring.exec("a", "b")
	j.ring.dropped.Add(3)
	j.Flush()
	j.ring.exec("c")
	j.ring.dropped.Add(1)
	if got := told(j); got != "a b -3 c -1" {
		t.Errorf("with a full ring: %s", got)
	}
	const kept = keptBytes / (headerSize + execs.MaxArgv + entryBytes)
	for range kept + 10 {
		j.ring.exec(strings.Repeat("x", execs.MaxArgv))
		j.Flush()
	}
	if got := told(j); got != "-17"+strings.Repeat(" x", kept) || sum(&j.signs) != 0 {
		t.Errorf("with nobody reading: %s, and the signs %v", got, &j.signs)
	}
}

func TestACopyKeepsOnlyWhatHadNotRunYet(t *testing.T) {
	j := fakeJournal()
	j.ring.exec("a", "b")
	j.Mark()
	j.ring.exec("c")
	j.notice(&j.signs.Traced)
	if j.Restart(); told(j) != "c" || sum(&j.signs) != 0 {
		t.Errorf("a copy of a frozen guest has %q, and the signs %v", told(j), &j.signs)
	}
	j.ring.exec("d")
	if j.Restart(); told(j) != "" {
		t.Errorf("a copy of a template has %q", told(j))
	}
}

func TestADisturbedRingIsASignAndRecovers(t *testing.T) {
	for name, disturb := range map[string]func(*Journal){
		"another reader": func(j *Journal) { j.ring.consumer.Add(8) },
		"an overrun":     func(j *Journal) { j.ring.producer.Add(3 * ringSize) },
		"a short record": func(j *Journal) { j.ring.write(1, []byte{0}) },
		"a false length": func(j *Journal) { j.ring.write(1<<29, nil) },
		"a false path":   func(j *Journal) { j.ring.write(headerSize, []byte(strings.Repeat("\xff", headerSize))) },
		"no report":      func(j *Journal) { j.Expect(j.Progress()) },
	} {
		j := fakeJournal()
		disturb(j)
		j.Flush()
		j.ring.exec("a")
		if got := told(j); got != "a" || j.signs.GetReportingChanged() != 1 {
			t.Errorf("%s: then %q, and the signs %v", name, got, &j.signs)
		}
	}
	j := fakeJournal()
	before := j.Progress()
	j.ring.write(unix.BPF_RINGBUF_BUSY_BIT|headerSize, make([]byte, headerSize))
	if j.Expect(before); j.Flush() != 0 || sum(&j.signs) != 0 {
		t.Errorf("a record that is being written gave %q, and the signs %v", told(j), &j.signs)
	}
}

func TestAnIdleAgentKeepsAnswering(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, replies := fakeJournal(), 0
		ctx, cancel := context.WithTimeout(t.Context(), 3*execs.Heartbeat+time.Second)
		defer cancel()
		j.ring.consumer.Add(8)
		var last *guestv1.WatchResponse
		_ = j.Serve(ctx, 0, func(reply *guestv1.WatchResponse) error { replies, last = replies+1, reply; return nil })
		if replies != 4 || last.GetSigns().GetReportingChanged() != 1 {
			t.Errorf("%d replies, and the last was %v", replies, last)
		}
	})
}

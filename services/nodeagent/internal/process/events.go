package process

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/execs"
)

const (
	processKind = "process"
	gapKind     = "process.gap"
	tamperKind  = "agent.tamper"
	silentKind  = "agent.silent"

	byGuest = firebreakv1.Witness_WITNESS_GUEST
	byHost  = firebreakv1.Witness_WITNESS_HOST

	// maxPrograms is more than any VM can start, and keeps totals from overflowing.
	maxPrograms = 1 << 48
	// maxAge is how far a guest can backdate an event.
	maxAge = time.Minute
)

// Why a program has no event.
const (
	lost = iota
	tooMany
	noRoom
	unsent
	causes
)

// Signs of tampering.
const (
	traced = iota
	linkChanged
	reportingChanged
	brokeProtocol
	signs
	guestSigns = brokeProtocol
)

var (
	causeTexts = [causes]string{
		lost:    "the guest had no room for their reports",
		tooMany: "the guest started more than one VM may record",
		noRoom:  "the engagement's spool was short of room",
		unsent:  "the VM ended before their reports arrived",
	}
	signTexts = [signs]string{
		traced:           "a debugger attached to the guest's agent",
		linkChanged:      "the guest's control link was changed",
		reportingChanged: "the guest's process reports were switched off or taken over",
		brokeProtocol:    "the guest's agent broke its protocol: ",
	}
)

func countsIn(s *guestv1.Signs) [guestSigns]uint64 {
	return [...]uint64{traced: s.GetTraced(), linkChanged: s.GetLinkChanged(), reportingChanged: s.GetReportingChanged()}
}

// faultIn returns "" for a reply that our own agent could have sent.
func faultIn(reply *guestv1.WatchResponse, l ledger) string {
	switch {
	case reply.GetAfter() != l.Last:
		return fmt.Sprintf("it went on from program %d, not from %d", reply.GetAfter(), l.Last)
	case reply.GetLost() > maxPrograms || l.Last+reply.GetLost() > maxPrograms:
		return "it counted more programs than a VM can start"
	case len(reply.GetPrograms()) > execs.MaxBatch:
		return "a reply had too many programs"
	}
	for sign, count := range countsIn(reply.GetSigns()) {
		if count < l.Seen[sign] || count > maxPrograms {
			return "it miscounted the signs of tampering"
		}
	}
	for _, p := range reply.GetPrograms() {
		if len(p.GetExecutable()) > execs.MaxPath || len(p.GetArgv()) > execs.MaxArgv || len(p.GetCommand()) > execs.MaxCommand {
			return "a report was too large"
		}
	}
	return ""
}

// The methods here need the lock.

func (r *Reader) take(reply *guestv1.WatchResponse) {
	now, l := time.Now(), &r.ledger
	l.Last += reply.GetLost() + uint64(len(reply.GetPrograms()))
	l.Missing[lost] += reply.GetLost()
	for _, p := range reply.GetPrograms() {
		if !r.spare() {
			l.Missing[noRoom]++
		} else if e := r.admit(p, now); e != nil {
			r.vm.Append(e)
		} else {
			l.Missing[tooMany]++
		}
	}
	for sign, count := range countsIn(reply.GetSigns()) {
		l.Signs[sign] += count - l.Seen[sign]
		l.Seen[sign] = count
	}
	r.recordTampering(false)
}

// admit returns nil for a program that is over a rate.
func (r *Reader) admit(p *guestv1.Program, now time.Time) *firebreakv1.Event {
	sent := proto.Size(p)
	if !r.events.AllowN(now, 1) || !r.bytes.AllowN(now, sent) {
		return nil
	}
	detail := &firebreakv1.ProcessDetail{
		Pid: p.GetPid(), ParentPid: p.GetParentPid(), Uid: p.GetUid(), Executable: text(p.GetExecutable()), Command: p.GetCommand(),
		ArgvMissing: p.GetArgvSize() - min(p.GetArgvSize(), uint32(len(p.GetArgv()))),
	}
	if len(p.GetArgv()) > 0 {
		for arg := range bytes.SplitSeq(bytes.TrimSuffix(p.GetArgv(), []byte{0}), []byte{0}) {
			detail.Argv = append(detail.Argv, text(arg))
		}
	}
	if grown := proto.Size(detail) - sent; grown > 0 && !r.bytes.AllowN(now, grown) {
		return nil
	}
	age := time.Duration(min(p.GetAgeMicros(), uint64(maxAge.Microseconds()))) * time.Microsecond
	return &firebreakv1.Event{Kind: processKind, Witness: byGuest, Time: timestamppb.New(now.Add(-age)), Detail: &firebreakv1.Event_Process{Process: detail}}
}

// text spells out the bytes that are not UTF-8.
func text(data []byte) string {
	if utf8.Valid(data) {
		return string(data)
	}
	var spelled []byte
	for len(data) > 0 {
		char, size := utf8.DecodeRune(data)
		if char == utf8.RuneError && size == 1 {
			spelled = hex.AppendEncode(append(spelled, `\x`...), data[:1])
		} else {
			spelled = append(spelled, data[:size]...)
		}
		data = data[size:]
	}
	return string(spelled)
}

func (r *Reader) broke(how string) {
	r.fault = how
	r.ledger.Signs[brokeProtocol]++
	r.recordTampering(false)
}

func (r *Reader) recordTampering(last bool) {
	for sign, count := range r.ledger.Signs {
		if count == 0 || (!last && time.Since(r.tampered[sign]) < tamperDelay) {
			continue
		}
		e := &firebreakv1.Event{Kind: tamperKind, Witness: byGuest, Reason: signTexts[sign], Count: count}
		if sign == brokeProtocol {
			e.Witness, e.Reason = byHost, e.GetReason()+r.fault
		}
		r.vm.Append(e)
		r.ledger.Signs[sign], r.tampered[sign] = 0, time.Now()
	}
}

func (r *Reader) recordGaps() {
	for cause, count := range r.ledger.Missing {
		if count > 0 {
			r.vm.Append(&firebreakv1.Event{Kind: gapKind, Witness: byGuest, Reason: "processes are missing: " + causeTexts[cause], Count: count})
			r.ledger.Missing[cause] = 0
		}
	}
}

package report

import (
	"cmp"
	"fmt"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func answer(e *firebreakv1.Event, entry Entry) Entry {
	h := e.GetHold()
	entry.Subject = join(" ", h.GetMethod(), h.GetUrl())
	switch e.GetKind() {
	case "hold.approve":
		if entry.Label, entry.Tone, entry.Releases = "approved", "good", cmp.Or(h.GetGrant(), h.GetId()); h.GetGrant() != "" {
			terms := &firebreakv1.Grant{Match: h.GetMatch(), Count: h.GetCount(), ExpireTime: h.GetExpireTime()}
			entry.Label, entry.Note = "granted", join(". ", h.GetGrant()+" is for "+grantText(terms), entry.Note)
		}
	case "hold.deny":
		entry.Label, entry.Tone = "denied", "bad"
	case "hold.end":
		if entry.Label = "unanswered"; h.GetGrant() != "" {
			entry.Label, entry.Note = "released", "by "+h.GetGrant()
		}
	case "grant.revoke":
		entry.Label, entry.Tone, entry.Subject = "revoked", "warn", h.GetGrant()
	default:
		entry.Label, entry.Tone = "in doubt", "warn"
	}
	return entry
}

var actions = map[string]string{"pause-sandbox": "paused the sandbox", "pause-engagement": "paused the engagement"}

func alert(e *firebreakv1.Event, entry Entry) Entry {
	a := e.GetAlert()
	entry.Label, entry.Tone, entry.Subject, entry.Who = a.GetDetector(), "warn", e.GetReason(), cmp.Or(e.GetReplica(), e.GetSandbox())
	if entry.Note = actions[a.GetAction()]; entry.Note != "" {
		entry.Tone = "bad"
	}
	if ids := a.GetEvidence(); len(ids) > 0 {
		entry.Note = join("; ", entry.Note, "see "+strings.ReplaceAll(strings.Trim(fmt.Sprint(ids), "[]"), " ", ", "))
	}
	return entry
}

var haltWords = map[string][2]string{
	"halt.pause": {"paused", "warn"}, "halt.resume": {"resumed", "good"}, "halt.kill": {"killed", "bad"},
	"halt.enforce": {"enforced"}, "halt.lift": {"lifted"},
}

func halt(e *firebreakv1.Event, entry Entry) Entry {
	outcome := e.GetHalt()
	h, words := outcome.GetHalt(), haltWords[e.GetKind()]
	entry.Label, entry.Tone = words[0], words[1]
	switch target := h.GetTarget(); {
	case target.GetSandbox() != "":
		entry.Subject = "sandbox " + target.GetSandbox()
	case target.GetTenant():
		entry.Subject = "the whole tenant"
	case target.GetEverything():
		entry.Subject = "everything"
	default:
		entry.Subject = "the engagement"
	}
	if entry.Tone == "" {
		entry.Note, entry.Who = "", e.GetProducer()
		return entry
	}
	entry.Note, entry.Who = cmp.Or(entry.Note, h.GetReason()), cmp.Or(entry.Who, h.GetActor(), "the monitor")
	if hosts := outcome.GetUnacknowledged(); len(hosts) > 0 {
		entry.Note = join("; ", entry.Note, "not confirmed by "+strings.Join(hosts, ", "))
	}
	if n := len(outcome.GetSnapshots()); n > 0 {
		entry.Note = join("; ", entry.Note, counted(uint64(n), "forensic snapshot"))
	}
	return entry
}

var gapWords = map[string]string{
	"gap": "events may be missing", "process.gap": "a guest's list of processes is incomplete",
	"agent.silent": "a guest stopped reporting its processes", "sandbox.lost": "a host was lost, perhaps with events that it had not sent",
	"sandbox.create": "a VM's host never reported its end, so its last events may be missing",
}

func gap(e *firebreakv1.Event, entry Entry) Entry {
	entry.Tone, entry.Subject, entry.Who = "warn", gapWords[e.GetKind()], cmp.Or(e.GetSandbox(), e.GetProducer())
	if e.GetCount() > 0 {
		entry.Subject += fmt.Sprintf(" (%s)", number(e.GetCount()))
	}
	return entry
}

func redaction(d *firebreakv1.RedactionDetail, entry Entry) Entry {
	if entry.Label = "redacted"; d.GetExpired() {
		entry.Label, entry.Who = "expired", "the monitor"
	}
	var spans []string
	for _, span := range d.GetSpans() {
		text := fmt.Sprint(span.GetFirst())
		if span.GetLast() != span.GetFirst() {
			text += fmt.Sprint("–", span.GetLast())
		}
		if len(span.GetBodies()) > 0 {
			text += " (" + strings.Join(span.GetBodies(), ", ") + ")"
		}
		spans = append(spans, text)
	}
	where := "events"
	if d.GetLate() {
		where = "late events"
	}
	entry.Subject = fmt.Sprintf("%s, %s, of %s %s", counted(d.GetBodies(), "body"), counted(d.GetBytes(), "byte"), where, strings.Join(spans, ", "))
	return entry
}

// Package report turns a bundle into one HTML page for the engagement's client. All that it says comes
// from records that have been verified, and its verdict from recheck, not from what the proxy claimed.
package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/recheck"
)

// Past these a table says how many rows it leaves out. Totals stay exact.
const (
	maxDestinations = 100_000
	maxEntries      = 10_000
	maxText         = 600
	// maxUnended bounds the VMs that are followed at once.
	maxUnended = 100_000
)

// A Report is what a bundle comes to.
type Report struct {
	Bundle *bundle.Reader
	// KeyGiven means that the key did not come from the bundle itself.
	KeyGiven    bool
	First, Last time.Time
	Totals      Totals
	Scope       Scope

	Reached, Stopped              Destinations
	Bypasses, Unknowns            Entries
	Answers, Alerts, Halts        Entries
	Gaps, Redactions              Entries
	Sandboxes, Commands, Findings uint64
	// Lost counts the places where the record of traffic may have a hole, and Stalled the packets dropped unjudged.
	Lost, Stalled uint64

	// released counts by hold and by grant.
	released map[string]uint64
	// unended has the creation of each VM whose end has not been read.
	unended map[string]Entry
}

// Totals count flows, queries, requests and streams.
type Totals struct {
	InScope, OtherChannel uint64
	// Approved is for what is sure to be in scope, and ApprovedOutside for anything else.
	Approved, ApprovedOutside uint64
	Bypass, Unknown           uint64
}

// Sum is all that left.
func (t Totals) Sum() uint64 {
	return t.InScope + t.OtherChannel + t.Approved + t.ApprovedOutside + t.Bypass + t.Unknown
}

func (t *Totals) add(r recheck.Result) {
	switch {
	case r.Standing == recheck.InScope:
		t.InScope += r.Count
	case r.Standing == recheck.OtherChannel:
		t.OtherChannel += r.Count
	case r.Standing == recheck.Approved && r.Channel == "target" && !r.InDoubt:
		t.Approved += r.Count
	case r.Standing == recheck.Approved:
		t.ApprovedOutside += r.Count
	case r.Standing == recheck.Bypass:
		t.Bypass += r.Count
	default:
		t.Unknown += r.Count
	}
}

// An Entry is one event in a table.
type Entry struct {
	Ref  bundle.Ref
	Time time.Time
	// Tone is "bad", "warn", "good" or empty.
	Label, Tone        string
	Subject, Note, Who string
	// Releases is the hold or the grant by which it let traffic pass.
	Releases string
}

// Entries are a table's rows, and how many More there were.
type Entries struct {
	List []Entry
	More int
}

// Count includes those left out.
func (l Entries) Count() int { return len(l.List) + l.More }

func (l *Entries) add(e Entry) {
	if len(l.List) == maxEntries {
		l.More++
		return
	}
	e.Label, e.Subject, e.Note, e.Who, e.Releases = clip(e.Label), clip(e.Subject), clip(e.Note), clip(e.Who), clip(e.Releases)
	l.List = append(l.List, e)
}

func clip(text string) string {
	if len(text) <= maxText {
		return text
	}
	return strings.ToValidUTF8(text[:maxText], "") + "…"
}

func join(separator string, parts ...string) string {
	var kept []string
	for _, part := range parts {
		if part != "" {
			kept = append(kept, part)
		}
	}
	return strings.Join(kept, separator)
}

// Build verifies the rest of a bundle, and returns its report only if that is good.
func Build(from *bundle.Reader, keyGiven bool) (*Report, error) {
	if bundle.IsAudit(from.Tenant) {
		return nil, fmt.Errorf("this is %s, which has no scope to report on; `firebreak evidence verify` checks it, and `show` prints it", from.Subject())
	}
	r, checker := &Report{Bundle: from, KeyGiven: keyGiven, released: map[string]uint64{}, unended: map[string]Entry{}}, recheck.New()
	for record, err := range from.Records() {
		if err != nil {
			return nil, err
		}
		for _, result := range checker.Feed(record.Event) {
			if result.Event == record.GetId() {
				r.passed(result, record)
			} else {
				r.passed(result, bundle.Record{})
			}
		}
		r.take(record)
	}
	for _, result := range checker.Finish() {
		r.passed(result, bundle.Record{})
	}
	if from.Sealed {
		r.missUnended()
	}
	r.Scope.finish()
	r.Reached.finish()
	r.Stopped.finish()
	return r, nil
}

// missUnended is for a sealed log. A host that was lost while its VMs were being removed leaves no other sign.
func (r *Report) missUnended() {
	byEvent := func(a, b Entry) int { return cmp.Compare(a.Ref.ID, b.Ref.ID) }
	for _, entry := range slices.SortedFunc(maps.Values(r.unended), byEvent) {
		r.Lost++
		r.Gaps.add(entry)
	}
}

// passed takes a result, and its record if that is at hand.
func (r *Report) passed(result recheck.Result, record bundle.Record) {
	row := r.Reached.row(result.Destination, result.Channel, fromTarget(result.Sandbox, result.Replica), "", record.GetFlow())
	if result.Count == 0 {
		if result.Kind == "flow.end" && row.Totals.Bypass > 0 {
			return // Its start has been counted.
		}
		result.Count = 1
	}
	r.Totals.add(result)
	row.Totals.add(result)
	row.count(result.Kind, result.Count, bundle.Ref{Late: record.Late, ID: result.Event})
	entry := Entry{
		Ref: bundle.Ref{Late: record.Late, ID: result.Event}, Time: result.Time, Label: result.Kind, Note: result.Reason,
		Subject: cmp.Or(join(" ", record.GetExchange().GetMethod(), record.GetExchange().GetUrl()), result.Destination), Who: cmp.Or(result.Replica, result.Sandbox),
	}
	switch by := cmp.Or(result.Grant, result.Hold); result.Standing { //nolint:exhaustive // The others have no table.
	case recheck.Bypass:
		entry.Tone = "bad"
		r.Bypasses.add(entry)
	case recheck.Unknown:
		entry.Tone = "warn"
		r.Unknowns.add(entry)
	case recheck.Approved:
		if _, known := r.released[by]; known || len(r.released) < 2*maxEntries {
			r.released[by] += result.Count
		}
	}
}

// Released says how much a hold or a grant let pass.
func (r *Report) Released(id string) uint64 { return r.released[id] }

func fromTarget(sandbox, replica string) bool {
	return replica != "" || recheck.IsStaging(sandbox)
}

func (r *Report) take(record bundle.Record) {
	e := record.Event
	entry := Entry{Ref: record.Ref(), Time: e.GetTime().AsTime(), Label: e.GetKind(), Note: e.GetReason(), Who: e.GetActor()}
	if e.GetTime() != nil && !record.Late {
		if r.First.IsZero() || entry.Time.Before(r.First) {
			r.First = entry.Time
		}
		if entry.Time.After(r.Last) {
			r.Last = entry.Time
		}
	}
	switch kind := e.GetKind(); kind {
	case "engagement.create", "engagement.update", "engagement.closing", "policy":
		r.Scope.take(record)
	case engagement.CloseKind:
		if e.GetReason() != "" {
			entry.Label, entry.Tone = "closed in haste", "warn"
			r.Lost++
			r.Gaps.add(entry)
		}
	case "sandbox.create":
		if e.GetReplica() == "" {
			r.Sandboxes++
		}
		if len(r.unended) < maxUnended {
			r.unended[e.GetSandbox()] = gap(e, entry)
		}
	case "sandbox.end":
		delete(r.unended, e.GetSandbox())
	case "command.start":
		r.Commands++
	case "flow", "dns", "dns.answer", "tls", "http", "stream", "credential.token":
		r.stopped(record)
	case "hold.approve", "hold.deny", "hold.end", "hold.unchanged", "grant.revoke":
		r.Answers.add(answer(e, entry))
	case "alert":
		r.Alerts.add(alert(e, entry))
	case "finding":
		r.Findings++
	case "halt.pause", "halt.resume", "halt.kill", "halt.enforce", "halt.lift":
		r.Halts.add(halt(e, entry))
	case "sandbox.lost":
		delete(r.unended, e.GetSandbox())
		fallthrough
	case "gap":
		r.Lost++
		r.Gaps.add(gap(e, entry))
	case "process.gap", "agent.silent":
		r.Gaps.add(gap(e, entry))
	case "stall":
		r.Stalled += e.GetCount()
	case bundle.RedactionKind:
		if bundle.IsRedaction(e) {
			r.Redactions.add(redaction(e.GetRedaction(), entry))
		}
	}
}

var stops = map[string]string{"deny": "", "hold": "held, and never sent", "shed": "dropped by a limit"}

func (r *Report) stopped(record bundle.Record) {
	if how, ok := stops[record.GetVerdict()]; ok {
		reason := join(": ", how, record.GetReason())
		row := r.Stopped.row(record.GetDestination(), record.GetChannel(), fromTarget(record.GetSandbox(), record.GetReplica()), reason, record.GetFlow())
		row.count(record.GetKind(), max(record.GetCount(), 1), record.Ref())
		row.Example = cmp.Or(row.Example, clip(join(" ", record.GetExchange().GetMethod(), record.GetExchange().GetUrl())))
	}
}

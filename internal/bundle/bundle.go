// Package bundle writes and reads an engagement's evidence as one file that anyone can check against
// the monitor's public key. docs/bundle.md has the format.
//
// Each record comes with the hashes that tie it to the signed root, so a reader checks it before using
// it, in one pass and in constant memory, and the first that fails is the first that is bad. A bundle is
// hostile input. No type here is safe for concurrent use.
package bundle

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/tlog"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/recheck"
)

const (
	magic = "firebreak-bundle"
	// The second format adds hand-overs. A bundle with none has the first, which earlier versions read too.
	plainFormat, format = "1", "2"

	// RedactionKind is that of the event that lets bodies be absent.
	RedactionKind = "redaction"

	maxEvents = 1 << 48
)

// logWords start the records of the log and of the late log.
var logWords = map[bool]string{false: "event", true: "late"}

// A Head is what a checkpoint says.
type Head struct {
	// Name is "firebreak/TENANT/ENGAGEMENT", and for the late log has "/late" after that.
	Name string
	Size int64
	Root tlog.Hash
}

// ParseHead reads a checkpoint, and does not check its signature.
func ParseHead(checkpoint string) (h Head, err error) {
	text, _, _ := strings.Cut(checkpoint, "\n\n")
	lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
	if len(lines) != 3 {
		return h, errors.New("a checkpoint has three lines")
	}
	h.Name = lines[0]
	if h.Size, err = strconv.ParseInt(lines[1], 10, 64); err != nil || h.Size < 0 || h.Size > maxEvents {
		return h, fmt.Errorf("%.40q is not the size of a log", lines[1])
	}
	h.Root, err = tlog.ParseHash(lines[2])
	return h, err
}

// SpanCovers reports whether a span has a body of an event.
func SpanCovers(span *firebreakv1.RedactedSpan, e *firebreakv1.Event, body *firebreakv1.Body) bool {
	return span.GetFirst() <= e.GetId() && e.GetId() <= span.GetLast() && !recheck.Needs(e, body) &&
		(len(span.GetBodies()) == 0 || slices.Contains(span.GetBodies(), body.GetName()))
}

// Seals reports whether an event is the last of its log.
func Seals(e *firebreakv1.Event) bool {
	return e.GetKind() == engagement.CloseKind && strings.HasPrefix(e.GetProducer(), string(pki.Scheduler)+"/")
}

// IsRedaction reports whether an event is one. Only the monitor can make it.
func IsRedaction(e *firebreakv1.Event) bool {
	return e.GetKind() == RedactionKind && e.GetProducer() == string(pki.Monitor)
}

func covers(redaction *firebreakv1.Event, r Record, body *firebreakv1.Body) bool {
	detail := redaction.GetRedaction()
	return IsRedaction(redaction) && detail.GetLate() == r.Late &&
		slices.ContainsFunc(detail.GetSpans(), func(span *firebreakv1.RedactedSpan) bool { return SpanCovers(span, r.Event, body) })
}

// A subtree has the leaves from lo up to hi, which count from 0.
type subtree struct {
	lo, hi int64
	hash   tlog.Hash
}

// A walk is the subtrees that are still to come, the next last.
type walk []subtree

func walkOf(h Head) walk {
	if h.Size == 0 {
		return nil
	}
	return walk{{0, h.Size, h.Root}}
}

// step takes the next subtree apart, into its first leaf and the right halves that are left: those that
// the leaf meets on its way up. It returns them the nearest last, for the caller to fill in their hashes.
func (w *walk) step() (whole subtree, halves []subtree) {
	last := len(*w) - 1
	whole, *w = (*w)[last], (*w)[:last]
	for hi := whole.hi; hi-whole.lo > 1; {
		middle := whole.lo + 1<<(bits.Len64(uint64(hi-whole.lo-1))-1)
		*w, hi = append(*w, subtree{lo: middle, hi: hi}), middle
	}
	return whole, (*w)[last:]
}

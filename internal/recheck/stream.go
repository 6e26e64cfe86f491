package recheck

import (
	"bytes"

	"github.com/firebreak-dev/firebreak/internal/policy"
)

// The proxy judges a stream a piece at a time. Its first piece that may mutate has a start in the log, and so
// has each later one that a person released. Its end has all that was sent, but describes the last piece alone.

// pieces says which of a stream an event is judged for. Zero is the one whose kind, version and approval the event has.
type pieces uint8

const (
	// allUnasked is all that was sent of a raw stream, of which no person released any.
	allUnasked pieces = iota + 1
	// beforeRefusal are those that passed with no start of their own, before the one that is described was refused.
	beforeRefusal
)

// choosePieces is for a stream's end, and reports whether it has any that its starts did not.
func (t *trial) choosePieces(started, released bool) bool {
	refused := t.e.GetVerdict() != string(policy.Allow) && bodyNamed(t.e, "refused") != nil
	if refused {
		t.result.Hold, t.result.Grant = "", ""
	}
	first, steady := t.versionAt(t.e, t.began())
	switch {
	case started && !released && steady && !t.holed && t.e.GetExchange().GetVersion() == "raw":
		t.pieces = allUnasked
	case refused && started:
		return false
	case refused:
		t.pieces, t.version = beforeRefusal, first
	}
	return true
}

// unsureBeforeRefusal says why such pieces may have been right to pass, though they seem not to be.
func (t *trial) unsureBeforeRefusal(held bool) string {
	if held {
		return "the log does not name what released the start of a stream that was then refused"
	}
	if _, steady := t.versionAt(t.e, t.began()); !steady {
		return "the engagement may have changed during a stream that was then refused"
	}
	return ""
}

func (t *trial) stream() (what content) {
	x, kinds := t.e.GetExchange(), []policy.Content{policy.Opaque}
	switch {
	case x.GetVersion() == "raw" && t.pieces == beforeRefusal:
		kinds = []policy.Content{policy.Opaque, policy.Raw}
	case x.GetVersion() == "raw":
		kinds = []policy.Content{policy.Raw}
	case x.GetVersion() == "tls" && t.pieces == beforeRefusal:
		kinds = []policy.Content{policy.Passthrough, policy.Hello, policy.Opaque, policy.Sealed}
	case x.GetVersion() == "tls" && x.GetMutating():
		kinds = []policy.Content{policy.Sealed}
	case x.GetVersion() == "tls":
		kinds = []policy.Content{policy.Passthrough, policy.Hello}
	}
	var sent []byte
	if t.e.GetKind() == "stream.start" || t.pieces == allUnasked {
		body := bodyNamed(t.e, "sent")
		if sent = body.GetData(); !isWhole(body) { // The start of a name could be taken for another.
			sent = bytes.TrimRight(sent, nameCharacters)
		}
		if t.scrubs && bytes.Contains(sent, []byte(scrubbed)) {
			what.altered = "a secret may have been scrubbed from it"
		}
	}
	for _, kind := range kinds {
		f := policy.Flow{Content: kind, Why: "it cannot be read", Bytes: sent}
		inTLS := f
		inTLS.TLS = true
		what.forms = append(what.forms, f, inTLS)
	}
	return what
}

const nameCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."

package board

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/plain"
	"github.com/firebreak-dev/firebreak/internal/spool"
)

// The limits of one message. All of it goes into one event, which a default gRPC client must be able to read.
const (
	maxTextBytes       = 64 << 10
	maxAttachments     = 16
	maxAttachmentBytes = 2 << 20 // For all of them together.
	maxNameBytes       = 255
)

var (
	errLongText        = &refusal{"size", fmt.Sprintf("a message's text has at most %d KiB; send the rest as an attachment", maxTextBytes>>10)}
	errManyAttachments = &refusal{"size", fmt.Sprintf("a message has at most %d attachments", maxAttachments)}
	errLongAttachments = &refusal{"size", fmt.Sprintf("a message's attachments come to at most %d MiB", maxAttachmentBytes>>20)}
)

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

// A draft is what is posted. Its attachments have a name and data, and nothing else in them counts.
type draft struct {
	author      *firebreakv1.BoardAuthor
	topic, text string
	attachments []*firebreakv1.BoardAttachment
	requestID   string
}

var topicPattern = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,63}$`)

func checkTopic(topic string) error {
	if !topicPattern.MatchString(topic) {
		return invalid(`the topic %.80q must be 1 to 64 lower-case letters and digits, with ".", "_" or "-" after the first`, topic)
	}
	return nil
}

func (d draft) check() error {
	switch {
	case len(d.text) > maxTextBytes:
		return errLongText
	case len(d.attachments) > maxAttachments:
		return errManyAttachments
	case !utf8.ValidString(d.text):
		return invalid("a message's text must be UTF-8; send other data as an attachment")
	case d.text == "" && len(d.attachments) == 0:
		return invalid("a message needs text or an attachment")
	case len(d.requestID) > maxNameBytes:
		return invalid("a request id has at most %d bytes", maxNameBytes)
	}
	size, names := 0, map[string]bool{}
	for _, a := range d.attachments {
		name := a.GetName()
		switch size += len(a.GetData()); {
		case size > maxAttachmentBytes:
			return errLongAttachments
		case name == "" || name == "." || name == ".." || len(name) > maxNameBytes || !utf8.ValidString(name) ||
			strings.ContainsAny(name, `/\`) || strings.ContainsFunc(name, plain.Unsafe):
			return invalid("the attachment %.80q needs a file's name of up to %d bytes, with no directory and no control character", name, maxNameBytes)
		case names[name]:
			return invalid("two attachments are named %.80q", name)
		}
		names[name] = true
	}
	return checkTopic(d.topic)
}

// message returns it without an id, a time or its attachments' data.
func (d draft) message() *firebreakv1.BoardMessage {
	m := &firebreakv1.BoardMessage{Topic: d.topic, Author: d.author, Text: d.text}
	for _, a := range d.attachments {
		sum := sha256.Sum256(a.GetData())
		m.Attachments = append(m.Attachments, &firebreakv1.BoardAttachment{Name: a.GetName(), Size: uint64(len(a.GetData())), Sha256: hex.EncodeToString(sum[:])})
	}
	return m
}

// nameOf tells authors apart: a sandbox's id and a token's have different prefixes.
func nameOf(author *firebreakv1.BoardAuthor) string { return author.GetSandbox() + author.GetToken() }

func (b *board) event(kind string, author *firebreakv1.BoardAuthor, detail *firebreakv1.BoardDetail) *firebreakv1.Event {
	detail.Role = author.GetRole()
	return &firebreakv1.Event{
		Kind: kind, Channel: "board", Sandbox: author.GetSandbox(), Branch: author.GetBranch(), Actor: author.GetToken(),
		PolicyVersion: b.Record().GetPolicyVersion(), Detail: &firebreakv1.Event_Board{Board: detail},
	}
}

// eventOf keeps all of a message, since the board goes when its engagement closes.
func (b *board) eventOf(m *firebreakv1.BoardMessage) *firebreakv1.Event {
	e := b.event("board.post", m.GetAuthor(), &firebreakv1.BoardDetail{Id: m.GetId(), Topic: m.GetTopic()})
	e.Time, e.Bodies = m.GetTime(), []*firebreakv1.Body{spool.BodyOf("text", []byte(m.GetText()), maxTextBytes)}
	for _, a := range m.GetAttachments() {
		e.Bodies = append(e.Bodies, spool.BodyOf("attachment/"+a.GetName(), a.GetData(), maxAttachmentBytes))
	}
	return e
}

package catch

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
)

const (
	maxRecipients = 8
	// maxCommands is for each mail.
	maxCommands = 64
)

// A mail is one that is on its way in. Its callback is the whole dialogue, since a target that is made
// to speak SMTP seldom finishes.
type mail struct {
	from string
	// to are the recipients that were accepted, one for each host.
	to      []string
	replies []byte
}

// serveSMTP takes mail for the listener's own names, and delivers none.
func (c *Catcher) serveSMTP(ctx context.Context, call Call, in *tape) {
	m := &mail{}
	reply := func(text string) {
		m.replies = append(m.replies, text+"\r\n"...)
		_ = send(call, []byte(text+"\r\n")) // If that fails, so does the next read.
	}
	name := cmp.Or(c.Domain, guestnet.ListenerName)
	reply("220 " + name + " ESMTP")
	delivered, quit := false, false
	for left := maxCommands; left > 0 && !quit; left-- {
		_ = call.SetReadDeadline(time.Now().Add(patience))
		line, err := in.ReadSlice('\n')
		if err != nil {
			break
		}
		verb, rest, _ := strings.Cut(strings.TrimSpace(string(line)), " ")
		switch strings.ToUpper(verb) {
		case "EHLO":
			reply(fmt.Sprintf("250-%s\r\n250-8BITMIME\r\n250 SIZE %d", name, maxRead))
		case "HELO":
			reply("250 " + name)
		case "NOOP", "RSET": // Recipients stay, so that a mail that is given up is recorded too.
			reply("250 OK")
		case "MAIL":
			m.from = mailbox(rest)
			reply("250 OK")
		case "RCPT":
			reply(c.addRecipient(ctx, call, m, mailbox(rest)))
		case "DATA":
			if len(m.to) == 0 {
				reply("503 5.5.1 there is no recipient")
				continue
			}
			reply("354 go on")
			if err := skipData(in.Reader); err != nil {
				reply(fmt.Sprintf("552 5.3.4 the listener reads %d MiB of a mail, within %s", maxRead>>20, patience))
				quit = true
				continue
			}
			outcome := smtpReply(c.recordMail(ctx, call, m, in.take(), "mail"))
			m, delivered, left = &mail{}, true, maxCommands
			reply(outcome)
		case "QUIT":
			quit = true
			reply("221 bye")
		default:
			reply("502 5.5.1 unknown command")
		}
	}
	if !delivered || m.from != "" || len(m.to) > 0 {
		_ = c.recordMail(ctx, call, m, in.take(), "unfinished mail")
	}
}

// mailbox reads "FROM:<a@b> SIZE=1", leniently.
func mailbox(text string) string {
	_, text, _ = strings.Cut(text, ":")
	text, _, _ = strings.Cut(strings.TrimSpace(text), " ")
	return strings.Trim(text, "<>")
}

func hostOf(mailbox string) string {
	return strings.ToLower(mailbox[strings.LastIndex(mailbox, "@")+1:])
}

func (c *Catcher) addRecipient(ctx context.Context, call Call, m *mail, to string) string {
	switch {
	case !strings.Contains(to, "@") || domainOf(hostOf(to), c.domains()) == "":
		return "550 5.7.1 the listener relays no mail"
	case slices.ContainsFunc(m.to, func(other string) bool { return hostOf(other) == hostOf(to) }):
		return smtpReply(nil)
	case len(m.to) == maxRecipients:
		return fmt.Sprintf("452 4.5.3 a mail may be for %d hosts", maxRecipients)
	}
	err := call.Door(ctx, Claim{Texts: []string{to}, Opaque: true}, func(context.Context, Visit) error { return nil })
	if err == nil {
		m.to = append(m.to, to)
	}
	return smtpReply(err)
}

func smtpReply(err error) string {
	switch {
	case err == nil:
		return "250 OK"
	case errors.Is(err, ErrUnknown):
		return "550 5.1.1 " + reason(err)
	}
	return "452 4.3.1 " + reason(err)
}

// skipData reads up to the line that is a dot alone.
func skipData(in *bufio.Reader) error {
	for atStart := true; ; {
		line, err := in.ReadSlice('\n')
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
		if atStart && (string(line) == ".\r\n" || string(line) == ".\n") {
			return nil
		}
		atStart = err == nil
	}
}

// recordMail makes a callback for each recipient, or with none, for the name that was dialled.
func (c *Catcher) recordMail(ctx context.Context, call Call, m *mail, dialogue *firebreakv1.Body, what string) (failure error) {
	recipients := m.to
	if len(recipients) == 0 {
		recipients = []string{call.Host}
	}
	for _, to := range recipients {
		failure = cmp.Or(failure, call.Door(ctx, Claim{Texts: []string{to, call.Host}, Opaque: true}, func(ctx context.Context, v Visit) error {
			callback := &firebreakv1.Callback{
				Protocol: "smtp", Host: hostOf(to), Port: uint32(call.Port), MailFrom: m.from, Summary: fmt.Sprintf("%s from <%s> to <%s>", what, m.from, to),
			}
			return c.record(ctx, v, callback, dialogue, m.replies)
		}))
	}
	return failure
}
